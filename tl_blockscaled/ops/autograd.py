"""Takes a GEMM through autograd or torch.compile, where either is at work. Each gradient is stated once."""

from collections.abc import Container
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ..formats.format import format_key, format_of_key
from ..formula import Formula
from ..reference.experts import used_experts
from ..reference.finish import finish
from ..tensor import QuantizedTensor
from .arguments import GemmArguments, GemmFields
from .call import run_gemm
from .library import Gradients, Op, empty_parts, joined_scale, needs_op, tensor_or_number
from .operands import Activations, check_operands
from .quantize import DEQUANTIZE, dequantize


def multiply(fields: GemmFields, source: torch.Tensor | None = None) -> Any:
    """If the activations were quantized from `source`, their gradient passes straight through to it."""
    has_tangents = forward_ad._current_level >= 0
    if (has_tangents or torch._C._are_functorch_transforms_active()) and is_compiling():
        # Traced, the ops would give such a transform zeros for their derivatives.
        torch._dynamo.graph_break("torch.func and forward mode take tl_blockscaled's products only eagerly")
    a, w, bias, _, _, _, residual, out_format, _, _, emulate = fields
    has_gradient = torch.is_grad_enabled() and (
        getattr(a if source is None else source, "requires_grad", False)
        or (bias is not None and getattr(bias, "requires_grad", False))
        or (residual is not None and getattr(residual, "requires_grad", False))
    )
    if not (has_gradient or has_tangents) or out_format is not None:
        return _as_op(GemmArguments(*fields)) if needs_op(w, emulate) else run_gemm(fields)
    given = GemmArguments(*fields)
    if given.counts is None and given.ends_with_bias:
        return _differentiable_sums(given, source)
    # Autograd needs the float32 sums, and takes care of what follows them.
    given.check()
    sums = _differentiable_sums(given._replace(out_dtype=torch.float32, formula=None, residual=None), source)
    return finish(sums, given.formula, given.residual, given.counts).to(given.out_dtype)


def gradients(
    grad: torch.Tensor, needed: Container[str], w: QuantizedTensor, counts: torch.Tensor | None = None
) -> Gradients:
    """Gives the gradients of "a" and "bias". As in `nn.Linear`, the product is in the dtype of `grad`."""
    if counts is not None:
        is_transformed = torch._C._are_functorch_transforms_active()
        found = (_ExpertGradients.apply if is_transformed else EXPERT_GRADIENTS)(grad, w, counts)
        both = zip(("a", "bias"), found, strict=True)
        return {name: gradient for name, gradient in both if name in needed}
    return {
        "a": grad @ DEQUANTIZE(w, grad.dtype, None) if "a" in needed else None,
        "bias": grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32) if "bias" in needed else None,
    }


def _differentiable_sums(given: GemmArguments, source: torch.Tensor | None) -> torch.Tensor:
    rest = given._replace(bias=None)
    if source is not None:
        return (_Sums if is_compiling() else _SumsWithTangents).apply(source, given.bias, rest)
    if is_compiling():
        return _as_op(given)
    if not isinstance(given.a, torch.Tensor):
        return _SumsWithTangents.apply(None, given.bias, rest)
    return _SumsWithTangents.apply(given.a, given.bias, rest._replace(a=None))  # type: ignore[arg-type]


class _Sums(torch.autograd.Function):
    """Multiplies `rest.a` if there is one, and otherwise `x`. Either way `x` gets the gradient."""

    @staticmethod
    def forward(x: Any, bias: torch.Tensor | None, rest: GemmArguments) -> torch.Tensor:
        given = rest._replace(a=x if rest.a is None else rest.a, bias=bias)
        # `torch.func.linearize` traces forward mode, and cannot see a kernel's launch.
        is_traced = is_compiling() or forward_ad._current_level >= 0
        # Autograd would forbid changing a view in place.
        return (_as_op(given) if is_traced else run_gemm(given)).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        x, bias, rest = inputs
        ctx.w, ctx.options, ctx.shape = rest.w, (rest.out_dtype, rest.emulate), output.shape
        ctx.needed = [
            name for name, each in (("a", x), ("bias", bias)) if each is not None and each.requires_grad
        ]
        # The caller may refill its counts before the backward pass.
        ctx.counts = None if rest.counts is None else rest.counts.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        found = gradients(grad, ctx.needed, ctx.w, ctx.counts)
        return found.get("a"), found.get("bias"), None


class _SumsWithTangents(_Sums):
    """torch.compile cannot trace a function that has a forward mode."""

    @staticmethod
    def jvp(ctx: Any, x: torch.Tensor | None, bias: torch.Tensor | None, _: None) -> torch.Tensor:
        (out_dtype, emulate), w = ctx.options, ctx.w
        x = torch.zeros((*ctx.shape[:-1], w.shape[-1]), dtype=out_dtype, device=w.device) if x is None else x
        return _differentiable_sums(GemmArguments(x, w, bias, out_dtype, ctx.counts, emulate=emulate), None)


