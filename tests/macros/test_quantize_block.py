"""The quantizing macro as the author of a fused kernel uses it, and the instructions that it becomes."""

from dataclasses import replace

import pytest
import tilelang.language as T
import torch

import tl_blockscaled as bs
from tests.formats.cases import spread
from tl_blockscaled import emulate
from tl_blockscaled.macros.quantize import SOURCE, quantize_block
from tl_blockscaled.testing import count_opcodes
from tl_blockscaled.toolchain import compile_kernel


def one_warp(formats, rule, arch, held):
    """Each lane holds `held` values, and writes its first word and its block's scale in each format."""

    @T.macro
    def quantize(X, Out, index, values, words):
        lane = T.get_thread_binding()
        for i in T.unroll(held):
            values[i] = X[lane, i]
        Out[index, lane, 1] = quantize_block(formats[index], rule, arch, values, None, words)
        Out[index, lane, 0] = words[0]

    @T.prim_func
    def kernel(X: T.Tensor((32, held), "float32"), Out: T.Tensor((len(formats), 32, 2), "uint32")):
        with T.Kernel(1, threads=32):
            T.import_source(SOURCE)
            values, words = T.alloc_local((held,), "float32"), T.alloc_local((held,), "uint32")
            for index in tuple(range(len(formats))):
                quantize(X, Out, index, values, words)

    return kernel


MX = (bs.MXFP4, bs.MXFP6_E2M3, bs.MXFP6_E3M2, bs.MXFP8, bs.MXFP8_E5M2)


def test_eight_lanes_share_a_block():
    x, out = spread(4, 32, 9), torch.zeros(len(MX), 32, 2, dtype=torch.uint32)
    emulate.build(one_warp(MX, "search", "sm_90a", held=4), "sm_90a")(x.view(32, 4), out)
    for format, lanes in zip(MX, out.view(torch.uint8), strict=True):
        expected = bs.quantize(x, format, "search")
        assert torch.equal(lanes[:, : format.element.bits // 2].reshape(4, -1), expected.codes)
        assert torch.equal(lanes[:, 4].view(4, 8), expected.scale_bytes().expand(4, 8))


@pytest.mark.parametrize(
    ("arch", "types"), [("sm_90a", {"E4M3", "E5M2"}), ("sm_120a", {"E2M1", "E2M3", "E3M2", "E4M3", "E5M2"})]
)
def test_the_hardware_converts_every_type_that_it_can(arch, types):
    opcodes = count_opcodes(compile_kernel(one_warp(MX, "ceil", arch, held=8), arch).sass, modifiers=True)
    assert {opcode.split(".")[2] for opcode in opcodes if opcode.startswith("F2FP.SATFINITE")} == types


@pytest.mark.parametrize(
    ("format", "held"), [(bs.MXFP4, 12), (bs.INT4, 2), (bs.FP8, 16), (replace(bs.MXFP4, block_size=96), 16)]
)
def test_a_block_that_does_not_fit_a_warp_is_refused(format, held):
    with pytest.raises(ValueError, match="the lanes of one warp cannot hold a block"):
        one_warp([format], None, "sm_90a", held)
