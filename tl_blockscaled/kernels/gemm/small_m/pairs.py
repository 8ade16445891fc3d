"""Emits a warp's step along K for 16-bit activations."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ....backends.decoding.configs import SmallMConfig
from ....layouts.strips import RECORD_K
from ....macros.decode import PairDecoder, float_scale
from ....macros.instructions import spread_half
from ....tiling.decoding import Decoding
from .step import TWO_BY_TWO, Held, mma, words_of
from .weights import LANE_K, RowMajorWeights, StripWeights, groups_in_step


@dataclass(frozen=True)
class PairStep:
    tile: SmallMConfig
    decoding: Decoding
    weights: StripWeights | RowMajorWeights

    k = RECORD_K

    @property
    def code_words(self) -> int:
        return self.weights.code_words

    def load_weights(
        self, W: Any, SFW: Any, strip: Any, step: Any, g: Any, q: Any, held: Held, at: Any
    ) -> None:
        self.weights.load(W, SFW, strip, step, g, q, held.codes, held.scales, at)

    def alloc_lookup(self, table: Any) -> None:
        return None

    @T.inline
    def multiply(self, held: Held, slot: int, step: Any, q: Any, lookup: None, acc: Any) -> None:
        tile, decoding, parts = self.tile, self.decoding, self._parts
        a, b = T.alloc_local((4,), "uint32"), T.alloc_local((2,), "uint32")
        sums = (
            T.alloc_local((parts * tile.strips, tile.groups, 4), "float32") if decoding.scales_sums else acc
        )
        if decoding.scales_sums:
            T.clear(sums)
        for index in tuple(range(LANE_K // 4)):
            for strip in T.unroll(tile.strips):
                for register in (0, 1, 2, 3):
                    a[register] = self._weights(held, slot * tile.strips + strip, step, q, index, register)
                for group in T.unroll(tile.groups):
                    words = words_of(held.tokens, slot * tile.groups + group)
                    for part in tuple(range(parts)):
                        for register in (0, 1):
                            pair = self.weights.b_register(words, index, register)
                            b[register] = pair if parts == 1 else T.Select(q // 2 == part, pair, T.uint32(0))
                        mma(decoding.operand, a, b, sums, ((strip * parts + part) * tile.groups + group) * 4)
        if decoding.scales_sums:
            for strip in T.unroll(tile.strips):
                for part in tuple(range(parts)):
                    for group in T.unroll(tile.groups):
                        for row, token in TWO_BY_TWO:
                            scale = self._group_scale(held, slot * tile.strips + strip, row, part)
                            total = sums[strip * parts + part, group, 2 * row + token]
                            acc[strip, group, 2 * row + token] += total * float_scale(decoding, *scale)

    @property
    def _parts(self) -> int:
        """Counts the groups of a step that have scales of their own.

        An MMA mixes a whole step, so each such group takes its own MMA, with zeros for the others' tokens.
        """
        return groups_in_step(self.decoding.format) if self.decoding.scales_sums else 1

    def _group_scale(self, held: Held, at: Any, row: int, part: int) -> tuple[Any, int]:
        return self.weights.group_scale(words_of(held.scales, at), row, part)

    def _weights(self, held: Held, at: Any, step: Any, q: Any, index: int, register: int) -> Any:
        """Decodes one register of A. Several ask for the same factor, which the compiler then makes once."""
        decoder, factor = PairDecoder(self.decoding), None
        if self.decoding.format.has_zero_points:
            first, last = (
                self._group_scale(held, at, register % 2, part)[0] for part in (0, self._parts - 1)
            )
            factor = decoder.zero_points(first if self._parts == 1 else T.Select(q < 2, first, last))
        elif not self.decoding.has_float_scales:
            factors = decoder.scales(*self.weights.scales(words_of(held.scales, at), step, q))
            factor = spread_half(factors, register % 2)
        words, bits = self.weights.a_register(words_of(held.codes, at), q, index, register)
        return decoder.elements(words, bits, factor)
