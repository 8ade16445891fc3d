"""The first GEMM of a mixture of experts: each expert gathers its own tokens, and a gate follows."""

from functools import partial

import tilelang.language as T
import torch

import tl_blockscaled as bs
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma, Epilogue, Output, Pipeline, Schedule
from tl_blockscaled.testing import Place
from tl_blockscaled.tiling import Tile


def gathering_gemm(tile, schedule, E, N, K):
    """`Order` lists the tokens of the first expert, then those of the second, and so on."""
    mma, tokens, M = BlockMma(tile), T.dynamic("tokens"), T.dynamic("M")
    pipeline = Pipeline(mma, schedule, shape=(M, N, K), experts=E)
    output = Output(Epilogue(gate=bs.swiglu), M, N, experts=E)

    @T.macro
    def load(X, SFX, W, SFW, Order, stage, job, step):
        stage.a.load_rows(X, SFX, lambda i: Order[job.row(i)], step)
        stage.b.load(W, SFW, job.block_n, step)

    @T.prim_func
    def kernel(
        X: mma.a.codes(tokens, K),
        SFX: mma.a.scales(tokens, K),
        W: mma.b.codes((E, N), K),
        SFW: mma.b.scales((E, N), K),
        Order: T.Tensor((M,), "int32"),
    ):
        # With no `multiply`, a step is the one product. The output alone is a whole `finish`.
        pipeline.run(partial(load, X, SFX, W, SFW, Order), None, output.declare())

    return kernel, mma, output, pipeline


def main(place):
    tokens, E, top, N, K = 37, 4, 2, 160, 384
    x, w = bs.quantize(torch.randn(tokens, K), "mxfp4"), bs.quantize(torch.randn(E, N, K) / K**0.5, "mxfp4")
    # Each token chooses `top` experts. Sorting all those choices by expert gives the order to gather in.
    experts, slots = torch.randn(tokens, E).topk(top).indices.flatten().sort()
    order, counts = (slots // top).int(), experts.bincount(minlength=E)
    sums = torch.einsum("mk,mnk->mn", bs.dequantize(x)[order], bs.dequantize(w)[experts])
    expected = torch.nn.functional.silu(sums[:, 0::2]) * sums[:, 1::2]

    tile = Tile.default(find_atom(place.arch, "mxfp4", "mxfp4", prepared=True), m=32)
    kernel, mma, output, pipeline = gathering_gemm(tile, Schedule.persistent(place.sm_count), E, N, K)
    operands = *mma.a.arguments(x.to(place.device)), *mma.b.arguments(w.to(place.device))
    y = output.empty(place.device, rows=len(order))
    appended = *output.arguments(y), *pipeline.arguments(place.device, counts)
    place.build(kernel)(*operands, order.to(place.device), *appended)
    torch.testing.assert_close(y.cpu().float(), expected, rtol=2**-7, atol=1e-3)
    print(f"The gathering GEMM matches PyTorch on {place}")


if __name__ == "__main__":
    main(Place.here())
