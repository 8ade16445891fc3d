"""From wgmma's accumulators to the output matrix.

Four accumulators are a quad: two adjacent channels x two adjacent tokens. A lane's quads lie 8 tokens apart
within a fragment, and its fragments one strip apart.
"""

from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T

from ...layouts.strips import STRIP_ROWS
from ...macros.bits import variable
from ...macros.instructions import load_cluster, store_shared
from ..epilogue import Epilogue
from ..grid import Place
from .consumer import sync_consumers
from .tile import WgmmaTile


@dataclass(frozen=True)
class TileOutput:
    tile: WgmmaTile
    epilogue: Epilogue
    n: int
    unit: float
    """What every sum is multiplied by, beside the epilogue's scales."""
    a_scale: Any
    out: Any

    @T.inline
    def load_operands(self, at: Place, w_scale: Any, bias: Any) -> tuple[Any, Any]:
        """The lane's tensor scales and biases, read early so that the main loop hides the latency."""
        channel = self._channel(at)
        scales = T.alloc_local((2 * self.tile.fragments,), "float32")
        biases = T.alloc_local((2 * self.tile.fragments,), self.epilogue.bias_dtype)
        for i in T.unroll(2 * self.tile.fragments):
            column = T.min(channel + i // 2 * STRIP_ROWS + i % 2, self.n - 1)
            if self.epilogue.w_scale is not None:
                scales[i] = w_scale[column if self.epilogue.w_scale == "per_row" else 0] * self.unit
            else:
                scales[i] = self.unit
            if self.epilogue.bias is not None:
                biases[i] = bias[column]
        return scales, biases

    @T.inline
    def store(self, sums: Any, at: Place, operands: Any, first_quad: Any = 0, stride: int = 1) -> None:
        """Quad q of `sums` is quad `first_quad + q * stride` of the tile."""
        token, channel = T.alloc_var("int32", at.token + 2 * (T.get_thread_binding() % 4)), self._channel(at)
        for quad in T.unroll(sums.shape[1]):
            if first_quad + quad * stride < self.tile.tokens // 8:
                self._store_quads(sums, quad, token + 8 * (first_quad + quad * stride), channel, operands)

    @T.inline
    def reduce(self, acc: Any, scratch: Any, rank: Any) -> Any:
        """Every `split_k`th quad, summed over the cluster in order. End the kernel with `T.cluster_wait`."""
        tile, quads = self.tile, self.tile.tokens // 8
        shares = -(-quads // tile.split_k)
        parts = T.alloc_local((shares, tile.fragments, tile.split_k, 4), "float32")
        total = T.alloc_local((tile.fragments, shares, 4), "float32")
        thread = T.get_thread_binding()
        # Other consumers may still be reading the tokens that `scratch` holds.
        sync_consumers(tile)
        for quad in T.unroll(quads):
            for fragment in T.unroll(tile.fragments):
                store_shared(scratch, self._scratch_offset(quad, fragment, thread), acc[fragment, quad, 0])
        T.cluster_sync()
        for share in T.unroll(shares):
            quad = T.min(share * tile.split_k + rank, quads - 1)
            for fragment in T.unroll(tile.fragments):
                for source in T.unroll(tile.split_k):
                    load_cluster(
                        scratch,
                        self._scratch_offset(quad, fragment, thread),
                        source,
                        parts[share, fragment, source, 0],
                    )
                for i in T.unroll(4):
                    total[fragment, share, i] = parts[share, fragment, 0, i]
                    for source in T.unroll(1, tile.split_k):
                        total[fragment, share, i] += parts[share, fragment, source, i]
        # No block may exit while another still reads its shared memory.
        T.cluster_arrive()
        return total

    def _channel(self, at: Place) -> Any:
        thread = T.get_thread_binding()
        return variable(at.channel + thread // 32 * self.tile.fragments * STRIP_ROWS + thread % 32 // 4 * 2)

    def _scratch_offset(self, quad: Any, fragment: Any, thread: Any) -> Any:
        return ((quad * self.tile.fragments + fragment) * self.tile.consumer_threads + thread) * 16

    @T.inline
    def _store_quads(self, sums: Any, quad: Any, token: Any, channel: Any, operands: Any) -> None:
        """One quad of each fragment."""
        Y, a_scale = self.out, self.a_scale
        pair = T.alloc_local((2,), self.epilogue.out_dtype)
        token_scale = T.alloc_local((1,), "float32")
        staged = replace(self.epilogue, w_scale="per_row")
        for i in T.unroll(2):
            if token + i < Y.shape[0]:
                if self.epilogue.a_scale is not None:
                    token_scale[0] = a_scale[token + i if self.epilogue.a_scale == "per_row" else 0]
                for fragment in T.unroll(self.tile.fragments):
                    for j in T.unroll(2):
                        pair[j] = staged.apply(
                            sums[fragment, quad, 2 * j + i], 0, 2 * fragment + j, token_scale, *operands
                        )
                    self._store_pair(pair, Y, T.int64(token + i), channel + fragment * STRIP_ROWS)

    @T.inline
    def _store_pair(self, pair: Any, Y: Any, row: Any, column: Any) -> None:
        if self.n % 2:
            for j in T.unroll(2):
                if column + j < self.n:
                    Y[row, column + j] = pair[j]
        elif self.n % self.tile.channels == 0 or column < self.n:
            if self.epilogue.out_dtype == "float32":
                T.stg64(Y[row, column], T.reinterpret(pair[0:2], "uint32x2"))
            else:
                T.stg32(Y[row, column], T.reinterpret(pair[0:2], "uint32"))
