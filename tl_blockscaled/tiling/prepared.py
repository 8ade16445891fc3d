"""Describes how wgmma multiplies weights that are repacked into strips."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch

from ..atoms import Atom
from ..formats import E2M1
from ..layouts import STAGED_CHUNK, Digit
from ..layouts.strips import RECORD_K, STRIP_ROWS
from .checks import check_extent
from .decoding import FP8_OPERAND, Decoding
from .operand import TileOperand
from .tile import WARPGROUP_THREADS, Tile
from .warpgroups import OPERAND_REGISTERS, WarpgroupTile

SLAB_ROW_BYTES = 128
"""Tokens are staged in slabs of this many bytes along K, the width of the widest swizzle."""

GATHERED_ROWS = 16
"""A warpgroup copies this many rows of a slab at a time, with a vector for each thread."""

PAIR_TABLE_BYTES = 256 * 32 * 4
"""The table has a pair of bfloat16 for each byte of codes, and a copy in each bank."""

_MOST_CONVERTED_TOKENS = 128
_MOST_TOKENS_DECODED_THRICE = 128 * 64
_OPERANDS = {"bf16": torch.bfloat16, "f16": torch.float16, "e4m3": FP8_OPERAND}
_MOST_SUMS_BESIDE_PARTIAL = 64


class Run(NamedTuple):
    """Groups the instructions that are issued together, and later waited for together."""

    tokens: range
    fragments: dict[int, int]
    """This maps each fragment to its place among the partial sums."""


@dataclass(frozen=True)
class StripLoop:
    """Says how the consumers of a main loop share a tile, and in what batches they decode and multiply.

    A fragment here is the 64 channels of one wgmma. `Decoding.promotion_k` says what promoting is.
    """

    tokens: int = 128
    """This is the instruction's N, a multiple of 8 up to 256."""
    consumers: int = 2
    """This many warpgroups decode and multiply."""
    fragments: int = 2
    """Each consumer has this many instructions of 64 channels side by side."""
    records: int = 1
    """A stage holds this many records, of 64 elements of K each."""
    batch: int = 2
    """This many instructions along K are decoded together, and then issued together."""
    overlap: bool = True
    """The next batch is decoded into registers of its own while the last one runs."""
    staggered: bool = False
    """Consumers issue in turn. Left alone they keep in step, and all leave the tensor cores idle at once."""
    passes: int = 1
    """Where sums are promoted, the tokens go in this many runs, which share registers for partial sums."""
    alternates: bool = False
    """Each fragment has runs of its own, and one run's sums are promoted while the next is multiplied."""
    transposed: bool = False
    """Each consumer holds 64 tokens in registers, and takes every channel from shared memory."""

    @property
    def k(self) -> int:
        return self.records * RECORD_K

    @property
    def strips(self) -> int:
        return 4 * self.consumers * self.fragments

    @property
    def channels(self) -> int:
        return self.strips * STRIP_ROWS

    @property
    def consumer_threads(self) -> int:
        return WARPGROUP_THREADS * self.consumers

    @property
    def accumulators(self) -> int:
        return self.fragments * self.tokens // 2

    @property
    def run_tokens(self) -> int:
        return self.tokens // self.passes

    @property
    def partial_shape(self) -> tuple[int, int, int]:
        """Gives the shape of the sums that the tensor cores write, where those are promoted."""
        return 2 if self.alternates else self.fragments, self.run_tokens // 8, 4

    def runs(self, tokens: int) -> list[Run]:
        """Lists the runs that cover the first `tokens`."""
        starts = range(0, tokens, self.run_tokens)
        parts = [range(first, min(first + self.run_tokens, tokens)) for first in starts]
        if not self.alternates:
            return [Run(part, {each: each for each in range(self.fragments)}) for part in parts]
        pairs = product(range(self.fragments), parts)
        return [Run(part, {fragment: turn % 2}) for turn, (fragment, part) in enumerate(pairs)]

    @property
    def operand_fragments(self) -> int:
        """Counts a consumer's register operands for one instruction's K."""
        return 1 if self.transposed else self.fragments

    def reads_late(self, decoding: Decoding) -> bool:
        """Tells whether codes are read as each batch needs them, and not all at the start of the stage.

        Bytes for FP8 need no decoding, so an earlier read would land in the registers of a wgmma in flight.
        """
        return decoding.strips.code_bits == 8 and (decoding.is_fp8 or self.passes > 1)

    def held_registers(self, decoding: Decoding) -> int:
        """Counts a consumer's sums and operands, and what codes take beyond four bits."""
        partial = 0 if decoding.promotion_k is None else math.prod(self.partial_shape)
        wider = 0 if self.reads_late(decoding) else decoding.strips.code_bits - 4
        return self.accumulators + partial + self.operand_registers + wider * self.records * self.fragments

    @property
    def operand_buffers(self) -> int:
        return 2 if self.overlap else 1

    @property
    def operand_registers(self) -> int:
        return 4 * self.operand_buffers * self.batch * self.operand_fragments

    @property
    def slab_bytes(self) -> int:
        return self.tokens * SLAB_ROW_BYTES

    def stage_slabs(self, decoding: Decoding) -> int:
        return self.k * decoding.operand.itemsize // SLAB_ROW_BYTES


