"""A thread block's block-scaled matrix product, emitted from a tile's contract."""

import math
from typing import Any

import tilelang.language as T

from ..tiling import Issue, Tile
from ..tiling.tile import PREFETCH_DEPTH, WARPGROUP_THREADS
from .operand import Operand, RegisterOperand, SharedOperand, named


class BlockMma:
    """`acc += a @ b.T` on one tile, with the block scales applied. Use it inside `T.Kernel`."""

    def __init__(self, tile: Tile) -> None:
        self.tile = tile
        self.a = Operand("a", tile.a)
        self.b = Operand("b", tile.b)
        self._accumulators: list[Any] = []

    def alloc_accumulator(self) -> Any:
        """A float32 [tile.m, tile.n] fragment of zeros."""
        threads = math.prod(T.get_thread_extents())
        if threads != self.tile.threads:
            raise ValueError(f"this tile needs T.Kernel(..., threads={self.tile.threads}), not {threads}")
        if threads % WARPGROUP_THREADS:
            # Warp specialisation would hand registers over with setmaxnreg, which takes whole warpgroups.
            T.evaluate(T.no_set_max_nreg())
        shape = (self.tile.m, self.tile.n)
        acc = named("acc", T.alloc_fragment(shape, "float32"))
        # The loop's layout becomes the fragment's. One from T.annotate_layout would stay on the first
        # threads when warp specialisation moves the consumers, and every loop over it would vanish.
        with T.Parallel(
            *shape, loop_layout=T.Fragment(shape, forward_fn=self.tile.accumulator_owner)
        ) as index:
            T.buffer_store(acc, T.float32(0), index)
        self._accumulators.append(acc)
        return acc

    def __call__(self, a: SharedOperand, b: SharedOperand, acc: Any) -> None:
        self._check_arguments(a, b, acc)
        steps, depth = self.tile.steps, min(PREFETCH_DEPTH, self.tile.steps)
        issues = self.tile.issues()
        slots = [(RegisterOperand(a, slot), RegisterOperand(b, slot)) for slot in range(depth)]

        def fetch(step: int) -> None:
            for registers in slots[step % depth]:
                registers.load(step)

        def multiply(step: int) -> None:
            for issue in issues:
                if issue.step == step:
                    self._emit(issue, *slots[step % depth], acc)

        # As one statement, all reads of a stage share one wait, and free it before the last MMAs.
        with T.ws_op("read_stage"):
            for step in range(steps):
                if step >= depth:
                    multiply(step - depth)
                fetch(step)
        for step in range(steps - depth, steps):
            multiply(step)

    def _emit(self, issue: Issue, a: RegisterOperand, b: RegisterOperand, acc: Any) -> None:
        atom = self.tile.atom
        a_format, b_format = atom.a.format, atom.b.format
        T.evaluate(
            T.ptx_mma_block_scale(
                *("float32", atom.shape_name, "row", "col", atom.kind, a_format.blocks(atom.k)),
                *(a_format.element.name, b_format.element.name, a_format.scale.name),
                *(a.codes.data, issue.a.register, b.codes.data, issue.b.register),
                *(acc.data, issue.accumulator),
                T.access_ptr(a.words[issue.a.word], "r"),
                T.access_ptr(b.words[issue.b.word], "r"),
                scale_a_byte_id=issue.a.byte_id,
                scale_a_thread_id=issue.a.thread_id,
                scale_b_byte_id=issue.b.byte_id,
                scale_b_thread_id=issue.b.thread_id,
            )
        )

    def _check_arguments(self, a: SharedOperand, b: SharedOperand, acc: Any) -> None:
        for given, operand in ((a, self.a), (b, self.b)):
            if not isinstance(given, SharedOperand) or given.operand != operand:
                raise TypeError(
                    f"operand {operand.name} must come from this mma.{operand.name}.alloc_shared()"
                )
        if not any(own.same_as(acc) for own in self._accumulators):
            raise TypeError("the accumulator must come from this mma.alloc_accumulator(), which lays it out")
