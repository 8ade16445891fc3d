"""Serves AMD's GPUs, with a kernel that reads any two operands as they are stored and decodes what it must.

None of its choices has been timed on a card.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ..atoms.amd import CDNA4, decoding_atom
from ..formats import Format
from ..integers import ceil_div
from ..layouts import Index
from ..runtime import Target
from ..specs.gemm import GemmSpec
from ..tiling.schedule import Schedule
from ..tiling.waves import WaveTile
from .block import MOST_PLANNED_TOKENS, BlockBackend, BlockConfig, treatments

_PLAIN_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_NARROW_TOKENS = 32
_LEAST_SHARE = 4
"""A stream-K block needs this many steps to be worth its partial sums."""
_BUSY_ENOUGH = 0.75
"""Whole tiles are kept if they keep this much of the GPU busy."""


@dataclass(frozen=True)
class WaveConfig(BlockConfig):
    @property
    def partials_shape(self) -> tuple[Index, ...]:
        """The public kernel reads the number of blocks from this shape."""
        return (self.schedule.blocks, 2, self.tile.m, self.tile.n) if self.schedule.is_stream_k else (1,)


class AmdBackend(BlockBackend):
    @staticmethod
    def lower(spec: GemmSpec, target: Target) -> GemmSpec | None:
        if not all(kind.is_built_in for kind in (spec.a, spec.w) if isinstance(kind, Format)):
            return None
        return replace(spec, a=torch.bfloat16 if spec.a is torch.float32 else spec.a, storage=None)

    def candidates(self, m: int) -> Sequence[WaveConfig]:
        return self._configs

    def cost(self, config: WaveConfig, m: int) -> float:
        """Counts the steps that each SM has time for. Few tokens always take the narrow tile."""
        work, sms = self.expected_work(config, m), self.target.sm_count
        is_narrow = work.tokens == _NARROW_TOKENS
        if is_narrow != (m <= 2 * _NARROW_TOKENS * (self.spec.experts or 1)):
            return math.inf
        if not config.schedule.is_stream_k:
            return ceil_div(work.tiles, sms) * work.steps
        is_worthwhile = is_narrow or work.steps >= 2 * _LEAST_SHARE
        return work.tiles * work.steps / sms / _BUSY_ENOUGH if is_worthwhile else math.inf

    @property
    def anchors(self) -> Sequence[int]:
        return [m * (self.spec.experts or 1) for m in (1, *range(128, MOST_PLANNED_TOKENS, 128))]

    def describe(self, config: WaveConfig, m: int) -> tuple[str, list[str]]:
        tile, reasons = config.tile, treatments(config.tile)
        if config.schedule.is_stream_k:
            tiles = self.expected_work(config, m).tiles
            busy = tiles / (tiles + -tiles % self.target.sm_count)
            reasons.append(f"whole tiles would keep only {busy:.0%} of the GPU busy")
        return f"{'stream-K ' * config.schedule.is_stream_k}{tile.atom.instruction} GEMM", reasons

    @cached_property
    def _configs(self) -> tuple[WaveConfig, ...]:
        spec, arch, sms = self.spec, self.target.arch, self.target.sm_count
        atom = decoding_atom(arch, spec.a if isinstance(spec.a, Format) else _PLAIN_NAMES[spec.a], spec.w)
        wide = WaveTile(atom, warps=(2, 2) if arch == CDNA4 else (4, 2))
        narrow = WaveTile(atom, (_NARROW_TOKENS, wide.n, wide.k), warps=(1, 4))
        tiles = ceil_div(spec.weight_rows, wide.n)
        few = min(sms, max(tiles, tiles * ceil_div(spec.k, wide.k) // _LEAST_SHARE))
        shared = WaveConfig(narrow, Schedule.stream_k(few)), WaveConfig(wide, Schedule.stream_k(sms))
        return WaveConfig(wide), *shared
