"""Adds up the sums of a block's warps, and then those of a cluster's blocks, always in the same order."""

from functools import partial
from operator import add
from typing import Any

import tilelang.language as T

from ....backends.decoding.configs import SmallMConfig
from ....integers import ceil_div
from ....layouts.strips import STRIP_ROWS
from ....macros.bits import WARP_LANES
from ....macros.instructions import load_cluster_float
from ....macros.jobs import Job
from ....macros.output import OutputParameters
from ....specs.epilogue import ROW_PADDING

_FINISHING_THREADS = 64


@T.macro
def finish(tile: SmallMConfig, acc: Any, unit: float, job: Job, rank: Any, output: OutputParameters) -> None:
    """The block of rank 0 stores the tile. `unit` multiplies every sum."""
    sums = T.alloc_shared((tile.warps * tile.tokens, tile.channels + ROW_PADDING), "float32")
    batches, thread = ceil_div(tile.tokens * tile.channels, tile.threads), T.get_thread_binding()
    total = T.alloc_local((batches,), "float32")
    _spread(tile, acc, sums)
    T.sync_threads()
    for batch in T.unroll(batches):
        token, channel, is_inside = _place(tile, batch, job, output)
        if is_inside:
            total[batch] = sums[token, channel]
            for other in T.unroll(1, tile.warps):
                total[batch] += sums[other * tile.tokens + token, channel]
            if tile.split_k > 1:
                sums[token, channel] = total[batch]
    if tile.split_k > 1:
        T.cluster_sync()
        for batch in T.unroll(batches):
            token, channel, is_inside = _place(tile, batch, job, output)
            if is_inside and rank == 0:
                for other in T.unroll(1, tile.split_k):
                    total[batch] += load_cluster_float(sums[token, channel], other)
        # No block may exit while another still reads its shared memory.
        T.cluster_arrive()
    if tile.split_k == 1 or rank == 0:
        _store(tile, total, unit, sums, job, output, thread)
    if tile.split_k > 1:
        T.cluster_wait()


def _place(tile: SmallMConfig, batch: Any, job: Job, output: OutputParameters) -> tuple[Any, Any, Any]:
    """Gives the token and channel of one of a thread's sums, and tells whether they exist."""
    index = batch * tile.threads + T.get_thread_binding()
    token, channel = index // tile.channels, index % tile.channels
    is_inside = T.And(job.token + token < job.end_row, job.channel + channel < output.channels)
    return token, channel, T.And(token < tile.tokens, is_inside)


@T.macro
def _spread(tile: SmallMConfig, acc: Any, sums: Any) -> None:
    """Writes each warp's sums to its own rows of the shared `sums`."""
    thread = T.get_thread_binding()
    for strip in T.unroll(tile.strips):
        for token in T.unroll(2 * tile.groups):
            for row in T.unroll(2):
                line = thread // WARP_LANES * tile.tokens + 8 * (token // 2) + 2 * (thread % 4) + token % 2
                column = STRIP_ROWS * strip + thread % WARP_LANES // 4 * 2 + row
                sums[line, column] = acc[strip, token // 2, 2 * row + token % 2]


@T.macro
def _store(
    tile: SmallMConfig, total: Any, unit: float, sums: Any, job: Job, output: OutputParameters, thread: Any
) -> None:
    for batch in T.unroll(total.shape[0]):
        token, channel, is_inside = _place(tile, batch, job, output)
        if is_inside:
            value = output.scaled_inside(total[batch] * unit, job.token + token, job.channel + channel)
            if output.staging is None:
                output.out[T.int64(job.token + token), job.channel + channel] = value
            else:
                sums[token, channel] = value
    if output.staging is not None:
        T.sync_threads()
        if thread < _FINISHING_THREADS:
            rows = (tile.tokens, tile.tokens, partial(add, job.token))
            output.staging.finish(sums, 0, output.staging.begin(sums, *rows, job, thread, _FINISHING_THREADS))
