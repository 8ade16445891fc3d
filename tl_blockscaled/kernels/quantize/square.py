"""Holds a square of a matrix in shared memory, whose pieces a thread reads along rows or down columns."""

import operator
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ...macros.bits import WORD_BITS, bits_of, elements_of, fold, fold_lanes, variable
from ...macros.codes import widen
from ...macros.jobs import in_bands
from ...tiling.walk import PIECE, TILE_ROWS
from .pieces import VECTOR_WORDS
from .walk import wide

SIDE = TILE_ROWS
PIECES = SIDE // PIECE
"""Adjacent threads take this many pieces, which make up one line of the square: a row, or a column."""

_BAND = 16
"""Blocks go down this many squares at a time, so those in flight make long runs in the transpose too."""
_BANK_VECTORS = 8
"""This many vectors cover the banks once."""


@dataclass(frozen=True)
class Square:
    dtype: str
    aligned: bool
    """Every row starts on a vector and is whole vectors."""
    rows: Any
    k: Any

    @staticmethod
    def of(dtype: str, aligned: bool) -> "Square":
        return Square(dtype, aligned, T.dynamic("rows"), T.dynamic("k"))

    @property
    def type(self) -> Any:
        return T.StridedTensor((self.rows, self.k), (T.dynamic("stride", "int64"), 1), self.dtype)

    @property
    def grid(self) -> Any:
        return T.ceildiv(self.rows, SIDE) * T.ceildiv(self.k, SIDE)

    @property
    def per_word(self) -> int:
        return WORD_BITS // T.dtype(self.dtype).bits

    @property
    def per_vector(self) -> int:
        return VECTOR_WORDS * self.per_word

    @property
    def vectors(self) -> int:
        """Counts those of a row."""
        return SIDE // self.per_vector

    @property
    def threads(self) -> int:
        """Each loads the same vector of `PIECE` rows."""
        return PIECES * self.vectors

    @property
    def rows_each(self) -> int:
        """A thread takes its piece of this many adjacent rows."""
        return SIDE * PIECES // self.threads

    @property
    def words_each(self) -> int:
        """A thread takes its piece of this many words' columns. They are a vector apart."""
        return self.rows_each // self.per_word

    def first_row(self) -> Any:
        return T.get_thread_binding() // PIECES * self.rows_each

    def first_word(self) -> Any:
        line = T.get_thread_binding() // PIECES
        return line // VECTOR_WORDS * VECTOR_WORDS * self.words_each + line % VECTOR_WORDS

    def alloc(self) -> Any:
        return T.alloc_shared((SIDE, self.vectors, VECTOR_WORDS), "uint32")

    def corner(self, block: Any) -> tuple[Any, Any]:
        counts = block, T.ceildiv(self.rows, SIDE), T.ceildiv(self.k, SIDE)
        down, across = in_bands(*(T.cast(each, "uint32") for each in counts), _BAND)
        return variable(down * SIDE), variable(across * SIDE)

    def widen(self, words: list[Any], values: Any) -> None:
        for i, value in enumerate(value for word in words for value in widen(self.dtype, word)):
            T.buffer_store(values, value, [i])

    def read_row(self, shared: Any, turn: Any, values: Any) -> None:
        count, piece, first = PIECE // self.per_vector, T.get_thread_binding() % PIECES, self.first_row()
        held = T.alloc_local((count * VECTOR_WORDS,), "uint32")
        for n in range(count):
            place = _swizzled(first // PIECE, piece * count + n)
            vector = shared[first + turn, place, T.Ramp(0, 1, VECTOR_WORDS)]
            T.buffer_store(held, vector, [T.Ramp(n * VECTOR_WORDS, 1, VECTOR_WORDS)])
        self.widen(elements_of(held), values)

    def read_columns(self, shared: Any, turn: Any) -> list[Any]:
        """Gives the same word of a piece's rows. It holds `per_word` columns."""
        piece, first = T.get_thread_binding() % PIECES, self.first_word()
        vector = _swizzled(piece, first // VECTOR_WORDS + turn)
        return [variable(shared[piece * PIECE + i, vector, first % VECTOR_WORDS]) for i in range(PIECE)]

    def widen_column(self, words: list[Any], which: int, values: Any) -> None:
        for i, word in enumerate(words):
            T.buffer_store(values, widen(self.dtype, word)[which], [i])


def _swizzled(band: Any, vector: Any) -> Any:
    """The pieces of one row fall into different banks, and so do those of one column."""
    return variable(vector ^ vector // _BANK_VECTORS ^ band)


def _elements(square: Square, X: Any, row: Any, column: Any) -> Any:
    """Loads the elements of one word, each by itself."""
    fields = []
    for i in range(square.per_word):
        inside = (row < square.rows) & (column + i < square.k)
        loaded = T.if_then_else(inside, bits_of(X[wide(row), wide(column) + i]), T.uint32(0))
        fields.append(loaded << i * WORD_BITS // square.per_word)
    return fold(operator.or_, fields)


@T.macro
def load_square(square: Square, X: Any, top: Any, left: Any, shared: Any) -> Any:
    """Fills `shared`, with zeros outside the matrix, and gives the words that this thread brought."""
    held, thread = T.alloc_local((PIECE * VECTOR_WORDS,), "uint32"), T.get_thread_binding()
    first, vector = thread // square.vectors * PIECE, thread % square.vectors
    row, column = variable(top + first), variable(left + vector * square.per_vector)
    rows_left = variable(T.Select(column < square.k, square.rows - row, 0))
    for n in T.unroll(PIECE):
        if square.aligned:
            loaded = T.ldg128(X[wide(row) + n, wide(column)], n < rows_left)
            held[T.Ramp(n * VECTOR_WORDS, 1, VECTOR_WORDS)] = loaded
        else:
            for word in T.unroll(VECTOR_WORDS):
                held[n * VECTOR_WORDS + word] = _elements(square, X, row + n, column + word * square.per_word)
    place = _swizzled(first // PIECE, vector)
    for n in T.unroll(PIECE):
        shared[first + n, place, T.Ramp(0, 1, VECTOR_WORDS)] = held[T.Ramp(n * VECTOR_WORDS, 1, VECTOR_WORDS)]
    return held


@T.macro
def share_cell_peaks(square: Square, peak: Any, cells: Any) -> None:
    """Joins the peaks of the words that the threads brought, into one for each cell of 16x16."""
    thread, across = T.get_thread_binding(), PIECE // square.per_vector
    joined = fold_lanes(T.max, peak, across)
    if thread % across == 0:
        cells[thread // square.vectors, thread % square.vectors // across] = joined
