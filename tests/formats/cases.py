"""The formats and rules to test, and inputs that are hard for them."""

import pytest
import torch

import tl_blockscaled as bs

MX = ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2")
NAMES = ("nvfp4", *MX, "fp8", "int4")
MX_RULES = ("floor", "ceil", "even", "search")
RECIPES = [
    *({"format": "nvfp4", "rule": rule} for rule in ("nearest", "ceil", "search")),
    *({"format": name, "rule": rule} for name in MX for rule in MX_RULES),
    {"format": "fp8"},
    *({"format": "int4", "group_size": size} for size in (32, 64, 128, "row")),
    {"format": "int4", "scale_dtype": torch.float16},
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
