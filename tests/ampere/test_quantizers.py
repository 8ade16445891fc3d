"""The quantizers on Ampere and Ada, most of which have no instruction that rounds to FP8."""

import torch
from torch.nn.functional import rms_norm, silu

import tl_blockscaled as bs
from tests.ampere.places import everywhere
from tests.formats.cases import NAMES, RECIPES, assert_as_the_oracle_says, assert_same_bytes, quantizer_inputs
from tests.ops.test_fused_quantize import assert_quantizes, noise
from tests.oracles.rules import values_of

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@everywhere(
    "name dtype",
    [("sm_80", "nvfp4", BF16), ("sm_86", "mxfp8_e5m2", F32)],
    [*(("sm_80", name, BF16) for name in NAMES[1:]), ("sm_89", "nvfp4", F16)],
    [("sm_89", name, F16) for name in NAMES[1:]],
)
def test_there_and_back(place, name, dtype):
    # The integer formats take float16 scales from a float16 input.
    scale_dtype = F16 if "int4" in name and dtype == F16 else None
    quantizer = bs.Quantizer(bs.formats.get_format(name, None, scale_dtype))
    x, inputs = quantizer_inputs(quantizer, (141, 424))
    q = place(bs.quantize, x.to(dtype), name, **inputs)
    assert_as_the_oracle_says(q, x.to(dtype), quantizer, **inputs)
    expected = torch.from_numpy(values_of(q)).float()
    torch.testing.assert_close(place(bs.dequantize, q, F32), expected, rtol=2**-23, atol=0, equal_nan=True)


@everywhere("number", [], [("sm_80", 2)], [("sm_80", number) for number in range(3, len(RECIPES))])
def test_every_rule(place, number):
    x = quantizer_inputs(bs.Quantizer("mxfp8"), (37, 261))[0].bfloat16()
    assert_same_bytes(place(bs.quantize, x, **RECIPES[number]), bs.quantize(x, **RECIPES[number]))


@everywhere(
    "name option",
    [("sm_87", "fp8", "transposed")],
    [("sm_80", "nvfp4", "stochastic"), ("sm_80", "mxfp8", "transposed"), ("sm_80", "mxfp6_e3m2", "given")],
    [("sm_86", name, option) for name in NAMES for option in ("stochastic", "transposed")],
)
def test_tiles(place, name, option):
    options = {
        "transposed": {"transposed": True},
        "stochastic": {"rounding": "stochastic", "block_rows": 16},
        "given": {"rule": "given"},
    }
    quantizer = bs.Quantizer(name, **options[option])
    x, inputs = quantizer_inputs(quantizer, (301, 136))
    q = place(bs.quantize, x.bfloat16(), quantizer, **inputs)
    assert_as_the_oracle_says(q, x.bfloat16(), quantizer, **inputs)


@everywhere("name", [("sm_80", "fp8")], [("sm_80", "nvfp4")], [("sm_89", "mxfp8")])
def test_rms_norm_of_a_sum(place, name):
    x, residual, weight = noise(9, 1064), noise(9, 1064, seed=1), noise(2, 1064)[1]
    q, total = place(bs.rms_norm_quantize, x, weight, name, residual=residual)
    assert torch.equal(total, x + residual)
    assert_quantizes(q, rms_norm((x + residual).double(), (1064,), weight.double(), 1e-6), name)


@everywhere("k", [], [("sm_80", 1088)], [("sm_89", 192)])
def test_the_other_fused_steps(place, k):
    gate, up = noise(131, k), noise(131, k, seed=1)
    assert_quantizes(place(bs.silu_mul_quantize, gate, up, "mxfp8"), silu(gate.double()) * up, "mxfp8")
    assert_quantizes(place(bs.quantize_per_token, gate), gate, "nvfp4", flips=0)
    # Sums of small integers, over the root of 64, are exact.
    x = (gate.float() * 8).round().clamp(-200, 200)
    matrix = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(64)] for i in range(64)]) / 8
    expected = bs.quantize((x.view(131, -1, 64) @ matrix).view(131, -1), "mxfp4")
    rotated = place(bs.hadamard_quantize, x.bfloat16(), "mxfp4", size=64)
    assert torch.equal(bs.dequantize(rotated), bs.dequantize(expected))
