"""What nvcc makes of prefill attention."""

import pytest
import torch

import tl_blockscaled as bs
from tests.switch import RUN_ALL
from tl_blockscaled import emulate
from tl_blockscaled.backends.attention import plan_attention
from tl_blockscaled.runtime.target import typical_target
from tl_blockscaled.specs.attention import AttentionShape, AttentionSpec
from tl_blockscaled.testing import count_opcodes, main_loop
from tl_blockscaled.toolchain import compile_kernel

MMAS = {
    bs.NVFP4: ("OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X", 64),
    bs.MXFP8: ("QMMA.SF.16832.F32.E4M3.E4M3.E8", 32),
}
"""These are each format's instruction, which is 16 x 8, and its depth."""
KINDS = [(format, size) for format in MMAS for size in (128, 64, 256)]


def recipes(format, size):
    spec, shape = AttentionSpec(format, torch.bfloat16, size, size), AttentionShape(1, 2, 2, 200, 300, 300)
    return list(dict.fromkeys(plan_attention(typical_target("sm_120a"), spec, shape, False).recipes))


@pytest.mark.parametrize(("format", "size"), KINDS if RUN_ALL else [(bs.MXFP8, 128)], ids=str)
def test_both_products_are_block_scaled_and_p_stays_in_registers(format, size):
    kernel = compile_kernel(recipes(format, size)[-1].trace(), "sm_120a")
    (instruction, depth), loop = MMAS[format], main_loop(kernel.sass)
    # A warp has 16 queries, a step 128 keys, and a job at most 128 channels of V.
    scores, values = 128 // 8 * max(size, 128 if format == bs.MXFP8 else 64), min(size, 128) // 8 * 128
    mmas = {name: count for name, count in count_opcodes(loop, modifiers=True).items() if "MMA" in name}
    assert mmas == {instruction: (scores + values) // depth}
    assert not {"STS", "STSM", "STG", "ST", "STL", "LDL", "BAR"} & set(count_opcodes(loop))
    assert kernel.resources.spill_bytes == 0


if RUN_ALL:

    @pytest.mark.parametrize(("format", "size"), KINDS, ids=str)
    def test_the_kernels_before_it_spill_nothing(format, size):
        for recipe in recipes(format, size)[:-1]:
            assert compile_kernel(recipe.trace(), "sm_120a").resources.spill_bytes == 0, recipe

    @pytest.mark.parametrize("format", MMAS, ids=str)
    def test_it_builds_for_hopper_with_software_in_place_of_the_mma(format):
        for recipe in recipes(format, 64):
            kernel = emulate.build(recipe.trace(), "sm_120a").for_gpu("sm_90a")
            assert not {"OMMA", "QMMA", "BPT"} & set(count_opcodes(kernel.sass))
