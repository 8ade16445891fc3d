"""Two GEMMs in one kernel. A block requantizes its tokens' whole hidden layer through shared memory."""

from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T

from ..atoms import find_atom, wgmma
from ..formats import Format
from ..formats.rules import tensor_scale_target
from ..formula import Formula
from ..macros import BlockMma
from ..macros.formula import apply_formula
from ..macros.fragments import scratch_bytes
from ..macros.quantize import tensor_scale_for
from ..tiling import Tile
from ..toolchain import get_arch
from .epilogue import Epilogue

_MOST_STAGES = 4
_OTHER_SHARED_BYTES = 6144
"""Barriers, the rows' scales and their reduction, and the alignment of each buffer."""


@dataclass(frozen=True)
class Chain:
    """[m, k] x [hidden, k] x [n, hidden]. M is dynamic, and `a` is None for bfloat16 activations."""

    k: int
    hidden: int
    n: int
    a: Format | None
    w1: Format
    between: Format
    w2: Format
    activation: Formula | None
    first: Epilogue
    second: Epilogue
    tokens: int
    width: int
    """Of a block's accumulator, which is at least `hidden`."""

    def tiles(self, arch: str) -> tuple[Tile, Tile]:
        if get_arch(arch).is_amd:
            raise ValueError(
                f"chained_linear has no kernel for {arch}; call linear twice, first with an out_format"
            )
        atoms = find_atom(arch, self.a or "bf16", self.w1), find_atom(arch, self.between, self.w2)
        outputs, warps = (128, (2, 4)) if atoms[0].kind == wgmma.KIND else (64, (1, 8))
        first = Tile(atoms[0], (self.tokens, self.width, 128), warps, stages=1)
        second = Tile(atoms[1], (self.tokens, outputs, self.width), warps, stages=1)
        # TileLang cannot be counted on to give both loops the same memory.
        held = first.shared_bytes + second.shared_bytes + scratch_bytes((self.tokens, self.width))
        spare = get_arch(arch).shared_bytes - held - _OTHER_SHARED_BYTES
        # It gives a second loop the square of its stages. The first loop's second stage goes before those.
        stage, deeper = first.a.stage_bytes + first.b.stage_bytes, 3 * second.b.stage_bytes
        if spare >= stage + deeper:
            second, spare = replace(second, stages=2), spare - deeper
        stages = 1 + max(0, spare) // stage
        return replace(first, stages=min(stages, _MOST_STAGES)), second


def chain_kernel(chain: Chain, arch: str) -> Any:
    """A positive `hidden_scale` is the tensor scale between them. Otherwise each row has its own."""
    k, hidden, n, first, second = chain.k, chain.hidden, chain.n, chain.first, chain.second
    m, (tile1, tile2) = T.dynamic("m"), chain.tiles(arch)
    mma1, mma2, tokens, activation = BlockMma(tile1), BlockMma(tile2), chain.tokens, chain.activation
    scaled = chain.between.has_tensor_scale

    @T.prim_func
    def chained_gemms(
        A: mma1.a.codes(m, k),  # type: ignore[valid-type]
        SFA: mma1.a.scales(m, k),  # type: ignore[valid-type]
        W1: mma1.b.codes(hidden, k),  # type: ignore[valid-type]
        SFW1: mma1.b.scales(hidden, k),  # type: ignore[valid-type]
        W2: mma2.b.codes(n, hidden),  # type: ignore[valid-type]
        SFW2: mma2.b.scales(n, hidden),  # type: ignore[valid-type]
        a_scale: first.a_scale_param(m),  # type: ignore[valid-type]
        w1_scale: first.w_scale_param(hidden),  # type: ignore[valid-type]
        bias1: first.bias_param(hidden),  # type: ignore[valid-type]
        w2_scale: second.w_scale_param(n),  # type: ignore[valid-type]
        bias2: second.bias_param(n),  # type: ignore[valid-type]
        hidden_scale: T.float32,
        Y: second.out_param(m, n),  # type: ignore[valid-type]
    ) -> None:
        with T.Kernel(T.ceildiv(m, tokens), threads=tile1.threads) as bm:
            a, w1, h = mma1.a.alloc_shared(), mma1.b.alloc_shared(), mma1.alloc_accumulator()
            for ko in T.Pipelined(T.ceildiv(k, tile1.k), num_stages=tile1.stages):
                a.load(A, SFA, bm, ko)
                w1.load(W1, SFW1, 0, ko)
                mma1(a, w1, h)
            for i, j in T.Parallel(tokens, chain.width):
                row, col = T.min(bm * tokens + i, m - 1), T.min(j, hidden - 1)
                h[i, j] = first.apply(h[i, j], row, col, a_scale, w1_scale, bias1)
                if activation is not None:
                    h[i, j] = apply_formula(activation, h[i, j])
                h[i, j] = T.Select(j < hidden, h[i, j], T.float32(0))

            between, w2 = mma2.a.alloc_shared(), mma2.b.alloc_shared()
            row_scales = _row_scales(h, chain.between, hidden_scale) if scaled else None
            between.quantize(h, tensor_scale=row_scales)
            for bn in T.Pipelined(T.ceildiv(n, tile2.n), num_stages=tile2.stages):
                w2.load(W2, SFW2, bn, 0)
                y = mma2.alloc_accumulator()
                mma2(between, w2, y)
                for i, j in T.Parallel(tokens, tile2.n):
                    row, col = bm * tokens + i, bn * tile2.n + j
                    if row < m and col < n:
                        total = y[i, j] if row_scales is None else y[i, j] * row_scales[i]
                        Y[row, col] = second.apply(total, row, col, None, w2_scale, bias2)

    return chained_gemms


@T.macro
def _row_scales(h: Any, format: Format, given: Any) -> Any:
    largest, scales = T.alloc_fragment(h.shape[:1], "float32"), T.alloc_shared(h.shape[:1], "float32")
    if given > 0:
        T.fill(largest, 0)
    else:
        T.reduce_absmax(h, largest, dim=1)
    for i in T.Parallel(h.shape[0]):
        own = tensor_scale_for(largest[i], tensor_scale_target(format, format.rules[0]))
        scales[i] = T.Select(given > 0, given, own)
    return scales
