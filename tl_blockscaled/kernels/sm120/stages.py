"""The operands of a `BlockMma` in a ring of stages that the kernel fills and frees itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import tilelang.language as T

from ...layouts import Index
from ...macros import BlockMma, Operand, SharedOperand
from ..ring import Ring, alloc_barriers

Matrix = tuple[Any, Any]
"""The codes and the scales of A or of B, in global memory."""


class _StagedOperand(SharedOperand):
    def __init__(self, operand: Operand, ring: Ring, matrix: Matrix) -> None:
        self._stages, self._ring, self._matrix = (ring.stages,), ring, matrix
        super().__init__(operand)

    def fill(self, stage: Index, block: Index, step: Index) -> None:
        self._stage = (stage,)
        self.load(*self._matrix, block, step)

    def select(self, stage: Index, block: Index, step: Index) -> None:
        """Says what the producer put in the stage that is multiplied next."""
        assert self.source is not None
        self._stage, self.source = (stage,), replace(self.source, block=block, k_tile=step)

    def _copy(self, first: Any, destination: Any, disable_tma: bool) -> None:
        (stage,), box = self._stage, list(destination.shape)[1:]
        source = first.buffer[*(slice(at, at + size) for at, size in zip(first.indices, box, strict=True))]
        target = destination[stage, *(slice(0, size) for size in box)]
        T.evaluate(T.tma_copy(source, target, barrier=self._ring.full[stage], leader_scope_threads=32))


class Stages:
    """`blocks` are the numbers of a tile among A's rows and among B's."""

    def __init__(self, mma: BlockMma, a: Matrix, b: Matrix) -> None:
        self._mma = mma
        self.ring = Ring(mma.tile.stages, *alloc_barriers(mma.tile.stages, releases=mma.tile.threads))
        self._operands = _StagedOperand(mma.a, self.ring, a), _StagedOperand(mma.b, self.ring, b)

    def fill(self, blocks: tuple[Index, Index], step: Index) -> None:
        """For the producer's whole warp. TMA reads zeros beyond a tensor."""
        stage = self.ring.wait_until_empty()
        for operand, block in zip(self._operands, blocks, strict=True):
            operand.fill(stage, block, step)
        self.ring.publish(stage)

    def multiply(self, blocks: tuple[Index, Index], step: Index, acc: Any) -> None:
        stage = self.ring.wait_until_full()
        for operand, block in zip(self._operands, blocks, strict=True):
            operand.select(stage, block, step)
        self._mma._multiply(*self._operands, acc, self._freeing(stage))
        self.ring.advance()

    @contextmanager
    def _freeing(self, stage: Index) -> Iterator[None]:
        yield
        T.evaluate(T.mbarrier_arrive(self.ring.empty[stage]))
