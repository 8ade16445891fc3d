"""From wgmma's accumulators to a `Finish`. Each warpgroup stages its own, a few tokens at a time."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tilelang.language as T

from ...layouts.strips import STRIP_ROWS
from ...macros.bits import variable
from ...macros.instructions import barrier_sync, store_shared_pair
from ..epilogue import Epilogue
from ..finish import ROW_PADDING, Finish
from ..grid import Place
from .consumer import FIRST_FREE_BARRIER
from .tile import WARPGROUP, WgmmaTile


@dataclass(frozen=True)
class StagedOutput:
    tile: WgmmaTile
    epilogue: Epilogue
    finish: Finish
    a_scale: Any

    @T.inline
    def store(self, sums: Any, at: Place, operands: Any, first_quad: Any = 0, stride: int = 1) -> None:
        """Quad q of `sums`, which it overwrites, is quad `first_quad + q * stride` of the tile."""
        tile, thread = self.tile, T.get_thread_binding() % WARPGROUP
        warpgroup, width = T.get_thread_binding() // WARPGROUP, tile.channels // tile.consumers
        quads, each = int(sums.shape[1]), tile.staged_tokens // 8
        staged = T.alloc_shared((tile.consumers * tile.staged_tokens, width + ROW_PADDING), "float32")
        own, first = at._replace(column=at.column + warpgroup * width), warpgroup * tile.staged_tokens
        tile_quads = T.ceildiv(T.min(at.end_row - at.token, tile.tokens), 8)
        needed = variable(T.ceildiv(tile_quads - first_quad, stride))
        self._apply_epilogue(sums, at, operands, at.token + 8 * first_quad, stride)
        # The loop is not unrolled, so that there is one copy of the finish.
        for chunk in T.unroll(-(-quads // each), unroll_factor=1):
            if chunk * each < needed:
                barrier_sync(FIRST_FREE_BARRIER + warpgroup, WARPGROUP)
                for start in tuple(range(0, quads, each)):
                    if chunk == start // each:
                        for quad in tuple(range(min(each, quads - start))):
                            self._stage(sums, start + quad, staged, first + 8 * quad)
                barrier_sync(FIRST_FREE_BARRIER + warpgroup, WARPGROUP)
                row_of = partial(_row, at.token + 8 * (first_quad + chunk * each * stride), stride)
                rows = 8 * T.min(each, needed - chunk * each)
                self.finish.store(staged, first, rows, row_of, own, thread, WARPGROUP)

    @T.inline
    def _apply_epilogue(self, sums: Any, at: Place, operands: Any, token: Any, stride: int) -> None:
        epilogue = replace(self.epilogue, w_scale="per_row")
        for quad in T.unroll(sums.shape[1]):
            for fragment in T.unroll(self.tile.fragments):
                for i in (0, 1, 2, 3):
                    line = 8 * quad + T.get_thread_binding() % 4 * 2 + i % 2
                    place = T.min(_row(token, stride, line), at.end_row - 1), 2 * fragment + i // 2
                    sums[fragment, quad, i] = epilogue.apply(
                        sums[fragment, quad, i], *place, self.a_scale, *operands
                    )

    @T.inline
    def _stage(self, sums: Any, quad: int, staged: Any, line: Any) -> None:
        thread = T.get_thread_binding() % WARPGROUP
        for fragment in tuple(range(self.tile.fragments)):
            column = (thread // 32 * self.tile.fragments + fragment) * STRIP_ROWS + thread % 32 // 4 * 2
            for i in (0, 1):
                pair = sums[fragment, quad, i], sums[fragment, quad, 2 + i]
                store_shared_pair(staged[line + thread % 4 * 2 + i, column], *pair)


def _row(token: Any, stride: int, line: Any) -> Any:
    return token + line // 8 * 8 * stride + line % 8
