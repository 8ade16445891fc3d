"""Describes the sums that a thread finishes, and applies their epilogue.

Four accumulators are a quad: two adjacent channels x two adjacent tokens. A lane's quads lie 8 tokens apart
within a fragment, and its fragments one strip apart.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tilelang.language as T

from ....backends.decoding.configs import WgmmaConfig
from ....integers import ceil_div
from ....layouts.strips import STRIP_ROWS
from ....macros.bits import WARP_LANES, variable
from ....macros.buffers import named
from ....macros.instructions import barrier_sync, store_shared_pair
from ....macros.jobs import Job
from ....macros.output import OutputParameters, with_scales_and_bias
from ....macros.sums import Sums
from ....macros.team import Team
from ....specs.epilogue import ROW_PADDING
from ....tiling.tile import WARPGROUP_THREADS
from .main_loop import FIRST_FREE_BARRIER


def alloc_staged(tile: WgmmaConfig) -> Any:
    """Gives each warpgroup room for some tokens of its own channels, if the tile stages them so."""
    if not tile.output_in_shared or tile.transposed:
        return None
    shape = tile.consumers * _staged_lines(tile), tile.channels // tile.consumers + ROW_PADDING
    return named("staged", T.alloc_shared(shape, "float32"))


def _staged_lines(tile: WgmmaConfig) -> int:
    return min(tile.staged_tokens, 8 * ceil_div(tile.tokens, 8 * tile.split_k))


@dataclass(frozen=True)
class Factors:
    """Holds what a thread's sums are multiplied by, and what is added to them."""

    token_scales: Any
    """These are spread over the lanes of a warp."""
    scales: Any
    biases: Any


@dataclass(frozen=True)
class Share:
    """Stands for a block's share of a tile. If K is split, that is every `split_k`th quad from `rank` on."""

    tile: WgmmaConfig
    job: Job
    rank: Any
    output: OutputParameters
    staged: Any
    width: int
    """Only this many of the tile's tokens are multiplied."""

    @property
    def quads(self) -> int:
        return ceil_div(self.width, 8 * self.tile.split_k)

    def row(self, line: Any, first: Any = 0) -> Any:
        """Gives the output row of the share's token number `first + line`."""
        line = first + line
        return self.job.token + (self.rank + line // 8 * self.tile.split_k) * 8 + line % 8

    def lines(self) -> Any:
        """Counts the tokens in this share's quads, leaving out the quads that have none to store."""
        quads = T.ceildiv(T.min(self.job.end_row - self.job.token, self.width), 8)
        return 8 * T.ceildiv(quads - self.rank, self.tile.split_k)

    def channel(self, fragment: Any) -> Any:
        """Gives the first of the thread's two channels within the tile."""
        thread = T.get_thread_binding()
        strip = thread // WARP_LANES * self.tile.fragments + fragment
        return strip * STRIP_ROWS + thread % WARP_LANES // 4 * 2

    @T.inline
    def load(self, unit: float) -> Factors:
        """Loads the factors before the main loop, which hides the latency. `unit` multiplies every sum."""
        output, epilogue, job = self.output, self.output.epilogue, self.job
        held = ceil_div(8 * self.quads, WARP_LANES) if epilogue.a_scale == "per_row" else 1
        token_scales = T.alloc_local((held,), "float32")
        scales = T.alloc_local((2 * self.tile.fragments,), "float32")
        biases = T.alloc_local((2 * self.tile.fragments,), output.bias.dtype)
        if epilogue.a_scale is not None:
            for i in T.unroll(held):
                row = T.min(self.row(WARP_LANES * i + T.get_thread_binding() % WARP_LANES), job.end_row - 1)
                token_scales[i] = output.a_scale[row if epilogue.a_scale == "per_row" else 0]
        for i in T.unroll(2 * self.tile.fragments):
            column = T.min(job.channel + self.channel(i // 2) + i % 2, output.channels - 1)
            if epilogue.w_scale is not None:
                scales[i] = output.w_scale[column if epilogue.w_scale == "per_row" else 0] * unit
            else:
                scales[i] = unit
            if epilogue.bias is not None:
                biases[i] = output.bias[column]
        if output.staging is not None:
            output.staging.prefetch(job, self.tile.tokens, self.tile.channels, T.get_thread_binding())
        return Factors(token_scales, scales, biases)

    @T.inline
    def store(self, sums: Any, factors: Factors) -> None:
        """Finishes float32 sums of shape [fragments, quads, 4]."""
        epilogue, job = replace(self.output.epilogue, w_scale="per_row"), self.job
        for quad in T.unroll(self.quads):
            for token in (0, 1):
                lane = quad % 4 * 8 + T.get_thread_binding() % 4 * 2 + token
                if epilogue.a_scale == "per_row":
                    token_scale = [variable(T.shfl_sync(factors.token_scales[quad // 4], lane))]
                else:
                    token_scale = factors.token_scales
                for i in T.unroll(2 * self.tile.fragments):
                    total = sums[i // 2, quad, i % 2 * 2 + token]
                    sums[i // 2, quad, i % 2 * 2 + token] = with_scales_and_bias(
                        epilogue, total, 0, i, token_scale, factors.scales, factors.biases
                    )
        if self.tile.output_in_shared:
            self._store_staged(sums, self.output.staging)
        else:
            self.output.store_from_registers(self._placed(sums), job)

    def _placed(self, sums: Any) -> Sums:
        tile = self.tile
        return Sums(
            sums,
            shape=(2 * self.quads, 2 * tile.fragments),
            register=lambda i, j: (j // 2, i // 2, j % 2 * 2 + i % 2),
            first=(8 * self.rank + T.get_thread_binding() % 4 * 2, self.channel(0)),
            offset=lambda i, j: (i // 2 * 8 * tile.split_k + i % 2, j // 2 * STRIP_ROWS + j % 2),
            run=2,
            tile=(self.width, tile.channels),
            team=Team(tile.consumer_threads),
        )

    @T.inline
    def _store_staged(self, sums: Any, staging: Any) -> None:
        """Each warpgroup stages its own channels, so it waits for no other, some tokens at a time."""
        tile, threads = self.tile, WARPGROUP_THREADS
        thread, warpgroup = T.get_thread_binding() % threads, T.get_thread_binding() // threads
        staged, width, each = self.staged, tile.channels // tile.consumers, _staged_lines(tile)
        own, lines = self.job._replace(column=self.job.column + warpgroup * width), variable(self.lines())
        # The loop is not unrolled, so that there is one copy of the finish.
        for chunk in T.unroll(ceil_div(8 * self.quads, each), unroll_factor=1):
            if chunk * each < lines:
                row_of = partial(self.row, first=chunk * each)
                pieces = staging.begin(staged, each, lines - chunk * each, row_of, own, thread, threads)
                barrier_sync(FIRST_FREE_BARRIER + warpgroup, threads)
                for first in tuple(range(0, self.quads, each // 8)):
                    if chunk * each == 8 * first:
                        for quad in T.unroll(min(each // 8, self.quads - first)):
                            for fragment in T.unroll(tile.fragments):
                                for token in (0, 1):
                                    line = warpgroup * each + 8 * quad + thread % 4 * 2 + token
                                    pair = [sums[fragment, first + quad, token + j] for j in (0, 2)]
                                    store_shared_pair(staged[line, self.channel(fragment) % width], *pair)
                barrier_sync(FIRST_FREE_BARRIER + warpgroup, threads)
                staging.finish(staged, warpgroup * each, pieces)
