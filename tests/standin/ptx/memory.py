"""The instructions that touch memory, and those at which threads meet."""

from .arithmetic import LOGIC, allow_only
from .operands import Operands
from .parse import Instruction, UnsupportedError, items_of

SPACES = ("global", "shared", "local", "param", "const")
# Caching and ordering mean nothing where one thread runs at a time.
HINTS = (
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "volatile", "weak"),
    *("relaxed", "acquire", "release", "acq_rel", "cta", "gpu", "sys"),
)
ATOMICS = {
    "add": "old + {0}",
    "inc": "old >= {0} ? 0 : old + 1",
    "dec": "old == 0 || old > {0} ? {0} : old - 1",
    "min": "old < {0} ? old : {0}",
    "max": "old > {0} ? old : {0}",
    "exch": "{0}",
    "cas": "old == {0} ? {1} : old",
    **{name: f"old {operator} {{0}}" for name, operator in LOGIC.items()},
}
VOTES = {"ballot": "yes", "any": "yes != 0", "all": "yes == mask", "uni": "!yes || yes == mask"}
BLOCK_VOTES = {"popc": "{0}", "or": "{0} != 0", "and": "{0} == machine.threads"}


def pointer(instruction: Instruction, names: Operands, operand: str, count: int = 1) -> str:
    """Declares `at`, after the checks that the address's state space needs."""
    *modifiers, type = instruction.modifiers
    space = next((space for space in SPACES if space in modifiers), "generic")
    arguments = f"{names.address(operand)}, {count} * sizeof({type})"
    if space in ("shared", "generic"):
        return f"{type}* at = ({type}*)in_{space}(machine, {arguments});"
    return f"{type}* at = ({type}*)ALIGNED({arguments});"


def load(instruction: Instruction, names: Operands) -> str:
    (*modifiers, type), (targets, address) = instruction.modifiers, instruction.operands
    allow_only(modifiers, "v2", "v4", *SPACES, *HINTS)
    loads = [names.write(target, type, f"at[{n}]") for n, target in enumerate(items_of(targets))]
    return f"{{ {pointer(instruction, names, address, len(loads))} {' '.join(loads)} }}"


def store(instruction: Instruction, names: Operands) -> str:
    (*modifiers, type), (address, sources) = instruction.modifiers, instruction.operands
    allow_only(modifiers, "v2", "v4", *SPACES, *HINTS)
    stores = [f"at[{n}] = {names.read(one, type)};" for n, one in enumerate(items_of(sources))]
    return f"{{ {pointer(instruction, names, address, len(stores))} {' '.join(stores)} }}"


def atomic(instruction: Instruction, names: Operands) -> str:
    """A thread is never interrupted between two meetings, so it needs no lock."""
    *modifiers, type = instruction.modifiers
    if type[0] not in "bus" or type.startswith("bf"):
        raise UnsupportedError("a float atomic gives a sum that depends on the threads' order")
    allow_only(modifiers, *ATOMICS, *SPACES, *HINTS)
    target, address, *operands = ["_"] * (instruction.name == "red") + instruction.operands
    (operation,) = ATOMICS.keys() & modifiers
    new = ATOMICS[operation].format(*(names.read(operand, type) for operand in operands))
    work = f"{type} old = *at; *at = {new}; {names.write(target, type, 'old')}"
    return f"{{ {pointer(instruction, names, address)} {work} }}"


def convert_address(instruction: Instruction, names: Operands) -> str:
    """Only shared memory has addresses of its own. All others are the host's."""
    (*modifiers, type), (target, operand) = instruction.modifiers, instruction.operands
    allow_only(modifiers, "to", *SPACES)
    shift = f" {'-' if 'to' in modifiers else '+'} machine.shared" if "shared" in modifiers else ""
    return names.write(target, type, names.read(operand, type) + shift)


def barrier(instruction: Instruction, names: Operands) -> str:
    operands = instruction.operands
    match [modifier for modifier in instruction.modifiers if modifier not in ("cta", "aligned")]:
        case ["warp", "sync"]:
            return f"machine.meet_warp(Meeting::Wait, {names.read(operands[0], 'b32')}, 0, 0);"
        case ["sync"] if operands == ["0"]:
            return "machine.meet_block(false);"
        case ["red", vote, type] if operands[1:-1] == ["0"] and vote in BLOCK_VOTES:
            count = f"machine.meet_block({names.read(operands[2], 'pred')})"
            return names.write(operands[0], type, BLOCK_VOTES[vote].format(count))
    raise UnsupportedError("only barrier 0, of a whole block, is built")


def shuffle(instruction: Instruction, names: Operands) -> str:
    targets, *operands = instruction.operands
    allow_only(instruction.modifiers, "sync", "up", "down", "bfly", "idx", "b32")
    value, lanes, bounds, mask = (names.read(operand, "b32") for operand in operands)
    target, _, is_valid = targets.partition("|")
    source = f"source_lane(Shuffle::{instruction.modifiers[1]}, thread % 32, {lanes}, {bounds})"
    meeting = f"machine.meet_warp(Meeting::Shuffle, {mask}, {value}, lane < 0 ? thread % 32 : lane)"
    results = names.write(target, "b32", meeting) + names.write(
        is_valid or "_", "pred", "lane >= 0"
    )
    return f"{{ s32 lane = {source}; {results} }}"


def vote(instruction: Instruction, names: Operands) -> str:
    (_, kind, type), (target, opinion, mask) = instruction.modifiers, instruction.operands
    meeting = f"machine.meet_warp(Meeting::Ballot, mask, {names.read(opinion, 'pred')}, 0)"
    result = names.write(target, type, VOTES[kind])
    return f"{{ b32 mask = {names.read(mask, 'b32')}, yes = {meeting}; {result} }}"


def match(instruction: Instruction, names: Operands) -> str:
    (*modifiers, type), (target, value, mask) = instruction.modifiers, instruction.operands
    allow_only(modifiers, "any", "sync")
    arguments = f"{names.read(mask, 'b32')}, {names.read(value, type)}"
    return names.write(target, "b32", f"machine.meet_warp(Meeting::Match, {arguments}, 0)")


def active_mask(instruction: Instruction, names: Operands) -> str:
    """Lanes run one by one, which a GPU may do too."""
    return names.write(instruction.operands[0], "b32", "1u << thread % 32")


MEMORY = {
    **{"ld": load, "ldu": load, "st": store, "atom": atomic, "red": atomic},
    **{"cvta": convert_address, "bar": barrier, "barrier": barrier, "shfl": shuffle},
    **{"vote": vote, "match": match, "activemask": active_mask},
}
