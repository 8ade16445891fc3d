"""Serves any two operands on NVIDIA's plain `mma.sync`, with the weights read as they are stored.

Few tokens take the small-M GEMM where it has the formats, and all else the block GEMM on decoding tiles. The
tiles' costs only rank them. They follow from an RTX 5090's rated speeds and from guesses, not from timings.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..atoms import decoding, find_atom
from ..atoms.nvidia import SM100
from ..formats.format import check_for_kernels
from ..layouts.strips import RECORD_K
from ..runtime import Target
from ..specs.gemm import GemmSpec
from ..tiling import Tile
from ..tiling.schedule import Schedule
from ..toolchain import get_arch
from ..toolchain.targets import VECTOR_BYTES
from .backend import Config
from .block import BlockBackend, BlockConfig, treatments
from .decoding.backend import DecodingBackend
from .operands import GivenOperand, as_stored, expanded, row_scales, sixteen_bits
from .plan import Plan

_TILE_TOKENS = (16, 32, 64, 128)
_TILE_STEPS = 4
"""Where shared memory has room for a deeper tile, registers do not."""
_RAGGED_TILE_K = 64
"""Rows that no vector can load take a register for each byte. Ampere has few left beside partial sums."""
_MOST_SMALL_M_TOKENS = 32
"""The small-M GEMM reads and decodes all weights again for every 16 tokens."""
_SMALL_M_WARPS = 16
"""With this many on an SM, a thread has 128 registers. With three quarters of them it has 168."""
_ANCHORS = (*range(8192, 1024, -512), *range(1024, 64, -64), 64, 32, 16, 1)

_LAUNCH_NS, _ATOM_NS, _PIECE_NS, _STEP_NS = 2200, 3.3, 0.4, 100
_L2_BYTES_PER_NS, _MEMORY_BYTES_PER_NS = 40, 10
"""Both rates are for each SM."""


class MmaSyncBackend(BlockBackend):
    nearly_as_fast = 1.1

    @staticmethod
    def lower(spec: GemmSpec, target: Target) -> GemmSpec:
        check_for_kernels(spec.w)
        spec = replace(spec, storage=None)
        if decoding.fits_e4m3(spec.a) and decoding.fits_e4m3(spec.w):
            return spec
        return DecodingBackend.lower(spec, target) or replace(spec, a=sixteen_bits(spec))

    def candidates(self, m: int) -> Sequence[Config]:
        return *self._small_m_configs, *self._tiles

    def cost(self, config: Any, m: int) -> float:
        """Estimates microseconds."""
        if isinstance(config, BlockConfig):
            is_one_pass = self._predates_hopper and bool(self._small_m_configs) and m <= _TILE_TOKENS[0]
            return math.inf if is_one_pass else self._tile_ns(config, m) / 1e3
        assert self._small_m is not None
        is_few = m <= _MOST_SMALL_M_TOKENS * (self.spec.experts or 1)
        return self._small_m.cost(config, m) if is_few else math.inf

    @property
    def anchors(self) -> Sequence[int]:
        return 1, *(m * (self.spec.experts or 1) for m in _ANCHORS)

    def operands(self, plan: Plan, config: Any, a: GivenOperand, w: GivenOperand) -> list[Any]:
        if self._small_m and not isinstance(config, BlockConfig):
            return self._small_m.operands(plan, config, a, w)
        if a.kind == self.spec.a:
            return super().operands(plan, config, a, w)
        tokens = expanded(plan, a, self.spec, self.spec.k)
        return [tokens, None, *as_stored(plan, w), row_scales(plan, a), row_scales(plan, w)]

    def describe(self, config: Any, m: int) -> tuple[str, list[str]]:
        if self._small_m and not isinstance(config, BlockConfig):
            reason = "no block-scaled MMA takes these operands exactly, and the tokens are few"
            return self._small_m.describe(config, m)[0], [reason]
        schedule, type = config.schedule, config.tile.atom.a.type.name
        kernel = f"{type} mma.sync GEMM on decoding tiles{', split K' * schedule.is_stream_k}"
        return kernel, [*treatments(config.tile), self.busy_reason(config, m)]

    def config_of(self, record: Any, m: int) -> Config | None:
        """Older tuning files name small-M configs with Hopper's number of warps, which still run."""
        return super().config_of(record, m) or (self._small_m.config_of(record, m) if self._small_m else None)

    @cached_property
    def _small_m(self) -> DecodingBackend | None:
        lowered = DecodingBackend.lower(self.spec, self.target)
        return DecodingBackend(self.spec, self.target) if lowered and lowered.a == self.spec.a else None

    @cached_property
    def _small_m_configs(self) -> Sequence[Any]:
        return _with_fewer_warps(self._small_m.candidates(1), self.spec.k) if self._small_m else ()

    @property
    def _predates_hopper(self) -> bool:
        return get_arch(self.target.arch).predates_hopper

    @cached_property
    def _tiles(self) -> list[BlockConfig]:
        atom = find_atom(self.target.arch, self.spec.a, self.spec.w, kind=decoding.KIND)
        defaults: list[Any] = [Tile.default(atom, m) for m in _TILE_TOKENS]
        is_tight = self._predates_hopper and self.spec.k % VECTOR_BYTES != 0 and defaults[0].has_partial_sums
        k = _RAGGED_TILE_K if is_tight else _TILE_STEPS * atom.k
        tiles = [replace(tile, shape=(tile.m, tile.n, k)) for tile in defaults]
        # The widest tile would spill with new scales for the sums of every instruction, or where ptxas
        # widens FP8 to float16, as it does for SM100.
        is_widened = self.target.arch in SM100 and atom.a.type.bits == 8
        if is_tight or is_widened or _scales_every_sum(tiles[-1]):
            tiles.pop()
        schedules = Schedule.persistent(self.target.sm_count), Schedule.stream_k(self.target.sm_count)
        return [BlockConfig(tile, schedule) for schedule in schedules for tile in tiles]

    def _tile_ns(self, config: BlockConfig, m: int) -> float:
        tile, work = config.tile, self.expected_work(config, m)
        blocks, atoms = config.schedule.blocks, math.prod(tile.shape) // math.prod(tile.atom.shape)
        # The same warps stage a step and then multiply it.
        step = _STEP_NS + (tile.a.pieces + tile.b.pieces) * _PIECE_NS + atoms * _ATOM_NS
        reading = self.weight_bytes(m) / (_MEMORY_BYTES_PER_NS * blocks)
        return _LAUNCH_NS + max(reading, work.longest * step) + self.second_kernel_ns(work, _L2_BYTES_PER_NS)


def _with_fewer_warps(configs: Sequence[Any], k: int) -> list[Any]:
    """Gives each thread of the small-M GEMM more registers, since Hopper's configs spill on every other GPU.

    Rows that end within a record take a register for each byte, so fewer of them are held at once.
    """
    depth, strips = (1, 2) if k % RECORD_K else (2, math.inf)
    kept = (
        each
        for each in configs
        if each.warps * each.blocks_per_sm == _SMALL_M_WARPS and each.strips <= strips
    )
    return [replace(each, warps=each.warps * 3 // 4, depth=min(each.depth, depth)) for each in kept]


def _scales_every_sum(tile: Any) -> bool:
    return bool(tile.scales_sums and tile.batch_steps == 1)
