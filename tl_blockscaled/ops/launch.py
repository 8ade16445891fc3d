"""Puts checked, non-empty operands into the form that their kernel takes, and launches it."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from ..formats import FloatScale, Format
from ..kernels.epilogue import Epilogue, ScaleKind
from ..kernels.fusion import Fusion
from ..kernels.gemm.decoding import token_width
from ..kernels.gemm.wgmma.tile import WgmmaTile
from ..tensor import QuantizedTensor
from ..tiling.decoding import Decoding
from .amd import AmdProblem
from .linear import MOST_LAUNCHES, Multiply
from .operands import ActivationKind, Activations, aligned, dtype_name, flat, kind_of, scale_kind
from .plan import AnyTile, Problem, build
from .quantize_launch import find_decoder
from .repacked import RepackedTensor, repack_for_one_call
from .route import Route, count_terms, find_route
from .target import Target, check_extents

_Arguments = tuple[torch.Tensor | None, ...]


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


class Launch:
    """One kernel, and the way to its arguments from activations of one shape. Choices are made here, once."""

    def __init__(self, call: Call, shape: torch.Size, tile: AnyTile | None, static_m: int | None) -> None:
        self._call, self._leading, self._m = call, shape[:-1], math.prod(shape[:-1])
        problem = call.problem
        self._tile = tile or problem.tile(self._m)
        self._tokens = _token_reader(problem, call.activations, shape)
        self._weights = _weight_reader(problem, self._tile)
        self._workspace = problem.workspace
        self.kernel = build(problem, self._tile, static_m)

    def __call__(self, a: Activations, w: QuantizedTensor, bias: torch.Tensor | None) -> torch.Tensor:
        call, device = self._call, w.device
        out = torch.empty(self._m, call.n, dtype=call.out_dtype, device=device)
        self.kernel(*self.operands(a, w, bias), out, *self._workspace(self._tile, self._m, device))
        return out if len(self._leading) == 1 else out.view(*self._leading, call.n)

    def operands(self, a: Activations, w: QuantizedTensor, bias: torch.Tensor | None) -> _Arguments:
        """The kernel's arguments, up to its output."""
        *tokens, a_scale = self._tokens(a)
        *weights, w_scale = self._weights(w)
        if bias is not None:
            bias = aligned(bias.detach() if bias.requires_grad else bias)
        return *tokens, *weights, flat(a_scale), flat(w_scale), bias


def multiply(
    call: Call,
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    tile: AnyTile | None = None,
    static_m: int | None = None,
) -> torch.Tensor:
    """`tile` and `static_m` pin the kernel. By default it is chosen for this many tokens."""
    return find_launch(call, a.shape, tile, static_m)(a, w, bias)


@lru_cache(maxsize=MOST_LAUNCHES)
def find_launch(call: Call, shape: torch.Size, tile: AnyTile | None, static_m: int | None) -> Multiply:
    """A `Launch`, unless the activations must be split into terms."""
    experts = (call.fusion and call.fusion.experts) or 1
    check_extents(M=math.prod(shape[:-1]), N=call.n * experts, K=call.k)
    return partial(_multiply_terms, call) if call.terms > 1 else Launch(call, shape, tile, static_m)


def _token_reader(problem: Problem, kind: ActivationKind, shape: torch.Size) -> Callable[[Any], _Arguments]:
    """Gives the kernel's arguments for the activations, and last what multiplies their rows."""
    route, m, width = problem.route, math.prod(shape[:-1]), token_width(problem.k)
    if route.staged:
        return _as_stored
    if not isinstance(kind, Format):
        return lambda a: (_as_matrix(a, m, width), None)
    if route.is_block_scaled:
        return lambda a: (_as_matrix(a.codes, m), a.scales, a.tensor_scale)
    if isinstance(route.tokens, Format):
        return lambda a: (_as_matrix(a.codes, m, width), a.scales)
    expand = _expander(problem, kind, shape)
    return lambda a: (expand(a), _row_scales(a))


def _weight_reader(problem: Problem, tile: AnyTile) -> Callable[[Any], _Arguments]:
    """Gives the kernel's two arguments for the weights, and what multiplies their rows."""
    route = problem.route
    if route.staged:
        return _as_stored
    if route.repacked:
        return attrgetter("strips", "table", "row_scales")
    if isinstance(tile, WgmmaTile):
        return lambda w: (repack_for_one_call(w, problem.target), None, w.tensor_scale)
    if route.is_block_scaled or route.decoding:
        return lambda w: (aligned(w.codes.flatten(0, -2)), w.scales, w.tensor_scale)
    return lambda w: (
        _expander(problem, w.format, w.shape)(w),
        w.scales if route.scales_groups else None,
        _row_scales(w),
    )


def _as_stored(x: Activations) -> _Arguments:
    if isinstance(x, torch.Tensor):
        return aligned(x.detach().reshape(-1, x.shape[-1])), None, None
    return aligned(x.codes.reshape(x.rows, -1)), None if x.format.per_row else x.scales, _row_scales(x)


def _expander(
    problem: Problem, format: Format, shape: torch.Size
) -> Callable[[QuantizedTensor], torch.Tensor]:
    """Elements times their block scales, unless those are floats: no operand type holds that product."""
    dtype, scaled = problem.route.tokens, not isinstance(format.scale, FloatScale)
    return find_decoder(format, shape, token_width(problem.k), dtype, problem.target, block_scaled=scaled)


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
        a = find_decoder(a.format, a.shape, call.k, torch.float32, call.target)(a).view(a.shape)
    terms, rest = [], a.detach().float()
    for _ in range(call.terms):
        # Cutting bits off, unlike rounding, cannot overflow.
        head = (rest.view(torch.int32) & -(1 << 16)).view(torch.float32).where(~rest.isnan(), math.nan)
        terms.append(head.bfloat16())
        rest = (rest - head).nan_to_num_(0.0)
    return torch.stack(terms[::-1])


def _as_matrix(x: torch.Tensor, rows: int, least_width: int = 0) -> torch.Tensor:
    if x.requires_grad:
        x = x.detach()
    if x.ndim != 2:
        x = x.reshape(rows, -1)
    if (missing := least_width - x.shape[1]) > 0:
        x = torch.nn.functional.pad(x, (0, missing))
    return aligned(x)


def _row_scales(q: QuantizedTensor) -> torch.Tensor | None:
    return q.scales.float() if q.format.per_row else q.tensor_scale
