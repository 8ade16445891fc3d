"""Checks codes and scales that come from outside against the format that they are said to have."""

from collections.abc import Sequence

import torch

from .format import GROUP_SIZES, Format, get_format
from .minifloat import E2M1, E4M3, E5M2, UE4M3
from .packing import pack_codes, unpack_codes
from .scales import UE8M0, FloatScale, ScaleAndZero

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


def as_scales(
    scales: torch.Tensor, format: Format, shape: Sequence[int], zero_points: torch.Tensor | None = None
) -> tuple[Format, torch.Tensor]:
    """Gives the format with the scale type that holds `scales` exactly, and `scales` as it stores them."""
    _check_shape(shape)
    if zero_points is not None and not format.has_zero_points:
        raise ValueError(f"{format} has no zero points; leave zero_points out, or use uint4")
    if not isinstance(format.scale, FloatScale):
        scales = _as_bytes(scales, "scales", (PYTORCH_TWINS[format.scale],))
        if format.scale == UE4M3:
            _check_unsigned(scales, format)
        return format, scales
    is_in_words = isinstance(scales, torch.Tensor) and scales.dtype == torch.int32 and zero_points is None
    if isinstance(format.scale, ScaleAndZero) and is_in_words:
        scales, zero_points = format.scale.decode(scales), format.scale.zero_points(scales)
    _check_dtype(scales, f"{format} scales", _FLOATS)
    scales = scales.detach()[..., None] if scales.shape == tuple(shape[:-1]) else scales.detach()
    if format.has_variants:
        format = get_format(format, scale_dtype=_exact_half(scales, format))
    if isinstance(format.scale, ScaleAndZero):
        return format, format.scale.words(scales) | _as_zero_points(zero_points, scales, format)
    return format, scales.to(format.scale.dtype)


def with_fitting_group(
    format: Format, codes: torch.Tensor, scales: torch.Tensor, shape: Sequence[int]
) -> Format:
    """Gives the format with the group size that these parts have."""
    for candidate in (get_format(format, size) for size in GROUP_SIZES):
        if (codes.shape[-1:], scales.shape[-1:]) == tuple((width,) for width in _widths(candidate, shape)):
            return candidate
    raise ValueError(
        f"{format} codes of shape {tuple(codes.shape)} and scales of shape {tuple(scales.shape)} fit no "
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


def zero_padding(codes: torch.Tensor, scales: torch.Tensor, format: Format, k: int) -> torch.Tensor:
    """Kernels multiply whole blocks, so whatever lies past K has to be zero."""
    if k == format.padded(k):
        return codes
    elements = unpack_codes(codes, format.element.bits)
    elements[..., k:] = padding_code(format, scales)
    return pack_codes(elements, format.element.bits)


def padding_code(format: Format, scales: torch.Tensor) -> torch.Tensor | int:
    """Gives the code of zero in the last block of each row, whose `scales` are row-major."""
    kind = format.scale
    return kind.zero_points(scales[..., -1:]) if isinstance(kind, ScaleAndZero) else format.element.zero_code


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
    if not _can_be_read(scales):
        return
    largest = int(scales.max())
    if largest >> format.scale.bits:
        raise ValueError(
            f"{format} scales are unsigned {format.scale.name}; byte {largest:#x} has a sign bit"
        )


def _as_zero_points(zero_points: torch.Tensor | None, scales: torch.Tensor, format: Format) -> torch.Tensor:
    if zero_points is None:
        raise ValueError(f"{format} has a zero point for each scale; pass them as zero_points")
    _check_dtype(zero_points, "zero_points", (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))
    if zero_points.shape != scales.shape and (*zero_points.shape, 1) != scales.shape:
        raise ValueError(
            f"zero_points must be {tuple(scales.shape)} like the scales, not {tuple(zero_points.shape)}"
        )
    if zero_points.device != scales.device:
        raise ValueError(f"zero_points are on {zero_points.device} and scales on {scales.device}; move them")
    if _can_be_read(zero_points) and (bad := zero_points[zero_points >> format.element.bits != 0]).numel():
        raise ValueError(f"{format} zero points are from 0 to {format.element.max:g}, not {int(bad[0])}")
    return zero_points.reshape(scales.shape).int()


def _can_be_read(part: torch.Tensor) -> bool:
    is_captured = part.is_cuda and torch.cuda.is_current_stream_capturing()
    return part.numel() > 0 and not (part.is_meta or is_captured)


def _exact_half(scales: torch.Tensor, format: Format) -> torch.dtype:
    assert isinstance(format.scale, FloatScale)
    if scales.dtype != torch.float32:
        return scales.dtype
    for dtype in (format.scale.precision, torch.float16, torch.bfloat16):
        if scales.is_meta or ((scales.to(dtype) == scales) | scales.isnan()).all():
            return dtype
    raise ValueError(
        f"{format} scales are float16 or bfloat16, and neither holds these float32 values exactly; "
        "round them with .half() or .bfloat16()"
    )
