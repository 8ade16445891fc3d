"""Seeded laws of the CPU back end, over random shapes, strides, dtypes and formats."""

import math

import ml_dtypes
import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tl_blockscaled as bs
from tests.formats.cases import NAMES, RECIPES, assert_same_bytes, normal
from tests.oracles import rules
from tl_blockscaled.formats import get_format, pack_codes, unpack_codes

seeded = settings(deadline=None, derandomize=True, max_examples=60)
DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
LEADING = st.lists(st.integers(1, 6), max_size=2) | st.lists(st.integers(120, 135), min_size=1, max_size=1)
KS = st.integers(1, 200)
recipes = st.sampled_from(RECIPES)


@st.composite
def views(draw, shape, dtypes=DTYPES):
    """Values of many sizes, with any order of axes, steps and offset. What lies between them is NaN."""
    order = draw(st.permutations(range(len(shape))))
    strides, size = [0] * len(shape), draw(st.integers(1, 2))
    for axis in order:
        strides[axis], size = size, size * shape[axis] + draw(st.integers(0, 3))
    offset, seed = draw(st.integers(0, 3)), draw(st.integers(0, 1 << 16))
    values = (
        normal(*shape, seed=seed) * normal(*shape, seed=seed + 1).exp2() * 2.0 ** draw(st.integers(-6, 6))
    )
    storage = torch.full((offset + size,), math.nan, dtype=draw(dtypes))
    return storage.as_strided(shape, strides, offset).copy_(values)


tensors = st.tuples(LEADING, KS).flatmap(lambda drawn: views((*drawn[0], drawn[1])))


def decoded(x, recipe):
    """By the oracle, as float64 [rows, K]."""
    return rules.values_of(bs.quantize(x.reshape(-1, x.shape[-1]), **recipe))


@seeded
@given(st.sampled_from(list(rules.ELEMENTS)), st.lists(st.floats(width=32, allow_nan=False), min_size=1))
def test_any_float_encodes_as_in_ml_dtypes(name, values):
    codes = get_format(name).element.encode(torch.tensor(values))
    assert codes.tolist() == rules.rounded(np.float32(values), name).view(np.uint8).tolist()


@seeded
@given(st.sampled_from([4, 6, 8]), st.binary(min_size=1))
def test_packing_and_unpacking_undo_each_other(bits, data):
    packed = torch.tensor(list(data * 3), dtype=torch.uint8)
    codes = unpack_codes(packed, bits)
    assert codes.tolist() == rules.unpacked(packed, bits).tolist()
    assert torch.equal(pack_codes(codes, bits), packed)


@seeded
@given(tensors, recipes)
def test_strides_change_nothing_and_the_bytes_mean_what_the_oracle_reads(x, recipe):
    q = bs.quantize(x, **recipe)
    assert_same_bytes(q, bs.quantize(x.contiguous(), **recipe))
    rebuilt = bs.QuantizedTensor.from_parts(q.codes, q.scale_bytes(), q.format, q.tensor_scale, x.shape)
    assert_same_bytes(rebuilt, q)
    np.testing.assert_array_equal(
        bs.dequantize(q, torch.float64).reshape(-1, x.shape[-1]), decoded(x, recipe)
    )


def representable(name):
    if name == "int4":
        return np.arange(-8.0, 8)
    if name == "uint4":
        return np.arange(16.0)
    kind = rules.ELEMENTS[name]
    values = np.arange(2 ** ml_dtypes.finfo(kind).bits, dtype=np.uint8).view(kind).astype(np.float64)
    return np.unique(values[np.isfinite(values)])


@seeded
@given(tensors, recipes)
def test_each_value_takes_the_nearest_element_under_its_scale(x, recipe):
    matrix = x.reshape(-1, x.shape[-1])
    q, grid = bs.quantize(matrix, **recipe), representable(recipe["format"])
    scales = q.scale_values().double().repeat_interleave(q.format.block_size or x.shape[-1], 1)
    scales = (scales[:, : x.shape[-1]] * (1 if q.tensor_scale is None else q.tensor_scale)).numpy()
    values = matrix.double().numpy()
    if q.format.has_zero_points:
        zeros = q.zero_points().repeat_interleave(q.format.block_size or x.shape[-1], 1)[:, : x.shape[-1]]
        grid = grid - zeros.numpy()[..., None]
    least = np.abs(values[..., None] - scales[..., None] * grid).min(-1)
    # A quotient in float32 may fall on the other side of a tie.
    assert (
        np.abs(rules.values_of(q) - values)
        <= least + (np.abs(values) + np.abs(scales) * q.format.has_zero_points) * 2**-20
    ).all()


def worst_share(name, rule):
    """The largest error over a block's largest magnitude: the widest step, or what the rule may clip."""
    if name == "int4":
        return 1 / 8 + 2**-7
    if name == "uint4":
        return 1 / 15 + 2**-6
    info = ml_dtypes.finfo(rules.ELEMENTS[name])
    clipped = 1 - float(info.max) / 2 ** math.frexp(float(info.max))[1]
    return max(2.0 ** -(info.nmant + 1), clipped if rule in ("floor", "even") else 0)


@seeded
@given(tensors, st.sampled_from([recipe for recipe in RECIPES if recipe.get("rule") != "search"]))
def test_the_error_is_a_bounded_share_of_the_blocks_largest(x, recipe):
    q = bs.quantize(x, **recipe)
    errors = (bs.dequantize(q, torch.float64) - x).abs()
    # NVFP4's least block scale sets a floor under the error, and so does that of a float16 scale.
    floor = 2**-22 if q.tensor_scale is None else 2**-6 * q.tensor_scale
    share, size = worst_share(recipe["format"], recipe.get("rule")), q.format.block_size or x.shape[-1]
    for error, block in zip(errors.split(size, -1), x.double().split(size, -1), strict=True):
        assert (error.amax(-1) <= share * block.abs().amax(-1) + floor).all()


@seeded
@given(st.data(), LEADING, st.integers(1, 140), KS, recipes, st.none() | st.sampled_from(NAMES), DTYPES)
def test_linear_is_a_float32_sum_rounded_once(data, leading, n, k, recipe, kind, out_dtype):
    x, bias = data.draw(views((*leading, k))), data.draw(st.none() | views((n,)))
    w = bs.quantize(data.draw(views((n, k))) / 1024, **recipe)
    y = bs.linear(bs.quantize(x, kind) if kind else x, w, bias, out_dtype)
    assert (y.shape, y.dtype) == ((*leading, n), out_dtype)

    a_values = decoded(x, {"format": kind}) if kind else x.double().reshape(-1, k).numpy()
    w_values, added = rules.values_of(w), 0 if bias is None else bias.double().numpy()
    exact, magnitude = a_values @ w_values.T + added, np.abs(a_values) @ np.abs(w_values).T + np.abs(added)
    info = torch.finfo(out_dtype)
    bound = (k + 4) * 2**-24 * magnitude + np.maximum(np.abs(exact), info.smallest_normal) * info.eps / 2
    assert (np.abs(y.double().reshape(-1, n).numpy() - exact) <= bound).all()
