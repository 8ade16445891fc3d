"""Gives a public name to a tile of SM120's together with a persistent schedule."""

from dataclasses import dataclass, field
from typing import Any

from ..tiling import Tile
from ..tiling.checks import check_sizes
from ..tiling.schedule import Schedule
from ..tiling.tile import WARPGROUP_THREADS
from .block import BlockConfig


@dataclass(frozen=True)
class PersistentTile(Tile):
    """Describes a tile whose `blocks` stay on their SMs, each with a TMA producer and two consumers.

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
        if self.threads not in (WARPGROUP_THREADS, 2 * WARPGROUP_THREADS):
            raise ValueError(f"a persistent tile takes 4 or 8 warps, not warps={self.warps}")
        check_sizes(blocks=self.blocks)

    def __str__(self) -> str:
        return str(config_of(self))

    @property
    def tokens(self) -> int:
        return config_of(self).sides[0]

    @property
    def partials_shape(self) -> tuple[int, int]:
        """Gives the shape of the float32 sums of pieces, which the kernel takes last if it splits K."""
        return Schedule.stream_k(self.blocks).pieces_shape(self)


def config_of(tile: Tile) -> BlockConfig:
    """Gives the config that a public tile stands for."""
    if not isinstance(tile, PersistentTile):
        return BlockConfig(tile)
    schedule = Schedule.stream_k(tile.blocks) if tile.split_k else Schedule.persistent(tile.blocks)
    return BlockConfig(tile, schedule, tile.swapped)
