"""Emits one pass of a `WaveTile`'s main loop, from shared memory to the accumulator."""

import math
from typing import Any

import tilelang.language as T

from ...atoms.amd import is_amd
from ...atoms.operand import MOST_MATRICES, REGISTER_BYTES
from ...layouts import Index
from ...tiling.waves import Batch, WaveTile
from .. import assembly
from ..assembly import Registers, ScaleWord
from ..bits import span
from ..buffers import alloc_words, named
from ..held import HeldOperand
from ..passes import Release
from ..source import by_vendor, guarded, importing

_ADD_SCALED = guarded(
    "bs_add_scaled",
    by_vendor("")
    + """__device__ __forceinline__ void bs_add_scaled(void* sums, int index, float partial, float scale) {
  ((float*)sums)[index] = fmaf(partial, scale, ((float*)sums)[index]);
}""",
)


def multiply_waves(tile: WaveTile, a: Any, b: Any, acc: Any, release: Release) -> None:
    lane = T.get_thread_binding() % tile.atom.lanes
    places = [tile.atom.c.position(lane, element) for element in range(tile.atom.c.elements)]
    rows, cols = [row for row, _ in places], [col for _, col in places[: tile.atom.c.vector_width]]
    with importing(_ADD_SCALED):
        a_held = _Held(a, tile.subtile[0], tile.batch_steps, rows)
        b_held = _Held(b, tile.subtile[1], tile.batch_steps, cols)
        partial = (
            named("partial", T.alloc_local((len(places),), "float32")) if tile.has_partial_sums else None
        )
        for batch in tile.batches():
            if tile.subtile != (tile.a.atoms, tile.b.atoms) and is_amd(tile.atom):
                # The compiler would otherwise move later reads up, and undo the split.
                T.evaluate(T.call_extern("handle", "__builtin_amdgcn_sched_barrier", 0))
            a_held.load(batch.rows, batch.steps)
            b_held.load(batch.cols, batch.steps)
            for i, j in batch.atoms:
                _multiply(tile, batch, (a_held, b_held), (i, j), acc, partial)
    if release is not None:
        release()


class _Held:
    """Holds a lane's registers of one operand, for one batch."""

    def __init__(self, shared: Any, atoms: int, steps: int, sum_rows: list[Index]) -> None:
        self._shared, self._tile, self._sum_rows = shared, shared.operand.tile, sum_rows
        self._atoms, self._steps, name = atoms, steps, shared.operand.name
        self._codes = alloc_words(f"{name}_local", atoms * steps * self._tile.atom.registers)
        if self._tile.scales_on == "instruction":
            self._scales = alloc_words(f"sf{name}_local", self._tile.words)
        elif self._tile.scales_on == "sums":
            self._scales = named(f"sf{name}_local", T.alloc_local((atoms * len(sum_rows),), "float32"))

    def load(self, atoms: range, steps: range) -> None:
        """Reads the codes and scales of those atoms and steps from shared memory."""
        tile, shared, thread = self._tile, self._shared, T.get_thread_binding()
        if isinstance(shared, HeldOperand):
            return
        is_by_lanes = is_amd(shared.operand.whole_tile.atom)
        count = 1 if is_by_lanes else math.gcd(len(atoms), MOST_MATRICES // tile.atom.registers)
        for index in atoms:
            for step in steps if index % count == 0 else ():
                if is_by_lanes:
                    self._load_words(index, step)
                else:
                    self._load_matrices(index, step, count)
            for n, row in enumerate(self._sum_rows if tile.scales_on == "sums" else ()):
                scale = shared.scale_of_sums(tile.first_row(thread, index) + row, steps[0] * tile.atom.k)
                T.buffer_store(self._scales, scale, [self._sum_slot(index, n)])
        for step in steps if tile.scales_on == "instruction" else ():
            if step % tile.steps_per_word == 0:
                for word in sorted({tile.selector(index, step)[0] for index in atoms}):
                    T.buffer_store(
                        self._scales, shared.scale_register(tile.scale_offset(thread, step, word)), [word]
                    )

    def _load_matrices(self, index: int, step: int, atoms: int) -> None:
        atom, shared = self._tile.atom, self._shared
        row, byte = self._tile.matrix_position(T.get_thread_binding(), step, index, atoms)
        place, into = shared.codes[*shared.stage, row, byte // REGISTER_BYTES], self.codes(index, step).first
        assembly.emit_ldmatrix(place, self._codes[into], atoms * atom.registers, atom.transposed)

    def _load_words(self, index: int, step: int) -> None:
        tile, shared, thread = self._tile, self._shared, T.get_thread_binding()
        first = self.codes(index, step).first
        for register in range(0, tile.atom.registers, width := tile.load_registers):
            place = tile.code_position(thread, step, index * tile.atom.registers + register)
            T.buffer_store(self._codes, shared.words_at(*place, width), [span(first + register, width)])

    def codes(self, index: int, step: int) -> Registers:
        if isinstance(self._shared, HeldOperand):
            return Registers(self._shared.codes(step), index * self._tile.atom.registers)
        slot = step % self._steps * self._atoms + index % self._atoms
        return Registers(self._codes, slot * self._tile.atom.registers)

    def scale_words(self, index: int, step: int) -> list[ScaleWord]:
        word, byte = self._tile.selector(index, step)
        return [ScaleWord(self._scales[word], byte, 0)] if self._tile.scales_on == "instruction" else []

    def scale_of_sum(self, index: int, element: Index) -> Any:
        if self._tile.scales_on != "sums":
            return T.float32(1)
        return self._scales[self._sum_slot(index, element % len(self._sum_rows))]

    def _sum_slot(self, index: int, n: Index) -> Index:
        return index % self._atoms * len(self._sum_rows) + n


def _multiply(
    tile: WaveTile, batch: Batch, held: tuple[_Held, _Held], atom: tuple[int, int], acc: Any, partial: Any
) -> None:
    (a, b), (i, j), first = held, atom, tile.grid.first_accumulator(*atom)
    if partial is not None:
        with T.unroll(tile.atom.c.elements) as element:
            T.buffer_store(partial, T.float32(0), [element])
    sums = Registers(acc, first) if partial is None else Registers(partial)
    for step in batch.steps:
        scales = a.scale_words(i, step) + b.scale_words(j, step)
        assembly.emit_mma(tile.atom, a.codes(i, step), b.codes(j, step), sums, scales)
    if partial is not None:
        with T.unroll(tile.atom.c.elements) as element:
            scale = a.scale_of_sum(i, element) * b.scale_of_sum(j, element)
            address = Registers(acc, first).address
            T.evaluate(T.call_extern("handle", "bs_add_scaled", address, element, partial[element], scale))
