"""Puts checked, non-empty operands into the form that their kernel takes, and launches it."""

import math
from functools import lru_cache
from typing import Any

import torch

from ..formats import NVFP4
from ..kernels.epilogue import Epilogue, ScaleKind
from ..tensor import QuantizedTensor
from .operands import ActivationKind, Activations, aligned, dtype_name, kind_of, padded_k
from .plan import AnyTile, Problem, build
from .quantize import expand
from .repacked import RepackedTensor, repack
from .target import Target, check_extents

FLOAT32_TERMS = 3
"""bfloat16 values whose sum is a float32."""


def multiply(
    target: Target,
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    tile: AnyTile | None = None,
    static_m: int | None = None,
) -> torch.Tensor:
    """`tile` and `static_m` pin the kernel. By default it is chosen for this many tokens."""
    if kind_of(a) is torch.float32:
        assert isinstance(a, torch.Tensor)
        return _multiply_float32(target, a, w, bias, out_dtype)
    m = math.prod(a.shape[:-1])
    problem, tile, kernel = _kernel(_describe(target, a, w, bias, out_dtype), m, tile, static_m)
    out = torch.empty((*a.shape[:-1], problem.n), dtype=out_dtype, device=w.device)

    if isinstance(a, torch.Tensor):
        tokens, a_scale = (_as_matrix(a, m, problem.k),), None
    elif problem.is_block_scaled:
        tokens, a_scale = (aligned(a.codes.reshape(m, -1)), a.scales), a.tensor_scale  # type: ignore[assignment]
    else:
        tokens, a_scale = (expand(a, problem.operand_dtype, target),), a.tensor_scale

    if isinstance(w, RepackedTensor) and problem.repacked:
        weights: tuple[Any, Any] = w.strips, None
    elif problem.reads_strips(tile):
        weights = repack(w, target), None
    else:
        weights = aligned(w.codes), w.scales

    if bias is not None:
        bias = aligned(bias.detach())
    kernel(
        *tokens,
        *weights,
        _flat(a_scale),
        _flat(w.tensor_scale),
        bias,
        out if out.ndim == 2 else out.view(m, -1),
    )
    return out


def problem_of(
    target: Target, a: Activations, w: QuantizedTensor, bias: torch.Tensor | None, out_dtype: torch.dtype
) -> Problem:
    return make_problem(*_describe(target, a, w, bias, out_dtype))


def make_problem(
    target: Target,
    n: int,
    k: int,
    activations: ActivationKind,
    repacked: bool,
    out_dtype: torch.dtype,
    a_scale: ScaleKind | None,
    w_scale: ScaleKind | None,
    bias: torch.dtype | None,
) -> Problem:
    """For float32 activations, that of the bfloat16 product that stands in for theirs."""
    if activations is torch.float32:
        activations, out_dtype, bias = torch.bfloat16, torch.float32, None
    epilogue = Epilogue(dtype_name(out_dtype), a_scale, w_scale, bias and dtype_name(bias))  # type: ignore[arg-type]
    return Problem(target, n, k, activations, repacked and target.has_wgmma, epilogue)


def scale_kind(tensor_scale: torch.Tensor | None) -> ScaleKind | None:
    return None if tensor_scale is None else "per_row" if tensor_scale.ndim else "scalar"


def _describe(
    target: Target, a: Activations, w: QuantizedTensor, bias: torch.Tensor | None, out_dtype: torch.dtype
) -> tuple[Any, ...]:
    """`make_problem`'s arguments, which are quicker to look up than a `Problem` is to make."""
    a_scale = scale_kind(a.tensor_scale) if isinstance(a, QuantizedTensor) else None
    operands = (w.shape[0], padded_k(w), kind_of(a), isinstance(w, RepackedTensor))
    return (
        target,
        *operands,
        out_dtype,
        a_scale,
        scale_kind(w.tensor_scale),
        None if bias is None else bias.dtype,
    )


@lru_cache(maxsize=1 << 16)
def _kernel(
    description: tuple[Any, ...], m: int, tile: AnyTile | None, static_m: int | None
) -> tuple[Problem, AnyTile, Any]:
    problem = make_problem(*description)
    check_extents(M=m, N=problem.n, K=problem.k)
    tile = tile or problem.tile(m)
    return problem, tile, build(problem, tile, static_m)


def _multiply_float32(
    target: Target, a: torch.Tensor, w: QuantizedTensor, bias: torch.Tensor | None, out_dtype: torch.dtype
) -> torch.Tensor:
    """No tensor core takes float32 whole, but three bfloat16 terms hold all 24 of its bits."""
    terms, rest = [], a.detach()
    for _ in range(FLOAT32_TERMS):
        # Cutting bits off, unlike rounding, cannot overflow.
        head = (rest.view(torch.int32) & -(1 << 16)).view(torch.float32).where(~rest.isnan(), math.nan)
        terms.append(head.bfloat16())
        rest = (rest - head).nan_to_num_(0.0)
    high, middle, low = multiply(target, torch.stack(terms), w, None, torch.float32)
    total = low + middle + high
    return (total if bias is None else total + bias.detach()).to(out_dtype)


def _as_matrix(a: torch.Tensor, m: int, k: int) -> torch.Tensor:
    if a.requires_grad:
        a = a.detach()
    if a.ndim != 2:
        a = a.reshape(m, -1)
    if a.shape[1] % NVFP4.block_size:
        a = torch.nn.functional.pad(a, (0, k - a.shape[1]))
    return aligned(a)


def _flat(tensor_scale: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor_scale is None else tensor_scale.view(-1)
