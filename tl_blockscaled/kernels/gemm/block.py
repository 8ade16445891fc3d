"""Builds the GEMM of SM120 and AMD's GPUs. Every schedule takes every epilogue, with or without experts."""

from functools import partial
from typing import Any

import tilelang.language as T

from ...backends.block import BlockConfig
from ...macros import BlockMma
from ...macros.jobs import Job
from ...macros.output import Output
from ...macros.pipelines import Stage, pipeline_for
from ...runtime import Target
from ...specs.gemm import GemmSpec
from ...toolchain import get_arch


def block_gemm(
    spec: GemmSpec, config: BlockConfig, target: Target, static_m: int | None, mma: BlockMma | None = None
) -> Any:
    """Give `mma` if its operands are to lie in global memory in another way than usual."""
    m, n, k, mma = static_m or T.dynamic("m"), spec.weight_rows, spec.k, mma or BlockMma(config.tile)
    work = config.work(spec, target, m)
    starts_early = target.dependent_launch and not get_arch(target.arch).is_amd
    kind = pipeline_for(config.tile, work, spec.is_fused)
    pipeline = kind(mma, work, config.swapped, config.prefetch, starts_early, config.partials_shape)
    tokens, weights = pipeline.in_order(mma.a, mma.b)

    def load(a: tuple[Any, Any], w: tuple[Any, Any], stage: Stage, job: Job, step: Any) -> None:
        stage.a.load(*a, job.token // work.tokens, step)
        stage.w.load(*w, job.channel // work.channels, step)

    @T.prim_func
    def tile_gemm(
        a_codes: tokens.codes(m, k),  # type: ignore[valid-type]
        a_scales: tokens.scales(m, k),  # type: ignore[valid-type]
        w_codes: weights.codes(n, k),  # type: ignore[valid-type]
        w_scales: weights.scales(n, k),  # type: ignore[valid-type]
    ) -> None:
        pipeline.run(partial(load, (a_codes, a_scales), (w_codes, w_scales)), Output(spec, m, target.arch))

    return tile_gemm
