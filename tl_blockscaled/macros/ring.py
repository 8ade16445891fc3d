"""A ring of stages in shared memory lies between the warps that load and the warps that multiply."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import tilelang.language as T

from ..tiling.tile import WARPGROUP_THREADS
from .bits import WARP_LANES, variable
from .jobs import Job, Jobs

OnStep = Callable[[Any, Job, Any], None]
"""This takes a stage's number, a job and a step."""


class RegisterBudget(NamedTuple):
    """Says how many registers a thread of each role has, once the roles have traded them."""

    producer: int
    consumer: int
    helper: int = 0
    """Converters get this many, and so does the warpgroup of an issuing warp."""


def _nothing(*_: Any) -> None:
    pass


class Hooks(NamedTuple):
    """Lets a kernel act between the steps of `Ring.run`."""

    ahead: Callable[[], None] = _nothing
    """The producers call this once they know their jobs."""
    wait: Callable[[], None] = _nothing
    """Every role calls this next."""
    begin: Callable[[Job], None] = _nothing
    """The producers call this before each job."""


class Crew(NamedTuple):
    """Counts the threads of each role. Consumers come first in the block, and producers last."""

    consumers: int
    registers: RegisterBudget | None = None
    producers: int = WARP_LANES
    """One warp is enough to start TMA's copies. Any others are made by a whole warpgroup."""
    converters: int = 0
    issuers: int = 0
    """On SM100, the first warp of these starts the products. A crew has issuers or converters, not both."""

    @property
    def first_producer(self) -> int:
        return self.consumers + self.converters + self.issuers

    @property
    def threads(self) -> int:
        """Only a whole warpgroup can give up its registers."""
        return self.first_producer + (self.producers if self.registers is None else WARPGROUP_THREADS)


