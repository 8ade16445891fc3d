"""The barriers of a ring of stages in shared memory, between a TMA producer and its consumers."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T


@dataclass(frozen=True)
class Ring:
    """`cursor` is the calling thread's own: its stage, and the parity of its lap."""

    stages: int
    full: Any
    empty: Any
    cursor: Any

    @T.inline
    def start(self) -> None:
        self.cursor[0] = 0
        self.cursor[1] = 0

    @T.inline
    def advance(self) -> None:
        self.cursor[0] += 1
        if self.cursor[0] == self.stages:
            self.cursor[0] = 0
            self.cursor[1] ^= 1

    @T.inline
    def skip(self, count: Any) -> None:
        """Moves past stages that another consumer takes."""
        self.cursor[1] ^= T.truncdiv(self.cursor[0] + count, self.stages) & 1
        self.cursor[0] = T.truncmod(self.cursor[0] + count, self.stages)

    @T.inline
    def wait_until_empty(self) -> Any:
        stage = self._stage()
        T.mbarrier_wait_parity(self.empty[stage], self.cursor[1] ^ 1)
        return stage

    @T.inline
    def publish(self, stage: Any) -> None:
        """For the producer's whole warp, once the copies to `stage` have started."""
        if T.shuffle_elect(32):
            T.mbarrier_arrive(self.full[stage])
        self.advance()

    @T.inline
    def wait_until_full(self) -> Any:
        stage = self._stage()
        T.mbarrier_wait_parity(self.full[stage], self.cursor[1])
        return stage

    @T.inline
    def _stage(self) -> Any:
        stage = self.cursor[0]
        # Without its bounds, every address would be computed in 64 bits.
        T.assume(stage >= 0 and stage < self.stages)
        return stage


@T.macro
def alloc_barriers(stages: int, releases: int) -> tuple[Any, Any, Any]:
    """`full`, `empty` and `cursor`, for a `Ring` whose stages are each empty after that many arrivals."""
    full = T.alloc_barrier([1] * stages)
    empty = T.alloc_barrier([releases] * stages)
    cursor = T.alloc_local((2,), "int32")
    return full, empty, cursor
