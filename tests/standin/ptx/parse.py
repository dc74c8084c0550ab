"""Reads a module's text into its functions, variables and statements."""

import re
from dataclasses import dataclass, field

FUNCTION = re.compile(
    r"\.(?P<kind>entry|func)\s+(?:\((?P<results>[^)]*)\)\s*)?(?P<name>[\w$]+)\s*"
    r"\((?P<parameters>[^)]*)\)(?P<limits>[^{;]*)(?P<end>[{;])"
)
VARIABLE = re.compile(
    r"\.(?P<space>global|const|shared|local|param)\s+(?:\.align\s+(?P<alignment>\d+)\s+)?"
    r"\.(?P<type>[a-z]+\d+)\s+(?P<name>[\w$]+)(?:\[(?P<count>\d+)\])?(?:\s*=\s*(?P<values>[^;]*))?"
)
# A brace of a scope, a label, or anything else up to its semicolon.
STATEMENT = re.compile(r"\s*([{}]|[\w$]+\s*:(?!:)|[^;]+;)")
INSTRUCTION = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<opcode>[\w.:]+)\s*(?P<operands>.*)", re.S)
OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^]]*\]|[^,\s]+")


class UnsupportedError(Exception):
    """The PTX has something that the stand-in cannot run, or refuses to."""


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    type: str
    count: int
    alignment: int
    values: list[str]

    @property
    def bytes(self) -> int:
        return self.count * bits_of(self.type) // 8


@dataclass(frozen=True)
class Instruction:
    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[str]


@dataclass(frozen=True)
class Function:
    name: str
    is_kernel: bool
    # A function's results come first.
    parameters: list[Variable]
    most_threads: int
    statements: list[str]


@dataclass
class Module:
    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)


def bits_of(type: str) -> int:
    return int(type[1:])


def items_of(operand: str) -> list[str]:
    """The parts of a vector or a list; or else the operand alone."""
    return re.findall(r"[^{}(),\s]+", operand)


def variables_in(text: str) -> list[Variable]:
    return [
        Variable(
            found["space"],
            found["name"],
            found["type"],
            int(found["count"] or 1),
            int(found["alignment"] or bits_of(found["type"]) // 8),
            items_of(found["values"] or ""),
        )
        for found in VARIABLE.finditer(text)
    ]


def parse_instruction(statement: str) -> Instruction:
    if not (found := INSTRUCTION.fullmatch(statement)):
        raise UnsupportedError("it is not an instruction")
    name, *modifiers = found["opcode"].split(".")
    return Instruction(found["guard"], name, modifiers, OPERAND.findall(found["operands"]))


def read_body(text: str, position: int) -> tuple[list[str], int]:
    """The statements from after an opening brace, and where its closing one ends."""
    statements, depth = [], 1
    while found := STATEMENT.match(text, position):
        position, depth = found.end(), depth + {"{": 1, "}": -1}.get(found[1], 0)
        if depth == 0:
            return statements, position
        statements.append(" ".join(found[1].rstrip(";").split()))
    raise UnsupportedError("the text ends within a function")


def parse_module(text: str) -> Module:
    text, module, position = re.sub(r"//.*", "", text), Module(), 0
    while found := FUNCTION.search(text, position):
        module.variables |= {one.name: one for one in variables_in(text[position : found.start()])}
        position = found.end()
        if found["end"] == "{":
            statements, position = read_body(text, position)
            limit = re.search(r"\.maxntid (\d+)", found["limits"])
            module.functions[found["name"]] = Function(
                found["name"],
                found["kind"] == "entry",
                variables_in(f"{found['results']}, {found['parameters']}"),
                int(limit[1]) if limit else 1024,
                statements,
            )
    return module
