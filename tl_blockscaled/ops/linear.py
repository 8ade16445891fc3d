"""`linear`: PyTorch on the CPU, and on a GPU the kernel that suits the shape."""

import math
from functools import cache
from types import ModuleType
from typing import Any

import torch

from .. import reference
from ..tensor import QuantizedTensor
from .operands import Activations, check_operands
from .quantize import dequantize
from .target import target_of


def linear(
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    fast_accumulation: bool = False,
    emulate: str | None = None,
) -> torch.Tensor:
    """`a @ w.T + bias`, for activations [..., K], quantized or plain, and quantized weights [N, K].

    No operand is rounded. Sums, tensor scales and bias are float32, rounded once to `out_dtype`, and the same
    inputs give the same bits on every run. Gradients flow to plain activations and to the bias.

    FP8 tensor cores keep about 13 bits of a sum, so theirs move to float32 every 128 products.
    `fast_accumulation` lets a kernel skip that.

    `emulate` names an architecture, such as "sm_120a", whose own kernel is to run where the tensors are.
    """
    check_operands(a, w, bias, out_dtype)
    if (
        getattr(a, "requires_grad", False) or (bias is not None and bias.requires_grad)
    ) and torch.is_grad_enabled():
        options = {"fast_accumulation": fast_accumulation, "emulate": emulate}
        return _WithGradients.apply(a, w, bias, out_dtype, options)
    if w.device.type == "cpu" and emulate is None:
        return reference.linear(a, w, bias, out_dtype)
    target, m = target_of(w.device, emulate), math.prod(a.shape[:-1])
    if m == 0 or 0 in w.shape:
        out = torch.zeros((*a.shape[:-1], w.shape[0]), dtype=out_dtype, device=w.device)
        return out if bias is None else out.copy_(bias)
    launch = launching()
    return launch.multiply(launch.Call.of(target, a, w, bias, out_dtype, fast_accumulation), a, w, bias)


@cache
def launching() -> ModuleType:
    """The GPU side of `linear`, which imports TileLang."""
    from . import launch

    return launch


def linear_gradients(
    grad: torch.Tensor, w: QuantizedTensor, of_a: bool, of_bias: bool
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Those asked for. As in `nn.Linear`, the product is in the dtype of `grad`."""
    return (
        grad @ dequantize(w, grad.dtype) if of_a else None,
        grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32) if of_bias else None,
    )


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: Activations,
        w: QuantizedTensor,
        bias: torch.Tensor | None,
        out_dtype: torch.dtype,
        options: dict[str, Any],
    ) -> torch.Tensor:
        ctx.w = w
        # Autograd would forbid changing a view in place.
        return linear(a, w, bias, out_dtype, **options).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_a, of_bias = linear_gradients(grad, ctx.w, ctx.needs_input_grad[0], ctx.needs_input_grad[2])
        return of_a, None, of_bias, None, None
