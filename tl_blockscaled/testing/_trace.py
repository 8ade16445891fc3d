"""Runs a kernel's index arithmetic, following each register from shared memory to the MMAs that read it.

The facts about instructions are stated here anew, so that a check of a tile does not lean on its atom.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ._syntax import TYPE_BYTES, Expression, SourceError, Statement, parse_expression, parse_kernel
from ._values import WARP, Computed, Integers, Loaded, Pointer, Value, Widened, constant, evaluate, integers
from ._variables import Variables

_WORD = 4
_MOST_STATEMENTS = 10_000_000
_MOST_TURNS = 10_000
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
_FOR = re.compile(r"for \(\w+ (\w+) = (.+); \1 < (.+); \+\+\1\) \{")
_IF = re.compile(r"if \((.+)\) \{")
_BREAK = re.compile(r"if \((.+)\) \{ break; \}")
_BUFFER = re.compile(r"\b(\w+) (\w+)\[\d*\];$|^(void)\* (\w+) =")
_SCALAR = re.compile(r"\w+ (\w+) = (.+);")
_ASSIGNMENT = re.compile(r"((\w+)(\[.*?\])?) = (.+);")

Values = Mapping[str, int | Sequence[int]]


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
    kernel, threads = parse_kernel(source)
    instructions = {_TILELANG_MMA: _TILELANG_INSTRUCTION, **dict(_WRAPPER.findall(source))}
    tracer = Tracer(kernel, threads, values, instructions)
    tracer.run(kernel.body)
    return [turn for turn in tracer.turns if turn]


def check_roles(sources: Iterable[tuple[int, str, str]]) -> None:
    """Takes each read's line, buffer and role. Offsets alone would not show a read of the wrong buffer."""
    roles: dict[str, str] = {}
    for line, buffer, role in sources:
        if roles.setdefault(buffer, role) != role:
            raise SourceError(f"line {line}: {buffer} supplies both {roles[buffer]} and {role}")


