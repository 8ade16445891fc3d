"""The persistent schedule as data: its tile, and how the work is dealt out to the blocks."""

from dataclasses import dataclass, field
from typing import Any

from ...integers import ceil_div
from ...layouts import Index
from ...tiling import Tile
from ...tiling.tile import WARPGROUP_THREADS
from ...tiling.warps import is_count

CONSUMER_THREADS = 2 * WARPGROUP_THREADS


@dataclass(frozen=True)
class PersistentTile(Tile):
    """A tile of a kernel whose `blocks` stay on their SMs, each with a TMA producer and two consumers.

    On four warps, the consumer warpgroups take tiles in turn, and one stores while the other multiplies. On
    eight, they share each tile. If `swapped`, A is the weights and B the tokens. With `split_k`, the tiles
    that do not fill a last wave are cut along K among all blocks, and a second kernel adds up the pieces.
    """

    blocks: int = field(kw_only=True)
    swapped: bool = field(default=False, kw_only=True)
    split_k: bool = field(default=False, kw_only=True)

    def __new__(cls, *args: Any, **kwargs: Any) -> "PersistentTile":
        """Unlike a `Tile`, it keeps its class whatever the atom."""
        return object.__new__(cls)

    def __post_init__(self) -> None:
        self._check_atom()
        if "sm_120a" not in self.atom.archs:
            raise ValueError(f"a persistent tile is made of one of SM120's atoms, not {self.atom}")
        super().__post_init__()
        if self.threads not in (WARPGROUP_THREADS, CONSUMER_THREADS):
            raise ValueError(f"a persistent tile takes 4 or 8 warps, not warps={self.warps}")
        if not is_count(self.blocks):
            raise ValueError(f"blocks must be a positive int, such as the GPU's SMs, not {self.blocks!r}")

    def __str__(self) -> str:
        traits = (", swapped" if self.swapped else "") + (", split K" if self.split_k else "")
        return "x".join(map(str, self.shape)) + traits

    @property
    def teams(self) -> int:
        """Groups of consumers that have a tile to themselves."""
        return CONSUMER_THREADS // self.threads

    @property
    def tokens(self) -> int:
        return self.in_order(self.m, self.n)[0]

    @property
    def channels(self) -> int:
        return self.in_order(self.m, self.n)[1]

    @property
    def partials_shape(self) -> tuple[int, int]:
        """Float32 sums of pieces. Each block begins one piece, and each of fewer tiles may begin another."""
        return 2 * self.blocks, self.m * self.n

    def in_order(self, first: Any, second: Any) -> tuple[Any, Any]:
        """A's and B's from the tokens' and the weights', or the other way round."""
        return (second, first) if self.swapped else (first, second)


@dataclass(frozen=True)
class Work:
    """An [m, n, k] product in steps, each one turn of the main loop. `m` is an int or a TIR expression.

    Block b multiplies tiles b, b + blocks... of the `whole_tiles`. The steps of the `cut_tiles` that follow
    are laid end to end, and it takes the bth `share` of them.
    """

    tile: PersistentTile
    m: Index
    n: int
    k: int

    @property
    def steps(self) -> int:
        """In each tile."""
        return ceil_div(self.k, self.tile.k)

    @property
    def token_tiles(self) -> Index:
        return ceil_div(self.m, self.tile.tokens)

    @property
    def channel_tiles(self) -> int:
        return ceil_div(self.n, self.tile.channels)

    @property
    def tiles(self) -> Index:
        return self.token_tiles * self.channel_tiles

    @property
    def cut_tiles(self) -> Index:
        return self.tiles % self.tile.blocks if self.tile.split_k else 0

    @property
    def whole_tiles(self) -> Index:
        return self.tiles - self.cut_tiles

    @property
    def share(self) -> Index:
        """No more than `steps`, so it lies in two tiles at most."""
        return ceil_div(self.cut_tiles * self.steps, self.tile.blocks)

    @property
    def longest(self) -> Index:
        """The steps of the block that has most."""
        return ceil_div(self.whole_tiles, self.tile.blocks) * self.steps + self.share

    @property
    def busy(self) -> float:
        """The share of all blocks' time, up to the end of the longest, in which they have a step to do."""
        return self.tiles * self.steps / (self.tile.blocks * self.longest)
