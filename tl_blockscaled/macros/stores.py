"""Writes and reads codes and scales where they lie in a `QuantizedTensor`'s storage."""

from typing import Any

import tilelang.language as T

from ..formats import Element, Format
from ..layouts import KMAJOR_CHUNK, Index, Layout
from ..specs.operands import dtype_name
from .bits import WORD_BITS, variable
from .codes import decode_words


@T.macro
def store_words(words: Any, Codes: Any, row: Index, piece: Index, skip: Index = 0) -> None:
    """Stores one to four `words` as piece number `piece + skip` of a row of `Codes`. `skip` must be even."""
    count = int(words.shape[0])
    line, start = T.cast(row, "int64"), T.cast(piece, "int64") * (4 * count) + skip * 4 * count
    if count == 3:
        # Twelve bytes start on a multiple of eight in even pieces, and end on one in odd pieces.
        pair, odd = T.alloc_local((2,), "uint32"), piece % 2
        # Given a choice between items of an array, clang would index it, and keep it in scratch memory.
        first, middle, last = variable(words[0]), variable(words[1]), variable(words[2])
        pair[0] = T.Select(odd == 1, middle, first)
        pair[1] = T.Select(odd == 1, last, middle)
        T.stg64(Codes[line, start + 4 * odd], pair[T.Ramp(0, 1, 2)])
        T.stg32(Codes[line, start + 8 - 8 * odd], T.Select(odd == 1, first, last))
    elif count == 1:
        T.stg32(Codes[line, start], words[0])
    else:
        getattr(T, f"stg{count * WORD_BITS}")(Codes[line, start], words[T.Ramp(0, 1, count)])


def read_element(kind: Element, codes: Any, row: Index, k: Index) -> Any:
    """Reads an element of a matrix of packed bytes, as float32."""
    return decode_words(kind, [read_codes(kind, codes, row, k, count=1)], 1)[0]


def read_codes(kind: Element, codes: Any, row: Index, k: Index, count: int) -> Any:
    """Gives a word whose lowest bits are one code or a pair, from a multiple of `count` on."""
    first, bits = k * kind.bits // 8, count * kind.bits
    window = T.cast(codes[row, first], "uint32")
    if 8 % bits:
        window |= T.cast(codes[row, (k * kind.bits + bits - 1) // 8], "uint32") << 8
    return window >> T.cast(k * kind.bits % 8, "uint32")


def cells(top: Index, bottom: Index, left: Index, right: Index, thread: Index, threads: Index) -> Any:
    """Loops over this thread's share of a rectangle. It yields once, inside the kernel's loop."""
    width = right - left
    if not isinstance(width, int) or width:
        with T.serial(T.truncdiv(T.int64(bottom - top) * width - thread + threads - 1, threads)) as turn:
            index = turn * threads + thread
            # TileLang may prove a dynamic width to be zero, and would then divide by it.
            across = width if isinstance(width, int) else T.max(width, 1)
            yield top + index // across, left + index % across


@T.macro
def zero_scales(scales: Any, shape: tuple[Index, Index], *share: Index) -> None:
    """Zeroes the `cells(*share)` of scales in K-major chunks."""
    for cell in cells(*share):
        scales[scale_offset(KMAJOR_CHUNK, cell, shape)] = 0


def scale_offset(layout: Layout, index: tuple[Index, Index], shape: tuple[Index, Index]) -> Index:
    offset = layout.offset(index, shape)
    # With a dynamic K, TileLang would spend many seconds on failing to prove it within bounds.
    return offset if isinstance(shape[1], int) else variable(offset)


def stored_scale(format: Format, code: Any) -> Any:
    """Gives the element of `QuantizedTensor.scales` that has the bits `code`."""
    return T.reinterpret(T.cast(code, f"uint{8 * format.scale.dtype.itemsize}"), scale_dtype(format))


def scale_code(format: Format, stored: Any) -> Any:
    """Gives the bits of an element of `QuantizedTensor.scales`, and so undoes `stored_scale`."""
    return T.cast(T.reinterpret(stored, f"uint{8 * format.scale.dtype.itemsize}"), "uint32")


def scale_dtype(format: Format) -> str:
    return dtype_name(format.scale.dtype)
