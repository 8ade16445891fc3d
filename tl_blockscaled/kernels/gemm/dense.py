"""A plain 16-bit GEMM, for weights that no kernel decodes on the way and that were expanded beforehand."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T
import torch

from ...formats import Format
from ...toolchain import get_arch
from ..finish import ONE_ROLE, fragment_bytes
from .decoding import TOKEN_TYPES, DecodingGemm

_STEP_K = 64


@dataclass(frozen=True)
class DenseTile:
    tokens: int
    channels: int
    threads: int
    stages: int

    def __str__(self) -> str:
        return f"{self.tokens} tokens x {self.channels} channels"


def dense_gemm(problem: DecodingGemm, dtype: torch.dtype, tile: DenseTile, groups: Format | None) -> Any:
    """(A, W, Scales, a_scale, w_scale, bias, Y). With `groups`, its row-major `Scales` go on the sums."""
    m, n, k, epilogue = problem.rows(), problem.weight_rows, problem.token_k, problem.epilogue
    operand, grid = TOKEN_TYPES[dtype], problem.grid(m, tile.tokens, tile.channels)
    group, blocks = (groups.block_size, groups.blocks(k)) if groups else (_STEP_K, 0)
    step_k, stages = min(group, _STEP_K), tile.stages
    if problem.fusion:
        room = get_arch(problem.fusion.arch).shared_bytes - fragment_bytes(tile.tokens, tile.channels)
        stages = min(stages, room // ((tile.tokens + tile.channels) * step_k * dtype.itemsize))
    scales_param = T.Tensor((n * blocks,), groups.scale.name) if groups else T.Tensor((1,), "float32")

    @T.prim_func
    def dense(
        A: T.Tensor((m, k), operand),  # type: ignore[valid-type]
        W: T.Tensor((n, k), operand),  # type: ignore[valid-type]
        Scales: scales_param,  # type: ignore[valid-type]
        a_scale: epilogue.a_scale_param(m),  # type: ignore[valid-type]
        w_scale: epilogue.w_scale_param(n),  # type: ignore[valid-type]
        bias: epilogue.bias_param(n),  # type: ignore[valid-type]
        Y: problem.out_param(m),  # type: ignore[valid-type]
    ) -> None:
        finish = problem.declare_finish(Y)
        if finish is not None:
            T.annotate_pass_configs(ONE_ROLE)
        with T.Kernel(grid.tiles, threads=tile.threads) as block:
            a = T.alloc_shared((tile.tokens, step_k), operand)
            w = T.alloc_shared((tile.channels, step_k), operand)
            acc = T.alloc_fragment((tile.tokens, tile.channels), "float32")
            partial = T.alloc_fragment((tile.tokens, tile.channels), "float32") if groups is not None else acc
            walker = grid.walk(finish)
            at = walker.place(block)
            if at.found:
                T.clear(acc)
                for step in T.Pipelined(T.ceildiv(k, step_k), num_stages=stages):
                    T.copy(A[at.token, step * step_k], a)
                    T.copy(W[at.channel, step * step_k], w)
                    T.gemm(a, w, partial, transpose_B=True, clear_accum=groups is not None)
                    if groups is not None:
                        scales = T.alloc_fragment((tile.channels,), groups.scale.name)
                        # With a cast in this loop, TileLang would try to load strided scales as a vector.
                        for j in T.Parallel(tile.channels):
                            first = T.int64(T.min(at.channel + j, n - 1)) * blocks
                            scales[j] = Scales[first + step * step_k // group]  # type: ignore[index]
                        for i, j in T.Parallel(tile.tokens, tile.channels):
                            acc[i, j] += partial[i, j] * T.cast(scales[j], "float32")
                epilogue.apply_to_tile(acc, at, (m, n), a_scale, w_scale, bias)
                if finish is None:
                    T.copy(acc, Y[at.token, at.channel])
                else:
                    finish.store_fragment(acc, at, tile.threads)
            if finish is not None:
                finish.clear_rest(walker, block, grid.tiles, T.get_thread_binding(), tile.threads)

    return dense
