"""This backend serves the operands that SM100's tensor cores take as they are.

Its costs only rank tiles. They follow from a B200's rated speeds and from guesses, not from timings.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ..atoms import find_atom, tcgen05
from ..formats import Format
from ..runtime import Target
from ..specs.gemm import GemmSpec
from ..tiling import Tile
from ..tiling.schedule import Schedule
from ..tiling.tile import MOST_STAGES
from .block import BlockBackend, BlockConfig, piece_bytes
from .tuning import NARROW_TOKENS, WIDE_TOKENS, size_class

_PAIRS = {(atom.a.format, atom.b.format) for atom in tcgen05.ATOMS}
_GRIDS = {
    **{(tokens, 128): (4, 1) for tokens in NARROW_TOKENS},
    (128, 128): (4, 2),
    (128, 256): (4, 2),
}
"""These are the warps for each count of tokens and channels. A narrow tile gives the weights to A."""
_MOST_PLANNED_TOKENS = 8192
_TOKENS_PER_EXPERT = (512, 128, 64, 32, 16, 4)

_ATOM_NS, _STEP_NS, _SECOND_KERNEL_NS, _COUNTS_NS = 2.15, 20, 1500, 1000
_SHARED_BYTES_PER_NS, _L2_BYTES_PER_NS, _MEMORY_BYTES_PER_NS = 240, 80, 40
"""These rates are for each SM."""
_NOT_OVERLAPPED = 0.25
"""Of the time to read the weights and the time of the steps, the longer hides all but this of the other."""


class TensorMemoryBackend(BlockBackend):
    nearly_as_fast = 1.1

    @staticmethod
    def lower(spec: GemmSpec, target: Target) -> GemmSpec | None:
        return replace(spec, storage=None) if (spec.a, spec.w) in _PAIRS else None

    def candidates(self, m: int) -> Sequence[BlockConfig]:
        # An expert may have few tokens however many there are in all.
        least = 0 if self.spec.experts else min(size_class(m), NARROW_TOKENS[-1])
        most = least if least and m <= NARROW_TOKENS[-1] else math.inf
        return [config for config in self._configs if least <= config.tile.m <= most]

    def cost(self, config: BlockConfig, m: int) -> float:
        """Estimates nanoseconds."""
        tile, work, blocks = config.tile, self.expected_work(config, m), config.schedule.blocks
        stage_bytes, sums = tile.a.stage_bytes + tile.b.stage_bytes, tile.m * tile.n
        loading = stage_bytes / _L2_BYTES_PER_NS
        atoms = sums // (tile.atom.m * tile.atom.n) * tile.steps
        multiplying = max(atoms * _ATOM_NS, stage_bytes / _SHARED_BYTES_PER_NS) + _STEP_NS
        reading = self.weight_bytes(m) / (_MEMORY_BYTES_PER_NS * blocks)
        shorter, longer = sorted((reading, work.longest * max(loading, multiplying)))
        # Nothing hides the first stage's load, or the last tile's store.
        time = loading + longer + _NOT_OVERLAPPED * shorter + 2 * sums / _L2_BYTES_PER_NS
        if config.schedule.is_stream_k:
            time += _SECOND_KERNEL_NS + piece_bytes(work) / (_L2_BYTES_PER_NS * blocks)
            # The second kernel reads the counts too.
            time += _COUNTS_NS * bool(self.spec.experts)
        return time

    @property
    def anchors(self) -> Sequence[int]:
        if self.spec.experts:
            return *NARROW_TOKENS, *(m * self.spec.experts for m in _TOKENS_PER_EXPERT)
        return *NARROW_TOKENS, *range(_MOST_PLANNED_TOKENS, NARROW_TOKENS[-1], -WIDE_TOKENS)

    def describe(self, config: BlockConfig, m: int) -> tuple[str, list[str]]:
        reasons, tile, schedule = (
            ["these tensor cores take both operands as they are"],
            config.tile,
            config.schedule,
        )
        if tile.atom.a.is_widened or tile.atom.b.is_widened:
            reasons.append("FP4 and FP6 codes are spaced out for this instruction, and go by cp.async")
        elif not tile.uses_tma(self.spec.k):
            reasons.append("rows of this K are too odd for TMA, and go by the slower cp.async")
        reasons.append(f"it keeps {self.expected_work(config, m).busy:.0%} of {schedule.blocks} SMs busy")
        traits = ", weights in A" * tile.is_transposed + ", split K" * schedule.is_stream_k
        return f"block-scaled tcgen05 GEMM{traits}", reasons

    @cached_property
    def _configs(self) -> list[BlockConfig]:
        """A pipeline keeps only as many of a tile's stages as fit beside its epilogue."""
        assert isinstance(self.spec.a, Format)
        atom, blocks = find_atom(self.target.arch, self.spec.a, self.spec.w), self.target.sm_count
        tiles = [Tile(atom, (*sides, Tile(atom).k), warps) for sides, warps in _GRIDS.items()]
        return [
            BlockConfig(replace(tile, stages=min(tile.most_stages, MOST_STAGES)), schedule)
            for schedule in (Schedule.persistent(blocks), Schedule.stream_k(blocks))
            for tile in tiles
        ]
