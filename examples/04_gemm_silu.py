"""A GEMM with a bias and SiLU for any number of rows, and a check of the instructions that it generates."""

import tilelang.language as T
import torch

import tl_blockscaled as bs
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma
from tl_blockscaled.testing import Place, lower, parse_issues
from tl_blockscaled.tiling import Tile


def gemm_silu(tile, N, K):
    mma, M = BlockMma(tile), T.dynamic("M")

    @T.prim_func
    def kernel(
        A: mma.a.codes(M, K),
        SFA: mma.a.scales(M, K),
        B: mma.b.codes(N, K),
        SFB: mma.b.scales(N, K),
        Bias: T.Tensor((N,), "float32"),
        Y: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(M, tile.m), T.ceildiv(N, tile.n), threads=tile.threads) as (bm, bn):
            a, b, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            for ko in T.Pipelined(T.ceildiv(K, tile.k), num_stages=tile.stages):
                a.load(A, SFA, bm, ko)
                b.load(B, SFB, bn, ko)
                mma(a, b, acc)
            for i, j in T.Parallel(tile.m, tile.n):  # acc is an ordinary fragment.
                acc[i, j] += Bias[bn * tile.n + j]
                acc[i, j] *= T.sigmoid(acc[i, j])
            T.copy(acc, Y[bm * tile.m, bn * tile.n])

    return kernel


def main(place):
    M, N, K = 70, 128, 384
    atom = find_atom(place.arch, "mxfp8", "mxfp4")
    tile = Tile(atom, shape=(max(64, atom.m), 64, 128))
    a, b = bs.quantize(torch.randn(M, K), "mxfp8"), bs.quantize(torch.randn(N, K) / K**0.5, "mxfp4")
    bias = torch.randn(N)
    expected = torch.nn.functional.silu(bs.dequantize(a) @ bs.dequantize(b).T + bias)

    a, b, bias = a.to(place.device), b.to(place.device), bias.to(place.device)
    y = torch.empty(M, N, dtype=torch.bfloat16, device=place.device)
    func = gemm_silu(tile, N, K)
    place.build(func)(a.codes, a.scales, b.codes, b.scales, bias, y)
    torch.testing.assert_close(y.cpu().float(), expected, rtol=2**-8, atol=1e-4)
    print(f"GEMM, bias and SiLU match PyTorch on {place}")

    # A tile lists the MMAs that it should issue, and `parse_issues` reads those of the generated source.
    if {"sm_120a", "sm_100a"} & set(atom.archs):
        assert parse_issues(lower(func, place.arch)) == tile.issues()
        print(f"All {len(tile.issues())} MMAs of the generated main loop follow the contract")


if __name__ == "__main__":
    main(Place.here())
