"""Builds a plain 16-bit GEMM, for weights that no kernel decodes on the way and that were expanded before."""

from typing import Any

import tilelang.language as T

from ...backends.dense import DenseConfig, scales_groups
from ...macros.jobs import Jobs
from ...macros.output import OutputParameters
from ...macros.roles import keep_one_role
from ...runtime import Target
from ...specs.gemm import GemmSpec
from ...specs.operands import dtype_name


def dense_gemm(spec: GemmSpec, config: DenseConfig, target: Target, static_m: int | None) -> Any:
    """If the weights have float scales for groups, the row-major `Scales` go on the sums."""
    m, n, k, operand = static_m or T.dynamic("m"), spec.weight_rows, spec.token_k, dtype_name(spec.a)
    work, tile, has_groups = (
        config.work(spec, target, m),
        (config.tokens, config.channels),
        scales_groups(spec.w),
    )
    blocks = spec.w.blocks(spec.k)
    scale_type = spec.w.scale.name if has_groups and not spec.w.has_zero_points else "float32"
    scales_param = T.Tensor((n * blocks if has_groups else 1,), scale_type)

    @T.prim_func
    def dense(
        A: T.Tensor((m, k), operand),  # type: ignore[valid-type]
        W: T.Tensor((n, k), operand),  # type: ignore[valid-type]
        Scales: scales_param,  # type: ignore[valid-type]
    ) -> None:
        output, jobs = OutputParameters.of(spec, m, target.arch), Jobs(work)
        if spec.is_fused:
            keep_one_role()
        with T.Kernel(jobs.blocks, threads=config.threads) as block:
            a = T.alloc_shared((config.tokens, work.step_k), operand)
            w = T.alloc_shared((config.channels, work.step_k), operand)
            acc = T.alloc_fragment(tile, "float32")
            partial = T.alloc_fragment(tile, "float32") if has_groups else acc
            jobs.start(block)
            job = jobs[0]
            if job.found:
                T.clear(acc)
                for step in T.Pipelined(work.steps, num_stages=config.stages(spec, target)):
                    T.copy(A[job.token, step * work.step_k], a)
                    T.copy(W[job.channel, step * work.step_k], w)
                    T.gemm(a, w, partial, transpose_B=True, clear_accum=has_groups)
                    if has_groups:
                        scales = T.alloc_fragment((config.channels,), scale_type)
                        # With a cast in this loop, TileLang would try to load strided scales as a vector.
                        for j in T.Parallel(config.channels):
                            first = T.int64(T.min(job.channel + j, n - 1)) * blocks
                            scales[j] = Scales[first + step * work.step_k // spec.w.block_size]  # type: ignore[index]
                        for i, j in T.Parallel(*tile):
                            acc[i, j] += partial[i, j] * T.cast(scales[j], "float32")
                output.store_fragment(acc, job, config.threads)
            output.clear_rest(jobs, config.threads)

    return dense
