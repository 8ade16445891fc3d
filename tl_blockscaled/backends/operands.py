"""Adds the steps that bring an operand of a GEMM to its kernel. Every one of them is exact."""

from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from ..formats import FP8, FP8_BLOCK, FloatScale, Format
from ..specs.gemm import GemmSpec
from ..specs.operands import ActivationKind, dtype_name
from ..tensor import QuantizedTensor, aligned
from .plan import Plan, Slot
from .quantize import add_dequantize
from .tensors import as_matrix, flat


class Operand(NamedTuple):
    """Describes an operand as the caller gave it."""

    value: Slot
    kind: ActivationKind
    shape: tuple[int, ...]


def add_matrix(plan: Plan, x: Slot) -> Slot:
    return plan.joined(plan.call(aligned, x), 2)


def as_stored(plan: Plan, x: Operand) -> list[Any]:
    """Gives the codes and the block scales, or a plain matrix and None."""
    if not isinstance(x.kind, Format):
        return [add_matrix(plan, x.value), None]
    codes, scales = plan.unpack(2, attrgetter("codes", "scales"), x.value)
    return [add_matrix(plan, codes), None if x.kind.per_row else scales]


def as_tokens(plan: Plan, a: Operand, spec: GemmSpec) -> Slot:
    """Gives one matrix of the type that the tensor cores take, with no block scales beside it."""
    if a.kind != spec.a:
        plan.notes.append(f"activations are expanded exactly to {dtype_name(spec.a)} first")
        return expanded(plan, a, spec)
    if spec.stored_k != spec.token_k:
        plan.notes.append(f"activations are copied, to pad K = {spec.k} to {spec.token_k}")
    matrix = plan.call(attrgetter("codes"), a.value) if isinstance(a.kind, Format) else a.value
    is_whole = spec.stored_k == spec.token_k
    return add_matrix(plan, matrix) if is_whole else plan.call(as_matrix, matrix, spec.token_k)


def expanded(plan: Plan, x: Operand, spec: GemmSpec) -> Slot:
    """Gives elements times their block scales, unless those are floats: no operand type holds that."""
    assert isinstance(x.kind, Format)
    assert isinstance(spec.a, torch.dtype)
    is_scaled = not isinstance(x.kind.scale, FloatScale)
    return add_dequantize(plan, x.value, x.kind, x.shape, spec.a, spec.token_k, block_scaled=is_scaled)


def without_zero_points(format: Format) -> Format:
    """Gives the FP8 format that holds the same values: e4m3 has every difference of two 4-bit codes."""
    if not format.has_zero_points:
        return format
    return FP8 if format.per_row else replace(FP8_BLOCK, block_size=format.block_size)


def as_signed(plan: Plan, x: Operand, name: str) -> Operand:
    """Takes any zero points out of an operand, for a kernel that knows none."""
    if not isinstance(x.kind, Format) or not x.kind.has_zero_points:
        return x
    format = without_zero_points(x.kind)
    plan.notes.append(f"{name} are expanded exactly to e4m3 on every call")
    width = format.padded(x.shape[1])
    elements = add_dequantize(plan, x.value, x.kind, x.shape, torch.bfloat16, width, block_scaled=False)
    return Operand(plan.call(_as_e4m3, x.value, elements, format), format, x.shape)


def bare_scales(q: QuantizedTensor) -> torch.Tensor:
    """Gives the scales as they are stored, or as float32 where they are stored with zero points."""
    return q.format.scale.decode(q.scales) if q.format.has_zero_points else q.scales


def row_scales(plan: Plan, x: Operand) -> Slot | None:
    """Gives what multiplies the sums of each row: one number, or one for each row."""
    has_any = isinstance(x.kind, Format) and (x.kind.per_row or x.kind.has_tensor_scale)
    return plan.call(_row_scales, x.value) if has_any else None


def sixteen_bits(spec: GemmSpec, folded: bool = False) -> torch.dtype:
    """Chooses the operand type. Only bfloat16 has the range of MX scales, unless those are folded."""
    is_in_range = (
        folded or isinstance(spec.w.scale, FloatScale) or spec.w.max <= torch.finfo(torch.float16).max
    )
    return torch.float16 if spec.a is torch.float16 and is_in_range else torch.bfloat16


def _as_e4m3(q: QuantizedTensor, elements: torch.Tensor, format: Format) -> QuantizedTensor:
    codes = elements.to(torch.float8_e4m3fn).view(torch.uint8)
    return QuantizedTensor(codes, bare_scales(q), format, (q.rows, q.shape[-1]))


def _row_scales(q: QuantizedTensor) -> torch.Tensor | None:
    return q.format.scale.decode(q.scales) if q.format.per_row else flat(q.tensor_scale)
