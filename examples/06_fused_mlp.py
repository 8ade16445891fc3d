"""A whole MLP in one kernel. Each block's slice of the hidden layer never leaves shared memory."""

import tilelang.language as T
import torch

import tl_blockscaled as bs
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma
from tl_blockscaled.testing import Place
from tl_blockscaled.tiling import Tile


def mlp(tile, M, D, H):
    """The tile's N equals its K, so one product's accumulator has the shape of the next one's A."""
    mma = BlockMma(tile)

    @T.prim_func
    def kernel(
        X: mma.a.codes(M, D),
        SFX: mma.a.scales(M, D),
        Gate: mma.b.codes(H, D),
        SFGate: mma.b.scales(H, D),
        Up: mma.b.codes(H, D),
        SFUp: mma.b.scales(H, D),
        Down: mma.b.codes(D, H),
        SFDown: mma.b.scales(D, H),
        Y: T.Tensor((M, D), "float32"),
    ):
        with T.Kernel(T.ceildiv(M, tile.m), T.ceildiv(H, tile.n), threads=tile.threads) as (bm, bh):
            x, w_gate, w_up = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.b.alloc_shared()
            gate, up = mma.alloc_accumulator(), mma.alloc_accumulator()
            for ko in T.Pipelined(T.ceildiv(D, tile.k), num_stages=tile.stages):
                x.load(X, SFX, bm, ko)
                w_gate.load(Gate, SFGate, bh, ko)
                w_up.load(Up, SFUp, bh, ko)
                mma(x, w_gate, gate)
                mma(x, w_up, up)
            for i, j in T.Parallel(tile.m, tile.n):
                gate[i, j] *= T.sigmoid(gate[i, j]) * up[i, j]

            hidden, w_down = mma.a.alloc_shared(), mma.b.alloc_shared()
            hidden.quantize(gate)  # This takes the place of a `load`.
            for bn in T.Pipelined(T.ceildiv(D, tile.n), num_stages=tile.stages):
                w_down.load(Down, SFDown, bn, bh)
                down = mma.alloc_accumulator()
                mma(hidden, w_down, down)
                for i, j in T.Parallel(tile.m, tile.n):
                    if bm * tile.m + i < M and bn * tile.n + j < D:
                        T.atomic_add(Y[bm * tile.m + i, bn * tile.n + j], down[i, j])

    return kernel


def main(place):
    M, D, H = 40, 384, 256
    x = bs.quantize(torch.randn(M, D), "mxfp4")
    gate, up, down = (bs.quantize(torch.randn(n, k) / k**0.5, "mxfp4") for n, k in ((H, D), (H, D), (D, H)))
    g, u = (bs.dequantize(x) @ bs.dequantize(w).T for w in (gate, up))
    hidden = bs.quantize(torch.nn.functional.silu(g) * u, "mxfp4")
    x_values = bs.dequantize(x)
    expected = x_values + bs.dequantize(hidden) @ bs.dequantize(down).T

    tile = Tile(find_atom(place.arch, "mxfp4", "mxfp4"), shape=(32, 128, 128))
    y = x_values.to(place.device, copy=True)  # Blocks add to the residual, in any order.
    parts = [part.to(place.device) for q in (x, gate, up, down) for part in (q.codes, q.scales)]
    place.build(mlp(tile, M, D, H))(*parts, y)
    assert (y.cpu() - expected).norm() < 0.005 * expected.norm()
    print(f"The MLP matches PyTorch on {place}")


if __name__ == "__main__":
    main(Place.here())
