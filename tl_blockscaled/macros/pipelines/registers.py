"""Every thread loads into its registers, 0, 1 or 2 steps ahead, and passes that on to shared memory."""

from functools import partial
from typing import Any

import tilelang.language as T

from ..jobs import Job, Jobs
from ..output import Output
from ..roles import OWN_SYNCHRONISATION
from ..sums import Team
from .base import Load, Loader, Pipeline, Stage


class RegisterPipeline(Pipeline):
    """At a `prefetch` of 1 the next step waits in registers. At 2 it waits in a second stage as well."""

    @T.inline
    def _multiply(self, jobs: Jobs, load: Load, output: Output, partials: Any) -> None:
        team = Team(self.mma.tile.threads)
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        with T.Kernel(jobs.blocks, threads=team.threads) as block:
            stages = _Stages(self, load)
            jobs.start(block)
            for number in T.serial(jobs.count):
                job = jobs[number]
                if job.found:
                    acc = self.mma.alloc_registers()
                    self._main_loop(stages, job, acc)
                    self._finish(acc, team, job, output, partials)
            output.clear_rest(jobs, team.threads)

    @T.inline
    def _main_loop(self, stages: "_Stages", job: Job, acc: Any) -> None:
        """Takes at least one step, and ends on a barrier."""
        first, end = job.first_step, job.last_step
        if self.prefetch > 0:
            stages.fetch(job, first)
        if self.prefetch == 2:
            stages.commit(first)
            if first + 1 < end:
                stages.fetch(job, first + 1)
            T.sync_threads()
        for step in T.serial(first, end):
            if self.prefetch == 0:
                stages.fetch(job, step)
            if self.prefetch < 2:
                stages.commit(step)
                T.sync_threads()
            elif step + 1 < end:
                stages.commit(step + 1)
            if self.prefetch > 0 and step + self.prefetch < end:
                stages.fetch(job, step + self.prefetch)
            self.mma.multiply(*stages.at(step), acc)
            T.sync_threads()


class _Stages:
    def __init__(self, pipeline: Pipeline, load: Load) -> None:
        work, self._load, self._count = pipeline.work, load, max(1, pipeline.prefetch)
        sides: Any = pipeline.mma.a, pipeline.mma.b
        rows = pipeline.in_order(work.m, work.n * (work.experts or 1))
        self._operands = [side.alloc_stages(self._count) for side in sides]
        self._held = [
            (side.matrix(count, work.k), operand.alloc_held())
            for side, count, operand in zip(sides, rows, self._operands, strict=True)
        ]
        loaders = (
            Loader(partial(each.fetch, *held)) for each, held in zip(self._operands, self._held, strict=True)
        )
        self._stage = Stage(*pipeline.in_order(*loaders))

    def fetch(self, job: Job, step: Any) -> None:
        self._load(self._stage, job, step)

    def commit(self, step: Any) -> None:
        for operand, held in zip(self.at(step), self._held, strict=True):
            operand.commit(*held, step)

    def at(self, step: Any) -> tuple[Any, Any]:
        a, b = self._operands
        return a.at(step % self._count), b.at(step % self._count)
