"""The operands of a `BlockMma` in a ring of stages that the kernel fills and frees itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tilelang.language as T

from ...layouts import Index
from ...macros import BlockMma
from ..ring import Ring, alloc_barriers

Matrix = tuple[Any, Any]
"""The codes and the scales of A or of B, in global memory."""


class Stages:
    """`blocks` are the numbers of a tile among A's rows and among B's."""

    def __init__(self, mma: BlockMma, a: Matrix, b: Matrix) -> None:
        self._mma = mma
        self.ring = Ring(mma.tile.stages, *alloc_barriers(mma.tile.stages, releases=mma.tile.threads))
        self._operands = mma.a.alloc_stages(mma.tile.stages), mma.b.alloc_stages(mma.tile.stages)
        self._matrices = a, b

    def fill(self, blocks: tuple[Index, Index], step: Index) -> None:
        """For the producer's whole warp. TMA reads zeros beyond a tensor."""
        stage = self.ring.wait_until_empty()
        for operand, matrix, block in zip(self._operands, self._matrices, blocks, strict=True):
            operand.stage = (stage,)
            operand.start_load(self.ring.full[stage], *matrix, block, step)
        self.ring.publish(stage)

    def multiply(self, blocks: tuple[Index, Index], step: Index, acc: Any) -> None:
        stage = self.ring.wait_until_full()
        for operand, matrix, block in zip(self._operands, self._matrices, blocks, strict=True):
            operand.stage = (stage,)
            operand.expect(*matrix, block, step)
        self._mma._multiply(*self._operands, acc, self._freeing(stage))
        self.ring.advance()

    @contextmanager
    def _freeing(self, stage: Index) -> Iterator[None]:
        yield
        T.evaluate(T.fence_proxy_async())
        T.evaluate(T.mbarrier_arrive(self.ring.empty[stage]))
