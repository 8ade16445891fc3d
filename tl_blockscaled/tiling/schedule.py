"""Says which block does which tile, and which part of K."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ..integers import ceil_div
from ..layouts import Index


@dataclass(frozen=True)
class Schedule:
    """Says in which of four ways the blocks take their tiles.

    "per_tile" launches one block for each tile. With "cluster", `blocks` share the K of each tile. With
    "persistent", `blocks` stay on their SMs and take the tiles in turn. "stream_k" does that too, but cuts
    the tiles that do not fill a last wave along K, and a second kernel adds up the pieces.
    """

    kind: Literal["per_tile", "cluster", "persistent", "stream_k"] = "per_tile"
    blocks: Index = 1
    in_bands: bool = True
    """Tiles are visited in bands of tokens, so that a wave shares its operands in L2, or else row by row."""

    @property
    def is_persistent(self) -> bool:
        return self.kind in ("persistent", "stream_k")

    @property
    def is_stream_k(self) -> bool:
        return self.kind == "stream_k"


@dataclass(frozen=True)
class Work:
    """Applies a schedule to an [m, n, k] product. It computes on ints for costs, and on TIR in kernels.

    A step is one pass of the main loop. Persistent block b takes tiles b, b + blocks and so on of the
    `whole_tiles`. The steps of the `cut_tiles` after them are laid end to end, and it takes the bth `share`.
    """

    schedule: Schedule
    m: Index
    n: int
    k: int
    tokens: int
    channels: int
    step_k: int
    experts: int | None = None
    alignment: tuple[int, int] = (1, 1)
    """An expert's tiles start on multiples of these many tokens and channels, and its stores are masked."""
    counted: Index | None = None
    """With experts, the counts decide how many tiles of tokens there are."""

    @property
    def steps(self) -> int:
        return ceil_div(self.k, self.step_k)

    @property
    def token_tiles(self) -> Index:
        return ceil_div(self.m, self.tokens) if self.counted is None else self.counted

    @cached_property
    def channel_tiles(self) -> int:
        overhang = max(expert * self.n % self.alignment[1] for expert in range(self.experts or 1))
        return ceil_div(self.n + overhang, self.channels)

    @property
    def tiles(self) -> Index:
        return self.token_tiles * self.channel_tiles

    @property
    def cut_tiles(self) -> Index:
        return self.tiles % self.schedule.blocks if self.schedule.is_stream_k else 0

    @property
    def whole_tiles(self) -> Index:
        return self.tiles - self.cut_tiles

    @property
    def share(self) -> Index:
        """Counts a block's steps of the cut tiles. They are at most `steps`, so span two tiles at most."""
        return ceil_div(self.cut_tiles * self.steps, self.schedule.blocks)

    @property
    def longest(self) -> Index:
        """Counts the steps of the persistent block that has most."""
        return ceil_div(self.whole_tiles, self.schedule.blocks) * self.steps + self.share

    @property
    def busy(self) -> float:
        """Gives the part of all blocks' time, up to the end of the longest, in which they have work."""
        return self.tiles * self.steps / (self.schedule.blocks * self.longest)
