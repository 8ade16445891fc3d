"""Stages the block scales of FP8 tokens beside their codes, for the consumers to put on their sums."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tvm.tirx.script.builder import arg

from ...atoms.operand import REGISTER_BYTES
from ...formats import Format
from ...integers import ceil_div
from ...layouts import Digit, Layout
from ...tensor import scale_layout
from ...tiling.decoding import PROMOTION_K, Decoding
from ...tiling.tile import WARPGROUP_THREADS
from ..bits import as_float, variable
from ..buffers import alloc_words, named
from ..codes import decode_scale
from ..instructions import copy_async, load_word
from ..opaque import show_write
from ..stores import scale_dtype

_BY_LANE = Layout(
    "token_scales",
    axes=("token",),
    digits=(Digit("token", 16), Digit("token", 2, 4), Digit("token", 8, 2), Digit("token", 1, 2)),
)
"""A lane's four tokens of every sixteen lie side by side."""


def declare_token_scales(decoding: Decoding, m: Any, k: int) -> Any:
    """Appends the parameter for the tokens' block scales, if they have any."""
    format = decoding.token_format
    if format is None:
        return None
    return arg("SFA", T.Tensor((scale_layout(format).size((m, format.blocks(k))),), scale_dtype(format)))


def place_of(token: Any) -> Any:
    return _BY_LANE.offset((token,), _BY_LANE.tile)


@dataclass(frozen=True)
class TokenScales:
    staged: Any
    """This is uint32 [stages x chunks, tokens]. A chunk is 128 elements of K, and its scales are a word."""
    chunks: int
    """A stage has this many."""
    format: Format

    @T.inline
    def fill(
        self, scales: Any, shape: Any, stage: Any, row_of: Callable[[Any], Any], step: Any, thread: Any
    ) -> None:
        """A warpgroup starts the copies from the scales of tokens of that shape, and of zeros beyond K."""
        m, blocks, tokens = shape[0], self.format.blocks(int(shape[1])), int(self.staged.shape[1])
        layout, last = scale_layout(self.format), (int(shape[1]) - 1) // PROMOTION_K
        for first in tuple(range(0, tokens, WARPGROUP_THREADS)):
            token = first + thread
            if token < tokens:
                row = variable(row_of(token))
                for chunk in tuple(range(self.chunks)):
                    own = step * self.chunks + chunk
                    block = T.min(own, last) * self.format.blocks(PROMOTION_K)
                    copy_async(
                        self.staged[stage * self.chunks + chunk, place_of(token)],
                        scales[layout.offset((T.int64(row), block), (m, blocks))],
                        REGISTER_BYTES,
                        T.Select(own <= last, REGISTER_BYTES, 0),
                    )

    def chunk(self, stage: Any, k: int) -> Any:
        return stage * self.chunks + k // PROMOTION_K

    def at(self, stage: Any, k: int, place: Any) -> Any:
        """Gives the float32 scale at `k` of the token with that `place_of`."""
        word = self.chunk(stage, k) * int(self.staged.shape[1]) + place
        return as_float(variable(load_word(self.staged, word * REGISTER_BYTES)))

    @T.inline
    def read(self, chunk: Any, k: int, tokens: range) -> Any:
        """Gives registers with the scales at `k` of the lane's own among `tokens`, in order."""
        count, shift = 4 * ceil_div(len(tokens), 16), k % PROMOTION_K // self.format.block_size * 8
        words, values = alloc_words("token_scales_local", count), T.alloc_local((count,), "float32")
        number = chunk[0]
        T.assume(number >= 0 and number < self.staged.shape[0])
        for first in tuple(tokens[::16]):
            at, column = first - tokens.start, first + T.get_thread_binding() % 4 * 4
            words[at // 4 : at // 4 + 4] = T.lds128(self.staged[number, column])
        for i in T.unroll(count):
            code = words[i] >> shift & T.uint32((1 << self.format.scale.bits) - 1)
            values[i] = decode_scale(self.format.scale, code)
        return values


def alloc_token_scales(format: Format, stages: int, chunks: int, tokens: int) -> TokenScales:
    staged = named("token_scales_shared", T.alloc_shared((stages * chunks, tokens), "uint32"))
    show_write(staged)
    return TokenScales(staged, chunks, format)
