"""A persistent GEMM with a bias, GELU and a quantized output, at the speed of the library's own."""

from functools import partial

import tilelang.language as T
import torch

import tl_blockscaled as bs
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma, Epilogue, Output, Pipeline, Schedule, sigmoid
from tl_blockscaled.testing import Place
from tl_blockscaled.tiling import Tile


def gelu_gemm(tile, schedule, N, K):
    mma, M = BlockMma(tile), T.dynamic("M")
    pipeline = Pipeline(mma, schedule, shape=(M, N, K))
    output = Output(Epilogue(a_scale="scalar", w_scale="scalar", bias="bfloat16", out_format="mxfp8"), M, N)

    @T.macro
    def load(A, SFA, W, SFW, stage, job, step):
        stage.a.load(A, SFA, job.block_m, step)
        stage.b.load(W, SFW, job.block_n, step)

    @T.macro
    def multiply(stage, acc):
        mma(stage.a, stage.b, acc)

    @T.macro
    def finish(out, job, acc):
        sums = mma.read(acc)  # This is an ordinary fragment.
        out.apply_scales_and_bias(sums, job)
        for i, j in T.Parallel(tile.m, tile.n):
            sums[i, j] *= sigmoid(1.702 * sums[i, j])  # This approximates GELU.
        out.store(sums, job)  # It quantizes, and masks the edges.

    @T.prim_func
    def kernel(A: mma.a.codes(M, K), SFA: mma.a.scales(M, K), W: mma.b.codes(N, K), SFW: mma.b.scales(N, K)):
        out = output.declare()  # This appends the output's parameters to the kernel's.
        pipeline.run(partial(load, A, SFA, W, SFW), multiply, partial(finish, out))

    return kernel, mma, output, pipeline


def main(place):
    M, N, K = 130, 288, 800
    x = bs.quantize(torch.randn(M, K), "nvfp4").to(place.device)
    w = bs.quantize(torch.randn(N, K) / K**0.5, "nvfp4").to(place.device)
    bias = torch.randn(N).bfloat16().to(place.device)

    tile = Tile.default(find_atom(place.arch, "nvfp4", "nvfp4", prepared=True), M)
    kernel, mma, output, pipeline = gelu_gemm(tile, Schedule.persistent(place.sm_count), N, K)
    weights = mma.b.arguments(w)  # This may repack them, so keep it from call to call.
    y = output.empty(place.device, rows=M)
    appended = *output.arguments(y, a_scale=x, w_scale=w, bias=bias), *pipeline.arguments(place.device)
    place.build(kernel)(*mma.a.arguments(x), *weights, *appended)

    sums = bs.dequantize(x.cpu()) @ bs.dequantize(w.cpu()).T + bias.cpu()
    expected = bs.quantize(sums * torch.sigmoid(1.702 * sums), "mxfp8")
    # Sums in another order may round a value near a tie the other way.
    assert (bs.dequantize(y.cpu()) != bs.dequantize(expected)).float().mean() < 0.005
    print(f"The persistent GEMM matches PyTorch on {place}")


if __name__ == "__main__":
    main(Place.here())
