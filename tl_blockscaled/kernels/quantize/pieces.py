"""The quantizers read a matrix and write its codes in pieces of a row. A thread takes one at a time."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ...formats import Format
from ...macros.bits import WORD_BITS, elements_of
from ...macros.codes import widen
from ...macros.stores import scale_dtype, store_words
from ...specs.operands import dtype_name
from ...specs.quantize import QuantizeSpec
from ...tiling.walk import PIECE, Walk
from ...toolchain.targets import VECTOR_BYTES
from .walk import wide

VECTOR_WORDS = VECTOR_BYTES // 4


@dataclass(frozen=True)
class Input:
    """Says what is compiled in about the matrix to quantize. Its rows may be any distance apart."""

    format: Format
    dtype: str
    aligned: bool
    """Every row starts on a multiple of `VECTOR_BYTES` and fills its last piece."""
    walk: Walk

    @staticmethod
    def of(spec: QuantizeSpec) -> "Input":
        assert spec.walk is not None
        return Input(spec.format, dtype_name(spec.dtype), spec.aligned, spec.walk)

    def __post_init__(self) -> None:
        if self.walk.width * self.format.element.bits % WORD_BITS or self.code_words > VECTOR_WORDS:
            raise ValueError(f"{self.walk.width} codes of {self.format} are not one to four whole words")

    @property
    def held_dtype(self) -> str:
        """Names the type in which elements wait in registers."""
        return self.dtype if self.aligned else "float32"

    @property
    def per_word(self) -> int:
        return WORD_BITS // T.dtype(self.held_dtype).bits

    @property
    def held_words(self) -> int:
        return self.walk.width // self.per_word

    @property
    def code_words(self) -> int:
        return self.walk.width * self.format.element.bits // WORD_BITS

    def matrix(self, k: Any = None) -> tuple[Any, tuple[Any, Any]]:
        """Gives the input's type and its shape in pieces, padded to blocks. K is dynamic unless given."""
        rows, k, stride = T.dynamic("rows"), k or T.dynamic("k"), T.dynamic("stride", "int64")
        pieces = T.ceildiv(self.format.padded(k), self.walk.width)
        return T.StridedTensor((rows, k), (stride, 1), self.dtype), (rows, pieces)

    def alloc(self) -> tuple[Any, Any]:
        """Allocates one local for all of a thread's pieces as loaded, and one for a piece as float32."""
        held = T.alloc_local((self.walk.items * self.held_words,), "uint32")
        return held, T.alloc_local((self.walk.width,), "float32")


@T.macro
def load_pieces(input: Input, X: Any, row: Any, first: Any, held: Any, inside: bool = False) -> None:
    """Starts the loads of all of a thread's pieces before any is used. Outside the matrix lie zeros.

    `inside` promises that no piece lies there.
    """
    walk, (rows, k) = input.walk, X.shape
    start = wide(first) * walk.width
    left = T.Select(row < rows, k - first * walk.width, 0)
    for item in T.unroll(walk.items):
        step = item * walk.run * walk.width
        if input.aligned:
            for vector in T.unroll(input.held_words // VECTOR_WORDS):
                word = vector * VECTOR_WORDS
                offset = word * input.per_word
                # A row is whole runs of `PIECE`, so the vectors of one run share a guard.
                is_inside = None if inside else step + offset // PIECE * PIECE < left
                loaded = T.ldg128(X[row, start + (step + offset)], is_inside)
                held[T.Ramp(item * input.held_words + word, 1, VECTOR_WORDS)] = loaded
        else:
            for i in T.unroll(walk.width):
                value = T.if_then_else(step + i < left, T.cast(X[row, start + (step + i)], "float32"), 0.0)
                held[item * walk.width + i] = T.reinterpret(value, "uint32")


def load_floats(X: Any, row: Any, first: Any, count: int) -> list[Any]:
    """Starts to load whole vectors of a row, from column `first` on. Gives their elements as float32."""
    per_word = WORD_BITS // X.dtype.bits
    words = T.alloc_local((count // per_word,), "uint32")
    for word in range(0, count // per_word, VECTOR_WORDS):
        T.buffer_store(words, T.ldg128(X[row, first + word * per_word]), [T.Ramp(word, 1, VECTOR_WORDS)])
    return [value for word in elements_of(words) for value in widen(str(X.dtype), word)]


def widen_piece(input: Input, held: Any, item: Any, values: Any) -> None:
    for word in range(input.held_words):
        for position, value in enumerate(widen(input.held_dtype, held[item * input.held_words + word])):
            T.buffer_store(values, value, [word * input.per_word + position])


def store_codes(input: Input, words: Any, Codes: Any, row: Any, first: Any, item: Any) -> None:
    store_words(words, Codes, row, first, item * input.walk.run)


def scales_type(format: Format) -> Any:
    """Gives the type of the parameter that takes `QuantizedTensor.scales`."""
    return T.Tensor((T.dynamic("scale_count", "int64"),), scale_dtype(format))
