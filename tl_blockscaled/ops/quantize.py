"""`quantize` and `dequantize`: PyTorch on the CPU, a kernel on a GPU, and the same bytes from both."""

import math

import torch
from torch.compiler import is_compiling

from .. import reference
from ..formats import GROUP_SIZES, INT4, Format, GroupSize, get_format
from ..tensor import QuantizedTensor, TensorScale, scale_layout
from .library import Op
from .operands import FLOAT_DTYPES
from .quantize_launch import checked_tensor_scale, find_decoder, quantize_with_kernels
from .target import check_rows, target_of

_OUTPUT_DTYPES = (*FLOAT_DTYPES, torch.float64)


def quantize(
    x: torch.Tensor,
    format: str | Format,
    rule: str | None = None,
    tensor_scale: TensorScale = None,
    *,
    group_size: GroupSize = None,
    scale_dtype: torch.dtype | None = None,
    emulate: str | None = None,
) -> QuantizedTensor:
    """Quantizes `x`, of shape [..., K] and any strides, in blocks along K. It never waits for the GPU.

    `rule` chooses block scales: see `Format.rules`. NVFP4's `tensor_scale` is a number, or a tensor of one
    value or one per row; by default it comes from the largest finite magnitude in `x`, in a second pass.

    int4 has a `group_size` of 32, 64, 128 or "row", and a `scale_dtype`: by default torch.float16 if `x` is,
    and otherwise torch.bfloat16.

    A block that holds NaN or Inf gets the NaN scale. So do the rows of a tensor scale that is on the GPU and
    is not finite and positive; on the host, such a scale is refused.

    `emulate` names an architecture, such as "sm_120a", whose own kernel is to run where `x` is.
    """
    format = get_format(format)
    rule = format.resolve_rule(rule)
    format.check_tensor_scale(tensor_scale)
    check_input(x)
    format = format_variant(format, x, group_size, scale_dtype)
    if is_compiling() or x.is_meta:
        given = (None, float(tensor_scale)) if isinstance(tensor_scale, int | float) else (tensor_scale, None)
        codes, scales, *used = QUANTIZE(x, format, rule, *given, emulate)
        return QuantizedTensor(codes, scales, format, x.shape, *used)
    return _quantize(x, format, rule, tensor_scale, emulate)


def dequantize(
    q: QuantizedTensor, dtype: torch.dtype = torch.float32, *, emulate: str | None = None
) -> torch.Tensor:
    """(element x block scale) x tensor scale in float32, rounded once to `dtype`. In float64 it is exact."""
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"dequantize takes a QuantizedTensor, not {type(q).__name__}")
    if dtype not in _OUTPUT_DTYPES:
        raise TypeError(f"dequantize gives {_one_of(_OUTPUT_DTYPES)}, not {dtype!r}")
    return (DEQUANTIZE if is_compiling() else _dequantize)(q, dtype, emulate)


def _quantize(
    x: torch.Tensor, format: Format, rule: str, tensor_scale: TensorScale, emulate: str | None
) -> QuantizedTensor:
    if not x.is_cpu or emulate is not None:
        target = target_of(x.device, emulate)
        if x.numel():
            return quantize_with_kernels(x, format, rule, tensor_scale, target)
    check_rows(x.shape)
    return reference.quantize(x, format, rule, checked_tensor_scale(tensor_scale, x))


def _quantized_parts(
    x: torch.Tensor,
    format: Format,
    rule: str,
    tensor_scale: torch.Tensor | None,
    number: float | None,
    emulate: str | None,
) -> list[torch.Tensor]:
    """The tensor scale is a tensor or a number."""
    parts, _ = _quantize(
        x, format, rule, number if tensor_scale is None else tensor_scale, emulate
    )._flatten()
    # With no kernel to copy it, the caller's tensor scale would come back.
    return parts if x.numel() else [part.clone() for part in parts]


def empty_parts(
    x: torch.Tensor, format: Format, tensor_scale: torch.Tensor | None, **_: object
) -> list[torch.Tensor]:
    *leading, k = x.shape
    scale_count = scale_layout(format).size((math.prod(leading), format.blocks(k)))
    parts = [
        x.new_empty((*leading, format.code_bytes(k)), dtype=torch.uint8),
        x.new_empty((scale_count,), dtype=format.scale.dtype),
    ]
    if format.has_tensor_scale:
        is_scalar = tensor_scale is None or tensor_scale.numel() == 1
        parts.append(x.new_empty(() if is_scalar else leading, dtype=torch.float32))
    return parts


def _dequantize(q: QuantizedTensor, dtype: torch.dtype, emulate: str | None) -> torch.Tensor:
    if q.device.type == "cpu" and emulate is None:
        check_rows(q.shape)
        return reference.dequantize(q, dtype)
    if q.device.type == "meta":
        return _empty_values(q, dtype)
    target, scaled = target_of(q.device, emulate), q.tensor_scale is not None
    return find_decoder(q.format, q.shape, q.shape[-1], dtype, target, tensor_scaled=scaled)(q).view(q.shape)


def _empty_values(q: QuantizedTensor, dtype: torch.dtype, **_: object) -> torch.Tensor:
    return torch.empty(q.shape, dtype=dtype, device=q.device)


QUANTIZE = Op("quantize", _quantized_parts, fake=empty_parts)
DEQUANTIZE = Op("dequantize", _dequantize, fake=_empty_values)


def format_variant(
    format: Format, x: torch.Tensor, group_size: GroupSize, scale_dtype: torch.dtype | None
) -> Format:
    if format.name == INT4.name:
        if scale_dtype is None and x.dtype == torch.float16:
            scale_dtype = x.dtype
        if group_size is not None and group_size not in GROUP_SIZES and group_size == x.shape[-1]:
            group_size = "row"
    return get_format(format, group_size, scale_dtype)


def check_input(x: torch.Tensor) -> None:
    if not isinstance(x, torch.Tensor):
        way_out = "dequantize it first" if isinstance(x, QuantizedTensor) else "use torch.as_tensor"
        raise TypeError(f"quantize takes a torch.Tensor, not {type(x).__name__}; {way_out}")
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"quantize takes {_one_of(FLOAT_DTYPES)}, not {x.dtype}; convert it with .float()")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("quantize takes a dense tensor, not a sparse or nested one; make it dense first")
    if x.ndim == 0:
        raise ValueError("quantize needs an axis to cut into blocks; reshape a scalar with .view(1)")


def _one_of(dtypes: tuple[torch.dtype, ...]) -> str:
    return f"{', '.join(map(str, dtypes[:-1]))} or {dtypes[-1]}"
