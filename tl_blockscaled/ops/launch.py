"""Puts checked, non-empty operands into the form that their kernel takes, and launches it."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ..formats import FloatScale, Format
from ..kernels.decoding import token_width
from ..kernels.epilogue import Epilogue, ScaleKind
from ..kernels.fusion import Fusion
from ..kernels.hopper.tile import WgmmaTile
from ..tensor import QuantizedTensor
from ..tiling.decoding import Decoding
from .amd import AmdProblem
from .operands import ActivationKind, Activations, aligned, dtype_name, kind_of, scale_kind
from .plan import AnyTile, Problem, build
from .quantize import expand
from .repacked import RepackedTensor, repack_for_one_call
from .route import Route, count_terms, find_route
from .target import Target, check_extents


class Call(NamedTuple):
    """What `linear` was asked, but for M. It is quicker to make and to look up than its `Problem`."""

    target: Target
    n: int
    k: int
    activations: ActivationKind
    weights: Format
    stored: Decoding | None
    a_scale: ScaleKind | None
    w_scale: ScaleKind | None
    """Those two are the tensor scales'."""
    bias: torch.dtype | None
    out_dtype: torch.dtype
    fast_accumulation: bool = False
    fusion: Fusion | None = None

    @staticmethod
    def of(
        target: Target,
        a: Activations,
        w: QuantizedTensor,
        bias: torch.Tensor | None,
        out_dtype: torch.dtype,
        fast_accumulation: bool = False,
    ) -> "Call":
        *_, n, k = w.shape
        stored = w.decoding if isinstance(w, RepackedTensor) else None
        scales = scale_kind(a), scale_kind(w)
        bias_dtype = None if bias is None else bias.dtype
        return Call(
            target, n, k, kind_of(a), w.format, stored, *scales, bias_dtype, out_dtype, fast_accumulation
        )

    @property
    def route(self) -> Route:
        return find_route(self.target, self.activations, self.weights, self.stored, self.fast_accumulation)

    @property
    def terms(self) -> int:
        return count_terms(self.activations, self.route)

    @property
    def problem(self) -> Problem:
        """Where activations are split into terms, that of the bfloat16 product that stands in for theirs."""
        if self.terms > 1:
            is_grouped = self.fusion is not None and self.fusion.experts is not None
            fusion = (
                Fusion(self.target.arch, experts=self.fusion.experts) if self.fusion and is_grouped else None
            )
            return self._replace(
                activations=torch.bfloat16, bias=None, out_dtype=torch.float32, fusion=fusion
            ).problem
        route, kind = self.route, self.activations
        has_row_scales = self.weights.per_row or (route.decoding is not None and route.decoding.folded)
        epilogue = Epilogue(
            dtype_name(self.out_dtype),  # type: ignore[arg-type]
            "per_row" if isinstance(kind, Format) and kind.per_row else self.a_scale,
            "per_row" if has_row_scales else self.w_scale,
            self.bias and dtype_name(self.bias),  # type: ignore[arg-type]
        )
        kind_of_problem = AmdProblem if route.staged else Problem
        return kind_of_problem(self.target, self.n, self.k, route, epilogue, self.fusion)


def multiply(
    call: Call,
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    tile: AnyTile | None = None,
    static_m: int | None = None,
) -> torch.Tensor:
    """`tile` and `static_m` pin the kernel. By default it is chosen for this many tokens."""
    *leading, _ = a.shape
    m = math.prod(leading)
    found = find_kernel(call, m, tile, static_m)
    if found is None:
        return _multiply_terms(call, a, w, bias)
    problem, tile, kernel = found
    out = torch.empty(m, call.n, dtype=call.out_dtype, device=w.device)
    kernel(*kernel_operands(problem, tile, a, w, bias, m), out, *problem.workspace(tile, m, out.device))
    return out if len(leading) == 1 else out.view(*leading, call.n)


@lru_cache(maxsize=1 << 16)
def find_kernel(
    call: Call, m: int, tile: AnyTile | None, static_m: int | None
) -> tuple[Problem, AnyTile, Any] | None:
    """None where the activations must be split into terms."""
    check_extents(M=m, N=call.n * ((call.fusion and call.fusion.experts) or 1), K=call.k)
    if call.terms > 1:
        return None
    problem = call.problem
    tile = tile or problem.tile(m)
    return problem, tile, build(problem, tile, static_m)


