"""`chained_linear` runs two linear layers, and quantizes the hidden layer on the way."""

from collections.abc import Callable
from typing import Any

import torch

from ..formats import FloatScale, Format, get_format
from ..formula import Formula
from ..tensor import QuantizedTensor
from .arguments import formula_of
from .autograd import multiply
from .fused_quantize import quantize_per_token
from .library import Op
from .linear import linear
from .operands import Activations, check_weights


def chained_linear(
    a: Activations,
    w1: QuantizedTensor,
    w2: QuantizedTensor,
    bias1: torch.Tensor | None = None,
    bias2: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    activation: Callable[[torch.Tensor], torch.Tensor] | None = None,
    hidden_format: str | Format | None = None,
    hidden_scale: float | None = None,
    emulate: str | None = None,
) -> torch.Tensor:
    """Computes `quantize(activation(a @ w1.T + bias1)) @ w2.T + bias2`.

    Operands are NVFP4 or MX, and `a` may also be bfloat16. `activation` is an elementwise PyTorch function,
    like the `epilogue` of `linear`. `hidden_format` is by default that of `a`, or else of `w2`. NVFP4's
    `hidden_scale` is its tensor scale; without one, each token gets its own.

    It calls `linear` twice, and the first call applies the activation and quantizes. Scales for each token
    take a third launch, which is `quantize_per_token` of a float32 hidden layer. No gradients flow.
    """
    check_weights(w1)
    check_weights(w2)
    if w2.shape[1] != w1.shape[0] or w2.device != w1.device:
        raise ValueError(f"w2 must be [N, {w1.shape[0]}] on {w1.device} to follow w1, not {w2}")
    if isinstance(a, torch.Tensor) and a.dtype != torch.bfloat16:
        raise TypeError(f"activations must be quantized or torch.bfloat16, not {a.dtype}; convert them")
    a_format = a.format if isinstance(a, QuantizedTensor) else w2.format
    between = get_format(hidden_format or a_format)
    for format in (a_format, w1.format, w2.format, between):
        if isinstance(format.scale, FloatScale):
            raise ValueError(f"chained_linear takes NVFP4 and MX formats, not {format}; call linear twice")
    if not isinstance(hidden_scale, int | float | None):
        raise TypeError(f"hidden_scale must be a number or None, not {type(hidden_scale).__name__}")

    return _chain(a, w1, w2, bias1, bias2, out_dtype, formula_of(activation), between, hidden_scale, emulate)


def _chain(
    a: Activations,
    w1: QuantizedTensor,
    w2: QuantizedTensor,
    bias1: torch.Tensor | None,
    bias2: torch.Tensor | None,
    out_dtype: torch.dtype,
    activation: Formula | None,
    between: Format,
    hidden_scale: float | None,
    emulate: str | None,
) -> torch.Tensor:
    first = _detached(a), w1, _detached(bias1), torch.float32, None, activation, None
    if between.has_tensor_scale and hidden_scale is None:
        hidden = quantize_per_token(multiply((*first, None, None, False, emulate)), between, emulate=emulate)
    else:
        hidden = multiply((*first, between, hidden_scale, False, emulate))
    return linear(hidden, w2, _detached(bias2), out_dtype, emulate=emulate)


def _detached(x: Any) -> Any:
    return x.detach() if getattr(x, "requires_grad", False) else x


def _chained_linear(
    a: Activations,
    w1: QuantizedTensor,
    w2: QuantizedTensor,
    bias1: torch.Tensor | None,
    bias2: torch.Tensor | None,
    out_dtype: torch.dtype,
    steps: str | None,
    between: Format,
    hidden_scale: float | None,
    emulate: str | None,
) -> torch.Tensor:
    return _chain(
        a, w1, w2, bias1, bias2, out_dtype, Formula.of_text(steps, 1), between, hidden_scale, emulate
    )


def _empty_result(a: Activations, w2: QuantizedTensor, out_dtype: torch.dtype, **_: object) -> torch.Tensor:
    return torch.empty((*a.shape[:-1], w2.shape[0]), dtype=out_dtype, device=w2.device)


# A trace now holds the steps instead, but programs that an earlier release exported call this op.
CHAINED_LINEAR = Op("chained_linear", _chained_linear, fake=_empty_result)
