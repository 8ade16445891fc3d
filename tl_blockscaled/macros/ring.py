"""A ring of stages in shared memory lies between one warp that loads by TMA and the warps that multiply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from .bits import WARP_LANES, variable
from .jobs import Job, Jobs


@dataclass(frozen=True)
class Ring:
    """`cursor` is the calling thread's own, and holds its stage and the parity of its lap."""

    stages: int
    full: Any
    empty: Any
    cursor: Any

    @T.inline
    def run(
        self,
        jobs: Jobs,
        block: Any,
        consumer_threads: int,
        registers: tuple[int, int] | None,
        fill: Callable[[Any, Job, Any], None],
        consume: Callable[[Any], None],
    ) -> None:
        """Splits the block into its roles. The first threads `consume(warp)`, and the next warp produces.

        For each step of each job it calls `fill(stage, job, step)`, which starts the copies to that stage.
        If `registers` is given, the producer's warpgroup and the consumers change to that many each.
        Each role starts the jobs for itself, since whatever is held across that change would be spilled.
        """
        self.cursor[0] = 0
        self.cursor[1] = 0
        # After a shuffle, ptxas knows that a warp branches as one, and uses uniform registers.
        warp = variable(T.shfl_sync(T.get_thread_binding() // WARP_LANES, 0))
        if warp >= consumer_threads // WARP_LANES:
            if registers is not None:
                T.dec_max_nreg(registers[0])
            if warp == consumer_threads // WARP_LANES:
                jobs.start(block)
                for number in T.serial(jobs.count):
                    job = jobs[number]
                    for step in T.serial(job.first_step, job.last_step):
                        stage = self._stage()
                        T.mbarrier_wait_parity(self.empty[stage], self.cursor[1] ^ 1)
                        fill(stage, job, step)
                        if T.shuffle_elect(WARP_LANES):
                            T.mbarrier_arrive(self.full[stage])
                        self.advance()
        else:
            if registers is not None:
                T.inc_max_nreg(registers[1])
            # TileLang cannot see this through the shuffle, and would wrap each thread's addresses.
            T.assume(T.get_thread_binding() < consumer_threads)
            jobs.start(block)
            consume(warp)

    @T.inline
    def advance(self) -> None:
        self.cursor[0] += 1
        if self.cursor[0] == self.stages:
            self.cursor[0] = 0
            self.cursor[1] ^= 1

    @T.inline
    def skip(self, count: Any) -> None:
        """Moves past stages that another consumer takes."""
        self.cursor[1] ^= T.truncdiv(self.cursor[0] + count, self.stages) & 1
        self.cursor[0] = T.truncmod(self.cursor[0] + count, self.stages)

    @T.inline
    def wait_until_full(self) -> Any:
        stage = self._stage()
        T.mbarrier_wait_parity(self.full[stage], self.cursor[1])
        return stage

    @T.inline
    def _stage(self) -> Any:
        stage = self.cursor[0]
        # Without its bounds, every address would be computed in 64 bits.
        T.assume(stage >= 0 and stage < self.stages)
        return stage


@T.macro
def alloc_ring(stages: int, releases: int) -> Ring:
    """A stage of this ring is empty again after `releases` arrivals."""
    full = T.alloc_barrier([1] * stages)
    empty = T.alloc_barrier([releases] * stages)
    cursor = T.alloc_local((2,), "int32")
    return Ring(stages, full, empty, cursor)
