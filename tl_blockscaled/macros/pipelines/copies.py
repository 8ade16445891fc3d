"""One block takes each tile, and TileLang pipelines its copies. They go by cp.async where TMA cannot."""

from typing import Any

import tilelang.language as T

from ..jobs import Jobs
from ..output import ONE_ROLE, Output
from .base import Load, Pipeline, Stage


class CopyPipeline(Pipeline):
    @T.inline
    def _multiply(self, jobs: Jobs, load: Load, output: Output, partials: Any) -> None:
        mma, tile = self.mma, self.mma.tile
        if output.staging is not None:
            T.annotate_pass_configs(ONE_ROLE)
        with T.Kernel(jobs.blocks, threads=tile.threads) as block:
            a, w, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            jobs.start(block)
            job = jobs[0]
            if job.found:
                for step in T.Pipelined(self.work.steps, num_stages=tile.stages):
                    load(Stage(a, w), job, step)
                    mma(a, w, acc)
                output.store_fragment(acc, job, tile.threads)
            output.clear_rest(jobs, tile.threads)
