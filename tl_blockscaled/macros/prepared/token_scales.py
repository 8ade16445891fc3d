"""Stages the block scales of FP8 tokens beside their codes, for the consumers to put on their sums."""

import math
from dataclasses import dataclass
from functools import partial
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
    """A producer keeps here, for each of its tokens, the words of a few chunks and those of the next few."""

    @T.inline
    def fill(self, scales: Any, shape: Any, stage: Any, job: Job, step: Any, thread: Any) -> None:
        """A warpgroup stages the scales of tokens of that shape. Beyond an edge it repeats the last ones.

        Neighbouring tokens' scales lie far apart, so each load is as wide as their alignment allows. It
        starts a turn early, since it queues behind TMA's copies.
        """
        chunks, tokens = ceil_div(int(shape[1]), PROMOTION_K), int(self.staged.shape[1])
        width = math.gcd(chunks, _WIDEST_LOAD) if isinstance(self.format.scale, FloatScale) else 1
        load = partial(self._load_next, scales, shape, job.token + thread, width)
        for chunk in tuple(range(self.chunks)):
            own, is_first = variable(step * self.chunks + chunk), chunk == 0 and step == job.first_step
            if is_first:
                load(own - own % width)
            if own % width == 0 or is_first:
                for lap in tuple(range(self._laps)):
                    for i in T.unroll(width):
                        self.held[0, lap, i] = self.held[1, lap, i]
                load(own - own % width + width)
            for lap in tuple(range(self._laps)):
                token = lap * WARPGROUP_THREADS + thread
                if token < tokens:
                    word = _chosen([self.held[0, lap, i] for i in range(width)], own % width)
                    self.staged[stage * self.chunks + chunk, place_of(token)] = word

    @property
    def _laps(self) -> int:
        return int(self.held.shape[1])

    def _load_next(self, scales: Any, shape: Any, token: Any, width: int, chunk: Any) -> None:
        (m, k), layout = (shape[0], int(shape[1])), scale_layout(self.format)
        block = T.min(chunk, ceil_div(k, PROMOTION_K) - width) * self.format.blocks(PROMOTION_K)
        for lap in range(self._laps):
            row = T.int64(T.min(token + lap * WARPGROUP_THREADS, m - 1))
            first = scales[layout.offset((row, block), (m, self.format.blocks(k)))]
            load_words("ldg", first, self.held, [1, lap, 0], width)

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
    held = T.alloc_local((2, ceil_div(tokens, WARPGROUP_THREADS), _WIDEST_LOAD), "uint32")
    return TokenScales(staged, chunks, format, held)
