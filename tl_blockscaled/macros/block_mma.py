"""Emits a thread block's block-scaled matrix product from a tile's contract."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tilelang.language as T

from ..atoms import Atom
from ..atoms.table import family_of
from ..tiling import Tile
from ..tiling.tile import WARPGROUP_THREADS
from .amd.operand import AmdOperand
from .amd.product import multiply_waves
from .assembly import declare_mma
from .buffers import alloc_fragment, check_threads, named
from .mma_sync import multiply_warps
from .operand import Operand, SharedOperand
from .plain import plain_or_quantized
from .roles import Release
from .wgmma import declare_wgmma, multiply_warpgroups


class MmaFamily(NamedTuple):
    """Says how one kind of tensor core takes its operands, brings its instructions, and multiplies."""

    operand: Callable[..., Operand]
    declare: Callable[[Atom], Any]
    multiply: Callable[..., None]


_FAMILIES = {
    "mma.sync": MmaFamily(Operand, declare_mma, multiply_warps),
    "wgmma": MmaFamily(plain_or_quantized, declare_wgmma, multiply_warpgroups),
    "waves": MmaFamily(AmdOperand, declare_mma, multiply_waves),
}


class BlockMma:
    """Computes `acc += a @ b.T` on one tile, with the block scales applied. Use it inside `T.Kernel`."""

    def __init__(self, tile: Tile) -> None:
        self.tile, self._family = tile, _FAMILIES[family_of(tile.atom)]
        self.a, self.b = self._family.operand("a", tile.a, tile), self._family.operand("b", tile.b, tile)
        self._accumulators: list[Any] = []

    def alloc_accumulator(self) -> Any:
        """Allocates a float32 [tile.m, tile.n] fragment of zeros."""
        check_threads("this tile", self.tile.threads)
        if self.tile.threads % WARPGROUP_THREADS:
            # Warp specialisation would hand registers over with setmaxnreg, which takes whole warpgroups.
            T.evaluate(T.no_set_max_nreg())
        layout = T.Fragment((self.tile.m, self.tile.n), forward_fn=self.tile.accumulator_owner)
        with self._family.declare(self.tile.atom):
            acc = alloc_fragment("acc", self.tile.atom.accumulator, layout)
        self._accumulators.append(acc)
        return acc

    def alloc_registers(self) -> Any:
        """Allocates one thread's zeroed sums, for a kernel that has more threads than the tile."""
        acc = named("acc", T.alloc_local((self.tile.accumulators,), self.tile.atom.accumulator))
        with self._family.declare(self.tile.atom):
            T.evaluate(T.clear(acc))
        return acc

    def __call__(self, a: SharedOperand, b: SharedOperand, acc: Any) -> None:
        for given, operand in ((a, self.a), (b, self.b)):
            if not isinstance(given, SharedOperand) or given.operand != operand:
                raise TypeError(
                    f"operand {operand.name} must come from this mma.{operand.name}.alloc_shared()"
                )
            given.check_loaded()
        if not any(own.same_as(acc) for own in self._accumulators):
            raise TypeError("the accumulator must come from this mma.alloc_accumulator(), which lays it out")
        self.multiply(a, b, acc)

    def multiply(self, a: SharedOperand, b: SharedOperand, acc: Any, release: Release = None) -> None:
        """Emits the product unchecked, with `release` as soon as the stage has been read."""
        self._family.multiply(self.tile, a, b, acc, release)
