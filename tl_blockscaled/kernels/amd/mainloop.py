"""The loop over K, with its loads 0, 1 or 2 turns ahead. It places its own barriers."""

from dataclasses import replace
from typing import Any

import tilelang.language as T

from ...formats import FloatScale
from ...layouts import Index
from ...macros import BlockMma
from ...macros.amd.operand import AmdOperand, SharedAmdOperand
from ...macros.amd.pieces import StoredMatrix
from ...macros.cooperative import Order
from .config import GemmConfig


class Side:
    """One operand's parameters, and inside the kernel its stages and prefetch registers."""

    def __init__(self, config: GemmConfig, operand: Any, rows: Index, order: Order) -> None:
        assert isinstance(operand, AmdOperand)
        self._operand, self._stages, format = operand, config.stages, operand.tile.format
        self._matrix: StoredMatrix = replace(operand.matrix(rows, config.k), order=order)
        if format and not isinstance(format.scale, FloatScale):
            self._matrix = replace(self._matrix, scale_layout=config.scale_layout)
        self.codes_type, self.scales_type = self._matrix.codes_type(), operand.scales_type(self._matrix)

    def allocate(self, codes: Any, scales: Any) -> None:
        self._parameters = codes, scales
        self.shared = self._operand.alloc_stages(self._stages)
        self._held = self.shared.alloc_held()

    def fetch(self, block: Index, turn: Index) -> None:
        self.shared.fetch(self._matrix, *self._parameters, block, turn, self._held)

    def commit(self, turn: Index) -> None:
        self.at(turn).commit(self._matrix, turn, self._held)

    def at(self, turn: Index) -> SharedAmdOperand:
        return self.shared.at(turn % self._stages)


class MainLoop:
    def __init__(self, config: GemmConfig, m: Index) -> None:
        self.mma, self._prefetch = BlockMma(config.tile), config.prefetch
        self.a = Side(config, self.mma.a, m, config.a_order)
        self.w = Side(config, self.mma.b, config.n, config.w_order)

    @T.inline
    def run(self, acc: Any, bm: Index, bn: Index, first: Index, end: Index) -> None:
        """Adds the turns from `first` to `end`, at least one, of tile [bm, bn]. It ends on a barrier."""
        if self._prefetch > 0:
            self._fetch(bm, bn, first)
        if self._prefetch == 2:
            self._commit(first)
            if first + 1 < end:
                self._fetch(bm, bn, first + 1)
            T.sync_threads()
        for turn in T.serial(first, end):
            if self._prefetch == 0:
                self._fetch(bm, bn, turn)
            if self._prefetch < 2:
                self._commit(turn)
                T.sync_threads()
            elif turn + 1 < end:
                self._commit(turn + 1)
            if self._prefetch > 0 and turn + self._prefetch < end:
                self._fetch(bm, bn, turn + self._prefetch)
            self.mma(self.a.at(turn), self.w.at(turn), acc)
            T.sync_threads()

    def _fetch(self, bm: Index, bn: Index, turn: Index) -> None:
        self.a.fetch(bm, turn)
        self.w.fetch(bn, turn)

    def _commit(self, turn: Index) -> None:
        self.a.commit(turn)
        self.w.commit(turn)
