# mypy: disable-error-code="valid-type"
"""Builds the GEMM of any `Tile`, in the public macros. Every schedule takes every epilogue and experts."""

from functools import partial
from typing import Any

import tilelang.language as T

from ...backends.block import BlockConfig
from ...macros import BlockMma, Job, Output, Pipeline, Stage
from ...runtime import Target
from ...specs.gemm import GemmSpec
from .order import activation_rows, declare_order


def block_gemm(
    spec: GemmSpec, config: BlockConfig, target: Target, static_m: int | None, mma: BlockMma | None = None
) -> Any:
    """Builds the kernel. Give `mma` if its operands lie in global memory in another way than usual."""
    m, n, k = static_m or T.dynamic("m"), spec.weight_rows, spec.k
    mma = mma or BlockMma(config.tile)
    tokens, weights = (mma.b, mma.a) if config.swapped else (mma.a, mma.b)
    rows = activation_rows(spec, m)
    output = Output(spec.epilogue, m, spec.n, spec.experts, clears_rest=spec.clears_rest)
    pipeline = Pipeline(
        mma,
        config.schedule,
        (m, spec.n, k),
        experts=spec.experts,
        swapped=config.swapped,
        prefetch=config.prefetch,
        dependent_launch=target.dependent_launch,
        workspace_shape=config.partials_shape,
    )

    def load(a: tuple[Any, Any], w: tuple[Any, Any], order: Any, stage: Stage, job: Job, step: Any) -> None:
        if order is None:
            stage.a.load(*a, job.block_m, step)
        else:
            stage.a.load_rows(*a, lambda i: order[job.row(i)], step)
        stage.b.load(*w, job.block_n, step)

    @T.prim_func
    def tile_gemm(
        a_codes: tokens.codes(rows, k),
        a_scales: tokens.scales(rows, k),
        w_codes: weights.codes(n, k),
        w_scales: weights.scales(n, k),
    ) -> None:
        order = declare_order(spec, m)
        load_step = partial(load, (a_codes, a_scales), (w_codes, w_scales), order)
        pipeline.run(load_step, None, output.declare(order))

    return tile_gemm
