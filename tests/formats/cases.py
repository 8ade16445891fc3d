"""The formats and rules to test, and inputs that are hard for them."""

import numpy as np
import pytest
import torch

import tl_blockscaled as bs
from tests.oracles.quantizer import quantized_values
from tests.oracles.rules import values_of

MX = ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2")
NAMES = ("nvfp4", *MX, "fp8", "fp8_block", "int4", "uint4")
MX_RULES = ("floor", "ceil", "even", "search")
RECIPES = [
    *({"format": "nvfp4", "rule": rule} for rule in ("nearest", "ceil", "search")),
    *({"format": name, "rule": rule} for name in MX for rule in MX_RULES),
    {"format": "fp8"},
    *({"format": "int4", "group_size": size} for size in (32, 64, 128, "row")),
    {"format": "int4", "scale_dtype": torch.float16},
    {"format": "fp8_block"},
    *({"format": "uint4", "group_size": size} for size in (32, 128, "row")),
    {"format": "uint4", "scale_dtype": torch.float16},
]
"""Arguments of `quantize`."""


def label(recipe):
    return "-".join(map(str, recipe.values()))


every_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=label)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def spread(rows, k, binades, seed=0):
    """Rows from 2^-binades to 2^binades, with blocks that differ within each."""
    steps = torch.arange(k).div(16, rounding_mode="floor") % 5
    return normal(rows, k, seed=seed) * torch.linspace(-binades, binades, rows)[:, None].exp2() / (1 + steps)


def assert_same_bytes(actual: bs.QuantizedTensor, expected: bs.QuantizedTensor):
    assert (actual.format, actual.shape) == (expected.format, expected.shape)
    for part in ("scales", "codes"):
        ours, theirs = (getattr(q, part).cpu().view(torch.uint8) for q in (actual, expected))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    torch.testing.assert_close(actual.tensor_scale, expected.tensor_scale, rtol=0, atol=0, check_device=False)


def quantizer_inputs(quantizer, shape, seed=0):
    """An input with zeros, NaN and Inf in it, and whatever else the quantizer needs, by keyword."""
    x = spread(shape[0], shape[1], 4, seed)
    x[3, -1], x[-1, 0], x[16:32, 16:32], x[9] = torch.nan, torch.inf, 0, 0
    inputs = {"tensor_scale": 0.03} if quantizer.format.has_tensor_scale else {}
    if quantizer.rounding == "stochastic":
        inputs["seed"] = -0x123456789ABCDEF - seed
    if quantizer.rule == "given":
        rows, k = shape[::-1] if quantizer.transposed else shape
        scales = normal(-(-rows // quantizer.block_rows), quantizer.format.blocks(k), seed=seed + 1)
        inputs["block_scales"] = scales if quantizer.format.name == "int4" else scales.abs()
        inputs["block_scales"][-1, -1] = 0
    return x, inputs


def assert_as_the_oracle_says(q, x, quantizer, tensor_scale=1.0, seed=None, block_scales=None):
    unscaled = bs.QuantizedTensor(q.codes, q.scales, q.format, q.shape).cpu()
    expected = quantized_values(x, quantizer, tensor_scale, seed, block_scales)
    np.testing.assert_array_equal(values_of(unscaled), expected)
