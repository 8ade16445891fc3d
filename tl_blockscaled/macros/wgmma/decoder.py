"""A warp decodes 16 rows of a staged tile, exactly, into the registers of a bfloat16 operand."""

from typing import Any

import tilelang.language as T
import torch

from ...atoms.operand import REGISTER_BYTES
from ...atoms.wgmma import UNSWAPPED
from ...formats import E2M1, NVFP4
from ...layouts import Index
from ...tiling.decoding import Decoding
from ...tiling.warpgroups import BATCH_K
from .. import assembly
from ..bits import as_bits, variable
from ..buffers import alloc_words
from ..codes import decode_scale, decode_words
from ..decode import PairDecoder, mark_nan_scales
from ..instructions import permute_bytes, spread_half
from ..operand import StagedCodes
from ..stores import read_codes
from ..swizzled import SwizzledOperand

OPERAND = UNSWAPPED.a
BATCH_STEPS = BATCH_K // OPERAND.k
BATCH_REGISTERS = BATCH_STEPS * OPERAND.registers

_WORD_CODES = 8


def matrix_position(lane: Index) -> tuple[Index, ...]:
    """Gives the row and k whose address a lane hands to the ldmatrix or stmatrix of one atom."""
    reader, register = OPERAND.matrix_reader(lane)
    return OPERAND.position(reader, register * OPERAND.elements_per_register)


class RowDecoder:
    """Decodes the 16 rows from `first_row` on, as element x block scale x `gain`.

    If both operands have 4-bit codes, they are `interleaved`: a lane takes a whole word of a row, and pairs
    the codes that lie 16 bits apart. That reorders K within a batch, alike on both sides.
    """

    def __init__(self, shared: SwizzledOperand, first_row: Index, interleaved: bool, gain: float) -> None:
        self._shared, self._first_row, self._interleaved, self._gain = shared, first_row, interleaved, gain
        self._codes = StagedCodes(shared)
        self._format = shared.operand.tile.atom.format
        self._pairs = PairDecoder(Decoding(self._format, torch.bfloat16))
        self._lane = T.get_thread_binding() % OPERAND.codes.lanes
        self._scale_words: list[Any] = []

    def decode(self, k: int, into: Any, first: int) -> None:
        """Fills the uint32 local `into` from item `first` on with a batch. Batches come in order of `k`."""
        if k % (REGISTER_BYTES * self._format.block_size) == 0:
            self._read_scales(k)
        if self._format.element != E2M1:
            pairs = self._through_float32(k)
        else:
            pairs = self._from_words(k) if self._interleaved else self._from_bytes(k)
        for register, pair in enumerate(pairs):
            T.buffer_store(into, pair, [first + register])

    def _place(self, k: int, register: Index) -> tuple[Index, Index]:
        """Gives the row and the k of a register of the batch at `k`. The lane's two rows alternate."""
        item = register % OPERAND.registers * OPERAND.elements_per_register
        row, along = OPERAND.position(self._lane, item)
        return self._first_row + row, k + register // OPERAND.registers * OPERAND.k + along

    def _read_pairs(self, k: int) -> list[Any]:
        """Gives the two codes of each register of a batch."""
        pairs = alloc_words("pairs_local", BATCH_REGISTERS)
        # TileLang joins the places of all swizzled reads that it sees. Written out, they take it minutes.
        with T.unroll(BATCH_REGISTERS) as register:
            codes = read_codes(self._format.element, self._codes, *self._place(k, register), count=2)
            T.buffer_store(pairs, codes, [register])
        return [pairs[n] for n in range(BATCH_REGISTERS)]

    def _read_scales(self, k: int) -> None:
        words = (self._shared.scale_word(self._place(k, register)[0], k) for register in range(2))
        marks_nan = self._format == NVFP4
        self._scale_words = [variable(mark_nan_scales(variable(w)) if marks_nan else w) for w in words]

    def _scale_byte(self, k: Index) -> Index:
        return k // self._format.block_size % REGISTER_BYTES

    def _scale_pair(self, k: Index) -> Any:
        """Gives the scales of the lane's two rows at `k`, as a pair."""
        byte, (low, high) = self._scale_byte(k), self._scale_words
        return variable(self._pairs.scales(low, high, byte, byte + REGISTER_BYTES))

    def _scaled(self, word: Any, lowest_bit: int, scales: Any, half: int) -> Any:
        pair = self._pairs.weights(word, range(lowest_bit, lowest_bit + 4), spread_half(scales, half))
        return self._pairs.times(pair, self._gain * self._pairs.decoding.unit)

    def _from_words(self, k: int) -> list[Any]:
        words = alloc_words("codes_local", 2)
        row = self._first_row + matrix_position(self._lane)[0]
        assembly.emit_ldmatrix(self._codes[row, k // 2], words[0], 2)
        scales = self._scale_pair(k + self._lane % (BATCH_K // _WORD_CODES) * _WORD_CODES)
        return [self._scaled(words[half], bit, scales, half) for bit in range(0, 16, 4) for half in (0, 1)]

    def _from_bytes(self, k: int) -> list[Any]:
        block = self._format.block_size
        scales = [self._scale_pair(start) for start in range(k, k + BATCH_K, block)]
        pairs = []
        for register, codes in enumerate(self._read_pairs(k)):
            # The product has the byte's upper code at the bottom of its upper half.
            spread = codes * T.uint32(0x1001)
            scale = scales[register // OPERAND.registers * OPERAND.k // block]
            pairs.append(self._scaled(spread, 0, scale, register % 2))
        return pairs

    def _through_float32(self, k: int) -> list[Any]:
        shift = 8 * self._scale_byte(k)
        scales = [variable(decode_scale(self._format.scale, w >> shift & 0xFF)) for w in self._scale_words]
        pairs = []
        for register, codes in enumerate(self._read_pairs(k)):
            elements = decode_words(self._format.element, [codes], 2)
            low, high = (as_bits(element * scales[register % 2]) for element in elements)
            pairs.append(permute_bytes(low, high, 0x7632))
        return pairs
