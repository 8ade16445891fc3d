"""Multiplies activations that no operand type holds whole, as a sum of a few bfloat16 terms."""

import math
from typing import Any

import torch

from ..formats import FLOAT32, FloatScale, Format
from ..reference.finish import finish, with_bias
from ..specs.gemm import GemmSpec
from ..specs.operands import ActivationKind
from .operands import GivenOperand
from .plan import Plan, Slot
from .quantize import add_dequantize


def count(kind: ActivationKind, operand: ActivationKind) -> int:
    """Counts the terms, of 8 significant bits each, that `kind` needs where a kernel takes `operand`."""
    # No 16-bit type holds an element times a float, but a row's scale can wait for the epilogue.
    expands = isinstance(kind, Format) and (kind.per_row or not isinstance(kind.scale, FloatScale))
    if kind == operand or expands:
        return 1
    return 3 if kind is torch.float32 or getattr(kind, "scale", None) == FLOAT32 else 2


def add_split(
    plan: Plan, a: GivenOperand, m: int, terms: int, counts: Any, order: Any
) -> tuple[GivenOperand, Slot, Any]:
    """Turns each row into `terms` adjacent rows, and gives the counts and any order of those."""
    word = {2: "two", 3: "three"}[terms]
    plan.notes.append(f"activations are split exactly into {word} bfloat16 terms, at {word} times the work")
    is_quantized = isinstance(a.kind, Format)
    values = add_dequantize(plan, a.value, a.kind, a.shape, torch.float32) if is_quantized else a.value  # type: ignore[arg-type]
    rows = plan.call(_split, values, terms)
    counts = plan.call(_split_counts, counts, m, terms)
    order = None if order is None else plan.call(_split_order, order, terms)
    return GivenOperand(rows, torch.bfloat16, (a.shape[0] * terms, a.shape[1])), counts, order


def add_join(
    plan: Plan, sums: Slot, terms: int, spec: GemmSpec, bias: Any, counts: Any, residual: Any
) -> Slot:
    """Adds up the terms' sums, and applies the rest of the epilogue but for any quantization."""
    if spec.is_fused:
        plan.notes.append("PyTorch finishes the float32 sums, in passes of its own")
    dtype = torch.float32 if spec.epilogue.out_format else getattr(torch, spec.epilogue.out_dtype)

    def join(sums: torch.Tensor, bias: Any, counts: Any, residual: Any) -> torch.Tensor:
        first, *others = sums.unflatten(0, (-1, terms)).unbind(1)
        residual = residual if residual is None else residual.detach().reshape(-1, spec.out_n)
        total = with_bias(sum(others, first), bias, counts)
        return finish(total, spec.epilogue.formula, residual, counts).to(dtype)

    return plan.call(join, sums, bias, counts, residual)


def _split_counts(counts: torch.Tensor | None, m: int, terms: int) -> torch.Tensor | None:
    return None if counts is None else counts.clamp(0, m) * terms


def _split_order(order: torch.Tensor, terms: int) -> torch.Tensor:
    return (order[:, None] * terms + torch.arange(terms, dtype=order.dtype, device=order.device)).flatten()


def _split(a: torch.Tensor, terms: int) -> torch.Tensor:
    """Splits each float32 row exactly into adjacent rows of bfloat16. The smallest term comes first."""
    heads, rest = [], a.detach().float().reshape(-1, a.shape[-1])
    for _ in range(terms):
        # Cutting bits off, unlike rounding, cannot overflow.
        head = (rest.view(torch.int32) & -(1 << 16)).view(torch.float32).where(~rest.isnan(), math.nan)
        heads.append(head.bfloat16())
        rest = (rest - head).nan_to_num_(0.0)
    return torch.stack(heads[::-1], 1).flatten(0, 1)
