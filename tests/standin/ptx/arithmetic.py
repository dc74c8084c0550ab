"""The instructions that compute one result from their other operands."""

from .operands import Operands
from .parse import Instruction, UnsupportedError, bits_of, items_of

# As the processor's control register numbers them. `rn` is its default.
ROUNDINGS = {"rm": 1, "rp": 2, "rz": 3}
TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
LOGIC = {"and": "&", "or": "|", "xor": "^"}
ORDERS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
UNSIGNED_ORDERS = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}

# `{f}` is the suffix of C's functions for float. What a GPU approximates is rounded well here.
FLOAT = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rcp": "1 / {0}",
    "neg": "-{0}",
    "abs": "__builtin_fabs{f}({0})",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "mad": "__builtin_fma{f}({0}, {1}, {2})",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "ex2": "__builtin_exp2({0})",
    "lg2": "__builtin_log2({0})",
    "sin": "__builtin_sin({0})",
    "cos": "__builtin_cos({0})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
    "min": "float_min({0}, {1})",
    "max": "float_max({0}, {1})",
}
# By name and modifiers. `{wide}` is the type of twice the width. Signed integers wrap.
INTEGER = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "mul.lo": "{0} * {1}",
    "mul.hi": "({wide}){0} * {1} >> {bits}",
    "mul.wide": "({wide}){0} * {1}",
    "mad.lo": "{0} * {1} + {2}",
    "mad.hi": "(({wide}){0} * {1} >> {bits}) + {2}",
    "mad.wide": "({wide}){0} * {1} + {2}",
    # A GPU does not trap on a division by zero, so the compiler may hoist one out of its branch.
    "div": "{1} == 0 ? ~0ul : {1} == -1l && {1} < 0 ? -{0} : {0} / {1}",
    "rem": "{1} == 0 ? ~0ul : {1} == -1l && {1} < 0 ? 0 : {0} % {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "not": "~{0}",
    "shl": "{1} < {bits} ? {0} << {1} : 0",
    "shr": "{1} < {bits} ? {0} >> {1} : {0} >> ({bits} - 1) >> 1",
    "shf.l.wrap": "(join({0}, {1}) << {2} % 32) >> 32",
    "shf.r.wrap": "join({0}, {1}) >> {2} % 32",
    "shf.l.clamp": "(join({0}, {1}) << ({2} < 32 ? {2} : 32)) >> 32",
    "shf.r.clamp": "join({0}, {1}) >> ({2} < 32 ? {2} : 32)",
    "popc": "__builtin_popcountl({0})",
    "clz": "{bits} - 1 - highest_bit({0})",
    "bfind": "highest_bit({0})",
    "bfind.shiftamt": "highest_bit({0}) < 0 ? -1 : {bits} - 1 - highest_bit({0})",
    "brev": "reverse_bits({0})",
    "bfe": "extract_bits({0}, {1} % 256, {2} % 256)",
    "bfi": "insert_bits({0}, {1}, {2} % 256, {3} % 256)",
    "prmt": "permute_bytes(join({0}, {1}), {2})",
    **{name: f"{{0}} {operator} {{1}}" for name, operator in LOGIC.items()},
}
# From which input on they are positions, which have 32 bits whatever the instruction's type.
FIRST_POSITION = {"shl": 1, "shr": 1, "bfe": 1, "bfi": 2}


def allow_only(modifiers: list[str], *known: str) -> None:
    if unknown := set(modifiers) - set(known):
        raise UnsupportedError(f"unknown modifier .{min(unknown)}")


def float_input(names: Operands, operand: str, type: str, modifiers: list[str]) -> str:
    value = names.read(operand, type)
    value = f"flush({value})" if "ftz" in modifiers else value
    return f"opaque({value})" if ROUNDINGS.keys() & modifiers else value


def float_result(expression: str, type: str, modifiers: list[str]) -> str:
    expression = f"({type})({expression})"
    for rounding in ROUNDINGS.keys() & modifiers:
        expression = f"({{ Rounding mode({ROUNDINGS[rounding]}); opaque({expression}); }})"
    expression = f"flush({expression})" if "ftz" in modifiers else expression
    return f"saturate({expression})" if "sat" in modifiers else expression


