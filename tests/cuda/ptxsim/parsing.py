"""Turns the text of a PTX kernel into instructions whose operands are resolved."""

import re
from collections import ChainMap
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ptxsim.fault import Fault

STATEMENT = re.compile(
    r"""\s*(?:
        (?P<brace>[{}])
      | \.loc\s+(?P<file>\d+)\s+(?P<line>\d+).*
      | (?P<label>[$\w]+):(?!:)
      | \.reg\s+\.(?P<type>\w+)\s+(?P<names>[^;]+);
      | \.pragma[^;]+;
      | (?P<text>(?:@(?P<guard>\S+)\s+)?(?P<opcode>[^\s;]+)(?P<operands>[^;]*));
    )""",
    re.VERBOSE,
)
OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
TYPE = re.compile(r"pred|[bus](8|16|32|64)|f32|f64|(b?f16|e4m3)(x2)?")
READ_THEIR_FIRST_OPERAND = ("bar", "wgmma")


@dataclass(eq=False)
class Register:
    name: str
    bits: int  # 1 for a predicate


class Address(NamedTuple):
    base: Register | int
    offset: int


class Negated(NamedTuple):
    predicate: Register


SPECIAL = {
    name: Register(name, 32)
    for name in ["%tid.x", "%ntid.x", "%laneid", *(f"%{kind}.{axis}" for kind in ("ctaid", "nctaid") for axis in "xyz")]
}


@dataclass(eq=False)
class Instruction:
    """One PTX instruction. An operand is a register, a constant's bits, an `Address`, a label, or a list of these."""

    opcode: str  # in full, as in "cvt.rn.bf16.f32"
    operands: list
    guard: Register | Negated | None
    text: str
    source: str  # the file and line of Python that it was compiled from

    def __post_init__(self):
        self.name, *suffixes = self.opcode.split(".")
        self.types = [each for each in suffixes if TYPE.fullmatch(each)]
        self.modifiers = [each for each in suffixes if each not in self.types]

    def __str__(self):
        return f"`{' '.join(self.text.split())}` ({self.source})"

    @property
    def outputs(self):
        has_output = self.operands and not isinstance(self.operands[0], Address)
        return _registers_in(self.operands[0]) if has_output else []

    @property
    def inputs(self):
        # Where a guard is false, the outputs keep their old values.
        reads_all = self.guard or not self.outputs or self.name in READ_THEIR_FIRST_OPERAND
        return _registers_in([self.guard, *self.operands[0 if reads_all else 1 :]])


class Listing(NamedTuple):
    parameters: list[Register]
    instructions: list[Instruction]
    labels: dict[str, int]  # the index of the instruction that follows each


def parse(ptx):
    files = {number: Path(path).name for number, path in re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx)}
    header, body = re.sub(r"//.*", "", ptx).partition(".entry")[2].split("{", 1)
    parameters = {name: Register(name, int(bits)) for bits, name in re.findall(r"\.param \.\w(\d+).* (\w+)", header)}
    listing = Listing(list(parameters.values()), [], {})

    # Inline assembly declares its own registers, between braces.
    outermost = ChainMap(SPECIAL | parameters | {"_": Register("_", 0), "global_smem": 0})
    scope, source = outermost.new_child(), "no source line"
    for found in STATEMENT.finditer(body):
        if found["brace"]:
            scope = scope.new_child() if found["brace"] == "{" else scope.parents
            if len(scope.maps) == 1:
                break
        elif found["file"]:
            source = f"{files[found['file']]}:{found['line']}"
        elif found["label"]:
            if found["label"] in listing.labels:
                raise Fault(f"the simulator cannot tell two labels called {found['label']} apart")
            listing.labels[found["label"]] = len(listing.instructions)
        elif found["names"]:
            scope.update(_declare(found["type"], found["names"]))
        elif found["opcode"]:
            operands = [_operand(each, scope) for each in OPERAND.findall(found["operands"])]
            guard = found["guard"] and _operand(found["guard"], scope)
            listing.instructions.append(Instruction(found["opcode"], operands, guard, found["text"], source))
    return listing


def bits_of(type_name):
    if type_name == "pred":
        return 1
    if type_name.endswith("x2"):
        return 2 * bits_of(type_name.removesuffix("x2"))
    return 8 if type_name == "e4m3" else int(type_name.lstrip("bfsu"))


def _declare(type_name, names):
    """Declares registers. `%r<3>` stands for `%r0, %r1, %r2`."""
    bits = bits_of(type_name)
    for stem, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", names):
        for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
            yield name, Register(name, bits)


def _operand(text, scope):
    text = text.strip()
    if text[0] == "{" or "|" in text:
        return [_operand(each, scope) for each in re.split("[,|]", text.strip("{}"))]
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(_operand(base, scope), int(offset or "0", 0))
    if text[0] == "!":
        return Negated(scope[text[1:]])
    if text.startswith("global_smem+"):
        return int(text.partition("+")[2])
    if re.fullmatch(r"0[fd][0-9A-Fa-f]+", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|\d+)U?", text):
        return int(text.removesuffix("U"), 0)
    return scope.get(text, text)


def _registers_in(operand):
    if isinstance(operand, list | tuple):
        return [register for each in operand for register in _registers_in(each)]
    return [operand] if isinstance(operand, Register) else []