class Tracer:
    def __init__(
        self, kernel: Statement, threads: int, values: Values, instructions: Mapping[str, str]
    ) -> None:
        self._instructions = instructions
        self.turns: list[list[Mma]] = [[]]
        self._waited = False
        self._threads = np.arange(threads)
        self._names: dict[str, Value | str] = {f"blockIdx.{axis}": 0 for axis in "xyz"}
        self._names |= {
            name: _items(name, value) if np.ndim(value) else value for name, value in values.items()
        }
        self._shared: set[str] = set()
        self._variables = Variables(threads)
        self._registers: dict[tuple[str, int], tuple[Integers, Loaded | Widened | Computed]] = {}
        texts = [statement.text for statement in kernel.walk()]
        self._mutable = {match[2] for text in texts if (match := _ASSIGNMENT.fullmatch(text))}
        self._mma_names = {
            name for text in texts if self._instruction(text) for name in re.findall(r"\w+", text)
        }
        self._operand_buffers: set[str] = set()

    def run(self, statements: list[Statement]) -> None:
        for statement in statements:
            try:
                self._run(statement)
            except RecursionError:
                raise SourceError(
                    f"line {statement.line}: this refers to itself, or nests too deeply"
                ) from None
            except SourceError as error:
                if str(error).startswith("line "):
                    raise
                raise SourceError(f"line {statement.line}: {error}, in `{statement.text[:160]}`") from None

    def _run(self, statement: Statement) -> None:
        text = statement.text
        if text.endswith("{"):
            self._run_block(statement)
        elif instruction := self._instruction(text):
            self._mma(statement.line, instruction, parse_expression(text.removesuffix(";")))
        elif match := _LDMATRIX.match(text):
            self._ldmatrix(int(match[1]), parse_expression(text.removesuffix(";")))
        elif _WAIT.search(text):
            self._waited = True
        elif self._variables.run(text, self._threads, self._integers):
            pass
        elif match := _BUFFER.search(text):
            element, name = filter(None, match.groups())
            self._names[name] = Pointer(name, 0, TYPE_BYTES.get(element, 0))
            if element == "void" or "__shared__" in text:
                self._shared.add(name)
            if name in self._mma_names and element != "float":
                self._operand_buffers.add(name)
        elif (match := _SCALAR.fullmatch(text)) and match[1] not in self._mutable:
            self._names[match[1]] = match[2]  # Parsed if it is ever needed: many are floats or vectors.
        elif (match := _ASSIGNMENT.fullmatch(text)) and match[2] in self._operand_buffers:
            destination = self._loaded(parse_expression(match[1])).address
            if self._shared.isdisjoint(re.findall(r"\w+", match[4])):
                self._registers[self._register(destination)] = self._threads, Computed()
            else:
                self._write(destination, 0, self._loaded(parse_expression(match[4])))

    def _run_block(self, block: Statement) -> None:
        if any(self._matters(statement.text) for statement in block.walk()):
            self._enter(block)
        elif assigned := self._variables.assigned_by(block):
            everyone = self._threads
            try:
                self._enter(block)
            except SourceError as error:
                self._threads = everyone
                for name in assigned:
                    self._variables.forget(name, error)

    def _enter(self, block: Statement) -> None:
        if match := _FOR.fullmatch(block.text):
            start, stop = (self._constant(parse_expression(match[i]), "a loop bound") for i in (2, 3))
            if (stop - start) * len(block.walk()) > _MOST_STATEMENTS:
                raise SourceError(
                    f"a loop of {stop - start:,} turns is too long to follow; use smaller sizes"
                )
            for index in range(start, stop):
                self._names[match[1]] = index
                self.run(block.body)
        elif match := _IF.fullmatch(block.text):
            everyone, taken = self._threads, self._integers(match[1]) != 0
            for self._threads, branch in ((everyone[taken], block.body), (everyone[~taken], block.otherwise)):
                if len(self._threads):
                    self.run(branch)
            self._threads = everyone
        elif block.text == "while (1) {" and block.body and (match := _BREAK.fullmatch(block.body[0].text)):
            for _ in range(_MOST_TURNS):
                if self._constant(parse_expression(match[1]), "the end of a loop"):
                    return
                self.run(block.body[1:])
            raise SourceError("this loop does not end")
        elif block.text == "{":
            self.run(block.body)
        else:
            raise SourceError("cannot follow this kind of block")

    def _matters(self, text: str) -> bool:
        assignment = _ASSIGNMENT.fullmatch(text)
        writes_operand = assignment is not None and assignment[2] in self._operand_buffers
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

    def _value(self, expression: Expression) -> Value:
        return evaluate(expression, self._look_up)

    def _look_up(self, name: str) -> Value:
        if name == "threadIdx.x":
            return self._threads
        if name in self._variables:
            return self._variables.read(name, self._threads)
        if name not in self._names:
            raise SourceError(f"the value of {name} is unknown; give it as values={{{name!r}: ...}}")
        value = self._names[name]
        return self._value(parse_expression(value)) if isinstance(value, str) else value

    def _integers(self, text: str) -> Integers:
        return self._per_thread(self._value(parse_expression(text)))

    def _per_thread(self, value: Value) -> Integers:
        return np.broadcast_to(integers(value), self._threads.shape)

    def _constant(self, expression: Expression, what: str) -> int:
        return constant(self._value(expression), what)

    def _pointer(self, expression: Expression) -> Pointer:
        if not isinstance(value := self._value(expression), Pointer):
            raise SourceError("expected a pointer")
        return value

    def _loaded(self, expression: Expression) -> Loaded | Widened:
        if not isinstance(value := self._value(expression), Loaded | Widened):
            raise SourceError("expected a word that is read from a buffer")
        return value


def _items(name: str, values: Any) -> Callable[[int], int]:
    def item(index: int) -> int:
        if not 0 <= index < len(values):
            raise SourceError(f"{name} has no item {index}")
        return int(values[index])

    return item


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
