"""The chooser: a pure function of the shape and the number of SMs.

Its times only rank tiles. They follow from an RTX 5090's rated speeds and from guesses, not from timings.
"""

from dataclasses import dataclass, replace
from functools import cache, lru_cache

from ...atoms import Atom, find_atom
from ...formats import Format
from ...integers import round_up
from ...kernels.sm120 import GemmConfig, PersistentTile
from ...kernels.sm120.tile import Work
from ...tiling import Tile

LEAST_BUSY = 0.8
"""A tile that keeps less of the SMs busy is chosen only if every candidate does."""

_NARROW_TOKENS = (8, 16, 32, 64)
_WIDE_TOKENS = 64
"""Every tile for more tokens than the narrow ones take is a multiple of this."""
_MOST_PLANNED_TOKENS = 8192
_MOST_STAGES = 8
_NEARLY_AS_FAST = 1.1

_ATOM_NS, _STEP_NS, _SECOND_KERNEL_NS = 1.66, 40, 1500
_L2_BYTES_PER_NS, _MEMORY_BYTES_PER_NS = 40, 10
"""For each SM."""


@dataclass(frozen=True)
class Shape:
    n: int
    k: int
    a: Format
    w: Format
    sm_count: int

    @property
    def full_tile(self) -> Tile:
        """That of the schedule with one block for each tile, which alone can do without TMA."""
        return GemmConfig(self.n, self.k, a=self.a, w=self.w).chosen_tile

    def atom(self, swapped: bool) -> Atom:
        return find_atom("sm_120a", *((self.w, self.a) if swapped else (self.a, self.w)))

    def work(self, tile: PersistentTile, m: int) -> Work:
        return Work(tile, m, self.n, self.k)


def size_class(m: int) -> int:
    """The largest M that has as many tiles as `m`, whichever candidate they are of."""
    return _width(m) or round_up(m, _WIDE_TOKENS)


def candidates(shape: Shape, m: int) -> tuple[PersistentTile, ...]:
    """The persistent tiles worth timing. There are none where TMA cannot address the rows."""
    if not shape.full_tile.uses_tma(shape.k):
        return ()
    tiles = _family(shape, _width(m))
    return tuple(tile for tile in tiles if not tile.split_k or _is_cut(shape.work(tile, m)))


@cache
def menu(shape: Shape) -> tuple[Tile, ...]:
    """The few tiles that serve every M."""
    if not shape.full_tile.uses_tma(shape.k):
        return (shape.full_tile,)
    tiles: list[PersistentTile] = []
    for m in (*_NARROW_TOKENS, *range(_MOST_PLANNED_TOKENS, _NARROW_TOKENS[-1], -_WIDE_TOKENS)):
        ranks = [(_rank(shape.work(tile, m)), tile) for tile in _family(shape, _width(m))]
        (is_idle, time), best = min(ranks, key=lambda ranked: ranked[0])
        if not any(rank <= (is_idle, _NEARLY_AS_FAST * time) and tile in tiles for rank, tile in ranks):
            tiles.append(best)
    return tuple(tiles)


def choose(shape: Shape, m: int) -> Tile:
    return _choose(shape, size_class(m))


@lru_cache(maxsize=1 << 12)
def _choose(shape: Shape, m: int) -> Tile:
    tiles = menu(shape)
    suited = [tile for tile in _family(shape, _width(m)) if tile in tiles]
    return min(suited, key=lambda tile: _rank(shape.work(tile, m)), default=tiles[0])


def _width(m: int) -> int | None:
    """That of the narrowest tile that holds all tokens, if one does."""
    return next((width for width in _NARROW_TOKENS if m <= width), None)


@cache
def _family(shape: Shape, narrow_tokens: int | None) -> tuple[PersistentTile, ...]:
    swapped = narrow_tokens is not None
    atom = shape.atom(swapped)
    deep, shallow = 4 * atom.k, 128
    if narrow_tokens is not None:
        grids = {(channels, narrow_tokens, deep): (4, 1) for channels in (128, 64)}
    else:
        # Beside the addresses of codes to widen, four warps' accumulators would spill.
        full = (4, 2) if atom.a.is_widened or atom.b.is_widened else (2, 2)
        grids = {(128, 128, deep): full, (128, 128, shallow): full}
        grids |= {(64, 128, deep): (2, 2), (64, 64, deep): (2, 2)}
    tiles = [PersistentTile(atom, *grid, blocks=shape.sm_count, swapped=swapped) for grid in grids.items()]
    return tuple(
        replace(tile, stages=min(tile.most_stages, _MOST_STAGES), split_k=split_k)
        for split_k in (False, True)
        for tile in tiles
    )


def _is_cut(work: Work) -> bool:
    return 0 < work.share < work.steps


def _rank(work: Work) -> tuple[bool, float]:
    return work.busy < LEAST_BUSY, _nanoseconds(work)


def _nanoseconds(work: Work) -> float:
    tile = work.tile
    loading = (tile.a.stage_bytes + tile.b.stage_bytes) / _L2_BYTES_PER_NS
    multiplying = tile.m * tile.n // (tile.atom.m * tile.atom.n) * tile.steps * _ATOM_NS + _STEP_NS
    weights = tile.in_order(tile.atom.a, tile.atom.b)[1].format
    weight_bytes = work.n * (weights.code_bytes(work.k) + weights.blocks(work.k))
    reading = weight_bytes / (_MEMORY_BYTES_PER_NS * tile.blocks)
    # Nothing hides the first stage's load, or the last tile's store.
    time = loading + max(reading, work.longest * max(loading, multiplying))
    time += 2 * tile.m * tile.n / _L2_BYTES_PER_NS
    if tile.split_k:
        pieces = work.cut_tiles + min(work.cut_tiles * work.steps, tile.blocks)
        time += _SECOND_KERNEL_NS + 2 * 4 * pieces * tile.m * tile.n / (_L2_BYTES_PER_NS * tile.blocks)
    return time
