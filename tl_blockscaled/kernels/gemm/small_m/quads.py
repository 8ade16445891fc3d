"""Emits a warp's step along K for FP8 activations. Of its two records, a lane takes 32 elements of two rows.

Hopper's `mma.sync` has no FP8 of its own, and widening both operands here is cheaper than ptxas's stand-in.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T
import torch

from ....backends.decoding.configs import SmallMConfig
from ....formats import E4M3
from ....macros import codes
from ....macros.bits import fold, load_words
from ....macros.decode import PairDecoder, float_scale
from ....macros.instructions import permute_bytes
from ....macros.lookup import e2m1_to_e4m3
from ....macros.prepared.table import stage_table, table_entry
from ....tiling.decoding import Decoding
from .step import TWO_BY_TWO, Held, mma, words_of
from .weights import StripWeights

_LANE_K = 32


@dataclass(frozen=True)
class QuadStep:
    tile: SmallMConfig
    decoding: Decoding
    weights: StripWeights

    k = 4 * _LANE_K

    @property
    def code_words(self) -> int:
        return 2 * self.decoding.strips.code_bits

    def load_weights(
        self, W: Any, SFW: Any, strip: Any, step: Any, g: Any, q: Any, held: Held, at: Any
    ) -> None:
        layout, records = self.decoding.strips, int(W.shape[1])
        record = 2 * step + q // 2
        inside = record < records if records % 2 else None
        for row in (0, 1):
            octet = layout.codes.offset((2 * g + row, _LANE_K * (q % 2)), layout.codes.tile) // 8
            load_words("ldg", W[strip, record, octet], held.codes, [at, 4 * row], 4, inside)
            if layout.code_bits == 8:
                second = W[strip, record, layout.second_word(octet)[0]]
                load_words("ldg", second, held.codes, [at, 8 + 4 * row], 4, inside)
        if layout.block:
            first = W[strip, *layout.scale_word(2 * step if layout.span == 2 else record, 2 * g)]
            load_words("ldg", first, held.scales, [at, 0], layout.lane_scale_words, inside)

    @T.inline
    def alloc_lookup(self, table: Any) -> Any:
        lookup = stage_table(self.decoding, table) if self.decoding.uses_table else None
        if self.decoding.uses_table:
            T.sync_threads()
        return lookup

    @T.inline
    def multiply(self, held: Held, slot: int, step: Any, q: Any, lookup: Any, acc: Any) -> None:
        tile, decoding = self.tile, self.decoding
        a, b = T.alloc_local((4,), "uint32"), T.alloc_local((2,), "uint32")
        entries = T.alloc_local((2, 2, 2), "uint32")
        partial = T.alloc_local((tile.groups, 4), "float32")
        for strip in T.unroll(tile.strips):
            at = slot * tile.strips + strip
            if decoding.uses_table:
                for row, half in TWO_BY_TWO:
                    entries[row, half, 0:2] = table_entry(lookup, *self._scale(held, at, q, row, half))
            T.clear(partial)
            for word in (0, 1, 2, 3):
                for half in (0, 1):
                    for row, pair in TWO_BY_TWO:
                        octet = words_of(held.codes, at)[4 * row + word :: 8]
                        a[2 * pair + row] = self._weights(octet, entries, row, half, pair)
                    for group in T.unroll(tile.groups):
                        quads = [held.tokens[slot * tile.groups + group, word + i] for i in (0, 4)]
                        for pair in (0, 1):
                            b[pair] = self._tokens(quads, half, pair)
                        if self._has_factors:
                            mma(torch.float16, a, b, partial, group * 4)
                        else:
                            mma(torch.float16, a, b, acc, (strip * tile.groups + group) * 4)
            if self._has_factors:
                for group in T.unroll(tile.groups):
                    for row, token in TWO_BY_TWO:
                        scale = self._factor(held, at, slot * tile.groups + group, row, token)
                        acc[strip, group, 2 * row + token] += partial[group, 2 * row + token] * scale

    @property
    def _has_factors(self) -> bool:
        return self.decoding.scales_sums or self.decoding.token_format is not None

    def _factor(self, held: Held, at: Any, group: Any, row: int, token: int) -> Any:
        """Gives what multiplies one sum of a step."""
        factors = [held.token_scales[group, token]] if self.decoding.token_format else []
        if self.decoding.scales_sums:
            scale = self.weights.group_scale(words_of(held.scales, at), row, 0)
            factors.append(float_scale(self.decoding, *scale))
        return fold(operator.mul, factors)

    def _weights(self, octet: list[Any], entries: Any, row: int, half: int, pair: int) -> Any:
        """Decodes two codes of an octet. They are adjacent, except that integers lie four apart."""
        word = octet[0]
        if len(octet) == 2:
            return codes.widen_bytes(E4M3, octet[half], pair)
        if self.decoding.uses_table:
            quad = e2m1_to_e4m3(word, half, entries[row, half, 0], entries[row, half, 1])
            return codes.widen_bytes(E4M3, quad, pair)
        decoder = PairDecoder(replace(self.decoding, operand=torch.float16))
        return decoder.integers(word, self.decoding.strips.bits[2 * half + pair])

    def _tokens(self, quads: list[Any], half: int, pair: int) -> Any:
        """Gives the two elements of a token that match the codes of `_weights`."""
        woven = permute_bytes(quads[0], quads[1], 0x5140 + 0x2222 * half)
        quad = woven if self.decoding.is_integer else quads[half]
        return codes.widen_bytes(E4M3, quad, pair)

    def _scale(self, held: Held, at: Any, q: Any, row: int, half: int) -> tuple[Any, Any]:
        """Gives the word that holds a scale, and the scale's byte in it."""
        layout = self.decoding.strips
        word, first = divmod(row * layout.row_scale_bytes, 4)
        block = q % 2 * (_LANE_K // layout.block) + half * (_LANE_K // 2) // layout.block
        return held.scales[at, word], first + block
