"""A projection with a scale per token, a LoRA beside it, and a rotary embedding, out as MXFP8."""

import tilelang.language as T
import torch

import tl_blockscaled as bs
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma, QuantizedMatrix
from tl_blockscaled.testing import Place
from tl_blockscaled.tiling import Tile


def rotated_projection(tile, out, K, rank):
    """The tile's N is one head. `Low` is X after the LoRA's first matrix, and `Up` is its second."""
    mma, M, N, half = BlockMma(tile), out.rows, out.k, tile.n // 2

    @T.prim_func
    def kernel(
        X: mma.a.codes(M, K),
        SFX: mma.a.scales(M, K),
        W: mma.b.codes(N, K),
        SFW: mma.b.scales(N, K),
        Alpha: T.Tensor((M,), "float32"),
        Low: T.Tensor((M, rank), "bfloat16"),
        Up: T.Tensor((N, rank), "bfloat16"),
        Angle: T.Tensor((M, half), "float32"),
        Q: out.codes(),
        SFQ: out.scales(),
    ):
        with T.Kernel(T.ceildiv(M, tile.m), T.ceildiv(N, tile.n), threads=tile.threads) as (bm, bn):
            x, w, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            for ko in T.Pipelined(T.ceildiv(K, tile.k), num_stages=tile.stages):
                x.load(X, SFX, bm, ko)
                w.load(W, SFW, bn, ko)
                mma(x, w, acc)

            low, up = T.alloc_shared((tile.m, rank), "bfloat16"), T.alloc_shared((tile.n, rank), "bfloat16")
            side = T.alloc_fragment((tile.m, tile.n), "float32")
            head = T.alloc_shared((tile.m, tile.n), "float32")
            T.copy(Low[bm * tile.m, 0], low)
            T.copy(Up[bn * tile.n, 0], up)
            T.gemm(low, up, side, transpose_B=True, clear_accum=True)
            T.copy(side, head)  # Other threads hold side[i, j] and acc[i, j], so they meet in shared memory.
            for i, j in T.Parallel(tile.m, tile.n):
                head[i, j] += acc[i, j] * Alpha[bm * tile.m + i]

            for i, j in T.Parallel(tile.m, half):
                first, second, angle = head[i, j], head[i, j + half], Angle[bm * tile.m + i, j]
                head[i, j] = first * T.cos(angle) - second * T.sin(angle)
                head[i, j + half] = second * T.cos(angle) + first * T.sin(angle)
            out.quantize(head, Q, SFQ, bm * tile.m, bn * tile.n)

    return kernel


def main(place):
    if place.arch.startswith("gfx"):
        raise SystemExit("This example cannot run on AMD, where our toolchain has no T.sin or T.cos.")
    M, heads, head_size, K, rank = 40, 2, 128, 384, 16
    N = heads * head_size
    x, w = bs.quantize_per_token(torch.randn(M, K)), bs.quantize(torch.randn(N, K) / K**0.5, "nvfp4")
    low, up = torch.randn(M, rank).bfloat16(), torch.randn(N, rank).bfloat16() / 4
    angle = torch.randn(M, head_size // 2)
    y = bs.dequantize(x) @ bs.dequantize(w).T + low.float() @ up.float().T
    turned = torch.complex(*y.view(M, heads, head_size).chunk(2, -1)) * torch.exp(1j * angle[:, None])
    expected = bs.quantize(torch.cat([turned.real, turned.imag], -1).view(M, N), "mxfp8")

    tile = Tile(find_atom(place.arch, "nvfp4", "nvfp4"), shape=(32, head_size, 128))
    out = QuantizedMatrix("mxfp8", (M, N), place.arch)
    q = out.empty(place.device)
    inputs = x.codes, x.scales, w.codes, w.scales, x.tensor_scale * w.tensor_scale, low, up, angle
    kernel = place.build(rotated_projection(tile, out, K, rank))
    kernel(*(each.to(place.device) for each in inputs), q.codes, q.scales)
    assert (bs.dequantize(q.cpu()) != bs.dequantize(expected)).float().mean() < 0.005
    print(f"The rotated projection matches PyTorch on {place}")


if __name__ == "__main__":
    main(Place.here())
