"""Finds the backend for a GEMM, and writes its plan."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ..formats import FloatScale, Format
from ..runtime import Target
from ..specs.epilogue import EpilogueSpec
from ..specs.gemm import GemmSpec
from ..specs.operands import check_extents
from ..specs.quantize import QuantizeSpec
from ..tensor import QuantizedTensor, aligned
from ..tiling.walk import PIECE
from . import terms
from .amd import AmdBackend
from .backend import Backend, Config
from .choose import choose
from .decoding.backend import DecodingBackend
from .mma_sync import MmaSyncBackend
from .operands import GivenOperand, add_matrix
from .plan import Plan, Slot
from .quantize import add_quantize, empty_scales, with_leading_axes
from .sm100 import TensorMemoryBackend
from .sm120 import BlockScaledBackend
from .tensors import tensor_scale_arguments

_SM120 = (BlockScaledBackend, MmaSyncBackend)
_SM100 = (TensorMemoryBackend, MmaSyncBackend)
BACKENDS: dict[str, Sequence[type[Backend]]] = {
    "sm_90a": (DecodingBackend, MmaSyncBackend),
    "sm_120a": _SM120,
    "sm_121a": _SM120,
    "sm_100a": _SM100,
    "sm_103a": _SM100,
    "sm_110a": _SM100,
    **dict.fromkeys(("sm_80", "sm_86", "sm_87", "sm_89"), (MmaSyncBackend,)),
    "gfx950": (AmdBackend,),
    "gfx1201": (AmdBackend,),
}
"""The first of an architecture's backends that supports a spec gets it."""


class GemmInputs(NamedTuple):
    a: Any
    w: Any
    bias: Any
    counts: Any
    residual: Any = None
    out_scale: Any = None
    order: Any = None
    """This lists the rows of `a` to multiply, where the spec gathers."""
    gathered_from: Any = None
    """`a` then has this many rows."""


@lru_cache(maxsize=4096)
def backend_for(spec: GemmSpec, target: Target) -> Backend:
    """Gives the first backend that supports `spec`. It is cached, since it keeps its list of candidates."""
    for kind in BACKENDS.get(target.arch, ()):
        if lowered := kind.lower(spec, target):
            lowered = replace(lowered, epilogue=_kernels_epilogue(spec, lowered), fast_accumulation=False)
            # Terms have counts of their own, which are made just before the kernel.
            is_split = terms.count(spec.a, lowered.a) > 1
            return kind(replace(lowered, has_old_counts=False) if is_split else lowered, target)
    raise ValueError(f"no kernel for {target.arch} multiplies {spec.a!r} by {spec.w!r}; use built-in formats")


def repacks(format: Format, target: Target) -> bool:
    """Tells whether the kernels of this GPU are faster on such weights once they are in strips."""
    return target.has_wgmma and format.is_built_in


def why_quantized_apart(spec: GemmSpec) -> str | None:
    """Says why the GEMM's own kernel cannot quantize its output, if so."""
    format, scale = spec.epilogue.out_format, spec.epilogue.out_scale
    if format is None:
        return None
    if isinstance(format.scale, FloatScale) or not format.is_built_in:
        return f"a GEMM's tile does not quantize to {format}"
    if format.has_tensor_scale and scale is None:
        return "its tensor scale depends on all of it, unless out_tensor_scale is given"
    if scale == "per_row":
        return "it has a tensor scale for each row"
    if spec.experts and spec.out_n % format.block_size:
        return f"an expert's channels are not whole blocks of {format.block_size}"
    return None


def kernel_rows(spec: GemmSpec, backend: Backend, m: int) -> int:
    """Gives the M that the kernel sees, which is larger if the activations are split into terms."""
    return m * terms.count(spec.a, backend.spec.a)


def plan_gemm(
    target: Target,
    spec: GemmSpec,
    leading: Sequence[int],
    config: Config | None = None,
    static_m: int | None = None,
) -> Plan:
    """Writes the plan of one GEMM. Its inputs are the first six of `GemmInputs`."""
    plan = Plan(target, inputs=6)
    return plan.returning(add_gemm(plan, spec, leading, GemmInputs(*plan.inputs), config, static_m))