@dataclass(frozen=True)
class StripOperand(TileOperand):
    decoding: Decoding

    @property
    def stage_bytes(self) -> int:
        return 4 * math.prod(self.decoding.strips.shape(self.rows, self.k))


class PreparedTile(WarpgroupTile, family="prepared"):
    """`Tile` gives this for an atom that takes strips. Its wgmmas stay in flight from step to step."""

    @cached_property
    def decoding(self) -> Decoding:
        return Decoding(self.atom.b.format, _OPERANDS[self.atom.b.type.name])

    @property
    def decoded_tiles(self) -> int:
        """Counts the tiles of decoded tokens. They are large, so there are fewer of them than stages."""
        return self.decodes_a * min(self.stages, 3 if self.m * self.k <= _MOST_TOKENS_DECODED_THRICE else 2)

    @property
    def looks_up_tokens(self) -> bool:
        """Tells whether e2m1 tokens are decoded by a table, which with many of them is faster than shifts."""
        return self.decodes_a and self.atom.a.format.element == E2M1 and self.m >= _MOST_CONVERTED_TOKENS

    @cached_property
    def b(self) -> StripOperand:
        warp = Digit("thread", self.atom.lanes, self.warp_count)
        return StripOperand(self.atom.b, self.n, self.k, warp, self.decoding)

    @cached_property
    def loop(self) -> StripLoop:
        consumers, promotion_k = self.threads // WARPGROUP_THREADS, self.decoding.promotion_k
        fragments, passes = self.n // (64 * consumers), 1
        if promotion_k is not None:
            batch_k = min(promotion_k, self.k)
            passes += self.accumulators > _MOST_SUMS_BESIDE_PARTIAL and self.m % 16 == 0
        else:
            batch_k = 64 if self.m <= 128 and fragments == 1 and self.k % 128 == 0 else 32
        steps = self.k // RECORD_K, batch_k // self.atom.k
        return StripLoop(self.m, consumers, fragments, *steps, overlap=promotion_k is None, passes=passes)

    @classmethod
    def _default(cls, atom: Atom, tokens: int) -> Tile:
        narrow = cls(atom, (min(tokens, 64), 128, 128), (4, 2))
        if tokens <= 64:
            # Decoded tokens are worth sharing between two warpgroups. Otherwise more tiles fill more SMs.
            shape, warps = ((tokens, 128, 256), (4, 2)) if narrow.decodes_a else ((tokens, 64, 256), (2, 2))
            return cls(atom, shape, warps, stages=3).with_most_stages()
        if narrow.decoding.promotion_k is not None:
            return cls(atom, (tokens, 128, 128), (4, 2)).with_most_stages()
        k = narrow._least_k if narrow.decodes_a else 128
        return cls(atom, (tokens, 256, k), (4, 2), stages=3).with_most_stages()

    @property
    def _decoded_bytes(self) -> int:
        return self.decoded_tiles * super()._decoded_bytes + self.looks_up_tokens * PAIR_TABLE_BYTES

    @property
    def _least_k(self) -> int:
        chunk = STAGED_CHUNK.tile[1] * self.atom.a.format.block_size if self.decodes_a else 1
        slab = SLAB_ROW_BYTES // self.decoding.operand.itemsize
        return math.lcm(slab, RECORD_K * self.decoding.strips.span, chunk)

    def _check_k(self, step: int) -> None:
        check_extent("K", self.k, self._least_k, "for whole records and scales")

    def _check_fits(self) -> None:
        if self.stages < 2:
            raise ValueError("wgmma still reads one stage while it starts on the next; use stages=2 or more")
        super()._check_fits()

    def _check_registers(self) -> None:
        if self.decodes_a and self.m > _MOST_CONVERTED_TOKENS:
            raise ValueError(
                f"the warps that decode {self.atom.a.name} leave registers for an M of at most "
                f"{_MOST_CONVERTED_TOKENS}, not {self.m}; use a smaller M and a larger N"
            )
        self._refuse_registers(self.loop.held_registers(self.decoding), OPERAND_REGISTERS)
