"""Turns a kernel, with what it uses of its module, into one C++ file.

Names are numbered afresh, so a kernel's C++ does not change when another kernel does.
"""

import re

from .arithmetic import ARITHMETIC, compute
from .memory import MEMORY
from .operands import Operands, Value, literal
from .parse import (
    Function,
    Instruction,
    Module,
    UnsupportedError,
    Variable,
    items_of,
    parse_instruction,
    variables_in,
)

COMPUTATIONS = ARITHMETIC | MEMORY
# A NaN, or an index that is far out of bounds.
GARBAGE = Value("0xfffadbadfffadbadul", "b64")


class KernelTranslator:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.definitions: list[str] = []
        self.defined: dict[str, Value] = {}
        self.shared_bytes: list[int] = []

    def translate(self, kernel: Function) -> str:
        run = self.find(kernel.name).text
        sizes = ", ".join(str(parameter.bytes) for parameter in kernel.parameters)
        shared = ", ".join(map(str, self.shared_bytes))
        fields = f'"{kernel.name}", {run}, {kernel.most_threads}, {{{sizes}}}, {{{shared}}}'
        entry = f'extern "C" const Kernel kernel_{kernel.name} = {{{fields}}};'
        return "\n".join(['#include "instructions.h"', *self.definitions, entry, ""])

    def find(self, name: str) -> Value:
        """The address of a function or variable, which is defined at its first use."""
        if name not in self.defined:
            own_name = f"symbol{len(self.defined)}"
            if function := self.module.functions.get(name):
                self.defined[name] = Value(own_name, "b64")
                self.definitions.append(FunctionTranslator(self, function).translate(own_name))
            elif not (variable := self.module.variables.get(name)):
                raise UnsupportedError(f"unknown name {name}")
            elif variable.space == "shared":
                self.defined[name] = self.place_in_shared(variable)
            else:
                self.definitions.append(constant(variable, own_name))
                self.defined[name] = Value(f"(b64){own_name}", "b64")
        return self.defined[name]

    def place_in_shared(self, variable: Variable) -> Value:
        self.shared_bytes.append(variable.bytes)
        return Value(f"({len(self.shared_bytes)} * SHARED_SPACING)", "b64")


def constant(variable: Variable, name: str) -> str:
    """Each kernel has its own copy, so it is read-only, and a write to it crashes."""
    values = [literal(value) for value in variable.values]
    if None in values:
        raise UnsupportedError(f"{variable.name} holds an address")
    items = ", ".join(value.read_as(variable.type) for value in values if value)
    declaration = f"static const {variable.type} {name}[{variable.count}]"
    return f"alignas({variable.alignment}) {declaration} = {{{items}}};"


class FunctionTranslator:
    def __init__(self, kernel: KernelTranslator, function: Function) -> None:
        self.kernel, self.function, self.names = kernel, function, Operands(kernel.find)
        # All are at the top, since no jump may pass an initializer.
        self.declarations = ["const u32 thread = machine.thread;"]
        self.labels: dict[str, str] = {}
        self.branch_tables: dict[str, list[str]] = {}
        self.latest_label = ""

    def translate(self, name: str) -> str:
        for number, parameter in enumerate(self.function.parameters):
            self.declare(parameter.name, "b64", f"const b64 {{}} = parameters[{number}];")
        lines = []
        for statement in self.function.statements:
            try:
                lines.append(self.statement(statement))
            # The last three come from operands or modifiers of a form that is not expected.
            except (UnsupportedError, ValueError, KeyError, IndexError) as error:
                raise UnsupportedError(f"in {self.function.name}, `{statement}`: {error}") from None
        head = f"static void {name}(const Machine& machine, const b64* parameters) {{"
        return "\n".join([head, *self.declarations, *filter(None, lines), "}"])

    def declare(self, name: str, type: str, declaration: str, value: str = "{}") -> None:
        own_name = f"v{len(self.declarations)}"
        self.declarations.append(declaration.format(own_name))
        self.names.scopes[name] = Value(value.format(own_name), type)

    def label(self, name: str) -> str:
        return self.labels.setdefault(name, f"label{len(self.labels)}")

    def statement(self, text: str) -> str:
        if text in ("{", "}"):
            scopes = self.names.scopes
            self.names.scopes = scopes.new_child() if text == "{" else scopes.parents
        elif text.endswith(":"):
            self.latest_label = text.rstrip(" :")
            return f"{self.label(self.latest_label)}:;"
        elif text.startswith("."):
            self.directive(text)
        else:
            instruction = parse_instruction(text)
            code = self.instruction(instruction)
            guard = instruction.guard and self.names.read(instruction.guard, "pred")
            return f"if ({guard}) {{ {code} }}" if guard else code
        return ""

    def directive(self, text: str) -> None:
        if found := re.fullmatch(r"\.reg ?\.(\w+) (.*)", text):
            type = found[1].replace("f16", "b16")
            for item in items_of(found[2]):
                stem, _, count = item.rstrip(">").partition("<")
                for name in [f"{stem}{n}" for n in range(int(count))] if count else [stem]:
                    self.declare(name, type, f"{type} {{}} = {GARBAGE.read_as(type)};")
        elif text.startswith(".branchtargets"):
            self.branch_tables[self.latest_label] = items_of(text)[1:]
        elif not text.startswith(".pragma"):
            (variable,) = variables_in(text)
            if variable.space == "shared":
                self.names.scopes[variable.name] = self.kernel.place_in_shared(variable)
            else:
                array = f"alignas({variable.alignment}) b8 {{0}}[{variable.bytes}];"
                filling = f"__builtin_memset({{0}}, 0xff, {variable.bytes});"
                self.declare(variable.name, "b64", array + filling, "(b64){}")

    def instruction(self, instruction: Instruction) -> str:
        operands = instruction.operands
        match instruction.name:
            case "bra":
                return f"goto {self.label(operands[0])};"
            case "brx":
                targets = enumerate(self.branch_tables[operands[1]])
                cases = " ".join(f"case {n}: goto {self.label(one)};" for n, one in targets)
                index = self.names.read(operands[0], "u32")
                return f'switch ({index}) {{ {cases} }} machine.fail("a jump leaves its table");'
            case "call":
                (callee,) = (one for one in operands if not one.startswith("("))
                given = [item for one in operands if one != callee for item in items_of(one)]
                addresses = ", ".join(self.names.read(item, "b64") for item in given)
                call = f"{self.kernel.find(callee).text}(machine, given);"
                return f"{{ const b64 given[] = {{{addresses}}}; {call} }}"
            case "ret":
                return "return;"
            case "exit" if self.function.is_kernel:
                return "return;"
            case "trap":
                return 'machine.fail("a kernel has trapped");'
            case "membar" | "fence":
                return ""
        return COMPUTATIONS.get(instruction.name, compute)(instruction, self.names)


def translate(module: Module) -> dict[str, str]:
    """The C++ of each kernel, by its name."""
    kernels = [function for function in module.functions.values() if function.is_kernel]
    return {kernel.name: KernelTranslator(module).translate(kernel) for kernel in kernels}
