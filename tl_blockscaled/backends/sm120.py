"""This backend serves the operands that SM120's tensor cores take as they are.

Its costs only rank tiles. They follow from an RTX 5090's rated speeds and from guesses, not from timings.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from ..atoms import Atom, find_atom, find_atoms
from ..formats import Format
from ..runtime import Target
from ..specs.epilogue import STAGED_ROWS, staging_bytes
from ..specs.gemm import GemmSpec
from ..tiling import Tile
from .block import TAKEN_AS_THEY_ARE, TOO_ODD_FOR_TMA, BlockBackend, BlockConfig
from .persistent import PersistentTile, config_of
from .tuning import NARROW_TOKENS, size_class

_ARCH = "sm_120a"
_MOST_STAGES_PER_TILE = 4

_LEAST_BUSY, _IDLE_PENALTY = 0.8, 1e6
"""A tile that keeps less of the SMs busy is chosen only if every candidate does."""

_ATOM_NS, _STEP_NS = 1.66, 40
_L2_BYTES_PER_NS, _MEMORY_BYTES_PER_NS = 40, 10
"""Both rates are for each SM."""


def supports(a: Format, w: Format) -> bool:
    """Tells whether these tensor cores multiply the two formats as they are."""
    return a.is_built_in and w.is_built_in and bool(find_atoms(_ARCH, a, w))


def full_tile(atom: Atom, k: int) -> Tile:
    """Gives the tile for one block per tile, which is the only schedule that can do without TMA."""
    tile = Tile(atom)
    # Beside cp.async's addresses, or those of codes to widen, four warps' accumulators would spill.
    warps = (2, 2) if tile.uses_tma(k) and not _is_widened(atom) else (4, 2)
    return replace(tile, warps=warps, stages=min(tile.most_stages, _MOST_STAGES_PER_TILE))


@cache
def persistent_tiles(a: Format, w: Format, blocks: int) -> tuple[PersistentTile, ...]:
    """Lists the narrow tiles, whose operands are swapped, and the wide ones. Each may also split K."""
    atom = find_atom(_ARCH, a, w)
    deep, shallow = 4 * atom.k, 128
    # Beside the addresses of codes to widen, four warps' accumulators would spill.
    full = (4, 2) if _is_widened(atom) else (2, 2)
    grids = {((channels, tokens, deep), True): (4, 1) for tokens in NARROW_TOKENS for channels in (128, 64)}
    grids |= {((128, 128, k), False): full for k in (deep, shallow)}
    grids |= {((64, channels, deep), False): (2, 2) for channels in (128, 64)}
    tiles = (
        PersistentTile(_atom(a, w, swapped), shape, warps, blocks=blocks, swapped=swapped, split_k=split_k)
        for split_k in (False, True)
        for (shape, swapped), warps in grids.items()
    )
    return tuple(tile.with_most_stages() for tile in tiles)


class BlockScaledBackend(BlockBackend):
    nearly_as_fast = 1.1

    @staticmethod
    def lower(spec: GemmSpec, target: Target) -> GemmSpec | None:
        is_supported = isinstance(spec.a, Format) and supports(spec.a, spec.w)
        return replace(spec, storage=None) if is_supported else None

    def candidates(self, m: int) -> Sequence[BlockConfig]:
        # An expert may have few tokens however many there are in all.
        if self.spec.experts:
            return self._configs
        is_few = m <= NARROW_TOKENS[-1]
        return [
            config
            for config in self._configs
            if not config.schedule.is_persistent
            or (config.swapped and config.sides[0] == size_class(m) if is_few else not config.swapped)
        ]

    def cost(self, config: BlockConfig, m: int) -> float:
        """Estimates nanoseconds."""
        if not config.schedule.is_persistent:
            return math.inf
        tile, work, blocks = config.tile, self.expected_work(config, m), config.schedule.blocks
        loading = tile.stage_bytes / _L2_BYTES_PER_NS
        multiplying = tile.m * tile.n // (tile.atom.m * tile.atom.n) * tile.steps * _ATOM_NS + _STEP_NS
        reading = self.weight_bytes(m) / (_MEMORY_BYTES_PER_NS * blocks)
        # Nothing hides the first stage's load, or the last tile's store.
        time = loading + max(reading, work.longest * max(loading, multiplying))
        time += 2 * tile.m * tile.n / _L2_BYTES_PER_NS
        time += self.second_kernel_ns(work, _L2_BYTES_PER_NS)
        return time * (_IDLE_PENALTY if work.busy < _LEAST_BUSY else 1)

    def describe(self, config: BlockConfig, m: int) -> tuple[str, list[str]]:
        reasons, schedule = [TAKEN_AS_THEY_ARE], config.schedule
        if not config.tile.uses_tma(self.spec.k):
            reasons.append(TOO_ODD_FOR_TMA)
        if not schedule.is_persistent:
            return "block-scaled full-tile GEMM", reasons
        reasons.append(self.busy_reason(config, m))
        traits = ", operands swapped" * config.swapped + ", split K" * schedule.is_stream_k
        return f"block-scaled persistent GEMM{traits}", reasons

    def record(self, config: BlockConfig) -> dict[str, Any]:
        tile, schedule = config.tile, config.schedule
        record = {"schedule": "full_tile", "shape": tile.shape, "warps": tile.warps, "stages": tile.stages}
        if schedule.is_persistent:
            record |= {"schedule": "persistent", "swapped": config.swapped, "split_k": schedule.is_stream_k}
        return record

    def config_of(self, record: dict[str, Any], m: int) -> BlockConfig | None:
        """A record may hold any legal tile, and not only a candidate."""
        geometry = tuple(record["shape"]), tuple(record["warps"]), record["stages"]
        if record["schedule"] == "full_tile":
            return self._fitted(Tile(self._full_tile.atom, *geometry))
        if record["schedule"] != "persistent":
            raise ValueError(f"there is no schedule {record['schedule']!r}")
        if not self._full_tile.uses_tma(self.spec.k):
            raise ValueError(f"TMA cannot address rows of K = {self.spec.k}")
        traits: Any = {"swapped": bool(record["swapped"]), "split_k": bool(record["split_k"])}
        atom = _atom(*self._formats, traits["swapped"])
        return self._fitted(PersistentTile(atom, *geometry, blocks=self.target.sm_count, **traits))

    @property
    def _formats(self) -> tuple[Any, Format]:
        return self.spec.a, self.spec.w

    @cached_property
    def _full_tile(self) -> Tile:
        return full_tile(find_atom(_ARCH, *self._formats), self.spec.k)

    @cached_property
    def _configs(self) -> list[BlockConfig]:
        uses_tma = self._full_tile.uses_tma(self.spec.k)
        tiles = persistent_tiles(*self._formats, self.target.sm_count) if uses_tma else ()
        return [config for tile in (*tiles, self._full_tile) if (config := self._fitted(tile))]

    def _fitted(self, tile: Tile) -> BlockConfig | None:
        """A fused kernel gives up as many stages as its staged sums need room."""
        tokens, channels = config_of(tile).sides
        staging = staging_bytes(min(2 * tokens, STAGED_ROWS), channels) * self.spec.is_fused
        stages = min(tile.stages, tile.stages_beside(staging))
        return config_of(replace(tile, stages=stages)) if stages and self.spec.suits(channels) else None


def _atom(a: Format, w: Format, swapped: bool) -> Atom:
    return find_atom(_ARCH, *((w, a) if swapped else (a, w)))


def _is_widened(atom: Atom) -> bool:
    return atom.a.is_widened or atom.b.is_widened
