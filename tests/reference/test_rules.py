"""Each scale rule on the CPU, against its restatement and on hard inputs."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tl_blockscaled as bs
from tests.formats.cases import MX, MX_RULES, every_recipe, normal, spread
from tests.oracles.rules import mx_exponent, rounded, squared_error, unpacked, values_of


def boundaries():
    """Blocks whose largest value is each number of five mantissa bits, and the float32 on either side."""
    tops = 1 + torch.arange(32) / 32
    tops = torch.cat([tops, tops.nextafter(2 * tops), tops.nextafter(tops / 2)])
    return torch.cat([-tops[:, None], normal(96, 31).clamp(-3, 3) / 4], dim=1)


@pytest.mark.parametrize("rule", MX_RULES)
@pytest.mark.parametrize("name", MX)
def test_mx_rules(name, rule):
    x = torch.cat([boundaries(), spread(100, 32, 124), normal(4, 32) * 1e-41, normal(4, 32) * 1e-38])
    q, blocks = bs.quantize(x, name, rule), x.double().numpy()
    exponents = np.array([mx_exponent(block, name, rule) for block in blocks])[:, None]
    np.testing.assert_array_equal(q.scale_bytes().numpy(), exponents + 127)
    codes = [unpacked(row, len(row) // 4) for row in q.codes]
    np.testing.assert_array_equal(codes, rounded(blocks / 2.0**exponents, name).view(np.uint8))


@pytest.mark.parametrize(("name", "rule"), [("mxfp4", "even"), *((name, "ceil") for name in MX[1:])])
def test_default_mx_rules(name, rule):
    assert torch.equal(bs.quantize(boundaries(), name).scales, bs.quantize(boundaries(), name, rule).scales)


@pytest.mark.parametrize(
    ("top", "rule", "byte", "value"),
    [(5.5, "floor", 127, 6), (5.5, "ceil", 127, 6), (7, "floor", 127, 6), (7, "ceil", 128, 8)],
)
def test_mxfp4_by_hand(top, rule, byte, value):
    q = bs.quantize(torch.full((1, 32), float(top)), "mxfp4", rule)
    assert (q.scale_bytes().item(), bs.dequantize(q)[0, 0].item()) == (byte, value)


def test_nvfp4_search_finds_the_best_of_nine_scales():
    x = spread(200, 16, 9)
    q = bs.quantize(x, "nvfp4", "search")
    g = np.float32(x.abs().max().item()) / np.float32(6 * 256)
    assert q.tensor_scale.item() == g
    for block, values in zip(x.double().numpy(), values_of(q), strict=True):
        wanted = np.clip(np.float32(np.abs(block).max()) / np.float32(6) / g, 2**-6, 448)
        first = int(wanted.astype(ml_dtypes.float8_e4m3fn).view(np.uint8))
        nearby = np.arange(first - 2, min(first + 7, 0x7F), dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
        least = min(squared_error(block, float(scale) * float(g), "nvfp4") for scale in nearby)
        assert ((values - block) ** 2).sum() == pytest.approx(least, rel=1e-5)


def test_a_tie_in_search_goes_to_the_smaller_scale():
    sixes = torch.full((1, 32), 6.0)
    assert bs.quantize(sixes, "nvfp4", "search", 1.0).scale_bytes().tolist() == [[0x38, 0x38]]
    assert bs.quantize(sixes, "mxfp4", "search").scale_bytes().item() == 127


def test_fp8_divides_each_row_by_its_largest_over_448():
    x = spread(50, 77, 100)
    q, scales = bs.quantize(x, "fp8"), np.abs(x.numpy()).max(1, keepdims=True) / np.float32(448)
    np.testing.assert_array_equal(q.scale_bytes().numpy(), scales)
    np.testing.assert_array_equal(q.codes.numpy(), rounded(x.numpy() / scales, "fp8").view(np.uint8))


@pytest.mark.parametrize(("group_size", "size"), [(None, 128), (32, 32), (64, 64), (-1, 384), (384, 384)])
@pytest.mark.parametrize(
    ("dtype", "twin"),
    [(torch.float32, ml_dtypes.bfloat16), (torch.bfloat16, ml_dtypes.bfloat16), (torch.float16, np.float16)],
)
def test_int4_puts_each_groups_largest_on_minus_eight(group_size, size, dtype, twin):
    x = spread(20, 384, 8).to(dtype)
    x[0, :2], x[1, :2] = torch.tensor([9, -9]), torch.tensor([-9, 9])
    q, groups = bs.quantize(x, "int4", group_size=group_size), x.float().numpy().reshape(20, -1, size)
    low, high = groups.min(-1), groups.max(-1)
    scales = (np.where(high >= -low, high, low) / -8).astype(twin).astype(np.float32)
    assert q.scales.dtype == getattr(torch, twin.__name__)
    np.testing.assert_array_equal(q.scale_values().numpy(), scales)
    expected = np.rint(groups / scales[..., None]).clip(-8, 7).reshape(20, -1) + 8
    np.testing.assert_array_equal([unpacked(row, 4) for row in q.codes], expected)


def test_a_float16_scale_saturates_or_gives_up_finitely():
    x = torch.tensor([[1e7], [1e-9]]).expand(2, 32)
    q = bs.quantize(x, "int4", group_size=32, scale_dtype=torch.float16)
    assert q.scale_values().tolist() == [[-65504], [1]]
    assert bs.dequantize(q)[:, 0].tolist() == [8 * 65504, 0]


@every_recipe
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_block_that_is_not_finite_gets_the_nan_scale_and_changes_no_other(recipe, bad):
    x = normal(3, 256)
    x[1, 3] = 0
    clean = bs.quantize(x, **recipe)
    x[1, 3] = bad
    q = bs.quantize(x, **recipe)
    scales, codes = clean.scale_values(), clean.codes.view(*clean.scale_bytes().shape, -1)
    scales[1, 0], codes[1, 0] = torch.nan, 0x88 if recipe["format"] == "int4" else 0
    torch.testing.assert_close(q.scale_values(), scales, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(q.codes, codes.flatten(1))


@every_recipe
def test_zeros_and_tiny_values(recipe):
    name, q = recipe["format"], bs.quantize(-torch.zeros(2, 70), **recipe)
    assert q.codes.unique().tolist() == [0x88 if name == "int4" else 0]
    assert not bs.dequantize(q).any()
    if name != "nvfp4":
        assert q.scale_values().unique().tolist() == [2.0**-127 if name in MX else 1]
    for tiny in (1e-42, 1e-45):
        q = bs.quantize(torch.full((2, 70), tiny), **recipe)
        assert q.scale_values().isfinite().all()
        assert ((bs.dequantize(q) - tiny).abs() <= 1e-42).all()


@every_recipe
@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (2, 0, 5), (33,)])
def test_odd_shapes_come_back(recipe, shape):
    x = torch.full(shape, 7.5 if recipe["format"] == "uint4" else 6.0)
    torch.testing.assert_close(bs.dequantize(bs.quantize(x, **recipe)), x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "mxfp4", "tensor_scale": 2.0}, "mxfp4 has no tensor scale"),
        ({"format": "mxfp8", "rule": "nearest"}, "choose from ceil, floor, even, search"),
        ({"format": "mxfp4", "group_size": 64}, "fixed group size, 32"),
        ({"format": "int4", "group_size": 48}, "group_size is one of"),
        ({"format": "int4", "group_size": 0}, "group_size is one of"),
        ({"format": "int4", "scale_dtype": torch.float32}, "torch.bfloat16 or torch.float16"),
        ({"format": "fp8", "scale_dtype": torch.float16}, "always float32"),
    ],
)
def test_options_that_a_format_lacks_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bs.quantize(torch.ones(2, 96), **arguments)
