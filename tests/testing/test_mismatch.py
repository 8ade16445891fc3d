"""`assert_matches` and `distinct_operands`, on wrong results made by hand."""

import pytest
import torch

import tl_blockscaled as bs
from tests.oracles import products
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.testing import assert_matches, distinct_operands
from tl_blockscaled.tiling import Tile

TILE = Tile(find_atom("sm_120a", bs.NVFP4, bs.NVFP4))
A, W, PRODUCT = distinct_operands(40, 72, 320)


def message(*args, **options):
    with pytest.raises(AssertionError) as caught:
        assert_matches(*args, **options)
    return str(caught.value)


@pytest.mark.parametrize("shape", [(128, 128, 256), (1, 1000, 70), (30, 20, 4096)])
def test_distinct_operands_give_an_exact_product_with_no_repeat(shape):
    a, w, product = distinct_operands(*shape)
    a_values, w_values = products.values_of(a), products.values_of(w)
    assert torch.equal(product.double(), a_values @ w_values.T)
    assert torch.equal(product, a_values.float().flip(1) @ w_values.float().flip(1).T)
    assert len(product.unique()) == product.numel()
    assert len(w.scale_bytes().unique()) >= 16


@pytest.mark.parametrize("format", bs.formats.FORMATS)
def test_distinct_operands_come_in_every_format(format):
    a, w, product = distinct_operands(9, 17, 250, format, "mxfp4", seed=1)
    assert (a.format.name, w.format.name) == (format, "mxfp4")
    assert torch.equal(product.double(), bs.dequantize(a, torch.float64) @ bs.dequantize(w, torch.float64).T)
    assert len(product.unique()) == product.numel()


def test_equal_means_rounded_to_the_results_dtype_or_within_the_tolerance():
    assert_matches(PRODUCT.bfloat16(), PRODUCT.double())
    assert_matches(torch.tensor([torch.nan, torch.inf]), torch.tensor([torch.nan, torch.inf]))
    assert_matches(PRODUCT + 1, PRODUCT, atol=1)
    assert_matches(A, A.to("cpu"))
    assert "2,880 of 2,880" in message(PRODUCT + 1, PRODUCT, atol=0.5)
    assert "D[0, 0] is 3, not 4" in message(torch.tensor(3), torch.tensor(4))


def test_a_misplaced_value_is_named_by_lane_and_register():
    wrong = PRODUCT.clone()
    wrong[4, 3] = PRODUCT[12, 3]
    assert message(wrong, PRODUCT, tile=TILE).splitlines() == [
        "1 of 2,880 values of D are wrong, in row 4 and column 3.",
        "They are in warp 0, lane 17 and register 1 of their tiles.",
        "  warp 0 lane 17 register 1 holds D[12, 3], not D[4, 3]",
    ]
    assert "D[4, 3] holds the value of D[12, 3]" in message(wrong, PRODUCT)


def test_a_value_that_is_common_names_no_place_but_a_pattern_does():
    expected = torch.randint(8, (32, 32), generator=torch.Generator().manual_seed(0)).float()
    wrong = expected.clone()
    wrong[0, 0] = (wrong[0, 0] + 1) % 8
    assert "holds" not in message(wrong, expected)
    assert "holds the value of D[i ^ 8, j]" in message(expected[torch.arange(32) ^ 8], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_scale_from_the_wrong_row_is_found_under_tensor_scales_and_bias(dtype):
    scales = W.scale_bytes().clone()
    scales[70, 8:12] = scales[6, 8:12]
    right, slipped = (
        bs.QuantizedTensor.from_parts(W.codes, each, "nvfp4", 0.5) for each in (W.scale_bytes(), scales)
    )
    expected, wrong = (products.values_of(A) @ products.values_of(w).T + 3 for w in (right, slipped))
    said = message(wrong.to(dtype), expected, tile=TILE, operands=(A, right))
    assert "warp 1," in said
    assert "B's row 70 gets the scales of row 6, for k = 128..191" in said


def test_a_lost_tail_of_k_is_found_and_noise_is_not_explained():
    short = products.values_of(A)[:, :192] @ products.values_of(W)[:, :192].T
    assert "k = 192..319 is missing" in message(short.float(), PRODUCT, operands=(A, W))
    assert "No single" in message(PRODUCT + 0.125, PRODUCT, operands=(A, W))


def test_quantized_tensors_are_compared_part_by_part():
    def rebuilt(codes=A.codes, tensor_scale=1.0):
        return bs.QuantizedTensor.from_parts(codes, A.scale_bytes(), "nvfp4", tensor_scale)

    assert "holds the value of codes[i, j ^ 1]" in message(rebuilt(A.codes << 4 | A.codes >> 4), rebuilt())
    assert "tensor_scale[0, 0] is 2.0, not 1.0" in message(rebuilt(tensor_scale=2.0), rebuilt())
    dirty = rebuilt()
    dirty.scales[-1] = 1
    assert "padded scales" in message(dirty, rebuilt())
    assert "(72, 320)" in message(A, W)


def test_misuse_is_refused():
    assert "the shape is (72, 40), not (40, 72)" in message(PRODUCT.T, PRODUCT)
    with pytest.raises(TypeError, match="two tensors or two QuantizedTensors"):
        assert_matches(A, PRODUCT)
    with pytest.raises(ValueError, match="do not give a product of"):
        assert_matches(PRODUCT, PRODUCT, operands=(W, A))
    with pytest.raises(ValueError, match="k must be a positive int"):
        distinct_operands(1, 1, 0)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (torch.tensor([2**24 + 1], dtype=torch.int32), torch.tensor([2.0**24])),
        (torch.tensor([1], dtype=torch.int32), torch.tensor([1.5])),
        (torch.tensor([2**31 + 1], dtype=torch.uint32), torch.tensor([2**31])),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1])),
    ],
)
def test_integers_are_compared_exactly_with_any_dtype(actual, expected):
    assert_matches(actual, actual.long())
    with pytest.raises(AssertionError, match=f"is {actual.item()}, not {expected.item()}"):
        assert_matches(actual, expected)


def test_wrong_integers_are_reported_with_operands_too():
    a, w, expected = distinct_operands(8, 8, 64)
    with pytest.raises(AssertionError, match="64 of 64 values"):
        assert_matches(expected.int() + 2, expected, operands=(a, w))
