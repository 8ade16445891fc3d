"""These quantizers take a step before they quantize, in one kernel that reads its input once.

The step's result is quantized from float32. Without a `tensor_scale`, each NVFP4 row gets its own, from its
largest finite magnitude. The other arguments that they share with `quantize` mean the same.
"""

import math
from typing import Any, overload

import torch

from .. import reference
from ..backends.tensors import checked_tensor_scale
from ..formats import Format, GroupSize, get_format
from ..formats.rules import tensor_scale_target
from ..reference import fused
from ..specs.quantize import QuantizeSpec
from ..tensor import QuantizedTensor, TensorScale
from .library import Op, empty_parts, joined_scale, needs_op, tensor_or_number
from .operands import check_floats, check_same_device, check_same_dtype
from .quantize import check_input, format_variant, has_kernel, run_quantizer

ROTATION_SIZES = (16, 32, 64, 128, 256, 512)


@overload
def rms_norm_quantize(
    x: torch.Tensor,
    weight: torch.Tensor,
    format: str | Format,
    rule: str | None = None,
    tensor_scale: TensorScale = None,
    *,
    eps: float = 1e-6,
    residual: None = None,
    group_size: GroupSize = None,
    emulate: str | None = None,
) -> QuantizedTensor: ...
@overload
def rms_norm_quantize(
    x: torch.Tensor,
    weight: torch.Tensor,
    format: str | Format,
    rule: str | None = None,
    tensor_scale: TensorScale = None,
    *,
    eps: float = 1e-6,
    residual: torch.Tensor,
    group_size: GroupSize = None,
    emulate: str | None = None,
) -> tuple[QuantizedTensor, torch.Tensor]: ...
def rms_norm_quantize(
    x: torch.Tensor,
    weight: torch.Tensor,
    format: str | Format,
    rule: str | None = None,
    tensor_scale: TensorScale = None,
    *,
    eps: float = 1e-6,
    residual: torch.Tensor | None = None,
    group_size: GroupSize = None,
    emulate: str | None = None,
) -> QuantizedTensor | tuple[QuantizedTensor, torch.Tensor]:
    """Quantizes `x / sqrt(mean(x ** 2) + eps) * weight`, along the last axis.

    With a `residual` it takes `x + residual` for `x`, in their dtype, and returns that sum as well.
    """
    check_input(x)
    _check_like(x, weight, "weight", x.shape[-1:], any_dtype=True)
    if residual is not None:
        _check_like(x, residual, "residual", x.shape)
    if not isinstance(eps, int | float) or not 0 <= eps < math.inf:
        raise ValueError(f"eps must be a finite number, zero or more, not {eps!r}")
    q, total = _run("rms_norm", x, format, rule, tensor_scale, group_size, emulate, residual, weight, eps)
    return q if total is None else (q, total)


def silu_mul_quantize(
    gate: torch.Tensor,
    up: torch.Tensor,
    format: str | Format,
    rule: str | None = None,
    tensor_scale: TensorScale = None,
    *,
    group_size: GroupSize = None,
    emulate: str | None = None,
) -> QuantizedTensor:
    """Quantizes `silu(gate) * up`. The two halves of `y.chunk(2, -1)` are read in place."""
    check_input(gate)
    _check_like(gate, up, "up", gate.shape)
    return _run("silu_mul", gate, format, rule, tensor_scale, group_size, emulate, up)[0]


def quantize_per_token(
    x: torch.Tensor, format: str | Format = "nvfp4", rule: str | None = None, *, emulate: str | None = None
) -> QuantizedTensor:
    """Quantizes `x` with a tensor scale for each row. Formats other than NVFP4 have none, and are refused."""
    check_input(x)
    if not get_format(format).has_tensor_scale:
        raise ValueError(f"{format} has no tensor scale, so its rows are independent already; use quantize")
    return _run("none", x, format, rule, None, None, emulate)[0]


