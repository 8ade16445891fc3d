"""Offers a thread block's matrix product, and picks the macros that its tensor cores need."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tilelang.language as T

from ..atoms import Atom
from ..atoms.table import family_of
from ..tiling import Tile
from ..tiling.tile import WARPGROUP_THREADS
from .accumulator import Accumulator, accumulator_layout
from .assembly import declare_mma
from .buffers import alloc_fragment, check_threads
from .held import HeldOperand, note_tile
from .loads import Loader
from .mma_sync import multiply_warps
from .opaque import move_registers
from .operand import Operand, SharedOperand
from .passes import Release
from .prepared.product import PreparedAccumulator, multiply_prepared
from .prepared.tokens import SharedTokens
from .prepared.weights import PreparedWeights, SharedStrips
from .storage import Storage
from .swizzled import SwizzledOperand
from .tcgen05.instructions import declare_tcgen05
from .tcgen05.operand import DescribedShared
from .tcgen05.product import multiply_tensor
from .team import current_role
from .waves.operand import SharedWaveOperand
from .waves.product import multiply_waves
from .wgmma.product import declare_wgmma, multiply_warpgroups


class MmaFamily(NamedTuple):
    """Says how one kind of tensor core brings its instructions, multiplies, and takes its operands."""

    declare: Callable[[Atom], Any]
    multiply: Callable[..., None]
    shared_a: type[SharedOperand]
    shared_b: type[SharedOperand]
    b: type[Operand] = Operand
    accumulator: type[Accumulator] = Accumulator


_FAMILIES = {
    "mma.sync": MmaFamily(declare_mma, multiply_warps, SwizzledOperand, SwizzledOperand),
    "wgmma": MmaFamily(declare_wgmma, multiply_warpgroups, SwizzledOperand, SwizzledOperand),
    "tcgen05": MmaFamily(declare_tcgen05, multiply_tensor, DescribedShared, DescribedShared),
    "waves": MmaFamily(declare_mma, multiply_waves, SharedWaveOperand, SharedWaveOperand),
    "prepared": MmaFamily(
        declare_wgmma, multiply_prepared, SharedTokens, SharedStrips, PreparedWeights, PreparedAccumulator
    ),
}


class BlockMma:
    """Multiplies one `Tile` in a thread block, with the block scales applied.

    Make it outside the kernel. Its attributes `a` and `b` are `Operand`s, which declare the kernel's
    parameters and allocate tiles in shared memory. Inside `T.Kernel(..., threads=tile.threads)`, all threads
    call `mma(a, b, acc)` together. Tensor scales are left to the caller.

    The arguments `a` and `b` say how the operands lie in global memory, if not as a `QuantizedTensor` does.
    """

    def __init__(self, tile: Tile, *, a: Storage | None = None, b: Storage | None = None) -> None:
        if not isinstance(tile, Tile):
            raise TypeError(f"BlockMma takes a Tile, such as Tile.default(atom) gives, not {tile!r}")
        a, b = a or Storage(), b or Storage()
        for storage in (a, b):
            if not isinstance(storage, Storage):
                raise TypeError(
                    f"an operand's storage is a Storage, such as Storage(layout), not {storage!r}"
                )
        self.tile, self._family = tile, _FAMILIES[family_of(tile.atom)]
        self.a = Operand("a", tile.a, tile, self._family.shared_a, a)
        self.b = self._family.b("b", tile.b, tile, self._family.shared_b, b)
        self._accumulators: list[Any] = []

    def alloc_accumulator(self) -> Any:
        """Allocates a float32 [tile.m, tile.n] fragment, which is zeroed each time the kernel gets here."""
        check_threads("this tile", self.tile.threads)
        if self.tile.threads % WARPGROUP_THREADS and not current_role():
            # Warp specialisation would hand registers over with setmaxnreg, which takes whole warpgroups.
            T.evaluate(T.no_set_max_nreg())
        with self._family.declare(self.tile.atom):
            acc = alloc_fragment("acc", self.tile.atom.accumulator, accumulator_layout(self.tile, False))
        self._accumulators.append(acc)
        note_tile(acc, self.tile)
        return acc

    def alloc_registers(self) -> Accumulator:
        """Allocates one thread's zeroed sums, for a pipeline."""
        acc = self._family.accumulator(self.tile)
        with self._family.declare(self.tile.atom):
            acc.clear()
        return acc

    def read(self, acc: Any) -> Any:
        """Gives the sums of a pipeline's accumulator as an ordinary fragment. Call it in `finish`.

        The fragment has a row for each of the tile's rows of M, even if the pipeline is `swapped`.
        """
        if not isinstance(acc, Accumulator):
            return self._own(acc)
        role = current_role()
        if role is None or not self._own(acc).is_final:
            raise ValueError(
                "a pipeline's accumulator can be read only in `finish`; for sums that each step reads or "
                "changes, have `start` return an mma.alloc_accumulator()"
            )
        sums = alloc_fragment("sums", "float32", accumulator_layout(self.tile, role.swapped))
        move_registers(acc.values, sums, self.tile.accumulators)
        note_tile(sums, self.tile)
        return sums

    def __call__(self, a: Any, b: Any, acc: Any) -> None:
        """Computes `acc += a @ b.T`.

        `a` and `b` come from this object's operands: by `alloc_shared`, by `from_fragment`, or in a
        pipeline's stage. `acc` comes from `alloc_accumulator`, or from the pipeline.
        """
        for given, operand in ((a, self.a), (b, self.b)):
            if isinstance(given, Loader):
                raise TypeError(
                    "a stage is read before its load has landed; multiply it in the `multiply` macro"
                )
            if not isinstance(given, SharedOperand | HeldOperand) or given.operand != operand:
                raise TypeError(
                    f"operand {operand.name} must come from this mma.{operand.name}.alloc_shared(), from its "
                    f"from_fragment(), or from a stage that holds it{_instead(given)}"
                )
            given.check_loaded()
        if isinstance(self._own(acc), Accumulator) and acc.is_final:
            raise ValueError(
                "this accumulator is finished; add a further product to an mma.alloc_accumulator()"
            )
        self.multiply(a, b, acc)

    def multiply(self, a: Any, b: Any, acc: Any, release: Release = None) -> None:
        """Emits the product unchecked, and calls `release` as soon as the stage has been read."""
        self._family.multiply(self.tile, a, b, acc.values if type(acc) is Accumulator else acc, release)

    def _own(self, acc: Any) -> Any:
        if isinstance(acc, Accumulator) and acc.tile == self.tile:
            return acc
        if isinstance(acc, Accumulator) or not any(own.same_as(acc) for own in self._accumulators):
            raise TypeError("the accumulator must come from this mma.alloc_accumulator(), which lays it out")
        return acc


def _instead(given: Any) -> str:
    if not isinstance(given, SharedOperand | HeldOperand):
        return ""
    other, tile, role = given.operand, given.operand.whole_tile, current_role()
    hint = ", and a swapped pipeline takes mma(stage.b, stage.a, acc)" if role and role.swapped else ""
    return f"; this is operand {other.name} of a {'x'.join(map(str, tile.shape))} tile of {tile.atom}{hint}"
