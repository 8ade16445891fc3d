"""Carries out a `Product` with kernels."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from ..kernels.fusion import Fusion
from ..tensor import QuantizedTensor, TensorScale, scale_layout
from .launch import Call, Launch, find_launch, multiply, split_into_terms
from .operands import Activations, aligned, dtype_name
from .plan import AnyTile
from .product import Product, Result
from .quantize_launch import tensor_scale_arguments
from .target import Target


def call_of(p: Product, target: Target) -> Call:
    call = Call.of(target, p.a, p.w, p.bias, p.out_dtype, p.fast_accumulation)
    if p.counts is None and p.formula is None and p.residual is None and p.out_format is None:
        return call
    residual: Any = None if p.residual is None else dtype_name(p.residual.dtype)
    experts = None if p.counts is None else len(p.counts)
    return call._replace(fusion=Fusion(target.arch, p.formula, residual, p.out_format, experts))


def run_kernels(p: Product, target: Target) -> Result:
    """It is not empty, and a GEMM's own kernel can quantize its output."""
    call = call_of(p, target)
    if call.fusion is None:
        return multiply(call, p.a, p.w, p.bias)
    if _takes_one_kernel(call):
        return multiply_fused(call, p.a, p.w, p.bias, p.counts, p.residual, p.out_tensor_scale)
    if p.counts is None:
        return p.finished(p.sums().run())
    *smaller, largest = (replace(p.sums(), a=term) for term in split_into_terms(call, p.a))
    sums: list[Any] = [*(replace(each, bias=None).run() for each in smaller), largest.run()]
    return p.finished(sum(sums))


@cache
def _takes_one_kernel(call: Call) -> bool:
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
