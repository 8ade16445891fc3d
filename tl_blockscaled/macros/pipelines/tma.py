"""One warp feeds a ring of stages by TMA, and two warpgroups multiply."""

from functools import partial
from typing import Any

import tilelang.language as T

from ...tiling.tile import WARPGROUP_THREADS
from .. import instructions
from ..bits import WARP_LANES
from ..jobs import Job, Jobs, wait_for_inputs
from ..output import Output
from ..ring import Ring, alloc_ring
from ..roles import OWN_SYNCHRONISATION
from ..sums import Team
from .base import Load, Loader, Pipeline, Stage

_CONSUMER_THREADS = 2 * WARPGROUP_THREADS
TEAM_SIZES = (WARPGROUP_THREADS, _CONSUMER_THREADS)
_FIRST_TURN_BARRIER, _FIRST_TEAM_BARRIER = 1, 3
_REGISTERS = (40, 232)
"""Producers and consumers trade for this many registers, from the 168 that three warpgroups start with."""
_MOST_ACCUMULATORS_AS_LAUNCHED = 64


class TmaPipeline(Pipeline):
    """A tile on four warps makes two teams, and one stores its tile while the other multiplies."""

    @T.inline
    def _multiply(self, jobs: Jobs, load: Load, output: Output, partials: Any) -> None:
        tile = self.mma.tile
        is_widened = tile.atom.a.is_widened or tile.atom.b.is_widened
        registers = _REGISTERS if tile.accumulators > _MOST_ACCUMULATORS_AS_LAUNCHED or is_widened else None
        # Only a whole warpgroup can give up its registers.
        threads = _CONSUMER_THREADS + (WARP_LANES if registers is None else WARPGROUP_THREADS)
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        with T.Kernel(jobs.blocks, threads=threads) as block:
            T.import_source(instructions.SOURCE)
            ring = alloc_ring(tile.stages, releases=tile.threads)
            operands = self.mma.a.alloc_stages(tile.stages), self.mma.b.alloc_stages(tile.stages)
            wait_for_inputs(self.dependent_launch)
            consume = partial(self._consume, ring, operands, jobs, load, output, partials)
            fill = partial(self._fill, ring, operands, load)
            ring.run(jobs, block, _CONSUMER_THREADS, registers, fill, consume)

    def _fill(self, ring: Ring, operands: Any, load: Load, stage: Any, job: Job, step: Any) -> None:
        loaders = (Loader(partial(each.at(stage).start_load, ring.full[stage])) for each in operands)
        load(Stage(*self.in_order(*loaders)), job, step)

    @T.inline
    def _consume(
        self, ring: Ring, operands: Any, jobs: Jobs, load: Load, output: Output, partials: Any, warp: Any
    ) -> None:
        threads = self.mma.tile.threads
        teams, index = _CONSUMER_THREADS // threads, warp // (threads // WARP_LANES)
        team = Team(threads, teams, index, _FIRST_TEAM_BARRIER + index)
        for number in T.serial(jobs.count):
            job = jobs[number]
            if teams == 1 or number % teams == index:
                acc = self.mma.alloc_registers()
                # A team that ran ahead would also mistake an earlier lap of the ring for its own.
                if teams > 1 and number > 0:
                    instructions.barrier_sync(_FIRST_TURN_BARRIER + index, _CONSUMER_THREADS)
                # Left to nvcc, a narrow tile's loop would be unrolled for some schedules and not for others.
                for step in T.unroll(job.first_step, job.last_step, unroll_factor=1):
                    self._step(ring, operands, load, job, step, acc)
                if teams > 1 and number + 1 < jobs.count:
                    instructions.barrier_arrive(_FIRST_TURN_BARRIER + 1 - index, _CONSUMER_THREADS)
                if job.found:
                    self._finish(acc, team, job, output, partials)
            else:
                ring.skip(job.last_step - job.first_step)
        output.clear_rest(jobs, _CONSUMER_THREADS)

    def _step(self, ring: Ring, operands: Any, load: Load, job: Job, step: Any, acc: Any) -> None:
        stage = ring.wait_until_full()
        a, b = (each.at(stage) for each in operands)
        load(Stage(*self.in_order(Loader(a.expect), Loader(b.expect))), job, step)
        self.mma.multiply(a, b, acc, release=lambda: T.evaluate(T.mbarrier_arrive(ring.empty[stage])))
        ring.advance()
