"""The C++ for reading and writing an instruction's operands."""

import re
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass

from .parse import UnsupportedError, bits_of

SPECIAL_REGISTERS = {
    "%tid.x": "thread",
    "%ntid.x": "machine.threads",
    "%ctaid.x": "machine.block",
    "%nctaid.x": "machine.blocks",
    "%laneid": "(thread % 32)",
    "%lanemask_lt": "((1u << thread % 32) - 1)",
    "WARP_SZ": "32",
    # The driver launches in one dimension only.
    **{f"%{name}.{axis}": "0" for name in ("tid", "ctaid") for axis in "yz"},
    **{f"%{name}.{axis}": "1" for name in ("ntid", "nctaid") for axis in "yz"},
}


@dataclass(frozen=True)
class Value:
    """A C++ expression and its PTX type, which instructions.h defines under the same name."""

    text: str
    type: str

    def read_as(self, type: str) -> str:
        """The same bits, cut or extended. A float is never converted."""
        if type == self.type:
            return self.text
        text = self.text
        if self.type in ("f32", "f64"):
            text = f"BITS(b{bits_of(self.type)}, {text})"
        if type in ("f32", "f64"):
            return f"BITS({type}, (b{bits_of(type)}){text})"
        return f"({type}){text}"


def literal(text: str) -> Value | None:
    if found := re.fullmatch(r"0([fd])([0-9a-f]+)", text, re.I):
        bits = 32 if found[1] in "fF" else 64
        return Value(f"BITS(f{bits}, (b{bits})0x{found[2]}u)", f"f{bits}")
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)u?", text, re.I):
        return Value(f"{int(text.rstrip('uU'), 0) % 2**64}ul", "b64")
    return None


class Operands:
    """The names that a statement can see."""

    def __init__(self, find_in_module: Callable[[str], Value]) -> None:
        self.scopes: ChainMap[str, Value] = ChainMap()
        self.find_in_module = find_in_module

    def value(self, operand: str) -> Value:
        if operand.startswith("!"):
            return Value(f"!{self.read(operand[1:], 'pred')}", "pred")
        if operand in SPECIAL_REGISTERS:
            return Value(SPECIAL_REGISTERS[operand], "b32")
        return self.scopes.get(operand) or literal(operand) or self.find_in_module(operand)

    def read(self, operand: str, type: str) -> str:
        return self.value(operand).read_as(type)

    def write(self, operand: str, type: str, expression: str) -> str:
        if operand == "_":
            return f"(void)({expression});"
        if not (register := self.scopes.get(operand)):
            raise UnsupportedError(f"{operand} is not a register")
        result = Value(f"({type})({expression})", type)
        return f"{register.text} = {result.read_as(register.type)};"

    def address(self, operand: str) -> str:
        base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
        return f"{self.read(base, 'b64')} + {self.read(offset or '0', 'b64')}"