def hadamard_quantize(
    x: torch.Tensor,
    format: str | Format,
    rule: str | None = None,
    tensor_scale: TensorScale = None,
    *,
    size: int | None = None,
    group_size: GroupSize = None,
    emulate: str | None = None,
) -> QuantizedTensor:
    """Rotates each run of `size` elements of a row by Sylvester's Hadamard matrix, and quantizes that.

    The rotation is orthogonal and its own inverse, so `linear` of two tensors rotated alike approximates that
    of the originals. `size` is a power of two from 16 to 512. By default it is a block, or for whole rows 32.
    """
    check_input(x)
    if size is None:
        size = format_variant(get_format(format), x, group_size, None).block_size or 32
    if not isinstance(size, int) or size not in ROTATION_SIZES:
        raise ValueError(f"a rotation's size is one of {ROTATION_SIZES}, not {size!r}")
    if x.shape[-1] % size:
        raise ValueError(
            f"rotations of {size} do not divide rows of {x.shape[-1]}; pad them, or choose another size"
        )
    return _run("hadamard", x, format, rule, tensor_scale, group_size, emulate, size=size)[0]


def _run(
    step: str,
    x: torch.Tensor,
    format: str | Format,
    rule: str | None,
    tensor_scale: TensorScale,
    group_size: GroupSize,
    emulate: str | None,
    other: torch.Tensor | None = None,
    weight: torch.Tensor | None = None,
    eps: float = 0.0,
    size: int = 0,
) -> tuple[QuantizedTensor, torch.Tensor | None]:
    format = format_variant(get_format(format), x, group_size, None)
    rule = format.resolve_rule(rule)
    format.check_tensor_scale(tensor_scale)
    given = tensor_or_number(tensor_scale)
    run: Any = FUSED_QUANTIZE if needs_op(x, emulate) or x.is_meta else _fused_parts
    codes, scales, *rest = run(step, x, other, weight, float(eps), size, format, rule, *given, emulate)
    used = rest.pop(0) if format.has_tensor_scale else None
    return QuantizedTensor(codes, scales, format, x.shape, used), rest[0] if rest else None


def _fused_parts(
    step: str,
    x: torch.Tensor,
    other: torch.Tensor | None,
    weight: torch.Tensor | None,
    eps: float,
    size: int,
    format: Format,
    rule: str,
    tensor_scale: torch.Tensor | None,
    number: float | None,
    emulate: str | None,
) -> list[torch.Tensor]:
    """Gives codes, scales, the tensor scale if the format has one, and the sum if there is a residual."""
    given = joined_scale(tensor_scale, number)
    per_token = format.has_tensor_scale and given is None
    if has_kernel(x.device, x.shape, emulate):
        inputs = None if weight is None else weight.dtype, other is not None, size
        spec = QuantizeSpec(format, rule, x.dtype, "per_token" if per_token else "given", step, *inputs)
        return [
            part for part in run_quantizer(spec, x, given, emulate, other, weight, eps) if part is not None
        ]
    with torch.no_grad():
        values, total = fused.step(x, other, weight, eps, size)
        if per_token:
            given = fused.token_scales(values, tensor_scale_target(format, rule))
        elif (checked := checked_tensor_scale(given, x.shape, x.device)) is not None:
            given = checked.clone()
        q = reference.quantize(values, format, rule, given)  # type: ignore[arg-type]
    return [part for part in (q.codes, q.scales, q.tensor_scale, total) if part is not None]


def _empty_fused_parts(
    step: str, x: torch.Tensor, other: Any, format: Format, tensor_scale: Any, number: Any, **_: object
) -> list[torch.Tensor]:
    parts = empty_parts(x, format, tensor_scale)
    if format.has_tensor_scale and tensor_scale is None and number is None:
        parts[-1] = parts[-1].new_empty(x.shape[:-1])
    return [*parts, x.new_empty(x.shape)] if step == "rms_norm" and other is not None else parts


FUSED_QUANTIZE = Op("fused_quantize", _fused_parts, fake=_empty_fused_parts)


def _check_like(
    x: torch.Tensor, other: torch.Tensor, name: str, shape: torch.Size, any_dtype: bool = False
) -> None:
    check_floats(other, name)
    if other.shape != shape:
        raise ValueError(f"{name} must have the shape {tuple(shape)}, not {tuple(other.shape)}")
    if not any_dtype:
        check_same_dtype(name, other, "the input", x)
    check_same_device(name, other, "the input", x)
