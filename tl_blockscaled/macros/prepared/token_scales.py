"""Stages the block scales of FP8 tokens beside their codes, for the consumers to put on their sums."""

import math
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ...atoms.operand import REGISTER_BYTES
from ...formats import FloatScale, Format
from ...integers import ceil_div
from ...layouts import Digit, Layout
from ...tensor import scale_layout
from ...tiling.decoding import PROMOTION_K
from ...tiling.tile import WARPGROUP_THREADS
from ..bits import as_float, variable
from ..buffers import alloc_words, named
from ..codes import decode_scale
from ..instructions import load_word
from ..jobs import Job
from .decoding import load_words

_WIDEST_LOAD = 4
_BY_LANE = Layout(
    "token_scales",
    axes=("token",),
    digits=(Digit("token", 16), Digit("token", 2, 4), Digit("token", 8, 2), Digit("token", 1, 2)),
)
"""A lane's four tokens of every sixteen lie side by side."""


def place_of(token: Any) -> Any:
    return _BY_LANE.offset((token,), _BY_LANE.tile)


def _chosen(words: list[Any], index: Any) -> Any:
    """As an index of the registers, it would move them to memory."""
    return (
        words[0]
        if len(words) == 1
        else T.Select(index == len(words) - 1, words[-1], _chosen(words[:-1], index))
    )


@dataclass(frozen=True)
class TokenScales:
    staged: Any
    """This is uint32 [stages x chunks, tokens]. A chunk is 128 elements of K, and its scales are a word."""
    chunks: int
    """A stage has this many."""
    format: Format
    held: Any
    """A producer keeps here the words of the next few chunks of each of its tokens."""

    @T.inline
    def fill(self, scales: Any, shape: Any, stage: Any, job: Job, step: Any, thread: Any) -> None:
        """A warpgroup stages the scales of tokens of that shape. Beyond an edge it repeats the last ones.

        Neighbouring tokens' scales lie far apart, so each load is as wide as their alignment allows.
        """
        m, blocks, tokens = shape[0], self.format.blocks(int(shape[1])), int(self.staged.shape[1])
        layout, chunks = scale_layout(self.format), ceil_div(int(shape[1]), PROMOTION_K)
        width = math.gcd(chunks, _WIDEST_LOAD) if isinstance(self.format.scale, FloatScale) else 1
        for chunk in tuple(range(self.chunks)):
            own = variable(T.min(step * self.chunks + chunk, chunks - 1))
            if own % width == 0 or (chunk == 0 and step == job.first_step):
                for lap in tuple(range(ceil_div(tokens, WARPGROUP_THREADS))):
                    row = T.int64(T.min(job.token + lap * WARPGROUP_THREADS + thread, m - 1))
                    place = layout.offset(
                        (row, self.format.blocks((own - own % width) * PROMOTION_K)), (m, blocks)
                    )
                    load_words("ldg", scales[place], self.held, [lap, 0], width)
            for lap in tuple(range(ceil_div(tokens, WARPGROUP_THREADS))):
                token = lap * WARPGROUP_THREADS + thread
                if token < tokens:
                    word = _chosen([self.held[lap, i] for i in range(width)], own % width)
                    self.staged[stage * self.chunks + chunk, place_of(token)] = word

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
        # One lane will release the stage for all.
        T.sync_warp()
        for i in T.unroll(count):
            code = words[i] >> shift & T.uint32((1 << self.format.scale.bits) - 1)
            values[i] = decode_scale(self.format.scale, code)
        return values


def alloc_token_scales(format: Format, stages: int, chunks: int, tokens: int) -> TokenScales:
    staged = named("token_scales_shared", T.alloc_shared((stages * chunks, tokens), "uint32"))
    held = T.alloc_local((ceil_div(tokens, WARPGROUP_THREADS), _WIDEST_LOAD), "uint32")
    return TokenScales(staged, chunks, format, held)
