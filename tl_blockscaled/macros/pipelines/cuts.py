"""Adds up the sums of a tile whose K was cut among several blocks, always in the order of K."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ..accumulator import Accumulator
from ..bits import WARP_LANES, variable
from ..instructions import arrive_in_cluster, load_cluster, store_shared, wait_for_inputs, wait_in_cluster
from ..jobs import Job, Jobs
from ..sums import Sums
from ..team import Team, call_in
from .program import Program

_PART_TOKENS, _QUAD = 8, 4
"""A block of stream-K's second kernel adds up 8 rows of a tile, and each of its threads 4 channels."""


@T.macro
def add_pieces(program: Program, jobs: Jobs) -> None:
    """Emits stream-K's second kernel, which adds up the pieces of each cut tile and finishes it.

    An author's `finish` needs the whole tile in one block. The library's own takes a few rows in each.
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
                part = job._replace(token=variable(job.token + top))
                call_in(program.role(team), program.finish, part, total)
            else:
                acc = _add_tile(program, job, team, first_slot, end_slot)
                call_in(program.role(team), program.finish, job, acc)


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


@dataclass(frozen=True)
class Exchange:
    """Takes a cluster's sums to its first block, tile after tile.

    The cluster's own barrier would also wait for the producers, which are already loading the next tile.
    """

    rank: Any
    ranks: int
    scratch: Any
    stored: Any
    """The first block's barrier ends a phase when all others have put a tile's sums in their `scratch`."""
    taken: Any
    """Each other block's barrier ends a phase when the first has read those."""

    @T.inline
    def add_up(self, accumulators: tuple[Accumulator, ...], team: Team, number: Any) -> None:
        """Every consumer of the cluster calls this for each job, with that job's `number`."""
        quads, lane = accumulators[0].tile.accumulators // _QUAD, team.thread % WARP_LANES
        offset = _offset_in_scratch(team)
        if self.rank > 0:
            for n, acc in tuple(enumerate(accumulators)):
                for quad in T.unroll(quads):
                    store_shared(self.scratch, offset(n * quads + quad), acc.values[_QUAD * quad])
            T.sync_warp()
            if lane == 0:
                arrive_in_cluster(self.stored[0], 0)
            # Until then, this block may neither store the next sums nor exit.
            wait_in_cluster(self.taken[0], number & 1)
        else:
            wait_in_cluster(self.stored[0], number & 1)
            for source in T.serial(1, self.ranks):
                for n, acc in tuple(enumerate(accumulators)):
                    part = T.alloc_local((quads * _QUAD,), "float32")
                    for quad in T.unroll(quads):
                        load_cluster(self.scratch, offset(n * quads + quad), source, part[_QUAD * quad])
                    for i in T.unroll(quads * _QUAD):
                        acc.values[i] += part[i]
            T.sync_warp()
            if lane > 0 and lane < self.ranks:
                arrive_in_cluster(self.taken[0], lane)


@T.macro
def alloc_exchange(program: Program, block: Any) -> Exchange:
    tile, ranks = program.tile, program.work.schedule.ranks
    scratch = T.alloc_shared((program.accumulators * tile.accumulators * tile.threads,), "float32")
    stored = T.alloc_barrier([(ranks - 1) * tile.threads // WARP_LANES])
    taken = T.alloc_barrier([tile.threads // WARP_LANES])
    # All barriers must be ready before any is used. `T.alloc_cluster_barrier` would also fence global memory.
    T.cluster_arrive_relaxed()
    T.cluster_wait()
    return Exchange(block % ranks, ranks, scratch, stored, taken)


def _offset_in_scratch(team: Team) -> Any:
    return lambda quad: (quad * team.threads + team.thread) * 4 * _QUAD
