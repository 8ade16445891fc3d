"""Issues one instruction at a time, on registers that each lane fills by asking the atom."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T
from tvm.tirx import IntImm

from ..atoms import Atom, AtomOperand
from ..atoms.amd import is_amd
from ..atoms.operand import MATRIX_ROW_BYTES, MATRIX_ROWS
from ..layouts import Index
from . import assembly
from .assembly import Registers, ScaleWord
from .bits import WORD_BITS, bits_of, read_code
from .buffers import alloc_words, check_matrix, named

Selectors = tuple[Index, Index]
"""The selectors are a byte id and a thread id."""


class WarpMma:
    """Runs one atom at a time in a warp, on registers that you fill. The atom may be plain or scaled.

    Make it outside the kernel. Inside `T.Kernel`, all lanes of a warp call its methods together.
    """

    def __init__(self, atom: Atom) -> None:
        if not isinstance(atom, Atom):
            raise TypeError(f"WarpMma takes an Atom, such as find_atom returns, not {atom!r}")
        assembly.check_is_for_a_warp(atom)
        self.atom = atom
        self._accumulators: list[Any] = []

    def lane(self) -> Any:
        """Gives this thread's place in its warp."""
        threads, *others = T.get_thread_extents()
        if threads % self.atom.lanes:
            raise ValueError(
                f"this atom needs whole warps: make T.Kernel's threads a multiple of {self.atom.lanes}, "
                f"not {(threads, *others) if max(others) > 1 else threads}"
            )
        return T.get_thread_binding() % self.atom.lanes

    def alloc_a(self) -> "LaneOperand":
        """Allocates a lane's registers of A, which start as zeros."""
        return LaneOperand("a", self.atom.a, self.lane(), not is_amd(self.atom))

    def alloc_b(self) -> "LaneOperand":
        """Allocates a lane's registers of B, which start as zeros."""
        return LaneOperand("b", self.atom.b, self.lane(), not is_amd(self.atom))

    def alloc_accumulator(self) -> Any:
        """Allocates a local buffer of zeros. Its item `n` is the sum at `atom.c.position(lane, n)`."""
        c = named("c_local", T.alloc_local((self.atom.c.elements,), self.atom.accumulator))
        with assembly.declare_mma(self.atom):
            T.evaluate(T.clear(c))
        self._accumulators.append(c)
        return c

    def __call__(
        self,
        a: "LaneOperand",
        b: "LaneOperand",
        c: Any,
        a_selectors: Selectors | None = None,
        b_selectors: Selectors | None = None,
    ) -> None:
        """Computes `c += a @ b.T`.

        A scaled operand's selectors say which of its loaded scales apply. They are a byte id and a thread id,
        as `atom.a.selectors` gives them, and (0, 0) if left out.
        """
        for name, given, operand in (("a", a, self.atom.a), ("b", b, self.atom.b)):
            if not isinstance(given, LaneOperand) or given.operand != operand:
                raise TypeError(f"operand {name} must come from this mma.alloc_{name}()")
        if not any(own.same_as(c) for own in self._accumulators):
            raise TypeError("the accumulator must come from this mma.alloc_accumulator()")
        scales = []
        for side, selectors in ((a, a_selectors), (b, b_selectors)):
            if side.operand.scaling:
                scales.append(side._select(*selectors or (0, 0)))
            elif selectors:
                raise ValueError(
                    f"{side.name} of {self.atom} has no scales to select; leave its selectors out"
                )
        assembly.emit_mma(self.atom, Registers(a.registers), Registers(b.registers), Registers(c), scales)

    def store(self, c: Any, out: Any, row: Index = 0, col: Index = 0) -> None:
        """Writes the sums to a matrix of any dtype, from [row, col] on."""
        check_matrix(out)
        for n in range(self.atom.c.elements):
            down, across = self.atom.c.position(self.lane(), n)
            T.buffer_store(out, T.cast(c[n], out.dtype), [row + down, col + across])