def kernel_operands(
    problem: Problem, tile: AnyTile, a: Activations, w: QuantizedTensor, bias: torch.Tensor | None, m: int
) -> tuple[torch.Tensor | None, ...]:
    """A kernel's arguments, up to its output."""
    *tokens, a_scale = _tokens(problem, a, m)
    *weights, w_scale = _weights(problem, tile, w)
    return *tokens, *weights, _flat(a_scale), _flat(w_scale), bias if bias is None else aligned(bias.detach())


def _tokens(problem: Problem, a: Activations, m: int) -> tuple[torch.Tensor | None, ...]:
    """The kernel's arguments for the activations, and last what multiplies their rows."""
    route = problem.route
    if route.staged:
        return _as_stored(a)
    if isinstance(a, torch.Tensor):
        return _as_matrix(a, m, problem.k), None
    if route.is_block_scaled:
        return aligned(a.codes.reshape(m, -1)), a.scales, a.tensor_scale
    if isinstance(route.tokens, Format):
        return _as_matrix(a.codes, m, problem.k), a.scales
    return _expanded(problem, a), _row_scales(a)


def _weights(problem: Problem, tile: AnyTile, w: QuantizedTensor) -> tuple[torch.Tensor | None, ...]:
    """The kernel's two arguments for the weights, and what multiplies their rows."""
    route = problem.route
    if route.staged:
        return _as_stored(w)
    if isinstance(w, RepackedTensor) and route.repacked:
        return w.strips, w.table, w.row_scales
    if isinstance(tile, WgmmaTile):
        return repack_for_one_call(w, problem.target), None, w.tensor_scale
    if route.is_block_scaled or route.decoding:
        return aligned(w.codes.flatten(0, -2)), w.scales, w.tensor_scale
    groups = w.scales if route.scales_groups else None
    return _expanded(problem, w), groups, _row_scales(w)


def _as_stored(x: Activations) -> tuple[torch.Tensor | None, ...]:
    if isinstance(x, torch.Tensor):
        return aligned(x.detach().reshape(-1, x.shape[-1])), None, None
    return aligned(x.codes.reshape(x.rows, -1)), None if x.format.per_row else x.scales, _row_scales(x)


def _expanded(problem: Problem, q: QuantizedTensor) -> torch.Tensor:
    """Elements times their block scales, unless those are floats: no operand type holds that product."""
    assert isinstance(problem.route.tokens, torch.dtype)
    scaled = not isinstance(q.format.scale, FloatScale)
    return expand(q, problem.route.tokens, problem.target, token_width(problem.k), scaled)


def _multiply_terms(
    call: Call, a: Activations, w: QuantizedTensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """For activations that no operand type holds whole, but a few bfloat16 terms do."""
    stacked = split_into_terms(call, a)
    first, *others = multiply(Call.of(call.target, stacked, w, None, torch.float32), stacked, w, None)
    total = sum(others, first)
    return (total if bias is None else total + bias.detach()).to(call.out_dtype)


def split_into_terms(call: Call, a: Activations) -> torch.Tensor:
    """bfloat16 [terms, ..., K], the smallest first."""
    if isinstance(a, QuantizedTensor):
        a = expand(a, torch.float32, call.target, call.k).view(a.shape)
    terms, rest = [], a.detach().float()
    for _ in range(call.terms):
        # Cutting bits off, unlike rounding, cannot overflow.
        head = (rest.view(torch.int32) & -(1 << 16)).view(torch.float32).where(~rest.isnan(), math.nan)
        terms.append(head.bfloat16())
        rest = (rest - head).nan_to_num_(0.0)
    return torch.stack(terms[::-1])


def _as_matrix(x: torch.Tensor, rows: int, k: int) -> torch.Tensor:
    if x.requires_grad:
        x = x.detach()
    if x.ndim != 2:
        x = x.reshape(rows, -1)
    if (width := token_width(k)) != k and (missing := width - x.shape[1]):
        x = torch.nn.functional.pad(x, (0, missing))
    return aligned(x)


def _row_scales(q: QuantizedTensor) -> torch.Tensor | None:
    return q.scales.float() if q.format.per_row else q.tensor_scale


def _flat(scale: torch.Tensor | None) -> torch.Tensor | None:
    return scale if scale is None or scale.ndim == 1 else scale.view(-1)
