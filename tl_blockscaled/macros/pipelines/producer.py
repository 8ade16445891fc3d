"""Some warps feed a ring of stages, by TMA where they can, and the others multiply."""

from functools import partial
from typing import Any

import tilelang.language as T

from ...tiling.tile import WARPGROUP_THREADS
from .. import instructions
from ..bits import WARP_LANES
from ..instructions import wait_for_inputs
from ..jobs import Job, Jobs
from ..loads import Window
from ..opaque import show_write
from ..prepared.tokens import SharedTokens
from ..prepared.weights import SharedStrips
from ..ring import Crew, OnStep, RegisterBudget, Ring, alloc_ring
from ..source import importing
from ..team import Role, Team
from .cuts import Exchange, alloc_exchange
from .program import Program, State

_TWO_WARPGROUPS = 2 * WARPGROUP_THREADS
_FIRST_TURN_BARRIER, FIRST_TEAM_BARRIER = 1, 3
_CONVERTER_BARRIER = 15
MOST_ACCUMULATORS_AS_LAUNCHED = 64
"""A consumer with more sums than this needs registers from the other warps."""
_REGISTERS = {
    (False, False): RegisterBudget(40, 232),
    (True, False): RegisterBudget(56, 224),
    (False, True): RegisterBudget(32, 216, 48),
    (True, True): RegisterBudget(48, 208, 48),
}
"""Two consumer warpgroups trade for these, by whether threads load and whether stages are converted."""


