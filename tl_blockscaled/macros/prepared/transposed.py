"""Multiplies block FP8 by block FP8 with the tokens in registers, and the strips as wgmma's second operand.

A lane then holds two tokens, and if 128 channels share their scale, a run's sums have two factors. The other
way round it would read a scale for every second sum, and shared memory would set the pace.

Eight rows of a strip by 16 bytes are one of wgmma's unswizzled matrices. So a run takes the even or the odd
rows of eight strips, and of each strip a lane ends up with four adjacent channels.
"""

from dataclasses import dataclass, field
from typing import Any

import tilelang.language as T

from ...atoms.wgmma import DESCRIPTOR_UNIT
from ...layouts.strips import RECORD_K, RECORD_OCTETS, STRIP_ROWS
from ...tiling.decoding import SHARED_ROWS
from ...tiling.prepared import SLAB_ROW_BYTES, Run
from ...toolchain.targets import VECTOR_BYTES
from ..assembly import emit_ldmatrix
from ..bits import WARP_LANES, as_float
from ..sums import Sums
from ..team import Team
from .consumer import Consumer, FullStage
from .token_scales import place_of

_NO_SWIZZLE = 0
_RUN_STRIPS = SHARED_ROWS // STRIP_ROWS
_UNIT_WORDS = DESCRIPTOR_UNIT // 4


def _first_token() -> Any:
    return T.get_thread_binding() // WARP_LANES * 16


@dataclass(frozen=True)
class TransposedConsumer(Consumer):
    """A fragment is 128 channels, and its two runs are their even and odd rows."""

    places: Any = field(default_factory=lambda: T.alloc_local((2,), "int32"))
    """These say where the lane's row starts in a slab of tokens, and where its scales are in a chunk."""

    def point_at(self, tokens: Any, weights: Any) -> None:
        lane = T.get_thread_binding() % WARP_LANES
        row = (_first_token() + lane % 16) * SLAB_ROW_BYTES + (lane // 16 ^ lane % 8) * VECTOR_BYTES
        for item, place in enumerate((row, place_of(_first_token() + lane // 4))):
            # But for the shuffle, ptxas would compute these anew in every step.
            T.buffer_store(self.places, T.shfl_sync(place, lane), [item])
        steps = RECORD_OCTETS // _UNIT_WORDS, self._strip_words // _UNIT_WORDS
        T.initialize_wgmma_descriptor(self.descriptor, weights.access_ptr("r"), _NO_SWIZZLE, *steps)

    def sums(self, team: Team) -> Sums:
        lane, quads = T.get_thread_binding() % WARP_LANES, 2 * _RUN_STRIPS
        return Sums(
            self.acc,
            shape=(2, 2 * quads * self.tile.fragments),
            register=lambda i, j: (j // 32, j % 2 * _RUN_STRIPS + j // 4 % _RUN_STRIPS, 2 * i + j // 2 % 2),
            first=(_first_token() + lane // 4, lane % 4 * 4),
            offset=lambda i, j: (8 * i, j // 4 * STRIP_ROWS + j % 4),
            run=4,
            tile=(self.tile.tokens, self.tile.channels),
            team=team,
        )

    @property
    def _strip_words(self) -> int:
        return self.tile.records * self.decoding.strips.record_words

    def _read(self, stage: FullStage) -> Any:
        """Gives the factors by batch, fragment and row."""
        tile, strips = self.tile, self.decoding.strips
        factors = T.alloc_local((tile.k // strips.block, tile.fragments, 2), "float32")
        assert self.token_scales is not None
        for k in range(0, tile.k, strips.block):
            for fragment in range(tile.fragments):
                word = strips.scale_word(k // RECORD_K, 0)
                shared = stage.weights[stage.number, fragment * _RUN_STRIPS, *word]
                for row in (0, 1):
                    own = self.token_scales.at(stage.number, k, self.places[1] + place_of(8 * row))
                    T.buffer_store(factors, as_float(shared) * own, [k // strips.block, fragment, row])
        return factors

    def _decode(self, stage: FullStage, held: Any, mmas: Any) -> None:
        for slot, k in mmas:
            slab, byte = divmod(k, SLAB_ROW_BYTES)
            start = (stage.number * self.tile.stage_slabs(self.decoding) + slab) * self.tile.slab_bytes
            # The swizzle exchanges a row's vectors by the low bits of its number.
            emit_ldmatrix(stage.tokens[0, 0, 0], self.a[slot, 0], 4, skip=start + (self.places[0] ^ byte))

    def _note_scales(self, stage: FullStage, held: Any, k: int) -> None:
        for fragment in range(self.tile.fragments):
            for row in (0, 1):
                factor = held[k // self.decoding.strips.block, fragment, row]
                T.buffer_store(self.group_scales, factor, [fragment, row])

    def _in_shared(self, stage: FullStage, k: int, fragment: int, first: int) -> Any:
        strips = self.decoding.strips
        octet = strips.codes.offset((first // self.tile.run_tokens, k % RECORD_K), strips.codes.tile) // 8
        word = fragment * _RUN_STRIPS * self._strip_words + k // RECORD_K * strips.record_words + octet
        return stage.number * (self.tile.strips * self._strip_words // _UNIT_WORDS) + word // _UNIT_WORDS

    def _token_factors(self, run: Run, k: int) -> None:
        return None