class _ExpertGradients(torch.autograd.Function):
    """Stands for `EXPERT_GRADIENTS` under `torch.func`, which cannot take a registered op's own backward."""

    @staticmethod
    def forward(grad: torch.Tensor, w: QuantizedTensor, counts: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(EXPERT_GRADIENTS(grad, w, counts))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, ctx.w, ctx.counts = inputs

    @staticmethod
    def backward(ctx: Any, of_a: torch.Tensor, of_bias: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        given = GemmArguments(of_a, ctx.w, of_bias, torch.float32, ctx.counts)
        return _differentiable_sums(given, None), None, None


def _as_op(given: GemmArguments) -> Any:
    a, w, bias, out_dtype, counts, formula, residual, format, scale, *options = given
    if given.ends_with_bias and counts is None:
        return LINEAR(a, w, bias, out_dtype, *options)
    given.check()
    if given.ends_with_bias and out_dtype == torch.float32:
        return EXPERT_SUMS(a, w, bias, counts, *options)
    steps = (formula.inputs, formula.text) if formula else (1, None)
    output = out_dtype, format and format_key(format), *tensor_or_number(scale)
    parts = FUSED(a, w, bias, counts, *steps, residual, *output, *options)
    return (
        parts[0]
        if format is None
        else QuantizedTensor(parts[0], parts[1], format, given.out_shape, *parts[2:])
    )


def _linear(
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    fast_accumulation: bool,
    emulate: str | None,
) -> torch.Tensor:
    return run_gemm(
        GemmArguments(a, w, bias, out_dtype, fast_accumulation=fast_accumulation, emulate=emulate)
    )


def _expert_sums(
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    counts: torch.Tensor | None,
    fast_accumulation: bool,
    emulate: str | None,
) -> torch.Tensor:
    return run_gemm(
        GemmArguments(a, w, bias, torch.float32, counts, None, None, None, None, fast_accumulation, emulate)
    )


def _fused(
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
    formula = Formula.of_text(steps, inputs)
    output = format_of_key(out_format) if out_format else None, joined_scale(tensor_scale, number)
    result = run_gemm(
        GemmArguments(a, w, bias, out_dtype, counts, formula, residual, *output, fast_accumulation, emulate)
    )
    return [result] if isinstance(result, torch.Tensor) else result._flatten()[0]


def _empty_sums(
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype = torch.float32,
    inputs: int = 1,
    **others: Any,
) -> torch.Tensor:
    check_operands(a, w, bias, out_dtype, stacked=others.get("counts") is not None)
    return torch.empty((*a.shape[:-1], w.shape[-2] // inputs), dtype=out_dtype, device=w.device)


def _empty_fused(
    out_format: str | None, tensor_scale: torch.Tensor | None, **others: Any
) -> list[torch.Tensor]:
    out = _empty_sums(**others)
    return empty_parts(out, format_of_key(out_format), tensor_scale) if out_format else [out]


def _expert_gradients(
    grad: torch.Tensor, w: QuantizedTensor, counts: torch.Tensor | None
) -> list[torch.Tensor]:
    """This reads the counts on the host, so it is an op of its own that torch.compile does not trace."""
    assert counts is not None
    of_a, of_bias = (each.zero_() for each in _empty_gradients(grad, w))
    for expert, rows, weights in used_experts(w, counts, len(grad)):
        of_a[rows], of_bias[expert] = grad[rows] @ dequantize(weights), grad[rows].sum(0)
    return [of_a, of_bias]


def _empty_gradients(grad: torch.Tensor, w: QuantizedTensor, **_: object) -> list[torch.Tensor]:
    return [grad.new_empty((*grad.shape[:-1], w.shape[-1])), grad.new_empty(w.shape[:-1])]


def _transposed(grads: list[torch.Tensor], _: Container[str], w: QuantizedTensor, counts: Any) -> Gradients:
    """The gradients are the transpose of the sums, so the sums are their gradient."""
    return {"grad": EXPERT_SUMS(grads[0], w, grads[1], counts, False, None)}


LINEAR = Op("linear", _linear, fake=_empty_sums, backward=gradients, saves=["w"])
EXPERT_SUMS = Op("product_sums", _expert_sums, fake=_empty_sums, backward=gradients, saves=["w", "counts"])
FUSED = Op("fused_product", _fused, fake=_empty_fused)
EXPERT_GRADIENTS = Op(
    "product_gradients", _expert_gradients, fake=_empty_gradients, backward=_transposed, saves=["w", "counts"]
)
