"""Follows each register of SM120's MMAs back to the shared memory that it was loaded from.

The facts about instructions are stated here anew, so that a check of a tile does not lean on its atom.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ._syntax import Expression, SourceError, Statement, parse_expression
from ._tracer import BUFFER, Tracer, Values
from ._values import WARP, Computed, Integers, Loaded, Pointer, Widened, constant
from ._variables import ASSIGNMENT

_WORD = 4
_MMA_REGISTERS = (4, 2)
_TILELANG_MMA = "tl::sm120_mma_sync_blockscaled"
_TILELANG_INSTRUCTION = (
    "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3"
)
_WIDENED = {"e2m1": (4, 2), "e2m3": (6, 0), "e3m2": (6, 0)}
"""The bits and shift of the codes that mxf8f6f4 takes in a byte each."""

_WRAPPER = re.compile(r'void (bs_mma_\w+)\([^)]*\) \{\s*asm volatile\("(\S+\.block_scale\.[^\s"]+)')
_CALLEE = re.compile(r"[\w:]*")
_LDMATRIX = re.compile(r"tl::ptx_ldmatrix_x([124])\(")
_WAIT = re.compile(r"\.wait\(|__syncthreads\(|__sync_thread_partial")


@dataclass(frozen=True)
class MmaOperand:
    register: int
    word: int
    byte_id: int
    thread_id: int
    codes: tuple[Loaded | Widened, ...]
    scales: Loaded | Widened | None
    """An operand that never left the registers has neither of these."""


@dataclass(frozen=True)
class Mma:
    line: int
    accumulator: tuple[str, int]
    a: MmaOperand
    b: MmaOperand
    instruction: str


def trace(source: str, values: Values) -> list[list[Mma]]:
    """The MMAs that one block runs, in turns. The first load after a wait starts a turn."""
    tracer = _RegisterTracer(source, values)
    tracer.run(tracer.kernel.body)
    return [turn for turn in tracer.turns if turn]


class _RegisterTracer(Tracer):
    def __init__(self, source: str, values: Values) -> None:
        super().__init__(source, values)
        self.turns: list[list[Mma]] = [[]]
        self._instructions = {_TILELANG_MMA: _TILELANG_INSTRUCTION, **dict(_WRAPPER.findall(source))}
        self._waited = False
        self._shared: set[str] = set()
        self._operand_buffers: set[str] = set()
        self._registers: dict[tuple[str, int], tuple[Integers, Loaded | Widened | Computed]] = {}
        calls = (statement.text for statement in self.kernel.walk() if self._instruction(statement.text))
        self._mma_names = {name for call in calls for name in re.findall(r"\w+", call)}

    def _follow(self, statement: Statement) -> None:
        text = statement.text
        if instruction := self._instruction(text):
            self._mma(statement.line, instruction, parse_expression(text.removesuffix(";")))
        elif match := _LDMATRIX.match(text):
            self._ldmatrix(int(match[1]), parse_expression(text.removesuffix(";")))
        elif _WAIT.search(text):
            self._waited = True
        elif match := BUFFER.search(text):
            element, name = filter(None, match.groups())
            if element == "void" or "__shared__" in text:
                self._shared.add(name)
            if name in self._mma_names and element != "float":
                self._operand_buffers.add(name)
        elif (match := ASSIGNMENT.fullmatch(text)) and match[1] in self._operand_buffers:
            destination = self._loaded(parse_expression(text.partition(" = ")[0])).address
            if self._shared.isdisjoint(re.findall(r"\w+", match[3])):
                self._registers[self._register(destination)] = self._threads, Computed()
            else:
                self._write(destination, 0, self._loaded(parse_expression(match[3])))

    def _matters(self, text: str) -> bool:
        assignment = ASSIGNMENT.fullmatch(text)
        writes_operand = assignment is not None and assignment[1] in self._operand_buffers
        return writes_operand or bool(self._instruction(text) or _LDMATRIX.match(text))

    def _instruction(self, text: str) -> str | None:
        """The block-scaled MMA that a statement calls, if any."""
        return self._instructions.get(_CALLEE.findall(text)[0])

    def _ldmatrix(self, matrices: int, call: Expression) -> None:
        """Lanes 8r to 8r + 7 address the rows of register r's matrix. Each row feeds four lanes."""
        self._check_whole_warps()
        if len(call.operands) != 2:
            raise SourceError(f"ldmatrix takes 2 arguments, not {len(call.operands)}")
        source, destination = call.operands
        rows, lane = self._pointer(source), np.arange(WARP)
        by_warp = self._per_thread(rows.offset).reshape(-1, WARP)
        for register in range(matrices):
            offset = by_warp[:, 8 * register + lane // 4] + _WORD * (lane % 4)
            self._write(self._pointer(destination), register, Loaded(replace(rows, offset=offset.ravel())))

    def _mma(self, line: int, instruction: str, call: Expression) -> None:
        self._check_whole_warps()
        arguments, wanted = call.operands, 10 if call.text == _TILELANG_MMA else 9
        if len(arguments) != wanted:
            raise SourceError(f"the MMA takes {wanted} arguments, not {len(arguments)}")
        if call.text != _TILELANG_MMA:
            arguments = (*arguments[:3], arguments[0], *arguments[3:])  # It adds in place.
        written, read = (self._register(self._pointer(arguments[i])) for i in (0, 3))
        if written != read:
            raise SourceError("the MMA adds to {}[{}] and writes {}[{}]".format(*read, *written))
        operands = []
        for side, count in enumerate(_MMA_REGISTERS):
            buffer, first = self._register(self._pointer(arguments[1 + side]))
            word = self._register(self._loaded(arguments[4 + side]).address)
            byte_id, thread_id = (self._constant(arguments[i + 2 * side], "a selector") for i in (6, 7))
            *codes, scales = (
                self._read(each) for each in (*((buffer, first + n) for n in range(count)), word)
            )
            operands.append(
                MmaOperand(first, word[1], byte_id, thread_id, *_sources(instruction, side, codes, scales))
            )
        self.turns[-1].append(Mma(line, written, operands[0], operands[1], instruction))

    def _write(self, first: Pointer, index: int, value: Loaded | Widened) -> None:
        if self._waited:
            self.turns.append([])
            self._waited = False
        buffer, register = self._register(first)
        address = replace(value.address, offset=self._per_thread(value.address.offset))
        self._registers[buffer, register + index] = self._threads, replace(value, address=address)

    def _read(self, register: tuple[str, int]) -> Loaded | Widened | Computed:
        threads, value = self._registers.get(register, ((), None))
        if value is None or not np.array_equal(threads, self._threads):
            raise SourceError("{}[{}] is read, but these threads have not loaded it".format(*register))
        return value

    def _register(self, pointer: Pointer) -> tuple[str, int]:
        return pointer.buffer, constant(pointer.offset, f"an index into {pointer.buffer}") // _WORD

    def _check_whole_warps(self) -> None:
        if (np.bincount(self._threads // WARP) % WARP).any():
            raise SourceError("only part of a warp runs this warp-wide instruction")

    def _loaded(self, expression: Expression) -> Loaded | Widened:
        if not isinstance(value := self._value(expression), Loaded | Widened):
            raise SourceError("expected a word that is read from a buffer")
        return value


def _sources(instruction: str, side: int, codes: list[Any], scales: Any) -> tuple[Any, Any]:
    """Gives where an operand's codes and scales were read from, if they were."""
    computed = [isinstance(each, Computed) for each in (*codes, scales)]
    if all(computed):
        return (), None
    if any(computed):
        raise SourceError(f"only part of {'AB'[side]} is read from shared memory")
    _check_widening(instruction, side, tuple(codes))
    return tuple(codes), scales


def _check_widening(instruction: str, side: int, registers: tuple[Loaded | Widened, ...]) -> None:
    element = instruction.split(".")[side - 4]
    wanted = _WIDENED.get(element) if "mxf8f6f4" in instruction else None
    for codes in registers:
        if ((codes.bits, codes.shift) if isinstance(codes, Widened) else None) != wanted:
            how = (
                "as they lie in memory"
                if wanted is None
                else "as {} bits from bit {} of a byte".format(*wanted)
            )
            raise SourceError(f"this MMA takes {'AB'[side]}'s {element} codes {how}, and gets them otherwise")
