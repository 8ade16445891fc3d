"""Turns a record in shared memory into wgmma's register operand.

A lane reads four words of codes and the scales of its two rows. Register r of an instruction is row r % 2.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ...layouts.strips import RECORD_K
from ...tiling.decoding import Decoding
from ..decode import PairDecoder
from ..instructions import spread_half
from ..lookup import e2m1_to_e4m3, int4_to_e4m3
from .decoding import float_scale, table_entry


@dataclass(frozen=True)
class RecordReader:
    decoding: Decoding

    def alloc(self) -> tuple[Any, Any]:
        """Allocates registers for one record's codes and scales."""
        return T.alloc_local((4,), "uint32"), T.alloc_local((2,), "uint32")

    @T.inline
    def read(self, weights: Any, stage: Any, strip: Any, record: int, lane: Any, held: Any) -> None:
        (codes, scales), strips = held, self.decoding.strips
        T.ptx_ldmatrix(
            T.bool(False),
            4,
            T.access_ptr(weights[stage, strip, record, 4 * lane], "r", extent=4),
            T.access_ptr(codes[0], "w", extent=4),
        )
        if strips.block:
            home, word = strips.scale_word(record, 2 * (lane // 4))
            if strips.lane_scale_words == 2:
                scales[0:2] = T.lds64(weights[stage, strip, home, word])
            else:
                scales[0] = weights[stage, strip, home, word]

    @T.inline
    def decode(self, held: Any, k: int, table: Any, a: Any, slot: int) -> None:
        """Decodes into `a[slot]` the operand of the instruction that starts at element `k` of the record."""
        for register in (0, 1, 2, 3):
            if self.decoding.uses_table:
                entry = T.alloc_local((2,), "uint32")
                word, byte = self._scale(held, register % 2, k + 16 * (register // 2))
                entry[0:2] = table_entry(table, word, byte)
                a[slot, register] = e2m1_to_e4m3(
                    self._codes(held, k, register), register // 2, entry[0], entry[1]
                )
            else:
                a[slot, register] = self._register(held, k, table, register)

    def group_scale(self, held: Any, row: int, k: int) -> Any:
        """Gives the float32 scale of an int4 group."""
        return float_scale(self.decoding, *self._scale(held, row, k))

    def _register(self, held: Any, k: int, table: Any, register: int) -> Any:
        codes = self._codes(held, k, register)
        if self.decoding.is_fp8:
            return int4_to_e4m3(codes, table)[register // 2]
        decoder, bits = PairDecoder(self.decoding), self.decoding.strips.bits[register]
        if self.decoding.is_integer:
            return decoder.integers(codes, bits)
        # Neighbouring blocks ask for the same pair of factors, which the compiler then makes once.
        word, byte = self._scale(held, register % 2, k)
        factors = decoder.scales(word, word, byte & 2, byte | 1, same_row=True)
        return decoder.weights(codes, bits, spread_half(factors, byte % 2))

    def _codes(self, held: Any, k: int, register: int) -> Any:
        return held[0][4 * k // RECORD_K + (register % 2 if self.decoding.is_fp8 else 0)]

    def _scale(self, held: Any, row: int, k: int) -> tuple[Any, int]:
        """Gives the word that holds a scale, and the scale's first byte in it."""
        strips = self.decoding.strips
        word, byte = divmod(row * strips.row_scale_bytes + k // strips.block * strips.scale_size, 4)
        return held[1][word], byte
