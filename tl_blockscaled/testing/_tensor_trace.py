"""Follows SM100's descriptors, and each chunk of scales through tensor memory to the MMAs that read it.

The facts about instructions are stated here anew, so that a check of a tile does not lean on its atom.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..tiling.issue import DescriptorUse, TensorIssue
from ._syntax import Expression, SourceError, Statement, parse_expression
from ._tracer import Tracer, Values, by_product, check_roles
from ._values import constant

_WRAPPER = re.compile(r'void (bs_tcgen05_mma_\w+)\([^}]*?"(tcgen05\.mma\.\S+)')
_DESCRIBE, _COPY, _COMMIT = "tl::initialize_tcgen05_descriptor", "bs_tcgen05_copy", "bs_tcgen05_commit"
_CHUNK_ROWS, _CHUNK_COLUMNS = 128, 4


@dataclass(frozen=True)
class _Described:
    buffer: str
    offset: int
    bits: int


@dataclass(frozen=True)
class _Side:
    codes: _Described
    chunks: tuple[_Described, ...]
    scale_id: int


@dataclass(frozen=True)
class _Mma:
    line: int
    instruction: str
    descriptor: int
    sums: int
    adds: bool
    sides: tuple[_Side, ...]


def uses_tensor_memory(source: str) -> bool:
    return _WRAPPER.search(source) is not None


def tensor_products(source: str, values: Values) -> list[list[list[_Mma]]]:
    """Gives the turns of each product. A product has its own operands, and a commit ends a turn."""
    tracer = _TensorTracer(source, values)
    tracer.run(tracer.kernel.body)
    if tracer.pending:
        raise SourceError(f"line {tracer.pending[-1].line}: no commit follows this MMA")
    return by_product(tracer.committed, lambda mma: tuple(side.codes.buffer for side in mma.sides))


class _TensorTracer(Tracer):
    def __init__(self, source: str, values: Values) -> None:
        super().__init__(source, values)
        self._wrappers = dict(_WRAPPER.findall(source))
        self.committed: list[list[_Mma]] = []
        self.pending: list[_Mma] = []
        self._descriptors: dict[str, _Described] = {}
        self._columns: dict[int, _Described] = {}

    def _matters(self, text: str) -> bool:
        return text.partition("(")[0] in (_DESCRIBE, _COPY, _COMMIT, *self._wrappers)

    def _follow(self, statement: Statement) -> None:
        if not self._matters(statement.text):
            return
        if len(self._threads) != 1:
            raise SourceError(f"one thread must run this, and {len(self._threads)} do")
        if statement.text.startswith(_COMMIT):
            self.committed.append(self.pending)
            self.pending, self._columns = [], {}
            return
        call = parse_expression(statement.text.removesuffix(";"))
        wanted = {_DESCRIBE: 7, _COPY: 3}.get(call.text, 9)
        if call.kind != "call" or len(call.operands) != wanted:
            raise SourceError(f"this takes {wanted} arguments")
        if call.text == _DESCRIBE:
            self._describe(*call.operands)
        elif call.text == _COPY:
            self._columns[self._number(call.operands[0])] = self._described(*call.operands[1:])
        else:
            self.pending.append(self._multiply(statement.line, self._wrappers[call.text], *call.operands))

    def _describe(self, name: Expression, start: Expression, *fields: Expression) -> None:
        leading, stride, base, is_absolute, swizzle = map(self._number, fields)
        bits = leading << 16 | stride << 32 | 1 << 46 | base << 49 | is_absolute << 52 | swizzle << 61
        pointer = self._pointer(start)
        self._descriptors[name.text] = _Described(
            pointer.buffer, constant(pointer.offset, "an address"), bits
        )

    def _described(self, name: Expression, skip: Expression) -> _Described:
        if name.kind != "name" or name.text not in self._descriptors:
            raise SourceError("expected a descriptor that has been set")
        found = self._descriptors[name.text]
        return replace(found, offset=found.offset + self._number(skip))

    def _multiply(self, line: int, instruction: str, *arguments: Expression) -> _Mma:
        sums, descriptor, a_scales, b_scales, adds = (self._number(arguments[i]) for i in (0, 5, 6, 7, 8))
        m, n = (descriptor >> 27 & 3) << 7, (descriptor >> 17 & 0x3F) << 3
        if any(sums - _CHUNK_COLUMNS < column < sums + n for column in self._columns):
            raise SourceError("the sums and the scales share columns of tensor memory")
        a = _Side(self._described(*arguments[1:3]), self._chunks("A", a_scales, m), descriptor >> 29 & 3)
        b = _Side(self._described(*arguments[3:5]), self._chunks("B", b_scales, n), descriptor >> 4 & 3)
        return _Mma(line, instruction, descriptor, sums, bool(adds), (a, b))

    def _chunks(self, side: str, address: int, rows: int) -> tuple[_Described, ...]:
        columns = [address + row // _CHUNK_ROWS * _CHUNK_COLUMNS for row in range(0, rows or 1, _CHUNK_ROWS)]
        if not set(columns) <= set(self._columns):
            raise SourceError(f"this turn has copied no scales to the columns that the MMA reads for {side}")
        return tuple(self._columns[column] for column in columns)

    def _number(self, expression: Expression) -> int:
        return self._constant(expression, "an argument")


def tensor_issues(turns: list[list[_Mma]]) -> list[TensorIssue]:
    """Gives the issues that all turns of a product must have."""
    if turns[0][0].adds:
        raise SourceError(f"line {turns[0][0].line}: the first MMA adds to sums that nothing has written")
    first = _issues(turns[0], turns[0][0])
    for number, turn in enumerate(turns[1:], 1):
        if _issues(turn, turns[0][0]) != first:
            raise SourceError(f"line {turn[0].line}: the MMAs or their scales differ in turns 0 and {number}")
    return first


def _issues(turn: list[_Mma], first: _Mma) -> list[TensorIssue]:
    """Offsets count from the turn's own stage, which lies as far beyond the first as its first MMA's do."""
    issues = []
    check_roles(_sources(turn))
    for step, mma in enumerate(turn):
        if step and not (mma.adds and mma.sums == turn[0].sums):
            raise SourceError(f"line {mma.line}: this MMA does not add to the sums of the one before")
        a, b = (_use(*each) for each in zip(mma.sides, turn[0].sides, first.sides, strict=True))
        issues.append(TensorIssue(step, mma.descriptor, a, b, mma.instruction))
    return issues


def _use(side: _Side, of_turn: _Side, of_kernel: _Side) -> DescriptorUse:
    codes_stage = of_turn.codes.offset - of_kernel.codes.offset
    scales_stage = of_turn.chunks[0].offset - of_kernel.chunks[0].offset
    offsets = tuple(chunk.offset - scales_stage for chunk in side.chunks)
    return DescriptorUse(
        side.codes.offset - codes_stage, side.codes.bits, side.scale_id, offsets, side.chunks[0].bits
    )


def _sources(turn: list[_Mma]) -> Iterator[tuple[int, str, str]]:
    for mma in turn:
        for name, side in zip("AB", mma.sides, strict=True):
            yield mma.line, side.codes.buffer, f"{name}'s codes"
            yield from ((mma.line, chunk.buffer, f"{name}'s scales") for chunk in side.chunks)
