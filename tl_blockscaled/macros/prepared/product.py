"""Runs `BlockMma` on prepared weights, with the very consumer that `linear` has on Hopper."""

from typing import Any

import tilelang.language as T

from ...tiling.prepared import PreparedTile
from ..accumulator import Accumulator
from ..lookup import hold_int4_constants
from .consumer import Consumer, FullStage
from .tokens import SharedTokens, tokens_unit
from .weights import SharedStrips


class PreparedAccumulator(Accumulator):
    """Holds sums whose last wgmmas are still in flight when a product returns. `settle` waits for them."""

    tile: PreparedTile

    def __init__(self, tile: PreparedTile) -> None:
        super().__init__(tile)
        self.consumer = Consumer.alloc(tile.loop, tile.decoding)
        self.constants = hold_int4_constants() if tile.decoding.looks_up_integers else None

    def clear(self) -> None:
        self.consumer.clear()

    def settle(self) -> None:
        self.consumer.drain()
        unit, quads = self.tile.decoding.unit * tokens_unit(self.tile), self.tile.m // 8
        with T.unroll(self.tile.accumulators) as i:
            T.buffer_store(self.values, self.consumer.acc[i // 4 // quads, i // 4 % quads, i % 4] * unit, [i])
        super().settle()


def multiply_prepared(tile: PreparedTile, a: SharedTokens, b: SharedStrips, acc: Any, _: Any) -> None:
    if not isinstance(acc, PreparedAccumulator) or not a.stage:
        raise TypeError(
            "prepared weights multiply only tokens of a Pipeline's stage, into one of its accumulators; "
            "for any other product, use an atom that is found without prepared=True"
        )
    tokens = a.codes if a.decoded is None else a.decoded
    acc.consumer.point_at(tokens, b.codes)
    acc.consumer.consume(
        FullStage(tokens, b.codes, b.stage[0], b.release_previous, acc.constants, None, a.decoded_at)
    )
