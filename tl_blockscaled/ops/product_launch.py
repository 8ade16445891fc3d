"""Launches a product whose kernel has a `Fusion`."""

import math
from functools import cache

import torch

from ..kernels.fusion import Fusion
from ..tensor import QuantizedTensor, TensorScale, scale_layout
from .launch import Call, Launch, find_launch, multiply, split_into_terms
from .operands import Activations, aligned
from .plan import AnyTile
from .quantize_launch import tensor_scale_arguments

__all__ = ["Call", "Fusion", "fuses", "multiply", "multiply_fused", "split_into_terms"]


@cache
def fuses(call: Call) -> bool:
    """Whether one kernel can do it all."""
    return call.terms == 1


def multiply_fused(
    call: Call,
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    counts: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    tensor_scale: TensorScale = None,
    tile: AnyTile | None = None,
    static_m: int | None = None,
) -> torch.Tensor | QuantizedTensor:
    """Operands are checked and not empty, and the activations need no splitting."""
    *leading, _ = a.shape
    m, fusion, device = math.prod(leading), call.fusion, w.device
    launch = find_launch(call, a.shape, tile, static_m)
    assert fusion is not None
    assert isinstance(launch, Launch)
    kernel = launch.kernel
    n, format = call.n // fusion.arity, fusion.format
    operands = launch.operands(a, w, bias if bias is None else bias.reshape(-1))
    extras: list[torch.Tensor | float] = [] if counts is None else [aligned(counts).view(torch.int32)]
    if residual is not None:
        extras.append(aligned(residual.detach().reshape(m, n)))
    if format is None:
        out = torch.empty(m, n, dtype=call.out_dtype, device=device)
        kernel(*operands, out, *extras)
        return out.view(*leading, n)
    codes = torch.empty(m, format.code_bytes(n), dtype=torch.uint8, device=device)
    scales, used = (
        torch.empty(scale_layout(format).size((m, format.blocks(n))), dtype=torch.uint8, device=device),
        None,
    )
    extras.append(scales)
    if format.has_tensor_scale:
        number, given, used = tensor_scale_arguments(tensor_scale, codes)
        extras += [number, given, used.view(1)]
    kernel(*operands, codes, *extras)
    return QuantizedTensor(codes.view(*leading, -1), scales, format, (*leading, n), used)
