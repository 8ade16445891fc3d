"""`explain`: what `linear` would run, and why."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..formats import FP8, NVFP4, Format, get_format
from ..tensor import QuantizedTensor, TensorScale
from ..tiling.decoding import Decoding
from .gated import Gate, counts_beside, formula_for
from .operands import Activations, check_weights, dtype_name, is_aligned
from .product import Product
from .repacked import RepackedTensor
from .target import target_of, typical_target


@dataclass(frozen=True)
class Explanation:
    """Print it. The wording of its fields may change."""

    arch: str
    """An architecture, or "cpu"."""
    kernel: str
    tile: str
    reason: str
    extra_steps: tuple[str, ...] = ()
    """Exact work around the kernel that other operands would not need."""

    def __str__(self) -> str:
        lines = [f"{self.kernel} on {self.arch}", f"  tile: {self.tile}", f"  why:  {self.reason}"]
        return "\n".join(lines + [f"  also: {step}" for step in self.extra_steps])

    __repr__ = __str__

    def __contains__(self, text: str) -> bool:
        return text in str(self)


def explain(
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    arch: str | None = None,
    *,
    counts: torch.Tensor | Sequence[int] | None = None,
    epilogue: Callable[[torch.Tensor], torch.Tensor] | None = None,
    gate: Gate | None = None,
    residual: torch.Tensor | None = None,
    out_format: str | Format | None = None,
    out_tensor_scale: TensorScale = None,
    fast_accumulation: bool = False,
) -> Explanation:
    """Which kernel and tile `linear` takes for these operands, and why. It compiles and launches nothing.

    With `gate` it speaks of `gated_linear`, and with `counts` of `grouped_linear`.
    With `arch`, the answer is for a typical GPU of that architecture, wherever the tensors are.
    """
    check_weights(w, stacked=counts is not None)
    counts = None if counts is None else counts_beside(w, counts, a)
    output = None if out_format is None else get_format(out_format), out_tensor_scale
    product = Product(
        a, w, bias, out_dtype, counts, formula_for(epilogue, gate), residual, *output, fast_accumulation
    )
    product.check()
    if arch is None and w.device.type == "cpu":
        return Explanation(
            "cpu", "PyTorch reference", "chunks of rows, in float32", "the tensors are on the CPU"
        )
    target, m = typical_target(arch) if arch else target_of(w.device), math.prod(a.shape[:-1])
    if m == 0 or 0 in w.shape:
        return Explanation(target.arch, "no kernel", "none", "there is nothing to multiply")

    apart = product.why_quantized_apart()
    call = (product.in_float32() if apart else product).call(target)
    problem, m = call.problem, m * (call.terms if counts is None else 1)
    tile = problem.tile(m)
    kernel, reason = problem.describe(tile, m)
    route = problem.route
    shape = "x".join(map(str, tile.shape)) if route.is_block_scaled or route.staged else str(tile)
    steps = (*_activation_steps(call, a), *_weight_steps(call, w, kernel), *_precision_notes(call, w))
    if call.fusion and call.terms > 1:
        steps += ("PyTorch finishes the float32 sums, in passes of its own",)
    if apart:
        steps += (f"the output is quantized in a second pass, as {apart}",)
    return Explanation(target.arch, kernel, shape, reason, steps)


def _activation_steps(call: Any, a: Activations) -> Iterator[str]:
    from ..kernels.gemm.decoding import token_width

    route, width = call.route, token_width(call.k)
    if call.terms > 1:
        terms = {2: "two", 3: "three"}[call.terms]
        yield f"activations are split exactly into {terms} bfloat16 terms, at {terms} times the work"
    elif route.tokens != call.activations:
        yield f"activations are expanded exactly to {dtype_name(route.tokens)} first"
    elif route.is_block_scaled:
        return
    elif call.k != width and not route.staged:
        yield f"activations are copied, to pad K = {call.k} to {width}"
    elif not is_aligned(a.codes if isinstance(a, QuantizedTensor) else a):
        yield "activations are copied, as they are not contiguous from a 16-byte boundary"


def _weight_steps(call: Any, w: QuantizedTensor, kernel: str) -> Iterator[str]:
    route = call.route
    if route.repacked:
        return
    can_repack = call.target.has_wgmma and Decoding.exists_for(w.format)
    if isinstance(w, RepackedTensor):
        yield "the weights' repack does not suit these activations, so every call undoes it; prepare again"
    elif not is_aligned(w.codes):
        yield "the weights' codes are copied on every call, as they do not start on a 16-byte boundary"
    if route.decoding is None and not (route.is_block_scaled or route.staged):
        way_out = "; prepare(w) avoids that" if can_repack else ""
        yield f"weights are expanded exactly to {dtype_name(route.tokens)} on every call{way_out}"
    elif kernel.startswith("wgmma"):
        yield "weights are repacked on every call; prepare(w) does that once"


def _precision_notes(call: Any, w: QuantizedTensor) -> Iterator[str]:
    """Whether FP8 activations reach the FP8 tensor cores, and at what price."""
    decoding = call.route.decoding
    if call.activations != FP8 or not call.target.has_wgmma or not Decoding.exists_for(w.format):
        return
    if decoding and decoding.is_fp8:
        if w.format == NVFP4:
            yield "weights are rounded to e4m3, as prepare was asked to"
        if decoding.fast_accumulation:
            yield "sums keep about 13 bits, as fast_accumulation allows"
    elif isinstance(w, RepackedTensor) and w.suits(FP8, round_weights=True):
        yield "the FP8 tensor cores are not used: a row's scales lie too far apart for e4m3, or one is NaN"
    else:
        rounding = ", round_weights=True" if w.format == NVFP4 else ""
        yield f"prepare(w, 'fp8'{rounding}) would use the FP8 tensor cores"
