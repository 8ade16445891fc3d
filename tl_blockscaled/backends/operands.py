"""Adds the steps that bring an operand of a GEMM to its kernel. Every one of them is exact."""

from operator import attrgetter
from typing import Any, NamedTuple

import torch

from ..formats import FloatScale, Format
from ..runtime import Target
from ..specs.gemm import GemmSpec
from ..specs.operands import ActivationKind, dtype_name
from ..tensor import QuantizedTensor, aligned
from ..tiling.decoding import Decoding
from .plan import Plan, Slot
from .quantize import add_dequantize
from .tensors import as_matrix, flat


class GivenOperand(NamedTuple):
    """Describes an operand as the caller gave it."""

    value: Slot
    kind: ActivationKind
    shape: tuple[int, ...]


def add_matrix(plan: Plan, x: Slot) -> Slot:
    return plan.joined(plan.call(aligned, x), 2)


def as_stored(plan: Plan, x: GivenOperand) -> list[Any]:
    """Gives the codes and what holds block scales or zero points, or a plain matrix and None."""
    if not isinstance(x.kind, Format):
        return [add_matrix(plan, x.value), None]
    codes, scales = plan.unpack(2, attrgetter("codes", "scales"), x.value)
    return [add_matrix(plan, codes), None if x.kind.per_row and not x.kind.has_zero_points else scales]


def add_strips(plan: Plan, stored: list[Any], format: Format, shape: tuple[int, int]) -> Slot:
    """Repacks what `as_stored` gives, for the plain `Decoding` of its format."""
    strips = plan.empty(Decoding(format).strips.shape(*shape), torch.uint32)
    plan.launch("repack:repack_kernel", (format, *shape), *stored, strips)
    return strips


def plan_strips(target: Target, format: Format, shape: tuple[int, int]) -> Plan:
    plan = Plan(target, inputs=1)
    stored = as_stored(plan, GivenOperand(plan.inputs[0], format, shape))
    return plan.returning(add_strips(plan, stored, format, shape))


def as_tokens(plan: Plan, a: GivenOperand, spec: GemmSpec) -> Slot:
    """Gives one matrix of the type that the tensor cores take, with no block scales beside it."""
    if a.kind != spec.a:
        return expanded(plan, a, spec, spec.token_k)
    matrix = plan.call(attrgetter("codes"), a.value) if isinstance(a.kind, Format) else a.value
    if spec.stored_k == spec.token_k:
        return add_matrix(plan, matrix)
    plan.notes.append(f"activations are copied, to pad K = {spec.k} to {spec.token_k}")
    return plan.call(as_matrix, matrix, spec.token_k)


def expanded(plan: Plan, a: GivenOperand, spec: GemmSpec, width: int) -> Slot:
    """Gives elements times their block scales. A row's scale is left to the epilogue."""
    assert isinstance(a.kind, Format)
    assert isinstance(spec.a, torch.dtype)
    plan.notes.append(f"activations are expanded exactly to {dtype_name(spec.a)} first")
    return add_dequantize(plan, a.value, a.kind, a.shape, spec.a, width, block_scaled=not a.kind.per_row)


def row_scales(plan: Plan, x: GivenOperand) -> Slot | None:
    """Gives what multiplies the sums of each row: one number, or one for each row."""
    has_any = isinstance(x.kind, Format) and (x.kind.per_row or x.kind.has_tensor_scale)
    return plan.call(_row_scales, x.value) if has_any else None


def sixteen_bits(spec: GemmSpec, folded: bool = False) -> torch.dtype:
    """Chooses the operand type. Only bfloat16 has the range of MX scales, unless those are folded."""
    is_in_range = (
        folded or isinstance(spec.w.scale, FloatScale) or spec.w.max <= torch.finfo(torch.float16).max
    )
    return torch.float16 if spec.a is torch.float16 and is_in_range else torch.bfloat16


def _row_scales(q: QuantizedTensor) -> torch.Tensor | None:
    return q.format.scale.decode(q.scales) if q.format.per_row else flat(q.tensor_scale)
