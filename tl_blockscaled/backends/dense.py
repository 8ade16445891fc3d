"""This backend is the last resort, which expands the weights to 16 bits on every call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..formats import FloatScale, Format
from ..layouts import Index
from ..runtime import Target
from ..specs.epilogue import STAGED_ROWS, staging_bytes
from ..specs.gemm import GemmSpec
from ..specs.operands import dtype_name
from ..tiling.schedule import Schedule, Work
from ..toolchain import get_arch
from .backend import Backend, Config
from .operands import Operand, as_tokens, bare_scales, expanded, row_scales, sixteen_bits
from .plan import Plan

_STEP_K = 64
_MOST_NARROW_TOKENS = 64


def scales_groups(format: Format) -> bool:
    """Tells whether the scales go on each group's sum, as no 16-bit type holds an element times a float."""
    return isinstance(format.scale, FloatScale) and not format.per_row


@dataclass(frozen=True)
class DenseConfig(Config):
    tokens: int
    channels: int
    threads: int
    most_stages: int

    factory = "gemm.dense:dense_gemm"

    def __str__(self) -> str:
        return f"{self.tokens} tokens x {self.channels} channels"

    def work(self, spec: GemmSpec, target: Target, m: Index) -> Work:
        step_k = math.gcd(spec.w.block_size, _STEP_K) if scales_groups(spec.w) else _STEP_K
        return Work(Schedule(), m, spec.n, spec.token_k, self.tokens, self.channels, step_k, spec.experts)

    def stages(self, spec: GemmSpec, target: Target) -> int:
        staging = staging_bytes(min(self.tokens, STAGED_ROWS), self.channels) * spec.is_fused
        stage_bytes = (self.tokens + self.channels) * self.work(spec, target, 1).step_k * 2
        return min(self.most_stages, (get_arch(target.arch).shared_bytes - staging) // stage_bytes)


_NARROW, _WIDE = DenseConfig(16, 64, threads=128, most_stages=4), DenseConfig(128, 128, 256, 3)


class DenseBackend(Backend):
    @staticmethod
    def lower(spec: GemmSpec, target: Target) -> GemmSpec:
        return replace(spec, a=sixteen_bits(spec), storage=None)

    def candidates(self, m: int) -> Sequence[DenseConfig]:
        return _NARROW, _WIDE

    def cost(self, config: DenseConfig, m: int) -> float:
        return config != (_NARROW if m <= _MOST_NARROW_TOKENS else _WIDE)

    @property
    def anchors(self) -> Sequence[int]:
        return 1, _MOST_NARROW_TOKENS + 1

    def operands(self, plan: Plan, config: DenseConfig, a: Operand, w: Operand) -> list[Any]:
        spec, tokens = self.spec, as_tokens(plan, a, self.spec)
        plan.notes.append(f"weights are expanded exactly to {dtype_name(spec.a)} on every call")
        scales = plan.call(bare_scales, w.value) if scales_groups(spec.w) else None
        return [tokens, expanded(plan, w, spec), scales, row_scales(plan, a), row_scales(plan, w)]

    def describe(self, config: DenseConfig, m: int) -> tuple[str, list[str]]:
        return "dense 16-bit GEMM", [f"no kernel decodes these {self.spec.w} weights on the way"]
