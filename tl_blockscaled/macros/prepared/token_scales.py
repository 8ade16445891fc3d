"""Stages the block scales of FP8 tokens beside their codes, for the consumers to put on their sums."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ...atoms.operand import REGISTER_BYTES
from ...integers import ceil_div
from ...layouts import Digit, Layout
from ...tiling.decoding import PROMOTION_K
from ...tiling.tile import WARPGROUP_THREADS
from ..buffers import alloc_words
from ..instructions import copy_async
from .decoding import load_words

_BY_LANE = Layout(
    "token_scales",
    axes=("token",),
    digits=(Digit("token", 16), Digit("token", 2, 4), Digit("token", 8, 2), Digit("token", 1, 2)),
)
"""A lane's four tokens of every sixteen lie side by side."""


@dataclass(frozen=True)
class TokenScales:
    staged: Any
    """This is uint32 [stages x chunks, tokens]. A chunk is the 128 elements of K that share a scale."""
    chunks: int
    """A stage has this many."""

    @T.inline
    def fill(self, scales: Any, stage: Any, first_token: Any, step: Any, thread: Any) -> None:
        """A warpgroup starts the copies from the float32 [M, blocks], and of zeros beyond it."""
        (m, blocks), tokens = scales.shape, int(self.staged.shape[1])
        for first in tuple(range(0, tokens, WARPGROUP_THREADS)):
            token = first + thread
            if token < tokens:
                for chunk in tuple(range(self.chunks)):
                    row, block = first_token + token, step * self.chunks + chunk
                    copy_async(
                        self.staged[stage * self.chunks + chunk, _BY_LANE.offset((token,), (tokens,))],
                        scales[T.int64(T.min(row, m - 1)), T.min(block, blocks - 1)],
                        REGISTER_BYTES,
                        T.Select(T.And(row < m, block < blocks), REGISTER_BYTES, 0),
                    )

    def chunk(self, stage: Any, k: int) -> Any:
        return stage * self.chunks + k // PROMOTION_K

    def read(self, chunk: Any, tokens: range) -> Any:
        """Gives registers with the bits of the scales of the lane's own among `tokens`, in order."""
        words = alloc_words("token_scales_local", 4 * ceil_div(len(tokens), 16))
        for first in tokens[::16]:
            source = self.staged[chunk % self.staged.shape[0], first + T.get_thread_binding() % 4 * 4]
            load_words("lds", source, words, [(first - tokens.start) // 4], 4)
        return words
