"""Emits a warp's step along K for 16-bit activations and e2m1 weights."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ....backends.decoding.configs import SmallMConfig
from ....layouts.strips import RECORD_K
from ....macros.decode import PairDecoder
from ....macros.instructions import spread_half
from ....tiling.decoding import Decoding
from .step import Held, mma
from .weights import LANE_K, RowMajorWeights, StripWeights


@dataclass(frozen=True)
class PairStep:
    tile: SmallMConfig
    decoding: Decoding
    weights: StripWeights | RowMajorWeights

    k = RECORD_K
    code_words = 4

    @T.inline
    def load_weights(
        self, W: Any, SFW: Any, strip: Any, step: Any, g: Any, q: Any, held: Held, at: Any
    ) -> None:
        self.weights.load(W, SFW, strip, step, g, q, held.codes, held.scales, at)

    def alloc_lookup(self, table: Any) -> None:
        return None

    @T.inline
    def multiply(self, held: Held, slot: int, step: Any, q: Any, lookup: None, acc: Any) -> None:
        tile, weights, decoder = self.tile, self.weights, PairDecoder(self.decoding)
        a, b = T.alloc_local((4,), "uint32"), T.alloc_local((2,), "uint32")
        factors = T.alloc_local((tile.strips,), "uint32")
        for strip in T.unroll(tile.strips):
            low, high = [held.scales[slot * tile.strips + strip, half] for half in (0, 1)]
            factors[strip] = decoder.scales(*weights.scales(low, high, step, q))
        for index in tuple(range(LANE_K // 4)):
            for strip in T.unroll(tile.strips):
                for register in (0, 1, 2, 3):
                    word, bits = weights.a_register(index, register)
                    factor = spread_half(factors[strip], register % 2)
                    a[register] = decoder.weights(held.codes[slot * tile.strips + strip, word], bits, factor)
                for group in T.unroll(tile.groups):
                    words = [held.tokens[slot * tile.groups + group, i] for i in range(8)]
                    for register in (0, 1):
                        b[register] = weights.b_register(words, index, register)
                    mma(self.decoding.operand, a, b, acc, (strip * tile.groups + group) * 4)
