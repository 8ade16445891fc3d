"""The block GEMM serves every tensor core that a `Tile` describes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..layouts import Index
from ..runtime import Target
from ..specs.gemm import GemmSpec
from ..tiling import Tile
from ..tiling.schedule import Schedule, Work
from ..tiling.waves import WaveOperand
from .backend import Backend, Config, used_experts
from .operands import GivenOperand, as_stored, row_scales
from .plan import Plan
from .tuning import NARROW_TOKENS, WIDE_TOKENS

ROW_BY_ROW = Schedule(in_bands=False)
MOST_PLANNED_TOKENS = 8192
TAKEN_AS_THEY_ARE = "these tensor cores take both operands as they are"
TOO_ODD_FOR_TMA = "rows of this K are too odd for TMA, and go by the slower cp.async"

_TOKENS_PER_EXPERT = (512, 128, 64, 32, 16, 4)
_SECOND_KERNEL_NS, _COUNTS_NS = 1500, 1000


@dataclass(frozen=True)
class BlockConfig(Config):
    tile: Tile
    schedule: Schedule = ROW_BY_ROW
    swapped: bool = False
    """If it is set, the tile's A is the weights and its B the tokens."""
    prefetch: int = 2
    """Loads that pass through registers run this many steps ahead."""

    factory = "gemm.block:block_gemm"

    def __str__(self) -> str:
        traits = ", swapped" * self.swapped + ", split K" * self.schedule.is_stream_k
        return self.geometry + (traits if self.schedule.is_persistent else ", not persistent")

    @property
    def geometry(self) -> str:
        return "x".join(map(str, self.tile.shape))

    @property
    def public_tile(self) -> Tile:
        return self.tile

    @property
    def sides(self) -> tuple[int, int]:
        """Gives the tile's tokens and channels."""
        return (self.tile.n, self.tile.m) if self.swapped else (self.tile.m, self.tile.n)

    @property
    def partials_shape(self) -> tuple[Index, ...] | None:
        """Gives the shape of the last parameter, which takes stream-K's sums, or None if there is none.

        The public persistent kernel has that parameter even where it does not use it.
        """
        if self.schedule.is_stream_k:
            return self.schedule.pieces_shape(self.tile)
        return (1,) if self.schedule.is_persistent else None

    def work(self, spec: GemmSpec, target: Target, m: Index) -> Work:
        return Work(self.schedule, m, spec.n, spec.k, *self.sides, self.tile.k, spec.experts, self.sides)

    def workspace(self, plan: Plan) -> list[Any]:
        if self.partials_shape is None:
            return []
        return [plan.empty(self.partials_shape, torch.float32) if self.schedule.is_stream_k else None]


class BlockBackend(Backend):
    """Holds what the backends of the block GEMM share."""

    @property
    def anchors(self) -> Sequence[int]:
        if self.spec.experts:
            return *NARROW_TOKENS, *(m * self.spec.experts for m in _TOKENS_PER_EXPERT)
        return *NARROW_TOKENS, *range(MOST_PLANNED_TOKENS, NARROW_TOKENS[-1], -WIDE_TOKENS)

    def busy_reason(self, config: BlockConfig, m: int) -> str:
        return f"it keeps {self.expected_work(config, m).busy:.0%} of {config.schedule.blocks} SMs busy"

    def second_kernel_ns(self, work: Work, l2_bytes_per_ns: float) -> float:
        """Estimates what stream-K adds: float32 pieces are written and read, and any counts read again."""
        if not work.schedule.is_stream_k:
            return 0
        pieces = work.cut_tiles + min(work.cut_tiles * work.steps, work.schedule.blocks)
        moving = 2 * 4 * pieces * work.tokens * work.channels / (l2_bytes_per_ns * work.schedule.blocks)
        return _SECOND_KERNEL_NS + moving + _COUNTS_NS * bool(self.spec.experts)

    def weight_bytes(self, m: int) -> int:
        """Counts the bytes of the weights that `m` rows are likely to need."""
        spec = self.spec
        return used_experts(spec, m) * spec.n * (spec.w.code_bytes(spec.k) + spec.w.blocks(spec.k))

    def operands(self, plan: Plan, config: BlockConfig, a: GivenOperand, w: GivenOperand) -> list[Any]:
        return [*as_stored(plan, a), *as_stored(plan, w), row_scales(plan, a), row_scales(plan, w)]


def treatments(tile: Any) -> list[str]:
    """Says what a `WaveTile` does to each operand on its way to the tensor cores."""
    return [f"activations {_treatment(tile.a)}", f"weights {_treatment(tile.b)}"]


def _treatment(side: WaveOperand) -> str:
    type, decoded = side.atom.type, side.atom.decoded
    is_decoded = decoded is not None and decoded.element.name != type.name
    how = f"are decoded exactly to {type.name}" if is_decoded else "go in as they are"
    return f"{how}, with their scales on the {side.scales_on}" if side.scales_on else how
