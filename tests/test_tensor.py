import copy
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import tl_blockscaled as bs
from tests.oracles.nvfp4 import chunked
from tests.oracles.products import exact_operand

from_parts = bs.QuantizedTensor.from_parts

GENERATOR = torch.Generator().manual_seed(0)
CODES = torch.randint(256, (2, 70, 40), dtype=torch.uint8, generator=GENERATOR)
SCALES = torch.randint(0x7F, (2, 70, 5), dtype=torch.uint8, generator=GENERATOR)


def test_parts_come_back_as_they_went_in():
    q = from_parts(CODES, SCALES, "nvfp4")
    assert (q.shape, q.format, q.tensor_scale) == ((2, 70, 80), bs.NVFP4, None)
    assert q.layout == bs.layouts.KMAJOR_CHUNK
    assert torch.equal(q.codes, CODES)
    assert torch.equal(q.scale_bytes(), SCALES)
    np.testing.assert_array_equal(q.scales.numpy(), chunked(SCALES.view(140, 5).numpy()), strict=True)
    assert q.nbytes == 140 * 40 + 256 * 8


@pytest.mark.parametrize("dtype", [torch.int8, torch.float4_e2m1fn_x2])
def test_parts_may_be_strided_and_have_pytorchs_narrow_dtypes(dtype):
    q = from_parts(CODES[:, ::2].view(dtype), SCALES[:, ::2].view(torch.float8_e4m3fn), bs.NVFP4)
    assert q.codes.is_contiguous()
    assert torch.equal(q.codes, CODES[:, ::2])
    assert torch.equal(q.scale_bytes(), SCALES[:, ::2])


def test_codes_past_k_are_cleared_in_a_copy():
    codes = torch.full((1, 8), 0x77, dtype=torch.uint8)
    q = from_parts(codes, torch.tensor([[0x38]], dtype=torch.uint8), "nvfp4", shape=(1, 3))
    assert q.codes.tolist() == [[0x77, 0x07, 0, 0, 0, 0, 0, 0]]
    assert bs.dequantize(q).tolist() == [[6, 6, 6]]
    assert (codes == 0x77).all()


@pytest.mark.parametrize(
    ("given", "kept"), [((), ()), ((1,), ()), ((2, 70), (2, 70)), ((2, 70, 1), (2, 70)), ((140,), (2, 70))]
)
def test_a_tensor_scale_is_one_value_or_one_per_row(given, kept):
    scale = torch.rand(given, generator=GENERATOR).bfloat16() + 1
    q = from_parts(CODES, SCALES, "nvfp4", scale)
    torch.testing.assert_close(q.tensor_scale, scale.float().view(kept), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"codes": CODES.int()}, TypeError, r"codes must be torch\.uint8"),
        ({"codes": CODES.numpy()}, TypeError, "not ndarray"),
        ({"scales": SCALES.float()}, TypeError, r"scales .*torch\.uint8"),
        ({"scales": SCALES[..., :4]}, ValueError, r"\(2, 70, 5\), not \(2, 70, 4\)"),
        ({"scales": SCALES | 0x80}, ValueError, "sign bit"),
        ({"scales": SCALES.to("meta")}, ValueError, "codes are on cpu and scales on meta"),
        ({"shape": (2, 70, 64)}, ValueError, r"\(2, 70, 32\), not \(2, 70, 40\)"),
        ({"tensor_scale": "1"}, TypeError, "tensor_scale"),
        ({"tensor_scale": torch.ones(3)}, ValueError, "one per row"),
        *(
            ({"tensor_scale": bad}, ValueError, "tensor_scale")
            for bad in (0, -1, torch.inf, torch.nan, 1e-60)
        ),
    ],
)
def test_bad_parts_are_named(change, error, message):
    with pytest.raises(error, match=message):
        from_parts(**{"codes": CODES, "scales": SCALES, "format": "nvfp4"} | change)


def test_cat_keeps_each_parts_values():
    scales = {100: 1.25, 3: None, 0: 7.0, 130: torch.linspace(1, 2, 130)}
    parts, values = zip(*(exact_operand(rows, 72, rows, g) for rows, g in scales.items()), strict=True)
    joined = bs.cat(parts)
    assert torch.equal(bs.dequantize(joined, torch.float64), torch.cat(values))
    np.testing.assert_array_equal(joined.scales, chunked(np.concatenate([q.scale_bytes() for q in parts])))
    assert bs.cat([parts[1], parts[1]]).tensor_scale is None


def test_cat_joins_along_the_first_of_several_axes():
    parts = [from_parts(CODES[:1], SCALES[:1], "nvfp4", 2), from_parts(CODES[1:], SCALES[1:], "nvfp4", 3)]
    joined = bs.cat(parts)
    assert torch.equal(joined.codes, CODES)
    assert torch.equal(joined.scale_bytes(), SCALES)
    assert joined.tensor_scale.tolist() == [[2] * 70, [3] * 70]


def test_cat_refuses_what_does_not_fit():
    q = exact_operand(4, 64, 0)[0]
    for parts, error, message in (
        ([], ValueError, "at least one"),
        ([q, torch.ones(4, 64)], TypeError, "quantize it first"),
        ([q, exact_operand(4, 60, 0)[0]], ValueError, r"\(4, 60\).*\(4, 64\)"),
        ([bs.quantize(torch.ones(16), "nvfp4")], ValueError, "no axis before K"),
    ):
        with pytest.raises(error, match=message):
            bs.cat(parts)


def through_torch_save(q):
    torch.save(q, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q)), through_torch_save]
)
def test_a_copy_has_the_same_values(clone):
    q, values = exact_operand(130, 72, 0, torch.linspace(1, 2, 130))
    cloned = clone(q)
    assert cloned.format is bs.NVFP4
    assert cloned.codes.data_ptr() != q.codes.data_ptr()
    assert torch.equal(bs.dequantize(cloned, torch.float64), values)


def test_to_does_not_convert():
    with pytest.raises(TypeError, match="dequantize"):
        from_parts(CODES, SCALES, "nvfp4").to(torch.float32)


def test_work_on_the_cpu_never_imports_tilelang():
    program = """
import sys, torch, tl_blockscaled as bs, tl_blockscaled.nvfp4, tl_blockscaled.testing
q = bs.quantize(torch.ones(2, 16), "nvfp4")
bs.linear(q, q)
assert "tilelang" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "scale", [torch.tensor(0.1, dtype=torch.float64), torch.full((4,), 0.1).double(), np.float32(0.1)]
)
def test_a_tensor_scale_of_another_float_type_counts_as_the_number(scale):
    x = torch.randn(4, 64)
    ours, wanted = (bs.quantize(x, "nvfp4", tensor_scale=each) for each in (scale, 0.1))
    assert torch.equal(bs.dequantize(ours), bs.dequantize(wanted))


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_a_tensor_scale_that_float32_cannot_hold_is_refused(scale):
    with pytest.raises(ValueError, match="in float32"):
        from_parts(CODES, SCALES, "nvfp4", torch.tensor(scale, dtype=torch.float64))
