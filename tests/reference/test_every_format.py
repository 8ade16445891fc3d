"""`QuantizedTensor`, `dequantize` and `linear` on the CPU, for every format."""

import itertools
import pickle

import pytest
import torch

import tl_blockscaled as bs
from tests.formats.cases import MX, NAMES, assert_same_bytes, every_recipe, normal, spread
from tests.oracles.rules import values_of

from_parts = bs.QuantizedTensor.from_parts


@every_recipe
@pytest.mark.parametrize("k", [128, 201])
def test_dequantize_from_parts_pickle_and_cat(recipe, k):
    q = bs.quantize(spread(131, k, 6), **recipe)
    expected = torch.from_numpy(values_of(q))
    assert torch.equal(bs.dequantize(q, torch.float64), expected)
    assert torch.equal(bs.dequantize(q), expected.float())
    assert_same_bytes(pickle.loads(pickle.dumps(q)), q)
    assert_same_bytes(from_parts(q.codes, q.scale_bytes(), q.format, q.tensor_scale, q.shape), q)
    other = bs.quantize(normal(3, k), **recipe)
    joined = torch.cat([torch.from_numpy(values_of(other)), expected])
    assert torch.equal(bs.dequantize(bs.cat([other, q]), torch.float64), joined)


@pytest.mark.parametrize("name", MX)
def test_mx_scales_lie_in_k_major_chunks(name):
    q = bs.quantize(spread(130, 160, 60), name)
    expected = torch.zeros(2048, dtype=torch.uint8)
    for m, j in itertools.product(range(130), range(5)):
        expected[512 * (m // 128 * 2 + j // 4) + 16 * (m % 32) + 4 * (m // 32 % 4) + j % 4] = q.scale_bytes()[
            m, j
        ]
    assert torch.equal(q.scales, expected)


def test_the_ends_of_ue8m0():
    ones = torch.full((4, 16), 0x22, dtype=torch.uint8)
    scales = torch.tensor([[0], [134], [254], [255]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    expected = torch.tensor([2.0**-127, 128, 2.0**127, torch.nan])
    actual = bs.dequantize(from_parts(ones, scales, "mxfp4"))[:, 0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("groups", "size"), [(8, 32), (4, 64), (2, 128), (1, "row")])
def test_int4_takes_its_group_and_scale_type_from_its_parts(dtype, groups, size):
    q = from_parts(torch.full((2, 128), 0xF0).byte(), torch.full((2, groups), -0.5, dtype=dtype), "int4")
    assert (q.format.group_size, q.shape) == (size, (2, 256))
    assert bs.dequantize(q)[1, -2:].tolist() == [4, -3.5]


def test_what_lies_past_k_in_int4_codes_becomes_zero():
    q = from_parts(torch.zeros(1, 16).byte(), torch.ones(1, 1).half(), "int4", shape=(1, 3))
    assert q.codes.tolist() == [[0, 0x80, *[0x88] * 14]]


def test_fp8_takes_pytorchs_codes_and_a_vector_of_scales():
    q = from_parts(torch.full((2, 5), 3.0).to(torch.float8_e4m3fn), torch.tensor([0.5, 2]), "fp8")
    assert bs.dequantize(q).tolist() == [[1.5] * 5, [6] * 5]


@pytest.mark.parametrize(
    ("name", "width", "scales", "message"),
    [
        ("int4", 64, torch.ones(2, 1).byte(), "int4 scales must be torch.float32 or"),
        ("int4", 64, torch.ones(2, 3).half(), "fit no group_size"),
        ("int4", 64, torch.full((2, 1), 0.1), "neither holds these float32 values exactly"),
        ("fp8", 64, torch.ones(2, 2), "one scale per row"),
        ("mxfp4", 16, torch.ones(2, 1), "float8_e8m0fnu"),
        ("mxfp6_e2m3", 32, torch.ones(2, 1).byte(), "in whole blocks of 32"),
    ],
)
def test_parts_that_do_not_fit_are_refused(name, width, scales, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_parts(torch.zeros(2, width).byte(), scales, name)


@pytest.mark.parametrize("shape", [64, (), (2, 63.5), (2, -3)], ids=str)
def test_a_shape_that_no_tensor_has_is_refused(shape):
    with pytest.raises(ValueError, match="shape must be the tensor's sizes"):
        from_parts(torch.zeros(2, 0).byte(), torch.zeros(2, 0).byte(), "mxfp4", shape=shape)


def test_cat_names_the_group_size_that_differs():
    parts = [bs.quantize(torch.ones(2, 128), "int4", group_size=size) for size in (128, 32)]
    with pytest.raises(ValueError, match="group_size=32"):
        bs.cat(parts)


@pytest.mark.parametrize("weights", NAMES)
def test_linear_takes_every_pair(weights):
    w, x, bias = bs.quantize(spread(9, 139, 3), weights), spread(5, 139, 3, seed=1), normal(9)
    for a in (x.bfloat16(), *(bs.quantize(x, name) for name in NAMES)):
        values = a.double() if isinstance(a, torch.Tensor) else torch.from_numpy(values_of(a))
        expected = values @ torch.from_numpy(values_of(w)).T + bias
        errors = (bs.linear(a, w, bias, torch.float32) - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < 1e-6


def test_scales_at_opposite_ends_of_ue8m0_cancel():
    sixes = torch.full((1, 16), 0x77, dtype=torch.uint8)
    a, w = (from_parts(sixes, torch.tensor([[byte]]).byte(), "mxfp4") for byte in (254, 0))
    assert bs.linear(a, w, out_dtype=torch.float32).item() == 36 * 32
