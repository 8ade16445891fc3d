"""From the accumulators of a persistent tile to the output, straight or by way of partial sums."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ...macros.bits import variable
from ..epilogue import Epilogue
from ..raster import place
from .tile import PersistentTile, Work

QUAD = 4
"""The accumulators of one atom: two rows by two adjacent columns."""


@dataclass(frozen=True)
class Output:
    """`thread` counts within a team, and `blocks` are a tile's numbers among tokens and among channels."""

    tile: PersistentTile
    epilogue: Epilogue
    a_scale: Any
    w_scale: Any
    bias: Any
    out: Any

    def store(self, acc: Any, thread: Any, blocks: tuple[Any, Any]) -> None:
        self._finish(acc, *self._place(thread, 0, blocks))

    @T.inline
    def store_piece(self, acc: Any, thread: Any, partials: Any, slot: Any) -> None:
        """In the order of the registers, so that both kernels move whole lines."""
        for quad in T.unroll(self.tile.accumulators // QUAD):
            for i in T.vectorized(QUAD):
                partials[slot, (quad * self.tile.threads + thread) * QUAD + i] = acc[QUAD * quad + i]

    @T.inline
    def add_pieces(self, work: Work, partials: Any, cut_tile: Any, quad: Any, thread: Any) -> None:
        """Adds in the order of K, whichever block was done first."""
        piece, total = T.alloc_local((QUAD,), "float32"), T.alloc_local((QUAD,), "float32")
        first = variable(T.truncdiv(cut_tile * work.steps, work.share))
        last = variable(T.truncdiv((cut_tile + 1) * work.steps - 1, work.share))
        T.clear(total)
        for block in T.serial(first, last + 1):
            for i in T.vectorized(QUAD):
                piece[i] = partials[block + cut_tile, (quad * self.tile.threads + thread) * QUAD + i]
            for i in T.unroll(QUAD):
                total[i] += piece[i]
        index = variable(work.whole_tiles + cut_tile)
        blocks = place(index, work.token_tiles, work.channel_tiles, self.tile.tokens)
        self._finish(total, *self._place(thread, QUAD * quad, blocks))

    def _position(self, thread: Any, register: Any) -> tuple[Any, Any]:
        return self.tile.in_order(*self.tile.accumulator_position(thread, register))

    def _place(self, thread: Any, register: Any, blocks: tuple[Any, Any]) -> tuple[Any, Any]:
        down, across = self._position(thread, register)
        token, channel = blocks[0] * self.tile.tokens + down, blocks[1] * self.tile.channels + across
        return variable(token), variable(channel)

    @T.inline
    def _finish(self, sums: Any, token: Any, channel: Any) -> None:
        """`sums` are a thread's accumulators, or a quad of them, and the first is [token, channel]."""
        (m, n), count = self.out.shape, int(sums.shape[0])
        has_tail = int(n) % self.tile.channels != 0
        # No load moves above a store, so all come first. Clamped, they are shared along a row or column.
        for i in T.unroll(count):
            down, across = self._position(0, i)
            col = T.min(channel + across, n - 1) if has_tail else channel + across
            sums[i] = self.epilogue.apply(
                sums[i], T.min(token + down, m - 1), col, self.a_scale, self.w_scale, self.bias
            )
        width = 1 if self.tile.swapped or int(n) % 2 else 2
        values = T.alloc_local((width,), self.epilogue.out_dtype)
        for run in T.unroll(count // width):
            down, across = self._position(0, run * width)
            for i in T.unroll(width):
                values[i] = sums[run * width + i]
            if token + down < m and (not has_tail or channel + across < n):
                self._store(values, T.int64(token + down), channel + across)

    @T.inline
    def _store(self, values: Any, row: Any, col: Any) -> None:
        if int(values.shape[0]) == 1:
            self.out[row, col] = values[0]
        elif self.epilogue.out_dtype == "float32":
            T.stg64(self.out[row, col], T.reinterpret(values[0:2], "uint32x2"))
        else:
            T.stg32(self.out[row, col], T.reinterpret(values[0:2], "uint32"))
