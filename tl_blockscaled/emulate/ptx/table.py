"""The table from an opcode's pattern to its model, and the two ways to add an entry.

A model takes the match of its pattern and the instruction's operands, called `o`, and gives C++ statements.
It raises ValueError for a form that it does not know.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from ..assembly import Operands
from ..errors import NoModel

Emit = Callable[[re.Match[str], Operands], str]

BLACKWELL = (10, 0)


@dataclass(frozen=True)
class Instruction:
    opcode: re.Pattern[str]
    emit: Emit
    since: tuple[int, int]
    """A GPU of a lower compute capability runs the model in its place."""


_TABLE: list[Instruction] = []


def model(opcode: str, since: tuple[int, int] = (0, 0)) -> Callable[[Emit], Emit]:
    """Adds an entry. In `opcode` a dot is a dot. The first entry that matches is used."""

    def add(emit: Emit) -> Emit:
        _TABLE.append(Instruction(re.compile(opcode.replace(".", r"\.")), emit, since))
        return emit

    return add


def statement(opcode: str, template: str, since: tuple[int, int] = (0, 0)) -> None:
    """Adds an entry whose C++ is `template`, with operands for {0}, {1}... and groups of `opcode` by name."""

    def emit(match: re.Match[str], operands: Operands) -> str:
        count = max(map(int, re.findall(r"\{(\d)\}", template)), default=-1) + 1
        return template.format(*(operands[index] for index in range(count)), **match.groupdict())

    model(opcode, since)(emit)


def find(opcode: str) -> tuple[Instruction, re.Match[str]] | None:
    return next(((each, match) for each in _TABLE if (match := each.opcode.fullmatch(opcode))), None)


def translate(opcode: str, operands: Operands) -> str:
    if not (found := find(opcode)):
        raise NoModel.of(opcode)
    instruction, match = found
    return instruction.emit(match, operands)
