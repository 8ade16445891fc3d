"""Takes a consumer warpgroup through the stages of one tile."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T

from ....backends.decoding.configs import WgmmaConfig
from ....macros.instructions import barrier_arrive, barrier_sync
from ....macros.prepared.consumer import Consumer, FullStage
from ....tiling.tile import WARPGROUP_THREADS
from .stages import Stages

_CONSUMER_BARRIER, _LEAD_BARRIER, FIRST_FREE_BARRIER = 1, 7, 8


@T.macro
def sync_consumers(tile: WgmmaConfig) -> None:
    barrier_sync(_CONSUMER_BARRIER, tile.consumer_threads)


@dataclass(frozen=True)
class MainLoop:
    consumer: Consumer
    stages: Stages
    table: Any

    @T.inline
    def multiply(self, first_step: Any, end_step: Any) -> None:
        """Leaves one tile's sums in the consumer. The caller must release the last stage."""
        stages, ring = self.stages, self.stages.ring
        tile, warpgroup = self.stages.tile, T.get_thread_binding() // WARPGROUP_THREADS
        if tile.lead > 0 and warpgroup == tile.consumers - 1:
            barrier_sync(_LEAD_BARRIER, 2 * WARPGROUP_THREADS)
        self.consumer.clear(ring.cursor[0])
        for step in T.serial(first_step, end_step):
            release = partial(self._release_unless, step == first_step)
            full = stages.tokens, stages.weights, ring.wait_until_full(), release, self.table
            if tile.gathers and tile.reads_late(self.consumer.decoding):
                # Otherwise the consumer's own fence comes between cp.async and the first wgmma.
                T.fence_proxy_async()
            self.consumer.consume(FullStage(*full, never=ring.cursor[0] > ring.stages))
            if tile.lead > 0 and warpgroup == 0 and step == first_step + tile.lead - 1:
                barrier_arrive(_LEAD_BARRIER, 2 * WARPGROUP_THREADS)
            ring.advance()
        self.consumer.drain()

    @T.inline
    def _release_unless(self, is_first: Any) -> None:
        if not is_first:
            self.stages.release_previous()
