"""Stages an operand for tcgen05, which reads its codes in place and copies its scales in whole chunks."""

import math
from typing import Any

import tilelang.language as T

from ...atoms.tcgen05 import CHUNK_LAYOUT
from ...integers import ceil_div
from ...layouts import STAGED_CHUNK, Index
from ..bits import WARP_LANES, variable
from ..loads import Window
from ..opaque import STORE_SOURCE, store_shared_if
from ..operand import Operand
from ..source import importing
from ..swizzled import SwizzledOperand
from . import instructions


class DescribedShared(SwizzledOperand):
    """Holds a tile that tcgen05 reads by a descriptor.

    For mxf8f6f4, each 16 codes of FP4 or FP6 must start 16 bytes of their own. Threads put them there.
    """

    def __init__(self, operand: Operand, stages: tuple[int, ...]) -> None:
        super().__init__(operand, stages)
        self.read_asynchronously = True

    @classmethod
    def goes_by_tma(cls, window: Window) -> bool:
        return window.suits_tma and not window.matrix.tile.atom.is_widened

    def descriptors(self) -> tuple[Any, Any]:
        """Describes the stage's codes, and its scales."""
        name, tile = self.operand.name, self.operand.tile
        codes, scales = self.codes[*self.stage, 0, 0], self.scales[*self.stage, 0, 0, 0]
        layout, words = tile.layout, math.prod(map(int, self.scales.shape[-3:]))  # type: ignore[attr-defined]
        return (
            instructions.describe(f"{name}_descriptor", codes, math.prod(tile.codes_shape), layout),
            instructions.describe(f"sf{name}_descriptor", scales, words, CHUNK_LAYOUT),
        )

    @T.inline
    def tidy_scales(self) -> None:
        """Moves the tile's scales to the top of their chunks, and clears any past K. One warp calls it.

        Only a narrow tile's later rows and a ragged K's last step need it. Doing it again changes nothing.
        """
        tile, lane = self.operand.tile, T.get_thread_binding() % WARP_LANES
        chunk_k = STAGED_CHUNK.tile[1] * tile.atom.format.block_size
        if self._own_scales.is_untidy:
            with importing(STORE_SOURCE):
                for lap in T.unroll(ceil_div(tile.rows, WARP_LANES)):
                    row = lap * WARP_LANES + lane
                    for chunk in T.unroll(tile.k // chunk_k):
                        word = variable(self.scale_word(row % tile.rows, chunk * chunk_k))
                        target = self._staged_word(row % tile.rows, chunk * chunk_k)
                        store_shared_if(row < tile.rows, target, 0, word, False)
            T.fence_proxy_async()
            T.sync_warp()

    def _takes_boxes(self, window: Window) -> bool:
        return window.is_box and not self.operand.tile.atom.is_widened

    def _copy_bytes(self, window: Window) -> int:
        return math.gcd(window.matrix.row_alignment, self.operand.tile.atom.matrix_run)

    def _column(self, item: Index) -> Index:
        return self.operand.tile.atom.matrix_column(item)
