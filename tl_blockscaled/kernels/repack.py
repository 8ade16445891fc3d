"""Repacks an e2m1 `QuantizedTensor` into strips for 16-bit MMAs, in one pass. MX scales are not folded."""

import operator
from functools import reduce
from typing import Any

import tilelang.language as T

from ..formats import Format
from ..layouts.strips import NIBBLES, RECORD_K
from ..macros import instructions
from ..macros.decode import move_bits
from ..macros.roles import OWN_SYNCHRONISATION
from ..tiling.decoding import Decoding
from .gemm.small_m.weights import RowMajorWeights, StripWeights

_WARPS = 8


def repack_kernel(format: Format, n: int, k: int) -> Any:
    """A warp writes one record, and each lane 16 elements of two rows."""
    layout = Decoding(format).strips
    source, target = RowMajorWeights(format, n, k), StripWeights(layout, n, k)
    strips, records, _ = layout.shape(n, k)

    def strip_word(codes: Any, word: int) -> Any:
        """Builds word number `word` of a lane's four, from the four words that `source` loads."""
        registers = []
        for register, bits in enumerate(layout.bits[:4]):
            row, element = layout.codes.index(8 * word + register, layout.codes.tile)
            held = codes[0, 2 * row + element // 8]
            # The next element, which fills the upper half, shares this one's byte.
            pair = instructions.permute_bytes(held, held >> 4, 0x0400 + 0x0101 * (element % 8 // 2))
            registers.append(move_bits(pair, NIBBLES[0], bits))
        return reduce(operator.or_, registers)

    def scale_words(scales: Any, record: Any) -> list[Any]:
        """Gives the two rows' scales. Their padding becomes zero in the strips, whatever it held."""
        low, high, first, _ = source.scales(scales[0, 0], scales[0, 1], record, 0)
        blocks = T.min(format.blocks(k) - source.first_block(record), format.blocks(RECORD_K))
        mask = T.uint32(0xFFFFFFFF) >> T.uint32(32 - 8 * blocks)
        low, high = (word >> T.uint32(8 * first) & mask for word in (low, high))
        return [low, high] if layout.lane_scale_words == 2 else [low | high << 16]

    @T.prim_func
    def repack(
        W: source.codes_param(),  # type: ignore[valid-type]
        SFW: source.scales_param(),  # type: ignore[valid-type]
        Strips: target.codes_param(),  # type: ignore[valid-type]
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
                T.stg128(Strips[strip, record, target.code_word(g, q)], words[0:4])
                if q == 0:
                    for i, scale_word in tuple(enumerate(scale_words(scales, record))):
                        Strips[strip, record, layout.scale_word(record, 2 * g)[1] + i] = scale_word

    return repack
