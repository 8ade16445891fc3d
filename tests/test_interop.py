"""Conversions, judged by what torchao and PyTorch make of the results."""

import pytest
import torch
from torch.nn.functional import SwizzleType, scaled_mm
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization import (
    Float8Tensor,
    IntxUnpackedToInt8Tensor,
    MappingType,
    PerBlock,
    PerRow,
    PerTensor,
)

import tl_blockscaled as bs
from tests.formats.cases import NAMES, assert_same_bytes, normal

X = normal(130, 256)
THEIRS = {
    "nvfp4": lambda: NVFP4Tensor.to_nvfp4(X, per_tensor_scale=torch.tensor(2.0**-7)),
    "nvfp4 swizzled": lambda: NVFP4Tensor.to_nvfp4(X, is_swizzled_scales=True),
    "nvfp4 experts": lambda: NVFP4Tensor.to_nvfp4(
        X.view(2, 65, 256), per_tensor_scale=torch.tensor([0.5, 0.25]).view(2, 1, 1)
    ),
    "mxfp4 swizzled": lambda: MXTensor.to_mx(X, torch.float4_e2m1fn_x2, is_swizzled_scales=True),
    "mxfp6": lambda: MXTensor.to_mx(X, "fp6_e3m2"),
    "mxfp8": lambda: MXTensor.to_mx(X, torch.float8_e5m2),
    "fp8 by rows": lambda: Float8Tensor.from_hp(X, granularity=PerRow()),
    "fp8 whole": lambda: Float8Tensor.from_hp(X, granularity=PerTensor()),
    "int4": lambda: IntxUnpackedToInt8Tensor.from_hp(X.bfloat16(), (1, 32), torch.int4),
    "uint4": lambda: IntxUnpackedToInt8Tensor.from_hp(
        X.bfloat16(), (1, 32), torch.int4, mapping_type=MappingType.ASYMMETRIC
    ),
    "fp8 in squares": lambda: Float8Tensor.from_hp(X[:128], granularity=PerBlock([128, 128])),
}


@pytest.mark.parametrize("name", THEIRS)
def test_torchaos_tensors_keep_their_values(name):
    theirs = THEIRS[name]()
    assert torch.equal(bs.dequantize(bs.from_torchao(theirs), theirs.dtype), theirs.dequantize())


@pytest.mark.parametrize("format", NAMES)
@pytest.mark.parametrize("shape", [(130, 256), (2, 65, 256)])
def test_torchao_reads_our_values_and_gives_the_bytes_back(format, shape):
    q = bs.quantize(X.view(shape), format, tensor_scale=2.0**-7 if format == "nvfp4" else None)
    theirs = bs.to_torchao(q, torch.float32)
    assert torch.equal(theirs.dequantize(), bs.dequantize(q))
    assert_same_bytes(bs.from_torchao(theirs), q)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "mxfp8_e5m2", "fp8", "fp8_block"])
@pytest.mark.parametrize("transposed", [False, True])
def test_scaled_mm_operands_give_the_bytes_back(format, transposed):
    q = bs.quantize(X, format)
    operand = bs.to_scaled_mm(q, transposed)
    assert operand.data.shape[int(transposed)] == len(X)
    if not format.startswith("fp8"):
        assert torch.equal(operand.scales[0].view(torch.uint8), to_blocked(q.scale_bytes()).flatten())
    assert_same_bytes(bs.from_scaled_mm(operand.data, operand.scales, transposed), q)


def product(a, w):
    a, w = bs.to_scaled_mm(a), bs.to_scaled_mm(w, transposed=True)
    return scaled_mm(a.data, w.data, a.scales, a.recipes, w.scales, w.recipes, a.swizzles, w.swizzles)


# PyTorch's check for meta tensors takes mxfp4's bytes for elements, and so wants half of its scales.
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8"])
def test_scaled_mm_accepts_the_operands(format):
    a, w = (bs.quantize(x.to("meta"), format) for x in (X, X[:64]))
    assert product(a, w).shape == (130, 64)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
@pytest.mark.parametrize("rows", [128, 130])
@pytest.mark.parametrize("transposed", [False, True])
def test_rocm_gets_mx_scales_row_by_row(format, rows, transposed, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    exponents = torch.randint(100, 150, (rows, 8), dtype=torch.uint8)
    q = bs.QuantizedTensor.from_parts(bs.quantize(X[:rows], format).codes, exponents, format)
    operand = bs.to_scaled_mm(q, transposed)
    assert operand.swizzles == [SwizzleType.NO_SWIZZLE]
    assert operand.scales[0].is_contiguous()
    assert torch.equal(operand.scales[0].view(torch.uint8), exponents)
    assert_same_bytes(bs.from_scaled_mm(operand.data, operand.scales, transposed), q)


def test_scaled_mm_accepts_the_operands_on_rocm(monkeypatch):
    a, w = (bs.quantize(X[:64].to("meta"), "mxfp8") for _ in range(2))
    monkeypatch.setattr(torch.version, "hip", "7.1")
    assert product(a, w).shape == (64, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "fp8_block"])
def test_scaled_mm_multiplies_fp8_operands(format):
    a, w = bs.quantize(X[:16], format), bs.quantize(X[16:80], format)
    wanted = bs.dequantize(a) @ bs.dequantize(w).T
    torch.testing.assert_close(product(a.cuda(), w.cuda()).cpu().float(), wanted, rtol=0.01, atol=0.1)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda: bs.to_torchao(bs.quantize(X[:, :40], "nvfp4")), "whole blocks"),
        (lambda: bs.to_torchao(bs.cat([bs.quantize(x, "nvfp4") for x in (X, 2 * X)])), "one tensor scale"),
        (lambda: bs.to_scaled_mm(bs.quantize(X, "int4")), "not QuantizedTensor.int4"),
        (lambda: bs.from_torchao(X), "not Tensor"),
        (lambda: bs.from_torchao(THEIRS["mxfp8"]().t()), "transposed"),
        (lambda: bs.from_torchao(THEIRS["fp8 by rows"]().t()), "no format has scales of shape"),
        (lambda: bs.from_torchao(MXTensor.to_mx(X, torch.float8_e4m3fn, 64)), "blocks of 32"),
        (
            lambda: bs.from_torchao(IntxUnpackedToInt8Tensor.from_hp(X, (1, 32), torch.int8)),
            "only int4 converts",
        ),
        (lambda: bs.from_scaled_mm(X, X), "no format has torch.float32 elements"),
    ],
)
def test_what_would_lose_something_is_refused(convert, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert()
