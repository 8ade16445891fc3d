"""Adds up the sums of a tile whose K was cut among several blocks, always in the order of K."""

from typing import Any

import tilelang.language as T

from ..accumulator import Accumulator
from ..bits import variable
from ..instructions import load_cluster, store_shared
from ..jobs import Job, Jobs, wait_for_inputs
from ..sums import Sums
from ..team import Team, call_in
from .program import Program

_PART_TOKENS, _QUAD = 8, 4
"""A block of stream-K's second kernel adds up 8 rows of a tile, and each of its threads 4 channels."""


@T.macro
def add_pieces(program: Program, jobs: Jobs) -> None:
    """Emits stream-K's second kernel. No block ever waits for another.

    An author's `finish` needs the whole tile in one block. The library's own takes a few rows.
    """
    work, tile = program.work, program.tile
    parts = work.tokens // _PART_TOKENS if program.is_plain else 1
    team = Team(_PART_TOKENS * work.channels // _QUAD if program.is_plain else tile.threads)
    with T.Kernel(T.max(jobs.most_cut_tiles * parts, 1), threads=team.threads) as block:
        wait_for_inputs(program.dependent_launch)
        jobs.start(block)
        if block // parts < jobs.cut_tiles:
            job, first_slot, end_slot = jobs.cut_tile(block // parts)
            if program.is_plain:
                top = block % parts * _PART_TOKENS
                total = _add_rows(program, job, top, team, first_slot, end_slot)
                call_in(
                    program.role(team), program.finish, job._replace(token=variable(job.token + top)), total
                )
            else:
                call_in(
                    program.role(team),
                    program.finish,
                    job,
                    _add_tile(program, job, team, first_slot, end_slot),
                )


@T.macro
def _add_rows(program: Program, job: Job, top: Any, team: Team, first_slot: Any, end_slot: Any) -> Sums:
    tokens, quads = program.work.tokens, program.work.channels // _QUAD
    first = (team.thread // quads, team.thread % quads * _QUAD)
    piece, total = T.alloc_local((_QUAD,), "float32"), T.alloc_local((_QUAD,), "float32")
    T.clear(total)
    if job.token + top + first[0] < job.end_row:
        for slot in T.serial(first_slot, end_slot):
            for i in T.vectorized(_QUAD):
                piece[i] = program.partials[slot * tokens + top + first[0], first[1] + i]
            for i in T.unroll(_QUAD):
                total[i] += piece[i]
    return _in_one_row(total, first, (_PART_TOKENS, program.work.channels), team)


def _in_one_row(values: Any, first: tuple[Any, Any], tile: tuple[int, int], team: Team) -> Sums:
    return Sums(values, (1, _QUAD), lambda _, j: j, first, lambda _, j: (0, j), 2, tile, team)


@T.macro
def _add_tile(program: Program, job: Job, team: Team, first_slot: Any, end_slot: Any) -> Accumulator:
    acc = Accumulator(program.tile)
    acc.clear()
    sums = Sums.of_accumulator(program.tile, acc.values, team, program.swapped)
    for slot in T.serial(first_slot, end_slot):
        for i in T.unroll(sums.shape[0]):
            row = sums.first[0] + sums.offset(i, 0)[0]
            if job.token + row < job.end_row:
                for j in T.unroll(sums.shape[1]):
                    place = slot * program.work.tokens + row, sums.first[1] + sums.offset(i, j)[1]
                    acc.values[sums.register(i, j)] += program.partials[place]
    acc.settle()
    return acc


@T.macro
def add_in_cluster(accumulators: tuple[Accumulator, ...], team: Team, rank: Any, ranks: int) -> None:
    """Leaves the cluster's sums in its first block. End the kernel with `T.cluster_wait`."""
    quads = accumulators[0].tile.accumulators // _QUAD
    scratch = T.alloc_shared((len(accumulators) * quads * team.threads * _QUAD,), "float32")
    offset = _offset_in_scratch(team)
    if rank > 0:
        for n, acc in tuple(enumerate(accumulators)):
            for quad in T.unroll(quads):
                store_shared(scratch, offset(n * quads + quad), acc.values[_QUAD * quad])
    T.cluster_sync()
    if rank == 0:
        for source in T.serial(1, ranks):
            for n, acc in tuple(enumerate(accumulators)):
                part = T.alloc_local((quads * _QUAD,), "float32")
                for quad in T.unroll(quads):
                    load_cluster(scratch, offset(n * quads + quad), source, part[_QUAD * quad])
                for i in T.unroll(quads * _QUAD):
                    acc.values[i] += part[i]
    # No block may exit while another still reads its shared memory.
    T.cluster_arrive()


def _offset_in_scratch(team: Team) -> Any:
    return lambda quad: (quad * team.threads + team.thread) * 4 * _QUAD
