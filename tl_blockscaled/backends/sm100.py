"""This backend serves the operands that SM100's tensor cores take as they are.

Its costs only rank tiles. They follow from a B200's rated speeds and from guesses, not from timings.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ..atoms import find_atom, tcgen05
from ..formats import Format
from ..runtime import Target
from ..specs.gemm import GemmSpec
from ..tiling import Tile
from ..tiling.schedule import Schedule
from .block import TAKEN_AS_THEY_ARE, TOO_ODD_FOR_TMA, BlockBackend, BlockConfig
from .tuning import NARROW_TOKENS, size_class

_PAIRS = {(atom.a.format, atom.b.format) for atom in tcgen05.ATOMS}
_GRIDS = {
    **{(tokens, 128): (4, 1) for tokens in NARROW_TOKENS},
    (128, 128): (4, 2),
    (128, 256): (4, 2),
}
"""These are the warps for each count of tokens and channels. A narrow tile gives the weights to A."""

_ATOM_NS, _STEP_NS = 2.15, 20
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
        if self.spec.experts:
            return self._configs
        if m <= NARROW_TOKENS[-1]:
            return [config for config in self._configs if config.tile.m == size_class(m)]
        return [config for config in self._configs if config.tile.m >= NARROW_TOKENS[-1]]

    def cost(self, config: BlockConfig, m: int) -> float:
        """Estimates nanoseconds."""
        tile, work, blocks = config.tile, self.expected_work(config, m), config.schedule.blocks
        loading, sums = tile.stage_bytes / _L2_BYTES_PER_NS, tile.m * tile.n
        atoms = sums // (tile.atom.m * tile.atom.n) * tile.steps
        multiplying = max(atoms * _ATOM_NS, tile.stage_bytes / _SHARED_BYTES_PER_NS) + _STEP_NS
        reading = self.weight_bytes(m) / (_MEMORY_BYTES_PER_NS * blocks)
        shorter, longer = sorted((reading, work.longest * max(loading, multiplying)))
        # Nothing hides the first stage's load, or the last tile's store.
        time = loading + longer + _NOT_OVERLAPPED * shorter + 2 * sums / _L2_BYTES_PER_NS
        return time + self.second_kernel_ns(work, _L2_BYTES_PER_NS)

    def describe(self, config: BlockConfig, m: int) -> tuple[str, list[str]]:
        reasons, tile, schedule = ([TAKEN_AS_THEY_ARE], config.tile, config.schedule)
        if tile.atom.a.is_widened or tile.atom.b.is_widened:
            reasons.append("FP4 and FP6 codes are spaced out for this instruction, and go by cp.async")
        elif not tile.uses_tma(self.spec.k):
            reasons.append(TOO_ODD_FOR_TMA)
        reasons.append(self.busy_reason(config, m))
        traits = ", weights in A" * tile.is_transposed + ", split K" * schedule.is_stream_k
        return f"block-scaled tcgen05 GEMM{traits}", reasons

    @cached_property
    def _configs(self) -> list[BlockConfig]:
        """A pipeline keeps only as many of a tile's stages as fit beside its epilogue."""
        assert isinstance(self.spec.a, Format)
        atom, blocks = find_atom(self.target.arch, self.spec.a, self.spec.w), self.target.sm_count
        tiles = [Tile(atom, (*sides, Tile(atom).k), warps) for sides, warps in _GRIDS.items()]
        return [
            BlockConfig(tile.with_most_stages(), schedule)
            for schedule in (Schedule.persistent(blocks), Schedule.stream_k(blocks))
            for tile in tiles
        ]
