"""Every thread loads into its registers, 0, 1 or 2 steps ahead, and passes that on to shared memory.

Where there are two stages, a tile that needs no decoding may go straight to the idle one, by cp.async.
"""

from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T

from ..instructions import wait_for_inputs
from ..jobs import Job, Jobs
from ..loads import Window
from ..opaque import show_write
from ..team import Role, Team
from .program import Program, State


@dataclass(frozen=True)
class RegisterPipeline:
    """Loads with the same threads that multiply.

    At a `prefetch` of 1 the next step waits in registers. At 2 another waits in a second stage as well.
    """

    program: Program
    prefetch: int

    def run(self, jobs: Jobs) -> None:
        def emit(stages: int) -> None:
            replace(self, prefetch=min(self.prefetch, stages))._emit(jobs)

        emit(self.program.stages(emit, max(1, self.prefetch), 1))

    @T.inline
    def _emit(self, jobs: Jobs) -> None:
        program, team = self.program, Team(self.program.tile.threads)
        role = program.role(team)
        with T.Kernel(jobs.blocks, threads=team.threads) as block:
            stages = _Stages(program, max(1, self.prefetch))
            wait_for_inputs(program.dependent_launch)
            jobs.start(block)
            for number in T.serial(jobs.count):
                job = jobs[number]
                if job.found:
                    state = program.begin(role, job)
                    self._main_loop(role, stages, job, state)
                    state.settle()
                    program.end(role, job, state)
            program.clear_rest(role, jobs, team.threads)

    @T.inline
    def _main_loop(self, role: Role, stages: "_Stages", job: Job, state: State) -> None:
        """Ends on a barrier. A job with no steps still loads its first, which is harmless."""
        first, end = job.first_step, job.end_step
        if self.prefetch > 0:
            stages.fetch(job, first)
        if self.prefetch == 2:
            stages.commit(job, first)
            if first + 1 < end:
                stages.fetch(job, first + 1)
            stages.publish()
        for step in T.serial(first, end):
            if self.prefetch == 0:
                stages.fetch(job, step)
            if self.prefetch < 2:
                stages.commit(job, step)
                stages.publish()
            elif step + 1 < end:
                stages.commit(job, step + 1)
            if self.prefetch > 0 and step + self.prefetch < end:
                stages.fetch(job, step + self.prefetch)
            self.program.step(role, stages.at(step), job, step, state, None)
            stages.publish()


class _Stages:
    def __init__(self, program: Program, count: int) -> None:
        self._program, self._count, self._has_copies = program, count, False
        self._tiles: Any = {name: operand.alloc_stages(count) for name, operand in program.operands.items()}
        for tile in self._tiles.values():
            show_write(tile.codes, tile.scales)
        self._held = {name: tile.alloc_held() for name, tile in self._tiles.items()}

    def fetch(self, job: Job, step: Any) -> None:
        def take(name: str, window: Window) -> None:
            if not self._is_copied(name, window):
                self._tiles[name].fetch(self._held[name], window)

        self._program.trace_load(job, step, take)

    def commit(self, job: Job, step: Any) -> None:
        # An `Output` stores nothing of the rows past an edge, so they need not be cleared for it.
        tiles, clears = self.at(step), not self._program.is_plain

        def take(name: str, window: Window) -> None:
            if self._is_copied(name, window):
                self._has_copies = True
                tiles[name].start_copy(window)
            else:
                tiles[name].commit(self._held[name], clears, window)

        self._program.trace_load(job, step, take)

    def publish(self) -> None:
        """After this, every thread sees what any has committed, and has left the stage that it read."""
        if self._has_copies:
            T.evaluate(T.ptx_commit_group())
            T.evaluate(T.ptx_wait_group(0))
        T.evaluate(T.sync_threads())

    def at(self, step: Any) -> dict[str, Any]:
        return {name: tile.at(step % self._count) for name, tile in self._tiles.items()}

    def _is_copied(self, name: str, window: Window) -> bool:
        return self._count > 1 and self._tiles[name].can_copy(window)