@dataclass(frozen=True)
class Ring:
    """Passes stages from producers to consumers. Each stage has a `full` and an `empty` barrier.

    `cursor` is the calling thread's own. It holds the thread's stage, and the parity of its lap round the
    ring.
    """

    stages: int
    full: Any
    empty: Any
    cursor: Any
    landed: Any
    """The copies arrive at these barriers. They are `full` itself, unless converters come in between."""
    converted: int = 0
    """Converters write to this many tiles of their own, in turn. The cursor's third item says to which."""

    @T.inline
    def run(
        self,
        jobs: Jobs,
        block: Any,
        crew: Crew,
        fill: OnStep,
        consume: Callable[[Any], None],
        start_converting: Callable[[], OnStep] | None = None,
        hooks: Hooks = Hooks(),  # noqa: B008
        issue: Callable[[], None] | None = None,
    ) -> None:
        """Splits the block into its roles, and runs each.

        The consumers call `consume(warp)` once. For each step of each job, the producers call `fill`, which
        starts the copies to that stage. Once those have landed, any converters call what `start_converting`
        gave. An issuing warp calls `issue` once.

        Each role starts the jobs for itself, since whatever is held while the roles trade their registers
        would be spilled.
        """
        self.rewind()
        # After a shuffle, ptxas knows that a warp branches as one, and uses uniform registers.
        warp = variable(T.shfl_sync(T.get_thread_binding() // WARP_LANES, 0))
        if warp >= crew.first_producer // WARP_LANES:
            if crew.registers is not None:
                T.dec_max_nreg(crew.registers.producer)
            if crew.producers > WARP_LANES or warp == crew.first_producer // WARP_LANES:
                _assume_threads(crew.first_producer, crew.producers)
                jobs.start(block)
                hooks.ahead()
                hooks.wait()
                self._follow(jobs, partial(self._produce, crew, fill), hooks.begin)
        elif start_converting is not None and warp >= crew.consumers // WARP_LANES:
            if crew.registers is not None:
                T.dec_max_nreg(crew.registers.helper)
            _assume_threads(crew.consumers, crew.converters)
            convert = partial(self._convert, start_converting())
            jobs.start(block)
            hooks.wait()
            self._follow(jobs, convert, _nothing)
        elif issue is not None and warp >= crew.consumers // WARP_LANES:
            if crew.registers is not None:
                T.dec_max_nreg(crew.registers.helper)
            if warp == crew.consumers // WARP_LANES:
                _assume_threads(crew.consumers, WARP_LANES)
                jobs.start(block)
                hooks.wait()
                issue()
        else:
            if crew.registers is not None:
                T.inc_max_nreg(crew.registers.consumer)
            _assume_threads(0, crew.consumers)
            jobs.start(block)
            hooks.wait()
            consume(warp)

    @T.inline
    def rewind(self) -> None:
        self.cursor[0] = 0
        self.cursor[1] = 0
        if self.converted > 0:
            self.cursor[2] = 0

    @T.inline
    def _follow(self, jobs: Jobs, on_step: OnStep, begin: Callable[[Job], None]) -> None:
        for number in T.serial(jobs.count):
            job = jobs[number]
            begin(job)
            for step in T.unroll(job.first_step, job.end_step, unroll_factor=1):
                on_step(self._stage(), job, step)
                self.advance()

    @T.inline
    def _produce(self, crew: Crew, fill: OnStep, stage: Any, job: Job, step: Any) -> None:
        T.mbarrier_wait_parity(self.empty[stage], self.cursor[1] ^ 1)
        fill(stage, job, step)
        if crew.producers > WARP_LANES:
            T.cp_async_barrier_noinc(self.landed[stage])
            _arrive_as_warp(self.landed, stage)
        elif T.shuffle_elect(WARP_LANES):
            T.mbarrier_arrive(self.landed[stage])

    @T.inline
    def _convert(self, convert: OnStep, stage: Any, job: Job, step: Any) -> None:
        T.mbarrier_wait_parity(self.landed[stage], self.cursor[1])
        # The step that last used this tile is done with it once its stage is released.
        wraps = stage < self.converted
        last = stage - self.converted + T.Select(wraps, self.stages, 0)
        T.mbarrier_wait_parity(self.empty[last], self.cursor[1] ^ T.cast(wraps, "int32"))
        convert(stage, job, step)
        # The consumers' own proxy fence comes between these stores and their wgmmas.
        _arrive_as_warp(self.full, stage)

    def release(self, stage: Any) -> None:
        T.evaluate(T.mbarrier_arrive(self.empty[stage]))

    @T.inline
    def release_previous(self, every_lane: bool = False) -> None:
        """Frees the stage before the cursor's, with one arrival from each warp or from every lane."""
        if every_lane or T.get_thread_binding() % WARP_LANES == 0:
            T.mbarrier_arrive(self.empty[T.Select(self.cursor[0] == 0, self.stages - 1, self.cursor[0] - 1)])

    @T.inline
    def advance(self) -> None:
        self.cursor[0] += 1
        if self.cursor[0] == self.stages:
            self.cursor[0] = 0
            self.cursor[1] ^= 1
        if self.converted > 0:
            self.cursor[2] = T.Select(self.cursor[2] == self.converted - 1, 0, self.cursor[2] + 1)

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
    def wait_until_empty(self) -> Any:
        stage = self._stage()
        T.mbarrier_wait_parity(self.empty[stage], self.cursor[1] ^ 1)
        return stage

    @T.inline
    def converted_tile(self) -> Any:
        number = self.cursor[2]
        T.assume(number >= 0 and number < self.converted)
        return number

    @T.inline
    def _stage(self) -> Any:
        stage = self.cursor[0]
        # Without its bounds, every address would be computed in 64 bits.
        T.assume(stage >= 0 and stage < self.stages)
        return stage


@T.macro
def alloc_ring(stages: int, releases: int, crew: Crew | None = None, converted: int = 0) -> Ring:
    """Allocates a ring's barriers. A stage is empty again after `releases` arrivals."""
    # A warpgroup's producers each arrive when their cp.async has landed, and as warps for their stores.
    producers = WARP_LANES if crew is None else crew.producers
    loads = producers + producers // WARP_LANES if producers > WARP_LANES else 1
    converters = crew.converters // WARP_LANES if crew is not None else 0
    full = T.alloc_barrier([converters if converters > 0 else loads] * stages)
    empty = T.alloc_barrier([releases] * stages)
    cursor = T.alloc_local((2 + (converted > 0),), "int32")
    return Ring(
        stages, full, empty, cursor, _alloc_landed(loads, stages) if converters > 0 else full, converted
    )


@T.macro
def _arrive_as_warp(barriers: Any, stage: Any) -> None:
    T.sync_warp()
    if T.get_thread_binding() % WARP_LANES == 0:
        T.mbarrier_arrive(barriers[stage])


@T.macro
def _alloc_landed(loads: int, stages: int) -> Any:
    landed = T.alloc_barrier([loads] * stages)
    return landed


@T.macro
def _assume_threads(first: int, count: int) -> None:
    """Tells TileLang which threads get here. It needs to know, and cannot see through a shuffle."""
    T.assume(T.get_thread_binding() < first + count)
    if first > 0:
        T.assume(T.get_thread_binding() >= first)
