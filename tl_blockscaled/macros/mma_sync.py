"""Runs `BlockMma` on `mma.sync`. A warp loads a K step of A and B while it multiplies the one before."""

import math
from typing import Any

import tilelang.language as T

from ..atoms.operand import REGISTER_BYTES
from ..layouts import Index
from ..tiling.tile import PREFETCH_DEPTH, Tile
from . import assembly, passes
from .assembly import Registers, ScaleWord
from .buffers import alloc_words
from .held import HeldOperand
from .swizzled import SwizzledOperand


def multiply_warps(tile: Tile, a: Any, b: SwizzledOperand, acc: Any, release: passes.Release) -> None:
    steps, depth, issues = tile.steps, min(PREFETCH_DEPTH, tile.steps), tile.issues()
    operands = a if isinstance(a, HeldOperand) else _RegisterOperand(a, depth), _RegisterOperand(b, depth)

    def multiply(step: int) -> None:
        for issue in (issue for issue in issues if issue.step == step):
            sides = tuple(zip(operands, (issue.a, issue.b), strict=True))
            codes = [Registers(side.codes(step), use.register) for side, use in sides]
            scales = [
                ScaleWord(side.words(step)[use.word], use.byte_id, use.thread_id) for side, use in sides
            ]
            assembly.emit_mma(tile.atom, codes[0], codes[1], Registers(acc, issue.accumulator), scales)

    with passes.reading(release):
        for step in range(steps):
            if step >= depth:
                multiply(step - depth)
            for registers in operands:
                registers.load(step)
        # The fence that ends the reading waits for its loads, and these MMAs fill that time.
        for step in range(steps - depth, steps - 1):
            multiply(step)
    multiply(steps - 1)


class _RegisterOperand:
    """Holds a lane's codes and scale words for the `depth` K steps that are in registers at once."""

    def __init__(self, shared: SwizzledOperand, depth: int) -> None:
        name, tile = shared.operand.name, shared.operand.tile
        self._shared, self._stage, self._tile = shared, shared.stage, tile
        word_depth = min(depth, tile.k // tile.atom.k // tile.steps_per_word)
        self._codes = [alloc_words(f"{name}_local{slot}", tile.registers) for slot in range(depth)]
        self._words = [alloc_words(f"sf{name}_local{slot}", tile.words) for slot in range(word_depth)]

    def codes(self, step: int) -> Any:
        return self._codes[step % len(self._codes)]

    def words(self, step: int) -> Any:
        return self._words[step // self._tile.steps_per_word % len(self._words)]

    def load(self, step: int) -> None:
        thread = T.get_thread_binding()
        if self._tile.atom.is_widened:
            self._load_widened(thread, step)
        else:
            self._load_matrices(thread, step)
        if step % self._tile.steps_per_word == 0:
            self._load_words(thread, step)

    def _load_matrices(self, thread: Index, step: int) -> None:
        tile, first_stage = self._tile, [0] * len(self._stage)
        # Added last, the stage leaves the rest of each address for nvcc to hoist out of the main loop.
        skip = self._stage[0] * math.prod(tile.codes_shape) if self._stage else None
        for register in range(0, tile.registers, tile.load_registers):
            row = self._shared.codes[*first_stage, *tile.load_position(thread, step, register)]
            assembly.emit_ldmatrix(row, self.codes(step)[register], tile.load_registers, skip=skip)

    def _load_widened(self, thread: Index, step: int) -> None:
        """Widens in registers. ldmatrix would need rows padded by TMA, and so K in multiples of 128."""
        size = self._tile.register_bytes
        for register in range(self._tile.registers):
            row, first = self._tile.code_position(thread, step, register)
            # Codes that do not divide a word may end in the next.
            ends = (first, first + size - 1) if REGISTER_BYTES % size else (first,)
            starts = (byte // REGISTER_BYTES * REGISTER_BYTES for byte in ends)
            places = (self._shared.codes[*self._stage, row, start] for start in starts)
            words = [T.access_ptr(place, "r", REGISTER_BYTES) for place in places]
            value = assembly.widen(self._tile.atom, words, first % REGISTER_BYTES)
            T.buffer_store(self.codes(step), value, [register])

    def _load_words(self, thread: Index, step: int) -> None:
        for word in range(self._tile.words):
            T.buffer_store(self.words(step), self._shared.lane_scale_word(thread, step, word), [word])