def add_gemm(
    plan: Plan,
    spec: GemmSpec,
    leading: Sequence[int],
    given: GemmInputs,
    config: Config | None = None,
    static_m: int | None = None,
) -> Slot:
    """Adds the steps of a GEMM whose result has the `leading` axes before N.

    `config` and `static_m` pin the kernel.
    """
    backend, epilogue = backend_for(spec, plan.target), spec.epilogue
    m, shape, format = math.prod(leading), (*leading, spec.out_n), epilogue.out_format
    rows = kernel_rows(spec, backend, m)
    check_extents(M=rows, N=spec.weight_rows, K=spec.k)
    config = config or choose(backend, rows)
    a = GivenOperand(given.a, spec.a, (given.gathered_from or m, spec.k))
    w, counts, order = GivenOperand(given.w, spec.w, (spec.weight_rows, spec.k)), given.counts, given.order
    if rows > m:
        a, counts, order = terms.add_split(plan, a, m, rows // m, counts, order)
    if spec.storage and not backend.spec.storage:
        plan.notes.append(
            "the weights' repack does not suit these activations, so every call undoes it; prepare again"
        )

    *operands, a_scale, w_scale = backend.operands(plan, config, a, w)
    operands += [*[order] * spec.gathers, a_scale, w_scale]
    outputs, parts = _add_outputs(plan, backend.spec, (rows,) if rows > m else leading, given)
    groups = [plan.words(counts)] if spec.experts else []
    plan.call(backend.recipe(config, static_m), *operands, *outputs, *groups, *config.workspace(plan))

    if rows > m:
        joined = terms.add_join(plan, parts[0], rows // m, spec, given.bias, given.counts, given.residual)
        parts = [with_leading_axes(plan, joined, shape)]
    if format is None:
        return parts[0]
    if not backend.spec.epilogue.out_format:
        reason = why_quantized_apart(spec) or "PyTorch finishes the sums"
        plan.notes.append(f"the output is quantized in a second pass, as {reason}")
        source: Any = "of_tensor" if format.has_tensor_scale and not epilogue.out_scale else "given"
        quantizer = QuantizeSpec(
            format, format.rules[0], torch.float32, source, aligned=spec.out_n % PIECE == 0
        )
        parts = [*add_quantize(plan, quantizer, shape, plan.joined(parts[0], 2), given.out_scale)[:3]]
    return plan.call(QuantizedTensor, parts[0], parts[1], format, shape, parts[2])


def _kernels_epilogue(spec: GemmSpec, lowered: GemmSpec) -> EpilogueSpec:
    """Gives the part of the epilogue that the kernel does, with the scales that reach it as row scales."""
    epilogue = replace(spec.epilogue, out_scale=None)
    if spec.w.per_row or (lowered.storage and lowered.storage.folded):
        epilogue = replace(epilogue, w_scale="per_row")
    if terms.count(spec.a, lowered.a) > 1:
        return EpilogueSpec("float32", w_scale=epilogue.w_scale)
    if isinstance(spec.a, Format) and spec.a.per_row:
        epilogue = replace(epilogue, a_scale="per_row")
    if epilogue.out_format:
        apart = why_quantized_apart(spec)
        return replace(epilogue, out_dtype="float32", out_format=None if apart else epilogue.out_format)
    return epilogue


def _add_outputs(
    plan: Plan, spec: GemmSpec, leading: Sequence[int], given: GemmInputs
) -> tuple[list[Any], list[Any]]:
    """Gives the arguments that `macros.output.Output` declares from the bias on, and the result's parts."""
    epilogue, n, format = spec.epilogue, spec.out_n, spec.epilogue.out_format
    m = math.prod(leading)
    out = plan.empty(
        (*leading, format.code_bytes(n) if format else n),
        torch.uint8 if format else getattr(torch, epilogue.out_dtype),
    )
    arguments = [
        plan.joined(plan.call(aligned, given.bias), 1) if epilogue.bias else None,
        plan.joined(out, 2),
    ]
    if epilogue.residual:
        arguments.append(add_matrix(plan, given.residual))
    if format is None:
        return arguments, [out]
    scales, used = empty_scales(plan, format, m, n), None
    arguments.append(scales)
    if format.has_tensor_scale:
        *tensor_scale, used = plan.unpack(4, tensor_scale_arguments, given.out_scale, (m, n), plan.device)
        arguments += tensor_scale
    return arguments, [out, scales, used]
