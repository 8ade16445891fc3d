"""`explain` says what `linear` would run, and why."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ..backends.choose import choose, reason_for_choice
from ..backends.gemm import backend_for, kernel_rows, plan_gemm, repacks
from ..backends.tensors import is_aligned
from ..formats import FP8, NVFP4, Format, get_format
from ..runtime import target_of, typical_target
from ..specs.gemm import GemmSpec
from ..specs.operands import ActivationKind
from ..tensor import QuantizedTensor, TensorScale
from .arguments import Gate, GemmArguments, counts_beside, formula_of
from .operands import Activations
from .repacked import RepackedTensor, best_decoding


@dataclass(frozen=True)
class Explanation:
    """Says what `linear` would run, and is meant to be printed. The wording of its fields may change."""

    arch: str
    """This is an architecture, or "cpu"."""
    kernel: str
    tile: str
    reason: str
    extra_steps: tuple[str, ...] = ()
    """These describe exact work around the kernel that other operands would not need."""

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
    """Says which kernel and tile `linear` takes for these operands, and why. It compiles nothing.

    With `gate` it speaks of `gated_linear`, and with `counts` of `grouped_linear`.
    With `arch`, the answer is for a typical GPU of that architecture, wherever the tensors are.
    """
    counts = None if counts is None else counts_beside(w, counts, a)
    output = None if out_format is None else get_format(out_format), out_tensor_scale
    given = GemmArguments(
        a, w, bias, out_dtype, counts, formula_of(epilogue, gate), residual, *output, fast_accumulation
    )
    given.check()
    if arch is None and w.device.type == "cpu":
        return Explanation(
            "cpu", "PyTorch reference", "chunks of rows, in float32", "the tensors are on the CPU"
        )
    target, spec = typical_target(arch) if arch else target_of(w.device), given.spec()
    if given.is_empty:
        return Explanation(target.arch, "no kernel", "none", "there is nothing to multiply")

    backend = backend_for(spec, target)
    m = kernel_rows(spec, backend, given.m)
    config = choose(backend, m)
    kernel, reasons = backend.describe(config, m)
    steps = [*plan_gemm(target, spec, a.shape[:-1]).notes, *_copies(a, w)]
    if repacks(spec.w, target) and best_decoding(spec.w, spec.a, round_weights=spec.a == FP8).is_fp8:
        steps += _precision_notes(backend.spec, spec.a, w)
    reason = "; ".join([*reasons, reason_for_choice(backend, m)])
    return Explanation(target.arch, kernel, config.geometry, reason, tuple(steps))


def _copies(a: Activations, w: QuantizedTensor) -> Iterator[str]:
    """Names the copies that a plan cannot know of, since they depend on where the tensors lie."""
    if not is_aligned(a.codes if isinstance(a, QuantizedTensor) else a):
        yield "activations are copied, as they are not contiguous from a 16-byte boundary"
    if not isinstance(w, RepackedTensor) and not is_aligned(w.codes):
        yield "the weights' codes are copied on every call, as they do not start on a 16-byte boundary"


def _precision_notes(spec: GemmSpec, kind: ActivationKind, w: QuantizedTensor) -> Iterator[str]:
    """Says whether FP8 activations reach the FP8 tensor cores, and at what price."""
    if spec.storage and spec.storage.is_fp8:
        if w.format == NVFP4:
            yield "weights are rounded to e4m3, as prepare was asked to"
        if spec.storage.fast_accumulation:
            yield "sums keep about 13 bits, as fast_accumulation allows"
    elif isinstance(w, RepackedTensor) and w.suits(kind, round_weights=True):
        yield "the FP8 tensor cores are not used: a row's scales lie too far apart for e4m3, or one is NaN"
    else:
        rounding = ", round_weights=True" if w.format == NVFP4 else ""
        yield f"prepare(w, '{kind}'{rounding}) would use the FP8 tensor cores"
