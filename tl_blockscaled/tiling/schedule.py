"""Says which block does which tile, and which part of K."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ..integers import ceil_div
from ..layouts import Index
from .checks import check_choice, check_counts, check_sizes
from .tile import Tile

MOST_CLUSTER_BLOCKS = 8
_LEAST_STEPS_TO_CUT = 4
_SPARE_BYTES = 4096


@dataclass(frozen=True)
class Schedule:
    """Says how a `Pipeline` deals its tiles out to thread blocks. Make one with a static method.

    `kind` is "per_tile", "persistent", "stream_k" or "cluster", after the method that made it.
    """

    kind: Literal["per_tile", "cluster", "persistent", "stream_k"] = "per_tile"
    blocks: Index = 1
    in_bands: bool = True
    """Tiles are visited in bands of tokens, so that a wave shares its operands in L2, or else row by row."""
    per_cluster: int = 1
    """Persistent blocks form clusters of this many. Any that are left over are not launched."""

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, ("per_tile", "cluster", "persistent", "stream_k"))
        # A kernel may also read the number of blocks from a parameter's shape.
        if not hasattr(self.blocks, "dtype"):
            check_sizes(blocks=self.blocks)
        most = {"per_tile": 1, "cluster": MOST_CLUSTER_BLOCKS}.get(self.kind)
        if most is not None and self.blocks > most:
            raise ValueError(f"a {self.kind} schedule gives a tile at most {most} blocks, not {self.blocks}")
        check_sizes(cluster=self.per_cluster)
        if self.per_cluster > 1 and self.kind != "persistent":
            raise ValueError(f"only a persistent schedule takes per_cluster, not a {self.kind} one")
        if self.per_cluster > 1 and self.per_cluster > min(self.blocks, MOST_CLUSTER_BLOCKS):
            raise ValueError(
                f"a cluster has at most {MOST_CLUSTER_BLOCKS} blocks, and no more than the schedule's "
                f"{self.blocks}, not {self.per_cluster}"
            )

    @staticmethod
    def default(tile: Tile, shape: tuple[int, int, int], sm_count: int) -> "Schedule":
        """Gives a persistent schedule for an (M, N, K) product. It cuts K if tiles are few for the SMs."""
        check_counts("shape", shape, 3)
        work = Work(Schedule.persistent(sm_count), *shape, tile.m, tile.n, tile.k)
        if 2 * work.tiles > sm_count or work.steps < _LEAST_STEPS_TO_CUT:
            return work.schedule
        # A cluster passes its sums through shared memory, and an epilogue may stage them there again.
        has_room = tile.stages_beside(2 * 4 * tile.m * tile.n + _SPARE_BYTES) >= 2
        if tile.is_transposed and has_room:
            # A larger cluster of blocks that each fill an SM would leave some SMs unused.
            return Schedule.persistent(sm_count, cluster=2)
        return Schedule.stream_k(sm_count)

    @staticmethod
    def per_tile() -> "Schedule":
        """Launches one block for each tile."""
        return Schedule()

    @staticmethod
    def persistent(blocks: int, cluster: int = 1) -> "Schedule":
        """Keeps `blocks` on their SMs to take tiles in turn. A `cluster` of several shares each tile's K."""
        return Schedule("persistent", blocks, per_cluster=cluster)

    @staticmethod
    def stream_k(blocks: int) -> "Schedule":
        """Keeps `blocks` on their SMs, and cuts a last, partial wave of tiles along K among all of them.

        A second kernel adds up the pieces, always in the same order.
        """
        return Schedule("stream_k", blocks)

    @staticmethod
    def cluster(blocks: int) -> "Schedule":
        """Launches a cluster of `blocks` for each tile. They share its K, and add up in shared memory."""
        return Schedule("cluster", blocks)

    def pieces_shape(self, tile: Tile) -> tuple[Index, int]:
        """Gives the shape of stream-K's workspace. A block leaves at most two pieces of tiles there."""
        return 2 * self.blocks, tile.m * tile.n

    @property
    def ranks(self) -> int:
        """Counts the blocks of a cluster, which share each of its tiles."""
        return self.blocks if self.kind == "cluster" else self.per_cluster

    @property
    def clusters(self) -> Index:
        """Counts the tiles that persistent blocks work on at a time."""
        return self.blocks // self.ranks

    @property
    def cuts_k(self) -> bool:
        return self.is_stream_k or self.ranks > 1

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
    A persistent cluster takes its tiles as one block would.
    """

    schedule: Schedule
    m: Index
    n: Index
    k: Index
    tokens: int
    channels: int
    step_k: int
    experts: int | None = None
    alignment: tuple[int, int] = (1, 1)
    """An expert's tiles start on multiples of these many tokens and channels, and its stores are masked."""
    counted: Index | None = None
    """With experts, this is the number of tiles of tokens that their counts ask for."""
    batch: tuple[Index, ...] = ()
    """There is one such product for each index of these axes."""

    @property
    def rows(self) -> Index:
        """Counts the rows of all the products."""
        return math.prod(self.batch, start=self.m)

    @property
    def steps(self) -> Index:
        return ceil_div(self.k, self.step_k)

    @property
    def token_tiles(self) -> Index:
        return ceil_div(self.m, self.tokens) if self.counted is None else self.counted

    @cached_property
    def channel_tiles(self) -> Index:
        overhang = max((each * self.n % self.alignment[1] for each in range(self.experts or 0)), default=0)
        return ceil_div(self.n + overhang, self.channels)

    @property
    def tiles(self) -> Index:
        return math.prod(self.batch, start=self.token_tiles * self.channel_tiles)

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
        tiles = ceil_div(self.whole_tiles, self.schedule.clusters)
        return tiles * ceil_div(self.steps, self.schedule.ranks) + self.share

    @property
    def busy(self) -> float:
        """Gives the part of all blocks' time, up to the end of the longest, in which they have work."""
        return self.tiles * self.steps / (self.schedule.blocks * self.longest)
