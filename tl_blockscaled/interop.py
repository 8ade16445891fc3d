"""Converts to and from torchao's tensors and the operands of torch's scaled matmul. Nothing is rounded."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch.nn.functional import ScalingType, SwizzleType

from .formats import (
    E2M1,
    E2M3,
    E3M2,
    FORMATS,
    FP8,
    FP8_BLOCK,
    GROUP_SIZES,
    I4,
    INT4,
    NVFP4,
    UE8M0,
    UINT4,
    Format,
    pack_codes,
    unpack_codes,
)
from .formats.format import checked_name
from .formats.parts import PYTORCH_TWINS
from .layouts import KMAJOR_CHUNK
from .tensor import QuantizedTensor

_TORCHAO_ELEMENTS: dict[object, str] = {E2M3: "fp6_e2m3", E3M2: "fp6_e3m2"}
"""PyTorch has no dtype for these. torchao holds one in each byte."""

_INT4 = torch.int4  # type: ignore[attr-defined]


class ScaledMmOperand(NamedTuple):
    """Holds one side's arguments of `torch.nn.functional.scaled_mm`."""

    data: torch.Tensor
    scales: list[torch.Tensor]
    recipes: list[ScalingType]
    swizzles: list[SwizzleType]


def to_scaled_mm(q: QuantizedTensor, transposed: bool = False) -> ScaledMmOperand:
    """Gives the `data`, `scales`, `recipes` and `swizzles` that PyTorch's `scaled_mm` takes for `q`.

    `q` is [rows, K], and is the left operand unless it is `transposed`. K is padded to whole blocks.
    Block scales are SWIZZLE_32_4_4, except that a ROCm build of PyTorch gets MX scales as [rows, K / 32].
    """
    _check_quantized(q)
    format = _built_in(q)
    if format.element not in PYTORCH_TWINS or q.ndim != 2:
        raise ValueError(f"scaled_mm takes a matrix of nvfp4, mxfp4, mxfp8, fp8 or fp8_block, not {q}")
    data = q.codes.view(PYTORCH_TWINS[format.element])
    data = data.T if transposed else data
    if format.per_row:
        scales = q.scales.view((1, -1) if transposed else (-1, 1))
        return ScaledMmOperand(data, [scales], [ScalingType.RowWise], [SwizzleType.NO_SWIZZLE])
    if format == FP8_BLOCK:
        # PyTorch wants the scales of one block of K side by side, for either operand.
        scales = q.scale_bytes().T.contiguous().T
        return ScaledMmOperand(data, [scales], [ScalingType.BlockWise1x128], [SwizzleType.NO_SWIZZLE])
    recipe = ScalingType.BlockWise1x16 if format == NVFP4 else ScalingType.BlockWise1x32
    if _takes_row_major_scales(format):
        scales = q.scale_bytes().view(PYTORCH_TWINS[format.scale])
        return ScaledMmOperand(data, [scales], [recipe], [SwizzleType.NO_SWIZZLE])
    scales = q.scales.view(PYTORCH_TWINS[format.scale])
    if (tensor_scale := _one_tensor_scale(q, "scaled_mm")) is None:
        return ScaledMmOperand(data, [scales], [recipe], [SwizzleType.SWIZZLE_32_4_4])
    swizzles = [SwizzleType.SWIZZLE_32_4_4, SwizzleType.NO_SWIZZLE]
    return ScaledMmOperand(data, [scales, tensor_scale], [recipe, ScalingType.TensorWise], swizzles)


