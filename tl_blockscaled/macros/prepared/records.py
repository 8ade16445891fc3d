"""Turns a record in shared memory into wgmma's register operand.

A lane reads four octets of codes and the scales of its two rows. Register r of an instruction is row r % 2.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ...layouts.strips import RECORD_K, RECORD_OCTETS
from ...tiling.decoding import Decoding
from ..assembly import emit_ldmatrix
from ..bits import WARP_LANES, load_words
from ..decode import PairDecoder, float_scale
from ..instructions import spread_half
from ..lookup import e2m1_to_e4m3, int4_to_e4m3
from .table import table_entry


@dataclass(frozen=True)
class RecordReader:
    decoding: Decoding

    def alloc(self) -> tuple[Any, Any]:
        """Allocates registers for one record's codes and scales."""
        strips = self.decoding.strips
        counts = strips.code_words // WARP_LANES, max(strips.lane_scale_words, 1)
        return T.alloc_local((counts[0],), "uint32"), T.alloc_local((counts[1],), "uint32")

    def read_codes(self, weights: Any, stage: Any, strip: Any, record: int, held: Any) -> None:
        bits, lane = self.decoding.strips.code_bits, T.get_thread_binding() % WARP_LANES
        for first in range(0, bits, 4):
            count = min(bits - first, 4)
            word = first * WARP_LANES + 4 * (lane if count == 4 else lane % (8 * count))
            emit_ldmatrix(weights[stage, strip, record, word], held[0][first], count)

    def read_scales(self, weights: Any, stage: Any, strip: Any, record: int, held: Any) -> None:
        if (strips := self.decoding.strips).block:
            home, word = strips.scale_word(record, T.get_thread_binding() % WARP_LANES // 4 * 2)
            load_words("lds", weights[stage, strip, home, word], held[1], [0], strips.lane_scale_words)

    def read_operand(self, weights: Any, stage: Any, strip: Any, record: int, k: int, into: Any) -> None:
        """Reads e4m3 weights as the operand of the instruction that starts at element `k` of the record."""
        lane = T.get_thread_binding() % WARP_LANES
        octet = k * RECORD_OCTETS // RECORD_K + lane % 16 * 4
        emit_ldmatrix(weights[stage, strip, record, lane // 16 * RECORD_OCTETS + octet], into, 4)

    @T.inline
    def decode(self, held: Any, k: int, table: Any, a: Any, slot: int) -> None:
        """Decodes into `a[slot]` the operand of the instruction that starts at element `k` of the record."""
        for register in (0, 1, 2, 3):
            if self.decoding.uses_table:
                entry = T.alloc_local((2,), "uint32")
                word, byte = self._scale(held, register % 2, k + 16 * (register // 2))
                entry[0:2] = table_entry(table, word, byte)
                a[slot, register] = e2m1_to_e4m3(
                    self._octet(held, k, register)[0], register // 2, entry[0], entry[1]
                )
            else:
                a[slot, register] = self._register(held, k, table, register)

    def group_scale(self, held: Any, row: int, k: int) -> Any:
        """Gives a group's float scale as a float32."""
        return float_scale(self.decoding, *self._scale(held, row, k))

    def _register(self, held: Any, k: int, table: Any, register: int) -> Any:
        decoding, words = self.decoding, self._octet(held, k, register)
        if decoding.is_fp8:
            return int4_to_e4m3(words[0], table)[register // 2]
        decoder, factor = PairDecoder(decoding), None
        if decoding.format.has_zero_points:
            factor = decoder.zero_points(self._scale(held, register % 2, k)[0])
        elif not decoding.has_float_scales:
            # Neighbouring blocks ask for the same pair of factors, which the compiler then makes once.
            word, byte = self._scale(held, register % 2, k)
            factor = spread_half(decoder.scales(word, word, byte & 2, byte | 1, same_row=True), byte % 2)
        return decoder.elements(words, decoding.strips.bits[register], factor)

    def _octet(self, held: Any, k: int, register: int) -> list[Any]:
        """Gives the words of the octet that holds that register's codes."""
        strips = self.decoding.strips
        number = 4 * k // RECORD_K + (register % 2 if self.decoding.is_fp8 else 0)
        if strips.code_bits == 4:
            return [held[0][number]]
        word, shift = strips.second_word(number * WARP_LANES)
        return [held[0][number], held[0][word // WARP_LANES] >> shift]

    def _scale(self, held: Any, row: int, k: int) -> tuple[Any, int]:
        """Gives the word that holds a scale, and the scale's first byte in it."""
        word, byte = self.decoding.strips.scale_byte(row, k)
        return held[1][word], byte
