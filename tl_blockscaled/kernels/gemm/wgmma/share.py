"""The sums that a thread finishes, and their epilogue.

Four accumulators are a quad: two adjacent channels x two adjacent tokens. A lane's quads lie 8 tokens apart
within a fragment, and its fragments one strip apart.
"""

from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T

from ....integers import ceil_div
from ....layouts.strips import STRIP_ROWS
from ....macros.bits import WARP_LANES, variable
from ...epilogue import Epilogue
from ...grid import Place
from .tile import WgmmaTile


@dataclass(frozen=True)
class Operands:
    token_scales: Any
    """Spread over the lanes of a warp."""
    scales: Any
    biases: Any


@dataclass(frozen=True)
class Share:
    """Where K is split, a block finishes every `split_k`th quad of the tile, from its `rank` on."""

    tile: WgmmaTile
    at: Place
    rank: Any

    @property
    def quads(self) -> int:
        return ceil_div(self.tile.tokens, 8 * self.tile.split_k)

    def row(self, line: Any) -> Any:
        """The output row of the share's nth token."""
        return self.at.token + (self.rank + line // 8 * self.tile.split_k) * 8 + line % 8

    def lines(self) -> Any:
        """The tokens of those quads that have any to store."""
        quads = T.ceildiv(T.min(self.at.end_row - self.at.token, self.tile.tokens), 8)
        return 8 * T.ceildiv(quads - self.rank, self.tile.split_k)

    def channel(self, fragment: Any) -> Any:
        """The first of the thread's two, within the tile."""
        thread = T.get_thread_binding()
        return (
            thread // WARP_LANES * self.tile.fragments + fragment
        ) * STRIP_ROWS + thread % WARP_LANES // 4 * 2

    @T.inline
    def load(
        self, epilogue: Epilogue, unit: float, n: int, a_scale: Any, w_scale: Any, bias: Any
    ) -> Operands:
        """Comes before the main loop, which hides the latency. `unit` multiplies every sum."""
        held = -(-8 * self.quads // WARP_LANES) if epilogue.a_scale == "per_row" else 1
        token_scales = T.alloc_local((held,), "float32")
        scales = T.alloc_local((2 * self.tile.fragments,), "float32")
        biases = T.alloc_local((2 * self.tile.fragments,), epilogue.bias_dtype)
        if epilogue.a_scale is not None:
            for i in T.unroll(held):
                row = T.min(
                    self.row(WARP_LANES * i + T.get_thread_binding() % WARP_LANES), self.at.end_row - 1
                )
                token_scales[i] = a_scale[row if epilogue.a_scale == "per_row" else 0]
        for i in T.unroll(2 * self.tile.fragments):
            column = T.min(self.at.channel + self.channel(i // 2) + i % 2, n - 1)
            if epilogue.w_scale is not None:
                scales[i] = w_scale[column if epilogue.w_scale == "per_row" else 0] * unit
            else:
                scales[i] = unit
            if epilogue.bias is not None:
                biases[i] = bias[column]
        return Operands(token_scales, scales, biases)

    @T.inline
    def apply(self, epilogue: Epilogue, operands: Operands, sums: Any) -> None:
        """In place, to float32 [fragments, quads, 4]."""
        held = replace(epilogue, w_scale="per_row")
        for quad in T.unroll(self.quads):
            for token in (0, 1):
                lane = quad % 4 * 8 + T.get_thread_binding() % 4 * 2 + token
                if epilogue.a_scale == "per_row":
                    token_scale = [variable(T.shfl_sync(operands.token_scales[quad // 4], lane))]
                else:
                    token_scale = operands.token_scales
                for i in T.unroll(2 * self.tile.fragments):
                    total = sums[i // 2, quad, i % 2 * 2 + token]
                    sums[i // 2, quad, i % 2 * 2 + token] = held.apply(
                        total, 0, i, token_scale, operands.scales, operands.biases
                    )
