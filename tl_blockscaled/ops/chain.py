"""`chained_linear`: two linear layers, with the hidden layer quantized on the way."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling

from ..formats import FloatScale, Format, get_format
from ..formula import Formula
from ..tensor import QuantizedTensor
from .fused_quantize import quantize_per_token
from .library import Op
from .linear import linear
from .operands import Activations, aligned, check_bias, check_operands, check_weights, dtype_name, scale_kind
from .product import Product
from .product_ops import formula_of
from .quantize_launch import checked_number
from .repacked import RepackedTensor
from .target import Target, check_extents, target_of

if TYPE_CHECKING:
    from ..kernels.chain import Chain

_BLOCK_WIDTH = 256
"""The columns of a hidden layer that one thread block can hold."""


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
    """`quantize(activation(a @ w1.T + bias1)) @ w2.T + bias2`.

    Operands are NVFP4 or MX, and `a` may be bfloat16 on Hopper. `activation` is an elementwise PyTorch
    function, like the `epilogue` of `linear`. `hidden_format` is by default that of `a`, or else of `w2`.
    NVFP4's `hidden_scale` is its tensor scale; without one, each token gets its own.

    Up to 256 hidden columns it is one kernel. Beyond that, or if a weight is prepared for Hopper, it is
    `linear` twice, the first with a quantized output. Scales per token then take a third launch,
    `quantize_per_token` of a float32 hidden layer.

    The same inputs give the same bits on every run. No gradients flow.
    """
    check_operands(a, w1, bias1, out_dtype)
    check_weights(w2)
    if w2.shape[1] != w1.shape[0] or w2.device != w1.device:
        raise ValueError(f"w2 must be [N, {w1.shape[0]}] on {w1.device} to follow w1, not {w2}")
    check_bias(bias2, w2)
    formula = formula_of(activation, 1)
    steps = None if formula is None else ",".join(formula.steps)
    if isinstance(a, torch.Tensor) and a.dtype != torch.bfloat16:
        raise TypeError(f"activations must be quantized or torch.bfloat16, not {a.dtype}; convert them")
    formats = [each.format for each in (a, w2, w1) if isinstance(each, QuantizedTensor)]
    between = get_format(hidden_format or formats[0])
    for format in (*formats, between):
        if isinstance(format.scale, FloatScale):
            raise ValueError(f"chained_linear takes NVFP4 and MX formats, not {format}; call linear twice")
    between.check_tensor_scale(hidden_scale)
    if not isinstance(hidden_scale, int | float | None):
        raise TypeError(f"hidden_scale must be a number or None, not {type(hidden_scale).__name__}")
    number = None if hidden_scale is None else float(hidden_scale)
    run = CHAINED_LINEAR if is_compiling() or w1.device.type == "meta" else _chained_linear
    return run(a, w1, w2, bias1, bias2, out_dtype, steps, between, number, emulate)


def chain_of(
    a: Activations,
    w1: QuantizedTensor,
    w2: QuantizedTensor,
    bias1: torch.Tensor | None,
    bias2: torch.Tensor | None,
    out_dtype: torch.dtype,
    activation: Formula | None,
    between: Format,
    target: Target,
) -> "Chain":
    from ..kernels.chain import Chain
    from ..kernels.epilogue import Epilogue

    def epilogue(
        dtype: torch.dtype, a: Activations | None, w: QuantizedTensor, bias: torch.Tensor | None
    ) -> Epilogue:
        names: list[Any] = [dtype_name(dtype), None if bias is None else dtype_name(bias.dtype)]
        return Epilogue(names[0], scale_kind(a), scale_kind(w), names[1])

    (hidden, k), m = w1.shape, math.prod(a.shape[:-1])
    # Taller tiles decode each weight less often, but only while they leave no SM idle.
    tall = target.has_wgmma and m >= 64 * target.sm_count
    return Chain(
        k,
        hidden,
        w2.shape[0],
        getattr(a, "format", None),
        w1.format,
        between,
        w2.format,
        activation,
        first=epilogue(torch.float32, a, w1, bias1),
        second=epilogue(out_dtype, None, w2, bias2),
        tokens=64 if tall else 16 if m <= 16 else 32,
        width=_BLOCK_WIDTH,
    )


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
    m, n, device = math.prod(a.shape[:-1]), w2.shape[0], w1.device
    activation = Formula(1, tuple(steps.split(","))) if steps else None
    has_kernel = device.type != "cpu" or emulate is not None
    # The one kernel reads stored codes, so it would undo a repack on every call.
    is_repacked = isinstance(w1, RepackedTensor) or isinstance(w2, RepackedTensor)
    if not has_kernel or is_repacked or w1.shape[0] > _BLOCK_WIDTH or 0 in (m, n, *w1.shape):
        with torch.no_grad():
            hidden = _hidden_layer(a, w1, bias1, activation, between, hidden_scale, emulate)
            return linear(hidden, w2, bias2, out_dtype, emulate=emulate)
    check_extents(M=m)
    target = target_of(device, emulate)
    chain = chain_of(a, w1, w2, bias1, bias2, out_dtype, activation, between, target)
    kernel, y = _kernel(chain, target), torch.empty((m, n), dtype=out_dtype, device=device)
    vectors = (getattr(a, "tensor_scale", None), w1.tensor_scale, bias1, w2.tensor_scale, bias2)
    kernel(
        *(part for operand in (a, w1, w2) for part in _parts(operand)),
        *(None if vector is None else aligned(vector.detach().reshape(-1)) for vector in vectors),
        0.0 if hidden_scale is None else checked_number(hidden_scale),
        y,
    )
    return y.view(*a.shape[:-1], n)


def _hidden_layer(
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    activation: Formula | None,
    format: Format,
    scale: float | None,
    emulate: str | None,
) -> Activations:
    product = Product(a, w, bias, torch.float32, formula=activation, emulate=emulate)
    if format.has_tensor_scale and scale is None:
        values: Any = product.run()
        return quantize_per_token(values, format, emulate=emulate)
    return replace(product, out_format=format, out_tensor_scale=scale).run()


def _parts(operand: Activations) -> tuple[torch.Tensor, torch.Tensor | None]:
    if isinstance(operand, torch.Tensor):
        return aligned(operand.detach().reshape(-1, operand.shape[-1])), None
    return aligned(operand.codes.reshape(operand.rows, -1)), aligned(operand.scales)


@cache
def _kernel(chain: "Chain", target: Target) -> Callable[..., None]:
    from ..kernels.chain import chain_kernel

    return target.build(chain_kernel(chain, target.arch))


def _empty_result(a: Activations, w2: QuantizedTensor, out_dtype: torch.dtype, **_: object) -> torch.Tensor:
    return torch.empty((*a.shape[:-1], w2.shape[0]), dtype=out_dtype, device=w2.device)


CHAINED_LINEAR = Op("chained_linear", _chained_linear, fake=_empty_result)
