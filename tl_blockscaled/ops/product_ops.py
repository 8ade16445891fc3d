"""Runs a `Product` eagerly, under autograd or under torch.compile."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch.compiler import is_compiling

from ..formats.format import format_key, format_of_key
from ..formula import Formula
from ..tensor import QuantizedTensor
from .library import Gradients, Op
from .operands import Activations
from .product import Product, Result, rows_of_experts
from .quantize import dequantize, empty_parts


def formula_of(function: Callable[..., Any] | None, inputs: int) -> Formula | None:
    return None if function is None else Formula(inputs, _steps_of(function, inputs))


def _steps_of(function: Callable[..., Any], inputs: int) -> tuple[str, ...]:
    return Formula.trace(function, inputs).steps


# What torch.compiler.assume_constant_result sets. Calling that would import all of Dynamo.
_steps_of._dynamo_marked_constant = True  # type: ignore[attr-defined]


def carry_out(p: Product) -> Result:
    p.check()
    has_gradient = any(getattr(each, "requires_grad", False) for each in (p.a, p.bias, p.residual))
    if has_gradient and p.out_format is None and torch.is_grad_enabled():
        return p.finished(_SUMS(p.a, p.w, p.bias, p.counts, p.fast_accumulation, p.emulate))
    if not is_compiling() and p.w.device.type != "meta":
        return p.run()
    scale, format = p.out_tensor_scale, p.out_format
    scales = (None, float(scale)) if isinstance(scale, int | float) else (scale, None)
    formula = (p.formula.inputs, ",".join(p.formula.steps)) if p.formula else (1, None)
    output = (p.out_dtype, format and format_key(format), *scales)
    parts = _PRODUCT(
        p.a, p.w, p.bias, p.counts, *formula, p.residual, *output, p.fast_accumulation, p.emulate
    )
    return parts[0] if format is None else QuantizedTensor(parts[0], parts[1], format, p.shape, *parts[2:])


def _product_parts(
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    counts: torch.Tensor | None,
    inputs: int,
    steps: str | None,
    residual: torch.Tensor | None,
    out_dtype: torch.dtype,
    out_format: str | None,
    tensor_scale: torch.Tensor | None,
    number: float | None,
    fast_accumulation: bool,
    emulate: str | None,
) -> list[torch.Tensor]:
    formula = Formula(inputs, tuple(steps.split(","))) if steps else None
    output = (
        format_of_key(out_format) if out_format else None,
        number if tensor_scale is None else tensor_scale,
    )
    result = Product(
        a, w, bias, out_dtype, counts, formula, residual, *output, fast_accumulation, emulate
    ).run()
    return [result] if isinstance(result, torch.Tensor) else result._flatten()[0]


def _empty_product_parts(
    a: Activations,
    w: QuantizedTensor,
    inputs: int,
    out_dtype: torch.dtype,
    out_format: str | None,
    tensor_scale: torch.Tensor | None,
    **_: object,
) -> list[torch.Tensor]:
    out = torch.empty((*a.shape[:-1], w.shape[-2] // inputs), dtype=out_dtype, device=w.device)
    return empty_parts(out, format_of_key(out_format), tensor_scale) if out_format else [out]


def _sums(
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    counts: torch.Tensor | None,
    fast_accumulation: bool,
    emulate: str | None,
) -> torch.Tensor:
    sums: Any = Product(
        a, w, bias, torch.float32, counts, fast_accumulation=fast_accumulation, emulate=emulate
    ).run()
    return sums.detach()


def _empty_sums(a: Activations, w: QuantizedTensor, **_: object) -> torch.Tensor:
    return torch.empty((*a.shape[:-1], w.shape[-2]), dtype=torch.float32, device=w.device)


def _gradients_of_sums(
    grad: torch.Tensor, w: QuantizedTensor, counts: torch.Tensor | None
) -> list[torch.Tensor]:
    """Of the activations and of the bias."""
    if counts is None:
        return [grad @ dequantize(w), grad.reshape(-1, grad.shape[-1]).sum(0)]
    of_a, of_bias = (each.zero_() for each in _empty_gradients(grad, w))
    values = dequantize(w)
    for expert, rows in enumerate(rows_of_experts(counts)):
        of_a[rows], of_bias[expert] = grad[rows] @ values[expert], grad[rows].sum(0)
    return [of_a, of_bias]


def _empty_gradients(grad: torch.Tensor, w: QuantizedTensor, **_: object) -> list[torch.Tensor]:
    return [grad.new_empty((*grad.shape[:-1], w.shape[-1])), grad.new_empty(w.shape[:-1])]


def _backward(grad: torch.Tensor, needed: Container[str], w: QuantizedTensor, counts: Any) -> Gradients:
    gradients = zip(("a", "bias"), _GRADIENTS(grad, w, counts), strict=True)
    return {name: gradient for name, gradient in gradients if name in needed}


def _second_backward(
    grads: list[torch.Tensor], _: Container[str], w: QuantizedTensor, counts: Any
) -> Gradients:
    """The gradients are the transpose of the sums."""
    return {"grad": _SUMS(grads[0], w, grads[1], counts, False, None)}


_PRODUCT = Op("fused_product", _product_parts, fake=_empty_product_parts)
_SUMS = Op("product_sums", _sums, fake=_empty_sums, backward=_backward, saves=["w", "counts"])
_GRADIENTS = Op(
    "product_gradients",
    _gradients_of_sums,
    fake=_empty_gradients,
    backward=_second_backward,
    saves=["w", "counts"],
)
