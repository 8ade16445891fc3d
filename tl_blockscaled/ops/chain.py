"""`chained_linear`: two linear layers in one kernel, with the hidden layer quantized on the way."""

import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling

from ..formats import MIN_TENSOR_SCALE, FloatScale, Format, get_format
from ..reference import chain as reference
from ..tensor import QuantizedTensor, as_tensor_scale
from .library import Op
from .operands import Activations, aligned, check_bias, check_operands, check_weights, dtype_name
from .quantize_launch import checked_number
from .target import Target, check_extents, target_of

if TYPE_CHECKING:
    from ..kernels.chain import Chain


def chained_linear(
    a: Activations,
    w1: QuantizedTensor,
    w2: QuantizedTensor,
    bias1: torch.Tensor | None = None,
    bias2: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    activation: str | None = None,
    hidden_format: str | Format | None = None,
    hidden_scale: float | None = None,
    emulate: str | None = None,
) -> torch.Tensor:
    """`quantize(activation(a @ w1.T + bias1)) @ w2.T + bias2`. The hidden layer never reaches global memory.

    Operands are NVFP4 or MX, and `a` may be bfloat16 on Hopper. `activation` is "relu", "silu" or "gelu".
    `hidden_format` is by default that of `a`, or else of `w2`. NVFP4's `hidden_scale` is its tensor scale;
    without one, each token finds its own for every 256 columns.

    Up to 256 hidden columns it is one launch, and repeatable. Beyond that, blocks add to a float32 result
    in any order, so its last bits vary. No gradients flow.
    """
    check_operands(a, w1, bias1, out_dtype)
    check_weights(w2)
    if w2.shape[1] != w1.shape[0] or w2.device != w1.device:
        raise ValueError(f"w2 must be [N, {w1.shape[0]}] on {w1.device} to follow w1, not {w2}")
    check_bias(bias2, w2)
    if activation not in reference.ACTIVATIONS:
        raise ValueError(f"activation must be one of {tuple(reference.ACTIVATIONS)}, not {activation!r}")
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
    return run(a, w1, w2, bias1, bias2, out_dtype, activation, between, number, emulate)


def chain_of(
    a: Activations,
    w1: QuantizedTensor,
    w2: QuantizedTensor,
    bias1: torch.Tensor | None,
    bias2: torch.Tensor | None,
    out_dtype: torch.dtype,
    activation: str | None,
    between: Format,
    target: Target,
) -> "Chain":
    from ..kernels.chain import Chain
    from ..kernels.epilogue import Epilogue

    def epilogue(
        dtype: torch.dtype, a: Activations | None, w: QuantizedTensor, bias: torch.Tensor | None
    ) -> Epilogue:
        scales = (getattr(each, "tensor_scale", None) for each in (a, w))
        kinds: list[Any] = [
            None if scale is None else "per_row" if scale.ndim else "scalar" for scale in scales
        ]
        names: list[Any] = [dtype_name(dtype), None if bias is None else dtype_name(bias.dtype)]
        return Epilogue(names[0], kinds[0], kinds[1], names[1])

    (hidden, k), m = w1.shape, math.prod(a.shape[:-1])
    slices = -(-hidden // reference.SLICE)
    # Taller tiles decode each weight less often, but only while they leave no SM idle.
    tall = target.has_wgmma and m * slices >= 64 * target.sm_count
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
        second=epilogue(out_dtype if slices == 1 else torch.float32, None, w2, bias2),
        tokens=64 if tall else 16 if m <= 16 else 32,
    )


def _chained_linear(
    a: Activations,
    w1: QuantizedTensor,
    w2: QuantizedTensor,
    bias1: torch.Tensor | None,
    bias2: torch.Tensor | None,
    out_dtype: torch.dtype,
    activation: str | None,
    between: Format,
    hidden_scale: float | None,
    emulate: str | None,
) -> torch.Tensor:
    m, n, device = math.prod(a.shape[:-1]), w2.shape[0], w1.device
    if (device.type == "cpu" and emulate is None) or 0 in (m, n, *w1.shape):
        scale = as_tensor_scale(hidden_scale, (), device, least=MIN_TENSOR_SCALE)
        return reference.chained_linear(a, (w1, w2), (bias1, bias2), activation, between, scale, out_dtype)
    check_extents(M=m)
    target = target_of(device, emulate)
    chain = chain_of(a, w1, w2, bias1, bias2, out_dtype, activation, between, target)
    kernel, adds = _kernel(chain, target), chain.hidden > reference.SLICE
    y = (torch.zeros if adds else torch.empty)(
        (m, n), dtype=torch.float32 if adds else out_dtype, device=device
    )
    vectors = (getattr(a, "tensor_scale", None), w1.tensor_scale, bias1, w2.tensor_scale, bias2)
    kernel(
        *(part for operand in (a, w1, w2) for part in _parts(operand)),
        *(None if vector is None else aligned(vector.detach().reshape(-1)) for vector in vectors),
        0.0 if hidden_scale is None else checked_number(hidden_scale),
        y,
    )
    return y.to(out_dtype).view(*a.shape[:-1], n)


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
