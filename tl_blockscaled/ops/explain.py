"""`explain`: what `linear` would run, and why."""

import math
from dataclasses import dataclass

import torch

from ..tensor import QuantizedTensor
from .linear import launching
from .operands import Activations, check_operands, dtype_name, is_aligned, padded_k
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
) -> Explanation:
    """Which kernel and tile `linear` takes for these operands, and why. It compiles and launches nothing.

    With `arch`, the answer is for a typical GPU of that architecture, wherever the tensors are.
    """
    check_operands(a, w, bias, out_dtype)
    if arch is None and w.device.type == "cpu":
        return Explanation(
            "cpu", "PyTorch reference", "chunks of rows, in float32", "the tensors are on the CPU"
        )
    target, m = typical_target(arch) if arch else target_of(w.device), math.prod(a.shape[:-1])
    if m == 0 or 0 in w.shape:
        return Explanation(target.arch, "no kernel", "none", "there is nothing to multiply")

    launch, steps = launching(), []
    problem = launch.problem_of(target, a, w, bias, out_dtype)
    if isinstance(a, QuantizedTensor):
        if not problem.is_block_scaled:
            wide = dtype_name(problem.operand_dtype)
            steps.append(
                f"activations are expanded exactly to {wide}: only one operand can be decoded in registers"
            )
    elif a.dtype == torch.float32:
        m *= launch.FLOAT32_TERMS
        steps.append(
            "float32 activations are split exactly into three bfloat16 terms, at three times the work"
        )
    elif a.shape[-1] != padded_k(w):
        steps.append(
            f"activations are copied, to pad K = {a.shape[-1]} to whole blocks of {w.format.block_size}"
        )
    elif not is_aligned(a):
        steps.append("activations are copied, as they are not contiguous from a 16-byte boundary")
    tile = problem.tile(m)
    if problem.reads_strips(tile) and not problem.repacked:
        steps.append("weights are repacked on every call; prepare(w) does that once")
    if not problem.repacked and not is_aligned(w.codes):
        steps.append(
            "the weights' codes are copied on every call, as they do not start on a 16-byte boundary"
        )
    kernel, reason = problem.describe(tile, m)
    shape = "x".join(map(str, tile.shape)) if problem.is_block_scaled else str(tile)
    return Explanation(target.arch, kernel, shape, reason, tuple(steps))
