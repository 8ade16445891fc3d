"""The public ops on SM100, with whichever kernels they choose."""

import itertools
from dataclasses import replace

import pytest
import torch

import tl_blockscaled as bs
from tests.formats.cases import RECIPES
from tests.ops import test_chain as chain
from tests.ops import test_fused_quantize as fused
from tests.ops import test_moe as moe
from tests.ops import test_products as products
from tests.ops import test_quantize_formats as quantizers
from tests.ops import test_quantize_tiles as tiles
from tests.ops.test_products import Kernel, poisoned_outputs  # noqa: F401
from tests.oracles.products import exact_activations, exact_in
from tests.sm100.cases import ARCH, ARCHS, sampled
from tl_blockscaled.formats import FORMATS

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@sampled(
    ("kind", "weights", "m", "arch"),
    [(BF16, "nvfp4", 5, "sm_110a")],
    [
        *((BF16, name, m, ARCH) for name, m in itertools.product(FORMATS, (3, 150))),
        *((F16, name, 40, ARCH) for name in ("nvfp4", "mxfp4", "uint4")),
        *(
            (a, w, 70, ARCH)
            for a, w in (("fp8", "int4"), ("fp8_block",) * 2, ("nvfp4", "mxfp4"), (F32, "mxfp8"))
        ),
        *(
            (name, name, m, arch)
            for name in ("nvfp4", "mxfp8")
            for m, arch in zip((1, 70, 300), ARCHS, strict=True)
        ),
    ],
)
def test_linear_is_exact_for_every_format_of_weights(kind, weights, m, arch):
    a, a_values = (exact_in if isinstance(kind, str) else exact_activations)(kind, m, 411, seed=1)
    w, w_values = exact_in(weights, 141, 411, seed=0)
    assert not any("weights" in step for step in bs.explain(a, w, arch=arch).extra_steps)
    assert torch.equal(bs.linear(a, w, out_dtype=F32, emulate=arch).double(), a_values @ w_values.T)


FUSIONS = {
    "residual": products.test_bias_then_function_then_residual_then_one_rounding,
    "gate": products.test_a_gated_product_requantized,
    "experts": products.test_experts_with_any_counts,
    "gpt-oss": products.test_gpt_oss_experts,
}


@sampled(
    ("fusion", "operands"),
    [],
    itertools.product(
        FUSIONS, (("nvfp4", "nvfp4", 150), ("mxfp8", "mxfp4", 13), (BF16, "mxfp4", 13), (BF16, "nvfp4", 150))
    ),
)
def test_fusions_and_experts(fusion, operands):
    FUSIONS[fusion](Kernel("cpu", ARCH, *operands))


LAYERS = {
    "w4a4": moe.Layer(ARCH, "nvfp4", "nvfp4"),
    "w4a4-fixed-scales": moe.Layer("sm_103a", "nvfp4", "nvfp4", 150, hidden=64, scale=1.0),
    "w4a8": moe.Layer("sm_110a", "mxfp4", "mxfp8", 150, hidden=64),
    "w4a16-few": moe.Layer(ARCH, tokens=3, experts=70),
    "w4a16": moe.Layer(ARCH, tokens=150),
}


@sampled("name", [], LAYERS)
def test_a_mixture_of_experts_takes_any_routes(name):
    moe.test_any_routes(LAYERS[name])


@sampled("hidden_scale", [], (None, 2.0**-6))
def test_chained_linear(hidden_scale):
    chain.test_nvfp4_with_one_scale_or_one_for_each_token("cpu", ARCH, hidden_scale)


@sampled("number", [], range(len(RECIPES)))
def test_quantize_gives_the_bytes_of_the_cpu(number):
    dtype, k = ((BF16, 272), (F32, 261), (F16, 272))[number % 3]
    quantizers.test_quantize(RECIPES[number], dtype, k, ARCHS[number // 3 % 3])


@sampled("case", [], quantizers.DECODED)
def test_dequantize(case):
    quantizers.test_dequantize(*case, ARCH)


@sampled("number", [], range(len(tiles.SAMPLE)))
def test_the_quantizer_of_tiles(number):
    tiles.test_the_kernel_is_as_the_oracle_says(*tiles.SAMPLE[number][:-1], ARCH)


@sampled(
    "name",
    ["each_token_gets_its_own_scale"],
    ["rms_norm", "silu_mul_of_two_halves", "the_rotation_is_sylvesters"],
)
def test_a_fused_quantizer(name):
    getattr(fused, f"test_{name}")("cpu", ARCH)


def test_weights_that_no_kernel_takes_are_refused_by_name():
    w = bs.quantize(torch.ones(8, 48), replace(bs.NVFP4, name="own", block_size=24))
    with pytest.raises(ValueError, match="own"):
        bs.linear(torch.ones(4, 48, dtype=BF16), w, emulate=ARCH)
