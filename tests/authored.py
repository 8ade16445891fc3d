"""A GEMM as the tutorial teaches it, whose pipeline is TileLang's."""

import tilelang.language as T

from tl_blockscaled.macros import BlockMma


def pipelined_gemm(tile, n, k):
    mma, m = BlockMma(tile), T.dynamic("m")

    @T.prim_func
    def gemm(
        a_codes: mma.a.codes(m, k),
        a_scales: mma.a.scales(m, k),
        w_codes: mma.b.codes(n, k),
        w_scales: mma.b.scales(n, k),
        out: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(T.ceildiv(m, tile.m), T.ceildiv(n, tile.n), threads=tile.threads) as (bm, bn):
            a, w, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            for ko in T.Pipelined(T.ceildiv(k, tile.k), num_stages=tile.stages):
                a.load(a_codes, a_scales, bm, ko)
                w.load(w_codes, w_scales, bn, ko)
                mma(a, w, acc)
            T.copy(acc, out[bm * tile.m, bn * tile.n])

    return gemm