class ProducerPipeline:
    """Splits a block into producers, which fill the stages, and consumers, which multiply and finish.

    If a plain program's tile has four warps, there are two teams of consumers. They take jobs in turn, so
    that one stores its tile while the other multiplies.
    """

    def __init__(self, program: Program) -> None:
        self._program, tile, schedule = program, program.tile, program.work.schedule
        takes_turns = program.is_plain and schedule.is_persistent and not tile.by_warpgroups
        self._ranks = schedule.ranks
        self._teams = 2 if takes_turns and tile.threads == WARPGROUP_THREADS and self._ranks == 1 else 1
        # wgmma reads a stage until the next has begun, and only then can it be released.
        self._releases_late = any(operand.kind is SharedStrips for operand in program.operands.values())
        self._converted: dict[str, Any] = {
            name: operand.whole_tile
            for name, operand in program.operands.items()
            if operand.kind is SharedTokens and operand.tile.has_scales
        }
        self._decoded_tiles = [each.decoded_tiles for each in self._converted.values()]
        self._crew = self._choose_crew()

    def run(self, jobs: Jobs) -> None:
        program, tile = self._program, self._program.tile
        scratch = program.accumulators * tile.m * tile.n * 4 * (self._ranks > 1)
        emit = partial(self._emit, jobs)
        emit(program.stages(emit, tile.stages, 1 + self._releases_late, self._teams, scratch))

    @T.inline
    def _emit(self, jobs: Jobs, stages: int) -> None:
        program, crew = self._program, self._crew
        cluster = self._ranks if self._ranks > 1 else None
        with T.Kernel(jobs.blocks, threads=crew.threads, cluster_dims=cluster) as block:
            releases = program.tile.threads // (WARP_LANES if self._releases_late else 1)
            decoded = min(stages, *self._decoded_tiles) if crew.converters > 0 else 0
            ring = alloc_ring(stages, releases, crew, decoded)
            exchange = alloc_exchange(program, block) if self._ranks > 1 else None
            tiles = self._alloc_tiles(stages)
            wait_for_inputs(program.dependent_launch)
            own = ring, crew, tiles
            fill, consume = partial(self._fill, *own), partial(self._consume, *own, jobs, exchange)
            converting = partial(self._start_converting, *own) if crew.converters > 0 else None
            with importing(instructions.SOURCE):
                ring.run(jobs, block, crew, fill, consume, converting)

    def _alloc_tiles(self, stages: int) -> dict[str, Any]:
        tiles = {name: operand.alloc_stages(stages) for name, operand in self._program.operands.items()}
        if self._crew.producers > WARP_LANES:
            for tile in tiles.values():
                show_write(tile.codes, tile.scales)
        return tiles

    def _loads_by_tma(self) -> bool:
        """Rehearses the loads, to see which threads they need."""
        program, by_tma = self._program, []

        def note(name: str, window: Window) -> None:
            by_tma.append(program.operands[name].kind.goes_by_tma(window))

        program.rehearse_step(partial(program.trace_load, take=note))
        return all(by_tma)

    def _choose_crew(self) -> Crew:
        program, tile = self._program, self._program.tile
        by_tma, converts, consumers = self._loads_by_tma(), bool(self._converted), self._teams * tile.threads
        is_light = program.accumulators * tile.accumulators <= MOST_ACCUMULATORS_AS_LAUNCHED
        is_light &= program.start is None and not (tile.atom.a.is_widened or tile.atom.b.is_widened)
        trades = consumers == _TWO_WARPGROUPS and not is_light
        return Crew(
            consumers,
            _REGISTERS[not by_tma, converts] if trades else None,
            WARP_LANES if by_tma else WARPGROUP_THREADS,
            WARPGROUP_THREADS * converts,
        )

    def _fill(self, ring: Ring, crew: Crew, tiles: Any, stage: Any, job: Job, step: Any) -> None:
        thread = T.get_thread_binding() - crew.first_producer

        def take(name: str, window: Window) -> None:
            tile = tiles[name].at(stage)
            if not tile.goes_by_tma(window):
                tile.carry(window, thread, crew.producers)
            elif crew.producers == WARP_LANES:
                tile.start_load(ring.landed[stage], window)
            else:
                with T.If(thread < WARP_LANES), T.Then():
                    tile.start_load(ring.landed[stage], window)

        self._program.trace_load(job, step, take)

    def _start_converting(self, ring: Ring, crew: Crew, tiles: Any) -> OnStep:
        for name in self._converted:
            tiles[name].start_converting(Team(crew.converters, barrier=_CONVERTER_BARRIER))

        def convert(stage: Any, job: Job, step: Any) -> None:
            self._expect(ring, tiles, stage, job, step)
            for name in self._converted:
                tiles[name].convert()

        return convert

    def _expect(self, ring: Ring, tiles: Any, stage: Any, job: Job, step: Any) -> dict[str, Any]:
        """Traces the loads again in a role that only reads, to tell each tile what it holds."""

        def take(name: str, window: Window) -> None:
            tiles[name].expect(window if tiles[name].goes_by_tma(window) else None)

        self._program.trace_load(job, step, take)
        for name in self._converted:
            tiles[name].decoded_at = ring.converted_tile()
        return {name: tile.at(stage) for name, tile in tiles.items()}

    @T.inline
    def _consume(
        self, ring: Ring, crew: Crew, tiles: Any, jobs: Jobs, exchange: Exchange | None, warp: Any
    ) -> None:
        program, threads, teams = self._program, self._program.tile.threads, self._teams
        index = warp // (threads // WARP_LANES) if teams > 1 else 0
        barrier = FIRST_TEAM_BARRIER + index if program.is_plain else None
        role = program.role(Team(threads, teams, index, barrier))
        for number in T.serial(jobs.count):
            job = jobs[number]
            if teams == 1 or number % teams == index:
                state = program.begin(role, job)
                # A team that ran ahead would also mistake an earlier lap of the ring for its own.
                if teams > 1 and number > 0:
                    instructions.barrier_sync(_FIRST_TURN_BARRIER + index, crew.consumers)
                # Left to nvcc, a narrow tile's loop would be unrolled for some schedules and not for others.
                for step in T.unroll(job.first_step, job.end_step, unroll_factor=1):
                    self._step(ring, crew, tiles, role, job, step, state)
                if teams > 1 and number + 1 < jobs.count:
                    instructions.barrier_arrive(_FIRST_TURN_BARRIER + 1 - index, crew.consumers)
                state.settle()
                if self._releases_late and job.first_step < job.end_step:
                    ring.release_previous()
                self._end(role, job, state, exchange, number)
            else:
                ring.skip(job.end_step - job.first_step)
        program.clear_rest(role, jobs, crew.consumers)

    @T.inline
    def _end(self, role: Role, job: Job, state: State, exchange: Exchange | None, number: Any) -> None:
        if exchange is not None:
            exchange.add_up(state.accumulators, role.team, number)
        if job.found and (exchange is None or exchange.rank == 0):
            self._program.end(role, job, state)

    def _step(
        self, ring: Ring, crew: Crew, tiles: Any, role: Role, job: Job, step: Any, state: State
    ) -> None:
        stage = ring.wait_until_full()
        tiles = self._expect(ring, tiles, stage, job, step)
        if crew.producers > WARP_LANES and any(tile.read_asynchronously for tile in tiles.values()):
            T.evaluate(T.fence_proxy_async())
        if not self._releases_late:
            self._program.step(role, tiles, job, step, state, partial(ring.release, stage))
        else:
            owed = T.alloc_local((1,), "bool")
            T.buffer_store(owed, step > job.first_step, [0])
            for tile in tiles.values():
                tile.release_previous = partial(_release_if, ring, owed, waits=False)
            self._program.step(role, tiles, job, step, state, None)
            # An author's branch may have skipped every product of this step. If not, the compiler drops this.
            _release_if(ring, owed, waits=True)
        ring.advance()


@T.macro
def _release_if(ring: Ring, owed: Any, waits: bool) -> None:
    """Releases the stage before this one, if that is still `owed`."""
    if owed[0]:
        if waits:
            T.warpgroup_wait(0)
        ring.release_previous()
    owed[0] = False
