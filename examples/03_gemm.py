"""A whole GEMM: a grid of tiles, each with a pipelined loop along K. Only the tile knows the GPU."""

import tilelang.language as T
import torch

import tl_blockscaled as bs
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma
from tl_blockscaled.testing import Place
from tl_blockscaled.tiling import Tile


def tile_for(arch):
    """Gives a tile that suits large products on that GPU."""
    atom = find_atom(arch, bs.NVFP4, bs.NVFP4)
    if arch == "sm_90a":
        return Tile(atom, shape=(128, 256, 256), warps=(4, 2), stages=3)
    if arch.startswith(("gfx", "sm_8")):
        return Tile(atom)  # NVFP4 is staged as bfloat16 there, so less of K fits.
    return Tile(atom, shape=(128, 128, 256), warps=(2, 2))


def gemm(tile, M, N, K):
    mma = BlockMma(tile)

    @T.prim_func
    def kernel(
        A: mma.a.codes(M, K),
        SFA: mma.a.scales(M, K),
        B: mma.b.codes(N, K),
        SFB: mma.b.scales(N, K),
        alpha: T.float32,
        Y: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(M, tile.m), T.ceildiv(N, tile.n), threads=tile.threads) as (bm, bn):
            a, b, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            for ko in T.Pipelined(T.ceildiv(K, tile.k), num_stages=tile.stages):
                a.load(A, SFA, bm, ko)
                b.load(B, SFB, bn, ko)
                mma(a, b, acc)
            for i, j in T.Parallel(tile.m, tile.n):
                acc[i, j] *= alpha  # The macros apply block scales, and leave tensor scales to you.
            T.copy(acc, Y[bm * tile.m, bn * tile.n])

    return kernel


def main(place):
    M, N, K = 130, 264, 800  # Each ends inside a tile.
    a, b = bs.quantize(torch.randn(M, K), "nvfp4"), bs.quantize(torch.randn(N, K), "nvfp4")
    expected = bs.dequantize(a) @ bs.dequantize(b).T

    alpha = float(a.tensor_scale * b.tensor_scale)
    a, b = a.to(place.device), b.to(place.device)
    y = torch.empty(M, N, dtype=torch.bfloat16, device=place.device)
    place.build(gemm(tile_for(place.arch), M, N, K))(a.codes, a.scales, b.codes, b.scales, alpha, y)
    torch.testing.assert_close(y.cpu().float(), expected, rtol=2**-8, atol=1e-3)
    print(f"The GEMM matches PyTorch on {place}")


if __name__ == "__main__":
    main(Place.here())
