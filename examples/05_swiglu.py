"""Gate and up GEMMs, SwiGLU, and quantization for the next layer, in one kernel."""

import tilelang.language as T
import torch

import tl_blockscaled as bs
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma, QuantizedMatrix
from tl_blockscaled.testing import Place
from tl_blockscaled.tiling import Tile


def swiglu(tile, out, K):
    """`out` describes the quantized result. Each alpha is the product of two tensor scales."""
    mma, M, N = BlockMma(tile), out.rows, out.k

    @T.prim_func
    def kernel(
        X: mma.a.codes(M, K),
        SFX: mma.a.scales(M, K),
        Gate: mma.b.codes(N, K),
        SFGate: mma.b.scales(N, K),
        Up: mma.b.codes(N, K),
        SFUp: mma.b.scales(N, K),
        gate_alpha: T.float32,
        up_alpha: T.float32,
        out_scale: T.float32,
        H: out.codes(),
        SFH: out.scales(),
    ):
        with T.Kernel(T.ceildiv(M, tile.m), T.ceildiv(N, tile.n), threads=tile.threads) as (bm, bn):
            x, w_gate, w_up = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.b.alloc_shared()
            gate, up = mma.alloc_accumulator(), mma.alloc_accumulator()
            for ko in T.Pipelined(T.ceildiv(K, tile.k), num_stages=tile.stages):
                x.load(X, SFX, bm, ko)
                w_gate.load(Gate, SFGate, bn, ko)
                w_up.load(Up, SFUp, bn, ko)
                mma(x, w_gate, gate)
                mma(x, w_up, up)
            for i, j in T.Parallel(tile.m, tile.n):
                gate[i, j] *= gate_alpha
                gate[i, j] *= T.sigmoid(gate[i, j]) * up[i, j] * up_alpha
            out.quantize(gate, H, SFH, bm * tile.m, bn * tile.n, out_scale)

    return kernel


def main(place):
    M, N, K, out_scale = 70, 208, 384, 2.0**-6
    x = bs.quantize(torch.randn(M, K), "nvfp4")
    gate, up = (bs.quantize(torch.randn(N, K) / K**0.5, "nvfp4") for _ in range(2))
    g, u = (bs.dequantize(x) @ bs.dequantize(w).T for w in (gate, up))
    expected = bs.quantize(torch.nn.functional.silu(g) * u, "nvfp4", tensor_scale=out_scale)

    tile = Tile(find_atom(place.arch, "nvfp4", "nvfp4"), shape=(64, 128, 64), warps=(4, 2))
    out = QuantizedMatrix("nvfp4", (M, N), place.arch)
    h = out.empty(place.device, out_scale)
    parts = [part.to(place.device) for q in (x, gate, up) for part in (q.codes, q.scales)]
    alphas = [float(x.tensor_scale * w.tensor_scale) for w in (gate, up)]
    place.build(swiglu(tile, out, K))(*parts, *alphas, out_scale, h.codes, h.scales)
    # Sums in another order may round a value near a tie the other way.
    assert (bs.dequantize(h.cpu()) != bs.dequantize(expected)).float().mean() < 0.005
    print(f"SwiGLU matches PyTorch on {place}")


if __name__ == "__main__":
    main(Place.here())
