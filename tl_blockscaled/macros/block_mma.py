"""A thread block's block-scaled matrix product, emitted from a tile's contract."""

from contextlib import AbstractContextManager
from typing import Any

import tilelang.language as T

from ..tiling import Issue, Tile, TileOperand
from ..tiling.tile import PREFETCH_DEPTH, WARPGROUP_THREADS
from ..tiling.warpgroups import PlainTileOperand, WarpgroupTile
from ..tiling.waves import WaveOperand, WaveTile
from . import assembly, roles
from .amd.operand import AmdOperand
from .amd.product import multiply_waves
from .assembly import Registers, ScaleWord
from .buffers import alloc_fragment, check_threads
from .operand import Operand, RegisterOperand, SharedOperand
from .plain import PlainOperand
from .wgmma import WarpgroupProduct, declare_wgmma


class BlockMma:
    """`acc += a @ b.T` on one tile, with the block scales applied. Use it inside `T.Kernel`."""

    def __init__(self, tile: Tile) -> None:
        self.tile = tile
        self.a, self.b = _operand("a", tile.a, tile), _operand("b", tile.b, tile)
        self._accumulators: list[Any] = []

    def alloc_accumulator(self) -> Any:
        """A float32 [tile.m, tile.n] fragment of zeros."""
        check_threads("this tile", self.tile.threads)
        if self.tile.threads % WARPGROUP_THREADS:
            # Warp specialisation would hand registers over with setmaxnreg, which takes whole warpgroups.
            T.evaluate(T.no_set_max_nreg())
        layout = T.Fragment((self.tile.m, self.tile.n), forward_fn=self.tile.accumulator_owner)
        with (
            declare_wgmma(self.tile.atom)
            if isinstance(self.tile, WarpgroupTile)
            else assembly.declare_mma(self.tile.atom)
        ):
            acc = alloc_fragment("acc", self.tile.atom.accumulator, layout)
        self._accumulators.append(acc)
        return acc

    def __call__(self, a: SharedOperand, b: SharedOperand, acc: Any) -> None:
        self._check_arguments(a, b, acc)
        if isinstance(self.tile, WaveTile):
            return multiply_waves(self.tile, a, b, acc)
        if isinstance(self.tile, WarpgroupTile):
            with roles.product():
                WarpgroupProduct(self.tile, a, b, acc).emit()
        else:
            self._multiply(a, b, acc, roles.reading())

    def _multiply(
        self, a: SharedOperand, b: SharedOperand, acc: Any, reading: AbstractContextManager[Any]
    ) -> None:
        """Every read of shared memory lies within `reading`."""
        steps, depth = self.tile.steps, min(PREFETCH_DEPTH, self.tile.steps)
        issues = self.tile.issues()
        operands = RegisterOperand(a, depth), RegisterOperand(b, depth)

        def fetch(step: int) -> None:
            for registers in operands:
                registers.load(step)

        def multiply(step: int) -> None:
            for issue in issues:
                if issue.step == step:
                    self._emit(issue, *operands, acc)

        with reading:
            for step in range(steps):
                if step >= depth:
                    multiply(step - depth)
                fetch(step)
            # The fence that ends the reading waits for its loads, and these MMAs fill that time.
            for step in range(steps - depth, steps - 1):
                multiply(step)
        multiply(steps - 1)

    def _emit(self, issue: Issue, a: RegisterOperand, b: RegisterOperand, acc: Any) -> None:
        sides = ((a, issue.a), (b, issue.b))
        codes = [Registers(side.codes(issue.step), use.register) for side, use in sides]
        scales = [
            ScaleWord(side.words(issue.step)[use.word], use.byte_id, use.thread_id) for side, use in sides
        ]
        assembly.emit_mma(self.tile.atom, codes[0], codes[1], Registers(acc, issue.accumulator), scales)

    def _check_arguments(self, a: SharedOperand, b: SharedOperand, acc: Any) -> None:
        for given, operand in ((a, self.a), (b, self.b)):
            if not isinstance(given, SharedOperand) or given.operand != operand:
                raise TypeError(
                    f"operand {operand.name} must come from this mma.{operand.name}.alloc_shared()"
                )
            given.check_loaded()
        if not any(own.same_as(acc) for own in self._accumulators):
            raise TypeError("the accumulator must come from this mma.alloc_accumulator(), which lays it out")


def _operand(name: str, side: TileOperand, tile: Tile) -> Operand:
    if isinstance(side, WaveOperand):
        return AmdOperand(name, side, tile)
    return (PlainOperand if isinstance(side, PlainTileOperand) else Operand)(name, side, tile)
