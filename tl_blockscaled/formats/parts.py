"""Checks codes and scales that come from outside against the format that they are said to have."""

from collections.abc import Sequence

import torch

from .format import GROUP_SIZES, INT4, Format, get_format
from .minifloat import E2M1, E4M3, E5M2, UE4M3
from .packing import pack_codes, unpack_codes
from .scales import UE8M0, FloatScale

PYTORCH_TWINS: dict[object, torch.dtype] = {
    E2M1: torch.float4_e2m1fn_x2,
    E4M3: torch.float8_e4m3fn,
    E5M2: torch.float8_e5m2,
    UE4M3: torch.float8_e4m3fn,
    UE8M0: torch.float8_e8m0fnu,
}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def as_codes(codes: torch.Tensor, format: Format) -> torch.Tensor:
    twins = [PYTORCH_TWINS[format.element]] if format.element in PYTORCH_TWINS else []
    return _as_bytes(codes, "codes", (torch.int8, *twins))


def as_scales(scales: torch.Tensor, format: Format, shape: Sequence[int]) -> tuple[Format, torch.Tensor]:
    """The format with the scale type that holds `scales` exactly, and `scales` as it stores them."""
    _check_shape(shape)
    if not isinstance(format.scale, FloatScale):
        scales = _as_bytes(scales, "scales", (PYTORCH_TWINS[format.scale],))
        if format.scale == UE4M3:
            _check_unsigned(scales, format)
        return format, scales
    _check_dtype(scales, f"{format} scales", _FLOATS)
    scales = scales.detach()[..., None] if scales.shape == tuple(shape[:-1]) else scales.detach()
    if format.name == INT4.name:
        format = get_format(format, scale_dtype=_exact_half(scales, format.scale.dtype))
    return format, scales.to(format.scale.dtype)


def with_fitting_group(
    format: Format, codes: torch.Tensor, scales: torch.Tensor, shape: Sequence[int]
) -> Format:
    """int4 with the group size that these parts have."""
    for candidate in (get_format(format, size) for size in GROUP_SIZES):
        if (codes.shape[-1:], scales.shape[-1:]) == tuple((width,) for width in _widths(candidate, shape)):
            return candidate
    raise ValueError(
        f"int4 codes of shape {tuple(codes.shape)} and scales of shape {tuple(scales.shape)} fit no "
        f"group_size in {GROUP_SIZES} at K = {shape[-1]}; pad the codes to whole groups and give `shape`"
    )


def check_shapes(codes: torch.Tensor, scales: torch.Tensor, format: Format, shape: Sequence[int]) -> None:
    order = "one scale per row" if format.per_row else f"in whole blocks of {format.block_size}"
    for name, part, width in zip(("codes", "scales"), (codes, scales), _widths(format, shape), strict=True):
        if part.shape != (*shape[:-1], width):
            raise ValueError(
                f"{name} of an {format} tensor of shape {tuple(shape)} must have shape "
                f"{(*shape[:-1], width)}, not {tuple(part.shape)}: row-major, {order}"
            )


def zero_padding(codes: torch.Tensor, format: Format, k: int) -> torch.Tensor:
    """Kernels multiply whole blocks, so whatever lies past K has to be zero."""
    if k == format.padded(k):
        return codes
    elements = unpack_codes(codes, format.element.bits)
    elements[..., k:] = format.element.zero_code
    return pack_codes(elements, format.element.bits)


def _check_shape(shape: Sequence[int]) -> None:
    sizes = shape if isinstance(shape, Sequence) else ()
    if not sizes or not all(hasattr(size, "__index__") and size >= 0 for size in sizes):
        raise ValueError(f"shape must be the tensor's sizes, such as (rows, K), not {shape!r}")


def _widths(format: Format, shape: Sequence[int]) -> tuple[int, int]:
    return format.code_bytes(shape[-1]), format.blocks(shape[-1])


def _as_bytes(part: torch.Tensor, name: str, aliases: tuple[torch.dtype, ...]) -> torch.Tensor:
    _check_dtype(part, name, (torch.uint8, *aliases))
    if part.ndim == 0:
        raise ValueError(f"{name} must have at least one axis")
    return part.detach().view(torch.uint8)


def _check_dtype(part: torch.Tensor, name: str, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(part, torch.Tensor) or part.dtype not in dtypes:
        kind = part.dtype if isinstance(part, torch.Tensor) else type(part).__name__
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {kind}")


def _check_unsigned(scales: torch.Tensor, format: Format) -> None:
    if scales.numel() == 0 or (scales.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    largest = int(scales.max())
    if largest >> format.scale.bits:
        raise ValueError(
            f"{format} scales are unsigned {format.scale.name}; byte {largest:#x} has a sign bit"
        )


def _exact_half(scales: torch.Tensor, preferred: torch.dtype) -> torch.dtype:
    if scales.dtype != torch.float32:
        return scales.dtype
    for dtype in (preferred, torch.float16, torch.bfloat16):
        if ((scales.to(dtype) == scales) | scales.isnan()).all():
            return dtype
    raise ValueError(
        "int4 scales are float16 or bfloat16, and neither holds these float32 values exactly; "
        "round them with .half() or .bfloat16()"
    )
