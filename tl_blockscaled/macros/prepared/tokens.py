"""Stages the tokens of a product on prepared weights, and decodes those that have block scales."""

import math
from collections.abc import Sequence
from typing import Any

import tilelang.language as T
import torch

from ...atoms.decoding import STAGED_PIECE
from ...atoms.operand import REGISTER_BYTES
from ...formats import E2M1, NVFP4
from ...layouts import Index
from ...tiling.decoding import Decoding
from ...tiling.prepared import PAIR_TABLE_BYTES, PreparedTile
from ...toolchain.targets import VECTOR_BYTES
from .. import codes as codecs
from .. import instructions
from ..bits import WARP_LANES, elements_of, load_words, variable
from ..buffers import alloc_words, named
from ..decode import PairDecoder, mark_nan_scales
from ..operand import Operand
from ..pieces import operand_words
from ..source import importing
from ..swizzled import SwizzledOperand, alloc_swizzled
from ..team import Team

_VECTOR_WORDS = VECTOR_BYTES // REGISTER_BYTES
_BOTH_ONE = 0x3F803F80


def tokens_unit(tile: PreparedTile) -> float:
    """Gives the factor that is left out of decoded tokens. With MX scales, sums have no range to spare."""
    return Decoding(NVFP4).unit if tile.a.format == tile.b.format == NVFP4 else 1.0


class SharedTokens(SwizzledOperand):
    """Holds a stage's tokens. Converter warps decode any that have block scales into `decoded`."""

    decoded_at: Index = None
    """The pipeline sets this to the tile of `decoded` that goes with the stage in use."""

    def __init__(self, operand: Operand, stages: tuple[int, ...]) -> None:
        super().__init__(operand, stages)
        assert isinstance(operand.whole_tile, PreparedTile)
        self._tile = operand.whole_tile
        if self._tile.decodes_a:
            shape = self._tile.decoded_tiles, *operand.tile.stored_shape
            self.decoded = alloc_swizzled(f"{operand.name}_decoded", shape, "bfloat16")

    def start_converting(self, team: Team) -> None:
        """Fills the table, if there is one. The converters call it once."""
        self._team, self._decoder = team, PairDecoder(Decoding(self.operand.tile.atom.format))
        if not self._tile.looks_up_tokens:
            return
        self._table = named("pairs_shared", T.alloc_shared((PAIR_TABLE_BYTES,), "uint8"))
        with (
            importing(instructions.SOURCE),
            T.serial(PAIR_TABLE_BYTES // VECTOR_BYTES // team.threads) as lap,
        ):
            vector = lap * team.threads + team.thread
            byte = T.cast(vector * _VECTOR_WORDS // WARP_LANES, "uint32")
            pair = variable(self._decoder.weights(byte * 0x1001, range(4), T.uint32(_BOTH_ONE)))
            T.evaluate(
                instructions.store_shared_words(self._table[VECTOR_BYTES * vector], *[pair] * _VECTOR_WORDS)
            )
        team.sync()

    def convert(self) -> None:
        """Neighbouring threads take neighbouring rows, which the swizzle puts in different banks."""
        tile, team = self.operand.tile, self._team
        # Spare threads repeat the first pieces.
        indices = [(first + team.thread) % tile.pieces for first in range(0, tile.pieces, team.threads)]
        places = [(index % tile.rows, index // tile.rows * STAGED_PIECE) for index in indices]
        with importing(codecs.SOURCE, instructions.SOURCE):
            # No load would move above a store, and a warp that is alone in its role has nothing else to do.
            pieces = [(self._read_piece(*place), variable(self.scale_word(*place))) for place in places]
            for (row, k), (words, scales) in zip(places, pieces, strict=True):
                pairs = self._decode(words, scales, k)
                for n in range(0, len(pairs), _VECTOR_WORDS):
                    place = self.decoded[self.decoded_at, row, k + 2 * n]
                    T.evaluate(instructions.store_shared_words(place, *pairs[n : n + _VECTOR_WORDS]))

    def _read_piece(self, row: Index, k: Index) -> list[Any]:
        count = self.operand.tile.piece_words
        words, width = alloc_words("codes_local", count), math.gcd(count, _VECTOR_WORDS)
        for n in range(0, count, width):
            first = self.codes[*self.stage, row, (k // STAGED_PIECE * count + n) * REGISTER_BYTES]
            load_words("lds", first, words, [n], width)
        return elements_of(words)

    def _decode(self, words: list[Any], scales: Any, k: Index) -> Sequence[Any]:
        side, decoder = self.operand.tile.atom, self._decoder
        byte, blocks = k // side.format.block_size % REGISTER_BYTES, side.format.blocks(STAGED_PIECE)
        if side.format.element != E2M1:
            scale = scales >> T.cast(8 * byte, "uint32") & 0xFF
            return operand_words(side, self.operand.arch, words, [scale])
        scales = variable(mark_nan_scales(scales)) if side.format == NVFP4 else scales
        factors = variable(decoder.scales(scales, scales, byte, byte + blocks - 1, same_row=True))
        scaled = self._look_up if self._tile.looks_up_tokens else self._shift_out
        pairs = [
            pair
            for n, word in enumerate(words)
            for pair in scaled(word, instructions.spread_half(factors, n * blocks // len(words)))
        ]
        return [decoder.times(pair, decoder.decoding.unit / tokens_unit(self._tile)) for pair in pairs]

    def _look_up(self, word: Any, factor: Any) -> list[Any]:
        entry, own = WARP_LANES * REGISTER_BYTES, self._team.thread % WARP_LANES * REGISTER_BYTES
        offsets = (instructions.byte_times(word, byte, entry, own) for byte in range(REGISTER_BYTES))
        found = [variable(instructions.load_word(self._table, offset)) for offset in offsets]
        return [instructions.multiply_pairs(pair, factor, torch.bfloat16) for pair in found]

    def _shift_out(self, word: Any, factor: Any) -> list[Any]:
        lower, upper = (variable(each & T.uint32(0x0F0F0F0F)) for each in (word, word >> 4))
        # The selector 8 spreads the first byte's top bit, which is zero.
        codes = (instructions.permute_bytes(lower, upper, 0x8480 + 0x0101 * n) for n in range(REGISTER_BYTES))
        return [self._decoder.weights(pair, range(4), factor, is_alone=True) for pair in codes]
