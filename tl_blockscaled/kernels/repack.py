# mypy: disable-error-code="valid-type"
"""Repacks a `QuantizedTensor` into strips for 16-bit MMAs, in one pass. MX scales are not folded."""

import operator
from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from ..formats import Format
from ..layouts.strips import RECORD_K
from ..macros import instructions
from ..macros.bits import WARP_LANES, WORD_BITS, fold, variable
from ..macros.codes import join_fields, read_field
from ..macros.decode import move_bits
from ..macros.passes import OWN_SYNCHRONISATION
from ..tiling.decoding import Decoding
from .gemm.small_m.step import words_of
from .gemm.small_m.weights import RowMajorWeights, StripWeights, groups_in_step

_WARPS = 8


def repack_kernel(format: Format, n: int, k: int) -> Any:
    """A warp writes one record, and each lane 16 elements of two rows, which are four octets."""
    decoding, bits = Decoding(format), format.element.bits
    layout = decoding.strips
    source, target = RowMajorWeights(format, n, k), StripWeights(layout, n, k)
    strips, records, _ = layout.shape(n, k)

    def octet_words(codes: Sequence[Any], octet: int) -> list[Any]:
        """Builds one of a lane's octets from the words that `source` loads."""
        parts: tuple[list[Any], list[Any]] = [], []
        for register, places in enumerate(layout.bits[:4]):
            row, element = layout.codes.index(8 * octet + register, layout.codes.tile)
            # The register's other code is the next one.
            both = read_field(codes[row * bits // 2 :], element * bits, 2 * bits)
            if bits == 8:
                parts[register // 2].append(both << 16 if register % 2 else both & 0xFFFF)
                continue
            pair = variable(instructions.permute_bytes(both, both >> bits, 0x0400))
            for word, found in enumerate(parts):
                moves = [(bit, at % WORD_BITS) for bit, at in enumerate(places) if at // WORD_BITS == word]
                if moves:
                    sources, targets = zip(*moves, strict=True)
                    found.append(move_bits(pair, sources, targets))
        return [fold(operator.or_, found) for found in parts if found]

    def scale_words(scales: Sequence[Any], record: Any) -> list[Any]:
        """Gives the two rows' scales. Their padding becomes zero in the strips, whatever it held."""
        if decoding.has_float_scales:
            groups = range(groups_in_step(format))
            found = [source.group_scale(scales, row, group)[0] for row in (0, 1) for group in groups]
            return join_fields(found, format.scale.bits)
        low, high, first, _ = source.scales(scales, record, 0)
        blocks = T.min(format.blocks(k) - source.first_block(record), format.blocks(RECORD_K))
        mask = T.uint32(0xFFFFFFFF) >> T.uint32(32 - 8 * blocks)
        found = [word >> T.uint32(8 * first) & mask for word in (low, high)]
        return join_fields(found, 8 * layout.row_scale_bytes)

    @T.prim_func
    def repack(
        W: source.codes_param(),
        SFW: source.scales_param(),
        Strips: target.codes_param(),
    ) -> None:
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        with T.Kernel(T.ceildiv(strips * records, _WARPS), threads=WARP_LANES * _WARPS) as block:
            T.import_source(instructions.SOURCE)
            codes = T.alloc_local((1, source.code_words), "uint32")
            scales, words = T.alloc_local((1, source.scale_words), "uint32"), T.alloc_local((2, 4), "uint32")
            thread = T.get_thread_binding()
            index, g, q = block * _WARPS + thread // WARP_LANES, thread % WARP_LANES // 4, thread % 4
            strip, record = index // records, index % records
            if strip < strips:
                source.load(W, SFW, strip, record, g, q, codes, scales, 0)
                for octet in (0, 1, 2, 3):
                    for i, word in tuple(enumerate(octet_words(words_of(codes, 0), octet))):
                        words[i, octet] = word
                    if bits == 6:
                        words[1, octet] |= T.shfl_xor(words[1, octet], 1) << 8
                T.stg128(Strips[strip, record, target.first_octet(g, q)], words[0, 0:4])
                if bits == 8 or (bits == 6 and q % 2 == 0):
                    T.stg128(Strips[strip, record, layout.second_word(32 * q)[0] + 4 * g], words[1, 0:4])
                if layout.block > 0 and q == 0 and record % layout.span == 0:
                    home, first = layout.scale_word(record, 2 * g)
                    for i, scale_word in tuple(enumerate(scale_words(words_of(scales, 0), record))):
                        Strips[strip, home, first + i] = scale_word

    return repack
