"""Runs a fused quantizer whose arguments are checked: PyTorch on the CPU, and one kernel on a GPU."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import reference
from ..formats import Format
from ..formats.rules import tensor_scale_target
from ..reference import fused
from ..tensor import TensorScale
from .library import Op
from .operands import dtype_name
from .quantize import empty_parts
from .quantize_launch import (
    PIECE,
    checked_tensor_scale,
    has_aligned_rows,
    stored_sizes,
    strided_rows,
    tensor_scale_arguments,
)
from .target import Target, check_extents, check_rows, target_of

if TYPE_CHECKING:
    from ..kernels.quantize.walk import Walk

_LONGEST_ROW = 65_536
"""What one block holds in registers, where a scale or a norm depends on the whole row."""
_MOST_THREADS = 512


class FusedQuantizer(NamedTuple):
    """What is compiled into a kernel."""

    step: str
    format: Format
    rule: str
    per_token: bool
    dtype: torch.dtype = torch.bfloat16
    aligned: bool = True
    weight_dtype: torch.dtype | None = None
    has_other: bool = False
    size: int = 0

    def walk(self, k: int) -> "Walk":
        return _walk(k, self.step == "rms_norm" or self.per_token or self.format.per_row)

    def program(self, k: int, walk: "Walk", arch: str) -> Any:
        from ..kernels.quantize import row_steps
        from ..kernels.quantize.fused import fused_quantize_kernel
        from ..kernels.quantize.pieces import Input

        step = {
            "none": row_steps.Step(),
            "rms_norm": row_steps.RmsNorm(dtype_name(self.weight_dtype or self.dtype), self.has_other),
            "silu_mul": row_steps.SiluMul(),
            "hadamard": row_steps.Hadamard(self.size),
        }[self.step]
        input = Input(self.format, dtype_name(self.dtype), self.aligned, walk)
        return fused_quantize_kernel(input, k, step, self.rule, self.per_token, arch)


def fused_parts(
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
    """Codes, scales, the tensor scale if the format has one, and the sum if there is a residual."""
    given = number if tensor_scale is None else tensor_scale
    per_token = format.has_tensor_scale and given is None
    quantizer = FusedQuantizer(
        step,
        format,
        rule,
        per_token,
        x.dtype,
        True,
        None if weight is None else weight.dtype,
        other is not None,
        size,
    )
    if not x.is_cpu or emulate is not None:
        target = target_of(x.device, emulate)
        if x.numel():
            return fuse_with_kernel(quantizer, x, other, weight, eps, given, target)
    check_rows(x.shape)
    with torch.no_grad():
        return _fuse_with_pytorch(quantizer, x, other, weight, eps, given)


def fuse_with_kernel(
    quantizer: FusedQuantizer,
    x: torch.Tensor,
    other: torch.Tensor | None,
    weight: torch.Tensor | None,
    eps: float,
    tensor_scale: TensorScale,
    target: Target,
    walk: "Walk | None" = None,
) -> list[torch.Tensor]:
    """`x` is not empty. `walk` pins the kernel's way through it."""
    (*leading, k), format, device = x.shape, quantizer.format, x.device
    rows = math.prod(leading)
    check_extents(rows=rows, K=k)
    walk = walk or quantizer.walk(k)
    inputs = [None if each is None else strided_rows(each) for each in (x, other, weight)]
    if not all(has_aligned_rows(each) for each in inputs if each is not None):
        quantizer = quantizer._replace(aligned=False)
    code_bytes, written_bytes, scale_count = stored_sizes(format, rows, k)
    codes = torch.empty((rows, written_bytes), dtype=torch.uint8, device=device)
    scales = torch.empty(scale_count, dtype=format.scale.dtype, device=device)
    total = x.new_empty((rows, k)) if quantizer.step == "rms_norm" and quantizer.has_other else None
    number, given, used = 0.0, None, None
    if quantizer.per_token:
        used = torch.empty(leading, dtype=torch.float32, device=device)
    elif format.has_tensor_scale:
        number, given, used = tensor_scale_arguments(tensor_scale, x)
    flat_used = None if used is None else used.view(-1)
    _kernel(quantizer, k, walk, target)(*inputs, total, eps, number, given, flat_used, codes, scales)
    codes = codes if written_bytes == code_bytes else codes[:, :code_bytes].contiguous()
    parts = (codes.view(*leading, -1), scales, used, None if total is None else total.view(x.shape))
    return [part for part in parts if part is not None]


def _empty_fused_parts(
    step: str,
    x: torch.Tensor,
    other: torch.Tensor | None,
    format: Format,
    tensor_scale: torch.Tensor | None,
    number: float | None,
    **_: object,
) -> list[torch.Tensor]:
    parts = empty_parts(x, format, tensor_scale)
    if format.has_tensor_scale and tensor_scale is None and number is None:
        parts[-1] = parts[-1].new_empty(x.shape[:-1])
    return [*parts, x.new_empty(x.shape)] if step == "rms_norm" and other is not None else parts


FUSED_QUANTIZE = Op("fused_quantize", fused_parts, fake=_empty_fused_parts)


def _fuse_with_pytorch(
    quantizer: FusedQuantizer,
    x: torch.Tensor,
    other: torch.Tensor | None,
    weight: torch.Tensor | None,
    eps: float,
    tensor_scale: TensorScale,
) -> list[torch.Tensor]:
    total = None
    if weight is not None:
        total = None if other is None else (x + other).contiguous()
        values = fused.rms_norm(x if total is None else total, weight, eps)
    elif other is not None:
        values = fused.silu_mul(x, other)
    else:
        values = fused.hadamard(x, quantizer.size) if quantizer.size else x
    used: torch.Tensor | None
    if quantizer.per_token:
        used = fused.token_scales(values, tensor_scale_target(quantizer.format, quantizer.rule))
    else:
        checked = checked_tensor_scale(tensor_scale, x)
        used = None if checked is None else checked.clone()
    q = reference.quantize(values, quantizer.format, quantizer.rule, used)
    return [part for part in (q.codes, q.scales, used, total) if part is not None]


@lru_cache(maxsize=4096)
def _walk(k: int, whole_row: bool) -> "Walk":
    """A warp or more to a row, and two pieces to a thread unless the row needs more."""
    from ..kernels.quantize.walk import Walk

    if whole_row and k > _LONGEST_ROW:
        raise ValueError(
            f"a kernel holds a row of at most {_LONGEST_ROW:,} elements to find its norm or scale, not "
            f"{k:,}; take the steps apart, and use quantize"
        )
    pieces = max(64, 1 << ((k - 1) // PIECE).bit_length()) if whole_row else 64
    run = min(pieces // 2, _MOST_THREADS)
    return Walk(run, pieces // run, threads=max(run, 128), width=PIECE)


@cache
def _kernel(quantizer: FusedQuantizer, k: int, walk: "Walk", target: Target) -> Callable[..., None]:
    return target.build(quantizer.program(k, walk, target.arch))
