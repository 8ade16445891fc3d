"""`linear`: PyTorch on the CPU, and on a GPU the kernel that suits the shape."""

import math
from collections.abc import Callable, Container, Hashable
from functools import cache
from itertools import compress
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_compiling

from .. import reference
from ..formats import Format, get_format
from ..tensor import QuantizedTensor, TensorScale
from .library import Gradients, Op
from .operands import Activations, check_operands, signature
from .product import Product
from .product_ops import carry_out, formula_of
from .quantize import DEQUANTIZE
from .target import check_extents, target_of

Multiply = Callable[[Activations, QuantizedTensor, torch.Tensor | None], torch.Tensor]

MOST_LAUNCHES = 1 << 14
_LAUNCHES: dict[Hashable, Multiply] = {}


def linear(
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    epilogue: Callable[[torch.Tensor], torch.Tensor] | None = None,
    residual: torch.Tensor | None = None,
    out_format: str | Format | None = None,
    out_tensor_scale: TensorScale = None,
    fast_accumulation: bool = False,
    emulate: str | None = None,
) -> Any:
    """`a @ w.T + bias`, for activations [..., K], quantized or plain, and quantized weights [N, K].

    No operand is rounded. Sums, tensor scales and bias are float32, rounded once to `out_dtype`, and the same
    inputs give the same bits on every run. Gradients flow to plain activations and to the bias.

    Before that rounding, the same kernel applies `epilogue`, an elementwise PyTorch function such as
    `torch.nn.functional.gelu`, and then adds `residual` [..., N]. With `out_format` the result is a
    `QuantizedTensor`, as `quantize(float32 result, out_format, tensor_scale=out_tensor_scale)` would give.

    FP8 tensor cores keep about 13 bits of a sum, so theirs move to float32 every 128 products.
    `fast_accumulation` lets a kernel skip that.

    `emulate` names an architecture, such as "sm_120a", whose own kernel is to run where the tensors are.
    """
    if epilogue is not None or residual is not None or out_format is not None or out_tensor_scale is not None:
        output = None if out_format is None else get_format(out_format), out_tensor_scale
        formula = formula_of(epilogue, 1)
        return carry_out(
            Product(a, w, bias, out_dtype, None, formula, residual, *output, fast_accumulation, emulate)
        )
    if is_compiling():
        return LINEAR(a, w, bias, out_dtype, fast_accumulation, emulate)
    if (
        getattr(a, "requires_grad", False) or getattr(bias, "requires_grad", False)
    ) and torch.is_grad_enabled():
        return _WithGradients.apply(a, w, bias, out_dtype, fast_accumulation, emulate)
    return _linear(a, w, bias, out_dtype, fast_accumulation, emulate)


def _linear(
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    fast_accumulation: bool,
    emulate: str | None,
) -> torch.Tensor:
    # Checking and choosing would take the host longer than the launch, so each signature pays once.
    key: Hashable
    try:
        key = signature(a), signature(w), signature(bias), out_dtype, fast_accumulation, emulate
        known = _LAUNCHES.get(key)
    except (AttributeError, TypeError, RuntimeError):
        # The checks will say what is wrong with such an argument.
        key = known = None
    if known is not None:
        return known(a, w, bias)

    check_operands(a, w, bias, out_dtype)
    device = w.device
    if device.type != "cuda" and emulate is None:
        if device.type == "cpu":
            check_extents(M=math.prod(a.shape[:-1]), N=w.shape[0], K=w.shape[1])
            return reference.linear(a, w, bias, out_dtype)
        if device.type == "meta":
            return _empty_product(a, w, bias, out_dtype)
    target, m = target_of(device, emulate), math.prod(a.shape[:-1])
    if m == 0 or 0 in w.shape:
        out = torch.zeros((*a.shape[:-1], w.shape[0]), dtype=out_dtype, device=w.device)
        return out if bias is None else out.copy_(bias)
    call = launching().Call.of(target, a, w, bias, out_dtype, fast_accumulation)
    launch: Multiply = launching().find_launch(call, a.shape, None, None)
    if len(_LAUNCHES) >= MOST_LAUNCHES:
        _LAUNCHES.clear()
    if key is not None:
        _LAUNCHES[key] = launch
    return launch(a, w, bias)


def forget_launches() -> None:
    """Every product will choose its kernel anew."""
    launching().find_launch.cache_clear()
    _LAUNCHES.clear()


@cache
def launching() -> ModuleType:
    """The GPU side of `linear`, which imports TileLang."""
    from . import launch

    return launch


def _empty_product(
    a: Activations, w: QuantizedTensor, bias: torch.Tensor | None, out_dtype: torch.dtype, **_: object
) -> torch.Tensor:
    check_operands(a, w, bias, out_dtype)
    return torch.empty((*a.shape[:-1], w.shape[0]), dtype=out_dtype, device=w.device)


def linear_gradients(grad: torch.Tensor, needed: Container[str], w: QuantizedTensor) -> Gradients:
    """Of "a" and "bias". As in `nn.Linear`, the product is in the dtype of `grad`."""
    return {
        "a": grad @ DEQUANTIZE(w, grad.dtype, None) if "a" in needed else None,
        "bias": grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32) if "bias" in needed else None,
    }


LINEAR = Op("linear", _linear, fake=_empty_product, backward=linear_gradients, saves=["w"])


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Activations, w: QuantizedTensor, bias: torch.Tensor | None, *options: Any
    ) -> torch.Tensor:
        ctx.w = w
        # Autograd would forbid changing a view in place.
        return _linear(a, w, bias, *options).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        needed = list(compress(("a", "w", "bias"), ctx.needs_input_grad))
        gradients = linear_gradients(grad, needed, ctx.w)
        return gradients["a"], None, gradients["bias"], None, None, None
