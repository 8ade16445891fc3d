"""Takes a piece, or 32 adjacent elements of a row, from global memory to the form that an atom takes."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ..atoms import AtomOperand
from ..atoms.decoding import STAGED_PIECE, holds_product, scale_run
from ..atoms.operand import REGISTER_BITS
from ..formats import E2M1, E4M3, I4, Format
from ..formats.packing import codes_per_group
from ..formats.scales import ZERO_POINT_MASK
from ..integers import ceil_div
from ..layouts import Index, Layout
from ..layouts.layout import Order
from ..tiling import TileOperand
from ..toolchain.targets import VECTOR_BYTES, get_arch
from .bits import as_bits, bits_of, fold, load_words, read_code, variable
from .buffers import multiple_of, simplified
from .codes import decode_scale, decode_words, decode_zero_point, encode_words, repeated
from .lookup import e2m1_to_e4m3_amd, int4_to_e4m3_amd, permute_bytes_amd
from .stores import scale_code, scale_dtype


@dataclass(frozen=True)
class StoredMatrix:
    """Describes a [rows, k] matrix in global memory. `k` counts the padding of the last block too.

    "col_major" codes are those of the transpose: [k, rows], and packed along the rows.
    """

    tile: TileOperand
    rows: Index
    k: Index
    scale_layout: Layout | None
    order: Order = "row_major"

    @property
    def codes_shape(self) -> tuple[Index, Index]:
        bits = self.tile.stored_bits
        lines, length = (self.rows, self.k) if self.order == "row_major" else (self.k, self.rows)
        group = codes_per_group(bits) if self.tile.format else None
        return lines, simplified(ceil_div(length, group) * (group * bits // 8)) if group else length

    @property
    def codes_dtype(self) -> str:
        return "uint8" if self.tile.format else self.tile.atom.type.dtype

    @property
    def scales_shape(self) -> tuple[Index, Index]:
        return self.rows, simplified(self.tile.atom.format.blocks(self.k))

    def scales_type(self) -> Any:
        if not self.tile.reads_scales or self.scale_layout is None:
            return T.Tensor((1,), "uint8")
        return T.Tensor((self.scale_layout.size(self.scales_shape),), scale_dtype(self.tile.atom.format))

    @property
    def row_alignment(self) -> int:
        """Counts the bytes, up to a vector's, on whose multiples all rows start."""
        bits = math.gcd(multiple_of(self.k) * self.tile.stored_bits, 8 * VECTOR_BYTES)
        return bits // 8 if self.order == "row_major" else 0

    def place(self, piece: Index) -> tuple[Index, Index]:
        """Gives a piece's row and first k in the tile. Neighbouring threads read neighbouring bytes."""
        rows, across = self.tile.pieces_shape
        if self.order == "col_major":
            return piece % rows, piece // rows % across * STAGED_PIECE
        return piece // across % rows, piece % across * STAGED_PIECE

    def fetch(self, codes: Any, scales: Any, row: Index, k: Index, held: Any, first: Index) -> None:
        """Starts to load a piece's words, then its scales, into `held`. Past an edge it reads the edge."""
        row, words = T.cast(T.min(row, self.rows - 1), "int64"), self.tile.piece_words
        if self._has_whole_pieces:
            k = T.min(k // STAGED_PIECE, self.k // STAGED_PIECE - 1) * STAGED_PIECE
        if self._words_per_load:
            self._fetch_vectors(codes, row, k, held, first)
        else:
            self._fetch_elements(codes, row, k, held, first)
        for n in range(self.tile.piece_scales):
            format = self.tile.atom.format
            assert self.scale_layout is not None
            block = 0 if format.per_row else (k + n * scale_run(format)) // format.block_size
            block = block if self._has_whole_pieces else T.min(block, self.scales_shape[1] - 1)
            stored = scales[self.scale_layout.offset((row, block), self.scales_shape)]
            T.buffer_store(held, scale_code(format, stored), [first + words + n])

    def fetched(
        self, k: Index, held: Any, first: Index, kept: Any = None, end: Index = None
    ) -> tuple[list[Any], list[Any]]:
        """Gives the words and scale codes that `fetch` brought: zeros past K or `end`, or if not `kept`."""
        tile, words = self.tile, self.tile.piece_words

        def masked(value: Any, along: int, otherwise: Any) -> Any:
            is_whole = kept is None and multiple_of(self.k) % tile.stored_shape[1] == 0
            inside = [] if is_whole else [k + along < self.k]
            inside += [] if end is None else [k + along < end]
            inside += [] if kept is None else [kept]
            return variable(T.Select(fold(operator.and_, inside), value, otherwise)) if inside else value

        # A zero code times the scale at the edge might be NaN.
        blocks = range(0, STAGED_PIECE, STAGED_PIECE // tile.piece_scales) if tile.piece_scales else ()
        scales = [masked(held[first + words + n], along, T.uint32(0)) for n, along in enumerate(blocks)]
        zeros, last = [self._zeros] * words, end
        if tile.format and tile.format.has_zero_points:
            zeros = [
                (each & ZERO_POINT_MASK) * repeated(1, tile.stored_bits) for each in spread(scales, words)
            ]
            # `fetch` knows no zero point to fill the last word of a row with.
            if not self._words_per_load:
                last = self.k if end is None else T.min(end, self.k)
        codes = [masked(held[first + n], n * STAGED_PIECE // words, zeros[n]) for n in range(words)]
        if last is not None:
            codes = [
                _cut(word, (last - k) * tile.stored_bits - n * REGISTER_BITS, zeros[n])
                for n, word in enumerate(codes)
            ]
        return codes, scales

    @property
    def _has_whole_pieces(self) -> bool:
        """Tells whether a piece is inside K or else all past it, so that its loads can share one address."""
        return self._words_per_load > 0 and multiple_of(self.k) % STAGED_PIECE == 0

    @property
    def _words_per_load(self) -> int:
        """Counts the words of the widest load on whose boundaries all rows and pieces start, or is 0."""
        if not self.row_alignment:
            return 0
        return math.gcd(8 * self.row_alignment, STAGED_PIECE * self.tile.stored_bits) // REGISTER_BITS

    @property
    def _zeros(self) -> Any:
        format = self.tile.format
        return repeated(format.element.zero_code if format else 0, self.tile.stored_bits)

    def _fetch_vectors(self, codes: Any, row: Index, k: Index, held: Any, first: Index) -> None:
        width, item_bits = self._words_per_load, codes.dtype.bits
        items, last = width * REGISTER_BITS // item_bits, self.k * self.tile.stored_bits // item_bits
        for n in range(self.tile.piece_words // width):
            start = k // STAGED_PIECE * (self.tile.piece_words // width) + n
            column = start * items if self._has_whole_pieces else T.min(start * items, last - items)
            load_words("ldg", codes[row, column], held, [first + n * width], width)

    def _fetch_elements(self, codes: Any, row: Index, k: Index, held: Any, first: Index) -> None:
        bits = self.tile.stored_bits
        for n in range(self.tile.piece_words):
            T.buffer_store(held, T.uint32(0), [first + n])
        with T.unroll(STAGED_PIECE) as element:
            along = T.cast(T.min(k + element, self.k - 1), "int64")
            index = (row, along) if self.order == "row_major" else (along, row)
            # Within the choice below, TileLang would drop the clamp and yet load whichever way it falls.
            code = variable(read_code(codes, *index, bits))
            code = variable(T.Select(k + element < self.k, code, self._zeros & (1 << bits) - 1))
            shift, word = T.cast(element * bits % REGISTER_BITS, "uint32"), element * bits // REGISTER_BITS
            T.buffer_store(held, held[first + word] | code << shift, [first + word])
            if REGISTER_BITS % bits:
                last = first + (element * bits + bits - 1) // REGISTER_BITS
                T.buffer_store(held, held[last] | code >> 1 >> REGISTER_BITS - 1 - shift, [last])


def spread(values: Sequence[Any], count: int) -> list[Any]:
    """Gives each of `count` equal parts of a piece the value of the block that it lies in."""
    return [values[n * len(values) // count] for n in range(count)]


def operand_words(side: AtomOperand, arch: str, words: Sequence[Any], scales: Sequence[Any]) -> Sequence[Any]:
    """Converts packed codes exactly to the instruction's type, with any scales that go on elements."""
    format, type, on_amd = side.decoded, side.type, get_arch(arch).is_amd
    if format is None or format.element.name == type.name:
        return words
    if type.bits == 8 and format.element in (I4, E2M1) and on_amd:
        return [half for word in words for half in _looked_up(format, word)]
    values = decode_words(format.element, words, len(words) * REGISTER_BITS // format.element.bits)
    if format.has_zero_points:
        points = spread([variable(decode_zero_point(scale)) for scale in scales], len(values))
        values = list(map(operator.sub, values, points))
    if type.bits == 8:
        return encode_words(E4M3, values, arch)
    if holds_product(type, format):
        factors = spread([variable(decode_scale(format.scale, scale)) for scale in scales], len(values))
        values = list(map(operator.mul, values, factors))
    return [pack_pair(type.dtype, values[n], values[n + 1], on_amd) for n in range(0, len(values), 2)]


def pack_pair(dtype: str, low: Any, high: Any, on_amd: bool = True) -> Any:
    """Packs two float32 into a word. It rounds them to float16, or takes bfloat16 values as they are."""
    if dtype == "bfloat16" and not on_amd:
        return as_bits(low) >> 16 | as_bits(high) & T.uint32(0xFFFF0000)
    if dtype == "bfloat16":
        return permute_bytes_amd(as_bits(low), as_bits(high), T.uint32(0x07060302))
    halves = [bits_of(T.cast(each, dtype)) for each in (low, high)]
    return halves[0] | halves[1] << 16


def _cut(word: Any, bits: Index, zeros: Any) -> Any:
    """Keeps the low `bits` of a word of codes, which may be none or all."""
    above = ~T.uint32(0) << T.cast(T.max(bits, 0) % REGISTER_BITS, "uint32")
    dropped = T.Select(bits < REGISTER_BITS, above, T.uint32(0))
    return variable(word & ~dropped | zeros & dropped)


def _looked_up(format: Format, word: Any) -> list[Any]:
    look_up = int4_to_e4m3_amd if format.element == I4 else e2m1_to_e4m3_amd
    even, odd = variable(look_up(word)), variable(look_up(word >> 4))
    return [permute_bytes_amd(even, odd, T.uint32(order)) for order in (0x05010400, 0x07030602)]