class LaneOperand:
    """Holds a lane's share of A or of B: its uint32 `registers`, and for a scaled atom a word of scales.

    `operand[n] = value` sets the lane's nth element.
    """

    def __init__(self, name: str, operand: AtomOperand, lane: Any, has_ldmatrix: bool = True) -> None:
        self.name, self.operand, self._lane, self._has_ldmatrix = name, operand, lane, has_ldmatrix
        self.registers = alloc_words(f"{name}_local", operand.registers)
        with assembly.declare_ldmatrix(operand):
            T.evaluate(T.clear(self.registers))
        if operand.scaling:
            self._scale_word = alloc_words(f"sf{name}_local", 1)
            T.evaluate(T.clear(self._scale_word))
        self._has_scales = False

    def __setitem__(self, n: Index, value: Any) -> None:
        """Sets the element at `position(lane, n)` to a value of the operand's dtype, or an unpacked code."""
        type = self.operand.type
        _check_choice("an element's number", n, range(self.operand.elements))
        bits = bits_of(T.cast(value, type.dtype))
        if type.bits < 8:
            bits = (bits & T.uint32((1 << type.bits) - 1)) << type.shift
        _insert(self.registers, n, type.slot_bits, bits)

    def set_scale(self, byte: Index, code: Any) -> None:
        """Sets one byte of the scale word to the code of the scale at `scales.position(lane, byte)`."""
        _check_choice("a scale's byte", byte, range(self.operand.scales.elements))
        _insert(self._scale_word, byte, 8, bits_of(T.cast(code, "uint8")))
        self._has_scales = True

    def gather(self, element: Callable[[Index, Index], Any]) -> None:
        """Sets each element to `element(row, k)`, for any order in memory, mask or arithmetic."""
        for n in range(self.operand.elements):
            self[n] = element(*self.operand.position(self._lane, n))

    def gather_scales(self, scale: Callable[[Index, Index], Any]) -> None:
        """Sets each byte of the scale word to `scale(row, block)`, over all of `operand.scales.shape`."""
        for byte in range(self.operand.scales.elements):
            self.set_scale(byte, scale(*self.operand.scales.position(self._lane, byte)))

    def read(self, source: Any, row: Index, k: Index) -> Any:
        """Gives element [row, k] of a matrix of the operand's dtype, whose codes may be packed."""
        check_matrix(source, self.operand.type.dtype)
        bits = self.operand.type.bits
        if bits >= 8:
            return source[row, k]
        return T.cast(read_code(source, row, k, bits), "uint8")

    def load(self, source: Any, row: Index = 0, k: Index = 0) -> None:
        """Loads the operand from element [row, k] of a matrix on, which lies in global or shared memory."""
        self.gather(lambda down, along: self.read(source, row + down, k + along))

    def load_scales(self, source: Any, row: Index = 0, block: Index = 0) -> None:
        """Loads the scale word from [row, block] of a matrix of bytes on. Past an edge it reads the edge."""
        check_matrix(source, "uint8")
        rows, blocks = source.shape
        self.gather_scales(lambda i, j: source[T.min(row + i, rows - 1), T.min(block + j, blocks - 1)])

    def load_matrix(self, shared: Any, row: Index = 0, k: Index = 0, transposed: bool = False) -> None:
        """Loads by ldmatrix from element [row, k] of a matrix in shared memory.

        Its columns lie at `operand.matrix_column`. A `transposed` matrix is [K, rows], of 16-bit elements.
        """
        operand = self.operand
        self._check_ldmatrix(shared, row if transposed else k, transposed)
        reader, register = operand.matrix_reader(self._lane)
        first = register % operand.registers * operand.elements_per_register
        if transposed:
            down, along = operand.position(0, first)
            address = shared[k + along + self._lane % MATRIX_ROWS, row + down]
        else:
            down, along = operand.position(reader, first)
            address = shared[row + down, operand.matrix_column(operand.columns(k + along))]
        if not operand.is_widened:
            assembly.emit_ldmatrix(address, self.registers[0], operand.registers, transposed)
            return
        assembly.emit_widening_ldmatrix(operand, address, self.registers[0])
        for index in range(operand.registers if operand.type.shift else 0):
            T.buffer_store(self.registers, self.registers[index] << operand.type.shift, [index])

    def _check_ldmatrix(self, shared: Any, start: Index, transposed: bool) -> None:
        type = self.operand.type
        if not self._has_ldmatrix:
            raise ValueError("AMD's GPUs have no ldmatrix; use `load`")
        check_matrix(shared, type.dtype)
        if not shared.scope().startswith("shared"):
            raise TypeError(
                f"ldmatrix reads shared memory, and {shared.name} is {shared.scope()}; use `load`"
            )
        if transposed and type.bits != 16:
            raise ValueError(f"ldmatrix transposes only 16-bit elements, not {type.name}; use `gather`")
        run, row_bytes = MATRIX_ROW_BYTES * 8 // type.slot_bits, int(shared.shape[1]) * shared.dtype.bits // 8
        if row_bytes % MATRIX_ROW_BYTES or (isinstance(start, int | IntImm) and int(start) % run):
            raise ValueError(
                f"ldmatrix needs rows of a multiple of {MATRIX_ROW_BYTES} bytes and a start in them at a "
                f"multiple of {run} elements, not {row_bytes} bytes and element {start}; pad, or use `load`"
            )

    def _select(self, byte_id: Index, thread_id: Index) -> ScaleWord:
        if not self._has_scales:
            raise ValueError(f"operand {self.name} is multiplied before its `load_scales` or `set_scale`")
        _check_choice(f"{self.name}'s byte id", byte_id, self.operand.byte_ids)
        _check_choice(f"{self.name}'s thread id", thread_id, self.operand.thread_ids)
        return ScaleWord(self._scale_word[0], byte_id, thread_id)


def _insert(words: Any, slot: Index, slot_bits: int, bits: Any) -> None:
    word, shift = slot * slot_bits // WORD_BITS, T.cast(slot * slot_bits % WORD_BITS, "uint32")
    mask = T.uint32((1 << slot_bits) - 1)
    T.buffer_store(words, words[word] & ~(mask << shift) | bits << shift, [word])
    if WORD_BITS % slot_bits:
        # It may end in the next word.
        word, shift = (slot * slot_bits + slot_bits - 1) // WORD_BITS, WORD_BITS - 1 - shift
        T.buffer_store(words, words[word] & ~(mask >> 1 >> shift) | bits >> 1 >> shift, [word])


def _check_choice(what: str, value: Index, choices: range) -> None:
    if isinstance(value, int | IntImm) and int(value) not in choices:
        raise ValueError(f"{what} must be one of {list(choices)}, not {value}")
