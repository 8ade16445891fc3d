"""A `QuantizedTensor`'s storage to strips, in one pass."""

import operator
from functools import reduce
from typing import Any

import tilelang.language as T

from ...formats import NVFP4
from ...layouts.strips import (
    NIBBLE_BITS,
    RECORD_CODE_WORDS,
    RECORD_WORDS,
    STRIP_BITS,
    STRIP_CODES,
    STRIP_SCALES,
)
from ...macros import instructions
from ...macros.decode import mark_nan_scales, move_bits
from ..decoding import OWN_SYNCHRONISATION
from ..small_m.weights import RowMajorWeights

_WARPS = 8


def repack_kernel(n: int, k: int) -> Any:
    """(codes, scales, strips). A warp writes one record, and each lane one block of two rows."""
    source = RowMajorWeights(n, k)
    strips, records = STRIP_CODES.tiles((n, k))

    def strip_word(codes: Any, word: int) -> Any:
        """Word `word` of a lane's four, from the four words that `source` loads."""
        registers = []
        for register, bits in enumerate(STRIP_BITS):
            row, element = STRIP_CODES.index(8 * word + register, STRIP_CODES.tile)
            held = codes[0, 2 * row + element // 8]
            # The next element, which fills the upper half, shares this one's byte.
            pair = instructions.permute_bytes(held, held >> 4, 0x0400 + 0x0101 * (element % 8 // 2))
            registers.append(move_bits(pair, NIBBLE_BITS[0], bits))
        return reduce(operator.or_, registers)

    @T.prim_func
    def repack(
        W: source.codes_param(),  # type: ignore[valid-type]
        SFW: source.scales_param(),  # type: ignore[valid-type]
        Strips: T.Tensor((strips, records, RECORD_WORDS), "uint32"),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        with T.Kernel(T.ceildiv(strips * records, _WARPS), threads=32 * _WARPS) as block:
            T.import_source(instructions.SOURCE)
            codes, scales = T.alloc_local((1, 4), "uint32"), T.alloc_local((1, 2), "uint32")
            words = T.alloc_local((4,), "uint32")
            thread = T.get_thread_binding()
            index, g, q = block * _WARPS + thread // 32, thread % 32 // 4, thread % 4
            strip, record = index // records, index % records
            if strip < strips:
                source.load(W, SFW, strip, record, g, q, codes, scales, 0)
                for word in (0, 1, 2, 3):
                    words[word] = strip_word(codes, word)
                code_word = STRIP_CODES.offset((2 * g, NVFP4.block_size * q), STRIP_CODES.tile) // 8
                T.stg128(Strips[strip, record, code_word], words[0:4])
                if q == 0:
                    # Whatever the scales' padding holds, the strips' is zero.
                    blocks = T.min(NVFP4.blocks(k) - 4 * record, 4)
                    for half in (0, 1):
                        word = (
                            RECORD_CODE_WORDS + STRIP_SCALES.offset((2 * g + half, 0), STRIP_SCALES.tile) // 4
                        )
                        Strips[strip, record, word] = mark_nan_scales(
                            scales[0, half] & T.uint32(0xFFFFFFFF) >> T.uint32(32 - 8 * blocks)
                        )

    return repack