def compute(instruction: Instruction, names: Operands) -> str:
    name, key = instruction.name, ".".join([instruction.name, *instruction.modifiers[:-1]])
    *modifiers, type = instruction.modifiers or [""]
    if type in ("f32", "f64") and name in FLOAT:
        allow_only(modifiers, "rn", "ftz", "sat", "approx", "full", *ROUNDINGS)
        target, *operands = instruction.operands
        inputs = [float_input(names, operand, type, modifiers) for operand in operands]
        expression = FLOAT[name].format(*inputs, f="f" if type == "f32" else "")
        if type == "f64" and "approx" in modifiers and "ftz" in modifiers:
            expression = f"upper_half({expression})"
        return names.write(target, type, float_result(expression, type, modifiers))
    if key not in INTEGER or not type.startswith(("b", "u", "s", "pred")):
        raise UnsupportedError("unknown instruction")
    target, *operands = instruction.operands
    if type == "pred":
        inputs = [names.read(operand, type) for operand in operands]
        return names.write(target, type, INTEGER[key].replace("~", "!").format(*inputs))
    wide, first = f"{type[0]}{2 * bits_of(type)}", FIRST_POSITION.get(name, len(operands))
    types = [type if number < first else "u32" for number in range(len(operands))]
    if key == "mad.wide":
        types[2] = wide
    inputs = list(map(names.read, operands, types))
    expression = INTEGER[key].format(*inputs, wide=wide, bits=bits_of(type))
    return names.write(target, wide if "wide" in modifiers else type, expression)


def convert(instruction: Instruction, names: Operands) -> str:
    (*modifiers, to, source), (target, operand) = instruction.modifiers, instruction.operands
    allow_only(modifiers, "rn", "ftz", "sat", *ROUNDINGS, *TO_WHOLE)
    if source == "f16":
        value = f"(f32)BITS(_Float16, {names.read(operand, 'b16')})"
    else:
        value = float_input(names, operand, source, modifiers)
    for rounding in TO_WHOLE.keys() & modifiers:
        value = f"__builtin_{TO_WHOLE[rounding]}({value})"
    if to == "f16":
        return names.write(
            target, "b16", f"BITS(b16, {float_result(value, '_Float16', modifiers)})"
        )
    if to[0] == "f":
        return names.write(target, to, float_result(value, to, modifiers))
    if source[0] == "f":
        return names.write(target, to, f"float_to_integer<{to}, {source}>({value})")
    return names.write(target, to, f"clamp<{to}, s128>({value})" if "sat" in modifiers else value)


def compare(instruction: Instruction, names: Operands) -> str:
    (order, *modifiers, type), (targets, *operands) = instruction.modifiers, instruction.operands
    allow_only(modifiers, "ftz", *LOGIC)
    a, b = (float_input(names, operand, type, modifiers) for operand in operands[:2])
    has_nan = f"__builtin_isunordered({a}, {b})"
    if type[0] == "f":
        tests = {f"{name}u": f"{has_nan} || {a} {sign} {b}" for name, sign in ORDERS.items()}
        tests |= {name: f"{a} {sign} {b}" for name, sign in ORDERS.items()}
        tests |= {"ne": f"__builtin_islessgreater({a}, {b})", "nan": has_nan, "num": f"!{has_nan}"}
    else:
        tests = {name: f"{a} {sign} {b}" for name, sign in (ORDERS | UNSIGNED_ORDERS).items()}
    allow_only([order], *tests)
    also = "".join(
        f" {LOGIC[one]} {names.read(operands[2], 'pred')}" for one in LOGIC.keys() & modifiers
    )
    if "|" not in targets:
        return names.write(targets, "pred", f"({tests[order]}){also}")
    yes, no = targets.split("|")
    both = names.write(yes, "pred", "yes") + names.write(no, "pred", "no")
    return f"{{ pred yes = ({tests[order]}){also}, no = (!({tests[order]})){also}; {both} }}"


def classify(instruction: Instruction, names: Operands) -> str:
    (kind, type), (target, operand) = instruction.modifiers, instruction.operands
    tests = {"finite": "isfinite", "infinite": "isinf", "notanumber": "isnan"}
    allow_only([kind], *tests)
    return names.write(target, "pred", f"__builtin_{tests[kind]}({names.read(operand, type)})")


def select(instruction: Instruction, names: Operands) -> str:
    (type,), (target, yes, no, condition) = instruction.modifiers, instruction.operands
    choice = f"{names.read(condition, 'pred')} ? {names.read(yes, type)} : {names.read(no, type)}"
    return names.write(target, type, choice)


def move(instruction: Instruction, names: Operands) -> str:
    (type,), (targets, sources) = instruction.modifiers, map(items_of, instruction.operands)
    if len(targets) == len(sources) == 1:
        return names.write(targets[0], type, names.read(sources[0], type))
    bits = bits_of(type) // max(len(targets), len(sources))
    if len(targets) == 1:
        parts = (
            f"(b64){names.read(one, f'b{bits}')} << {n * bits}" for n, one in enumerate(sources)
        )
        return names.write(targets[0], type, " | ".join(parts))
    whole = names.read(sources[0], type)
    return "".join(
        names.write(one, f"b{bits}", f"{whole} >> {n * bits}") for n, one in enumerate(targets)
    )


ARITHMETIC = {"cvt": convert, "setp": compare, "testp": classify, "selp": select, "mov": move}