def from_scaled_mm(
    data: torch.Tensor, scales: torch.Tensor | Sequence[torch.Tensor], transposed: bool = False
) -> QuantizedTensor:
    """Undoes `to_scaled_mm`. The dtypes tell the format.

    Block scales are SWIZZLE_32_4_4. On ROCm, MX scales of shape [rows, K / 32] are row-major.
    """
    first, *tensor_scale = [scales] if isinstance(scales, torch.Tensor) else scales
    if data.ndim != 2 or len(tensor_scale) > 1:
        raise ValueError("an operand of scaled_mm is a matrix, with its scales and at most one tensor scale")
    data = data.T if transposed else data
    for format in FORMATS.values():
        if (data.dtype, first.dtype) == (PYTORCH_TWINS.get(format.element), _scale_dtype(format)):
            break
    else:
        raise TypeError(f"no format has {data.dtype} elements and {first.dtype} scales; use .view(dtype)")
    if format == FP8 and first.shape == (len(data), FP8_BLOCK.blocks(data.shape[1])) != (len(data), 1):
        format, rows = FP8_BLOCK, first
    elif format.per_row:
        if first.numel() not in (1, len(data)):
            raise ValueError(
                f"fp8 has one scale or one for each of {len(data)} rows, not {tuple(first.shape)}"
            )
        rows = first.reshape(-1, 1).expand(len(data), 1)
    elif _takes_row_major_scales(format) and first.shape == (len(data), data.shape[1] // format.block_bytes):
        rows = first
    else:
        rows = _unswizzled(first, data, format.block_bytes)
    return QuantizedTensor.from_parts(data, rows, format, next(iter(tensor_scale), None))


def to_torchao(q: QuantizedTensor, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Gives torchao's NVFP4Tensor, MXTensor, Float8Tensor or IntxUnpackedToInt8Tensor, of type `dtype`."""
    _check_quantized(q)
    ao, format, k = _torchao(), _built_in(q), q.shape[-1]
    if q.ndim < 2 or (not format.per_row and k % format.block_size):
        raise ValueError(
            f"torchao holds rows of whole blocks, unlike {q}; pad or reshape it before quantizing"
        )
    codes, scales = q.codes, q._portable_scales()
    scales = scales if format.has_zero_points else scales.view(_scale_dtype(format))
    block = [*[1] * (q.ndim - 1), format.block_size or k]
    if format == NVFP4:
        return ao.NVFP4Tensor(codes, scales, format.block_size, dtype, _one_tensor_scale(q, "torchao"))
    if format in (FP8, FP8_BLOCK):
        return ao.Float8Tensor(codes.view(PYTORCH_TWINS[format.element]), scales, block, dtype=dtype)
    if format.has_variants:
        values = unpack_codes(codes, I4.bits)[..., :k].to(torch.int8) - I4.zero_code
        zeros = torch.zeros_like(scales, dtype=torch.int8)
        if (zero_points := q.zero_points()) is not None:
            zeros += zero_points.to(torch.int8) - I4.zero_code
        return ao.IntxUnpackedToInt8Tensor(values, scales.float(), zeros, _INT4, block, dtype, None)
    if format.element in _TORCHAO_ELEMENTS:
        codes = unpack_codes(codes, format.element.bits)
    elif format.element != E2M1:
        codes = codes.view(PYTORCH_TWINS[format.element])
    element, preference = _torchao_element(format), ao.KernelPreference.EMULATED
    return ao.MXTensor(codes, scales, element, format.block_size, dtype, preference, None, False)


def from_torchao(tensor: torch.Tensor) -> QuantizedTensor:
    """Undoes `to_torchao`. What torchao's tensor says of activations is left behind."""
    ao, t = _torchao(), cast(Any, tensor)
    if isinstance(t, ao.Float8Tensor | ao.IntxUnpackedToInt8Tensor):
        return _from_float_scales(t, is_fp8=isinstance(t, ao.Float8Tensor))
    if not isinstance(t, ao.NVFP4Tensor | ao.MXTensor):
        raise TypeError(
            "from_torchao takes an NVFP4Tensor, MXTensor, Float8Tensor or IntxUnpackedToInt8Tensor, "
            f"not {type(t).__name__}"
        )
    if t.ndim > 1 and t.qdata.stride(-2) < t.qdata.stride(-1):
        raise ValueError("this tensor is transposed, so its blocks do not run along its last axis; pass .t()")
    format, codes, tensor_scale = NVFP4, t.qdata, getattr(t, "per_tensor_scale", None)
    if isinstance(t, ao.MXTensor):
        format = next(f for f in FORMATS.values() if f.scale == UE8M0 and _torchao_element(f) == t.elem_dtype)
    if t.block_size != format.block_size:
        raise ValueError(f"{format} has blocks of {format.block_size}, and this tensor of {t.block_size}")
    if format.element in _TORCHAO_ELEMENTS:
        codes = pack_codes(codes, format.element.bits)
    scales = _unswizzled(t.scale, codes, format.block_bytes) if t.is_swizzled_scales else t.scale
    if tensor_scale is not None and tensor_scale.numel() > 1:
        tensor_scale = tensor_scale.expand(*t.shape[:-1], 1)
    scales = scales.reshape(*t.shape[:-1], format.blocks(t.shape[-1]))
    return QuantizedTensor.from_parts(codes, scales, format, tensor_scale)


def _from_float_scales(t: Any, is_fp8: bool) -> QuantizedTensor:
    *leading, k = t.shape
    groups = t.scale.shape[-1] if t.scale.ndim else 1
    if is_fp8 and groups > 1 and t.block_size[-1] == FP8_BLOCK.block_size and t.ndim > 1:
        scales = t.scale.repeat_interleave(t.block_size[-2], -2)[..., : leading[-1], :]
        codes = torch.nn.functional.pad(t.qdata.view(torch.uint8), (0, FP8_BLOCK.padded(k) - k))
        return QuantizedTensor.from_parts(codes, scales, FP8_BLOCK, shape=t.shape)
    if t.scale.numel() != 1 and (list(t.scale.shape[:-1]) != leading or (is_fp8 and groups != 1)):
        raise ValueError(
            f"no format has scales of shape {tuple(t.scale.shape)} for a tensor of {tuple(t.shape)}; "
            "quantize it by rows, FP8 by blocks 128 wide, or int4 by groups"
        )
    scales = t.scale.expand(*leading, groups)
    if is_fp8:
        return QuantizedTensor.from_parts(t.qdata, scales, FP8)
    if t.target_dtype != _INT4:
        raise ValueError(f"of integer tensors, only int4 converts, and not {t.target_dtype}")
    codes = pack_codes(torch.nn.functional.pad((t.qdata + I4.zero_code).byte(), (0, k % 2)), I4.bits)
    group_size: Any = "row" if groups == 1 and k not in GROUP_SIZES else k // groups
    if not t.zero_point.any():
        return QuantizedTensor.from_parts(codes, scales, INT4, None, t.shape, group_size)
    zero_points = t.zero_point.expand(*leading, groups) + I4.zero_code
    return QuantizedTensor.from_parts(codes, scales, UINT4, None, t.shape, group_size, zero_points)


def _takes_row_major_scales(format: Format) -> bool:
    return torch.version.hip is not None and format.scale == UE8M0


def _unswizzled(scales: torch.Tensor, codes: torch.Tensor, block_bytes: int) -> torch.Tensor:
    shape = (math.prod(codes.shape[:-1]), codes.shape[-1] // block_bytes)
    return KMAJOR_CHUNK.unpack(scales.view(torch.uint8), shape)


def _built_in(q: QuantizedTensor) -> Format:
    """Other libraries would take a changed format for the one that it resembles."""
    checked_name(format := q.format.for_kernels)
    return format


def _scale_dtype(format: Format) -> torch.dtype:
    return PYTORCH_TWINS.get(format.scale, format.scale.dtype)


def _torchao_element(format: Format) -> torch.dtype | str:
    return _TORCHAO_ELEMENTS.get(format.element) or PYTORCH_TWINS[format.element]


def _one_tensor_scale(q: QuantizedTensor, taker: str) -> torch.Tensor | None:
    if q.tensor_scale is None or q.tensor_scale.ndim == 0:
        return q.tensor_scale
    distinct = q.tensor_scale.unique()
    if len(distinct) > 1:
        raise ValueError(
            f"{taker} takes one tensor scale, and the rows of {q} have {len(distinct)}; "
            "convert each run of rows apart, or quantize them with one tensor_scale"
        )
    return distinct[0] if len(distinct) else None


def _check_quantized(q: QuantizedTensor) -> None:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"a QuantizedTensor is needed, not {type(q).__name__}; quantize it first")


def _torchao() -> SimpleNamespace:
    try:
        from torchao.prototype.mx_formats.mx_tensor import MXTensor
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
        from torchao.quantization import Float8Tensor, IntxUnpackedToInt8Tensor
        from torchao.quantization.quantize_.common import KernelPreference
    except ImportError as error:
        raise ImportError("this needs torchao 0.18: pip install 'tl_blockscaled[torchao]'") from error
    kinds = (MXTensor, NVFP4Tensor, Float8Tensor, IntxUnpackedToInt8Tensor, KernelPreference)
    return SimpleNamespace(**{kind.__name__: kind for kind in kinds})
