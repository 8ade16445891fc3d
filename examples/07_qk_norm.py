"""Attention's query: bfloat16 in, quantized on the spot, projected, normalized per head, and out as MXFP8."""

import tilelang.language as T
import torch

import tl_blockscaled as bs
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma, QuantizedMatrix
from tl_blockscaled.testing import Place
from tl_blockscaled.tiling import Tile


def query(tile, out):
    """The tile's K is a whole row of X, which is quantized once for all heads. Its N is one head."""
    mma, M, N = BlockMma(tile), out.rows, out.k

    @T.prim_func
    def kernel(
        X: T.Tensor((M, tile.k), "bfloat16"),
        W: mma.b.codes(N, tile.k),
        SFW: mma.b.scales(N, tile.k),
        Gain: T.Tensor((tile.n,), "float32"),
        Q: out.codes(),
        SFQ: out.scales(),
    ):
        with T.Kernel(T.ceildiv(M, tile.m), threads=tile.threads) as bm:
            x, w = mma.a.alloc_shared(), mma.b.alloc_shared()
            floats = T.alloc_fragment((tile.m, tile.k), "float32")
            squares = T.alloc_fragment((tile.m, tile.n), "float32")
            sums = T.alloc_fragment((tile.m,), "float32")
            T.copy(X[bm * tile.m, 0], floats)
            x.quantize(floats)
            for head in T.Pipelined(T.ceildiv(N, tile.n), num_stages=tile.stages):
                w.load(W, SFW, head, 0)
                q = mma.alloc_accumulator()
                mma(x, w, q)
                for i, j in T.Parallel(tile.m, tile.n):
                    squares[i, j] = q[i, j] * q[i, j]
                T.reduce_sum(squares, sums, dim=1)
                for i, j in T.Parallel(tile.m, tile.n):
                    q[i, j] *= T.rsqrt(sums[i] / tile.n + 1e-6) * Gain[j]
                out.quantize(q, Q, SFQ, bm * tile.m, head * tile.n)

    return kernel


def main(place):
    M, heads, head_size, K = 40, 5, 64, 256
    x, gain = torch.randn(M, K).bfloat16(), torch.rand(head_size) + 0.5
    w = bs.quantize(torch.randn(heads * head_size, K), "mxfp4")
    y = (bs.dequantize(bs.quantize(x, "mxfp4")) @ bs.dequantize(w).T).view(M, heads, head_size)
    expected = bs.quantize(torch.nn.functional.rms_norm(y, (head_size,), gain, 1e-6).view(M, -1), "mxfp8")

    atom = find_atom(place.arch, "mxfp4", "mxfp4")
    tile = Tile(atom, shape=(max(32, atom.m), head_size, K))
    out = QuantizedMatrix("mxfp8", (M, heads * head_size), place.arch)
    q = out.empty(place.device)
    inputs = [each.to(place.device) for each in (x, w.codes, w.scales, gain)]
    place.build(query(tile, out))(*inputs, q.codes, q.scales)
    assert (bs.dequantize(q.cpu()) != bs.dequantize(expected)).float().mean() < 0.005
    print(f"The normalized query matches PyTorch on {place}")


if __name__ == "__main__":
    main(Place.here())
