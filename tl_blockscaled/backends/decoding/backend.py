"""Offers the small-M GEMM on every NVIDIA GPU, and the wgmma GEMM where there is wgmma."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from ...formats import FP8, MXFP8, NVFP4
from ...runtime import Target
from ...specs.gemm import GemmSpec
from ...tiling.decoding import FP8_TOKENS
from ..backend import Backend
from ..operands import GivenOperand, add_strips, as_stored, as_tokens, row_scales, sixteen_bits
from ..plan import Plan
from .candidates import DecodingConfig, candidates
from .configs import WgmmaConfig
from .cost import CostModel

ANCHORS = (1, 16, 64, 128, 256, 1024, 4096)
_FEW_ROWS, _ROWS_PER_EXPERT = (2, 4, 8), (1, 2, 8, 16, 32, 64, 128, 256, 512, 2048)
_BETWEEN_ANCHORS = (32, 96, 192, 320, 384, 448, 512, 640, 768, 896, 1280, 1536, 1792, 2048, 2560, 3072)


class DecodingBackend(Backend):
    @property
    def nearly_as_fast(self) -> float:  # type: ignore[override]
        """Experts have no tuned tiles, and nothing fills the gaps between their anchors."""
        return 1.01 if self.spec.experts else 1.03

    @staticmethod
    def lower(spec: GemmSpec, target: Target) -> GemmSpec | None:
        stored = spec.storage if target.has_wgmma else None
        # Only for plain FP8 activations has anyone asked to round NVFP4.
        if stored and stored.is_fp8 and spec.a in ((FP8,) if spec.w == NVFP4 else (*FP8_TOKENS, MXFP8)):
            blocks: Any = None if spec.a == FP8 else spec.a
            is_fast = spec.fast_accumulation and not (stored.scales_sums or blocks)
            return replace(spec, storage=replace(stored, fast_accumulation=is_fast, token_format=blocks))
        if stored and not stored.is_fp8:
            operand = sixteen_bits(spec, stored.folded)
            return replace(spec, a=operand, storage=replace(stored, operand=operand))
        unpacked = replace(spec, a=sixteen_bits(spec), storage=None)
        return unpacked if unpacked.decoding else None

    def candidates(self, m: int) -> Sequence[DecodingConfig]:
        return candidates(self.spec, self.target)

    def cost(self, config: DecodingConfig, m: int) -> float:
        """Estimates microseconds."""
        return self._model.microseconds(config, m)

    @property
    def anchors(self) -> Sequence[int]:
        experts = self.spec.experts
        return ((*_FEW_ROWS, *(m * experts for m in _ROWS_PER_EXPERT)) if experts else ANCHORS)[::-1]

    @property
    def between_anchors(self) -> Sequence[int]:
        return () if self.spec.experts else _BETWEEN_ANCHORS

    def is_fair_to_time(self, config: DecodingConfig, m: int) -> bool:
        # A burst of one kernel would not show what crowding costs.
        return not self._model.may_crowd(config, m)

    def operands(self, plan: Plan, config: DecodingConfig, a: GivenOperand, w: GivenOperand) -> list[Any]:
        spec, tokens = self.spec, as_tokens(plan, a, self.spec)
        if spec.storage:
            *weights, w_scale = plan.unpack(3, attrgetter("strips", "table", "row_scales"), w.value)
            blocks = [plan.call(attrgetter("scales"), a.value)] if spec.storage.token_format else []
            return [tokens, *weights, *blocks, row_scales(plan, a), w_scale]
        weights = as_stored(plan, w)
        if isinstance(config, WgmmaConfig):
            plan.notes.append("weights are repacked on every call; prepare(w) does that once")
            strips = add_strips(plan, weights, spec.w, (spec.weight_rows, spec.k))
            return [tokens, strips, None, row_scales(plan, a), row_scales(plan, w)]
        return [tokens, *weights, row_scales(plan, a), row_scales(plan, w)]

    def describe(self, config: DecodingConfig, m: int) -> tuple[str, list[str]]:
        name = "wgmma GEMM" if isinstance(config, WgmmaConfig) else "small-M mma.sync GEMM"
        return f"{name}, decoding {self.spec.decoding}", []

    @property
    def tuning_key(self) -> dict[str, Any]:
        """The shipped table names only the pipeline, so formats that have the same one share its entries."""
        decoding = self._model.decoding
        sums = f"promoted every {decoding.promotion_k}" if decoding.promotion_k else "unpromoted"
        traits = ["fp8" if decoding.is_fp8 else "16-bit", sums]
        traits += [f"{decoding.strips.code_bits}-bit weights"] * (decoding.strips.code_bits > 4)
        traits += ["tokens in blocks"] * bool(decoding.token_format)
        traits += ["unprepared"] * (not self.spec.storage)
        return super().tuning_key | {"pipeline": ", ".join(traits)}

    @cached_property
    def _model(self) -> CostModel:
        assert self.spec.decoding is not None
        return CostModel(self.spec, self.spec.decoding, self.target.sm_count)
