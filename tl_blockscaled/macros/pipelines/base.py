"""Holds what all pipelines share: their arguments, and the end of a job, be it a whole tile or a piece."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tilelang.language as T
from tvm.tirx.script.builder import arg

from ...tiling.schedule import Work
from ..bits import variable
from ..block_mma import BlockMma
from ..jobs import Job, Jobs, wait_for_inputs
from ..output import Output
from ..sums import Sums, Team

_PART_TOKENS, _QUAD = 8, 4
"""A block of stream-K's second kernel adds up 8 rows of a tile, and each of its threads 4 channels."""


class Loader(NamedTuple):
    load: Callable[[Any, Any, Any, Any], None]
    """This takes the arguments of `SharedOperand.load`."""


class Stage(NamedTuple):
    """`a` takes the activations and `w` the weights, whichever sides of the tile they are."""

    a: Any
    w: Any


Load = Callable[[Stage, Job, Any], None]


@dataclass(frozen=True)
class Pipeline(ABC):
    mma: BlockMma
    work: Work
    swapped: bool = False
    """If it is set, the tile's A is the weights and its B the tokens."""
    prefetch: int = 2
    dependent_launch: bool = False
    """Only a `TmaPipeline` starts while the kernel before it drains."""
    partials_shape: tuple[Any, ...] | None = None
    """If this is given, the kernel's last parameter is stream-K's float32 workspace of this shape."""

    def in_order(self, first: Any, second: Any) -> tuple[Any, Any]:
        """Reorders a pair from (tokens, weights) to (A, B), or the other way round."""
        return (second, first) if self.swapped else (first, second)

    def run(self, load: Load, output: Output) -> None:
        """Opens `T.Kernel`, and a second one if the schedule cuts K.

        `load(stage, job, step)` says what a step multiplies. It may be traced for each role of a warp.
        """
        jobs, work, partials = Jobs(self.work), self.work, None
        if self.partials_shape is not None:
            workspace = arg("partials", T.Tensor(self.partials_shape, "float32"))
            rows = 2 * work.schedule.blocks * work.tokens
            partials = T.Tensor((rows, work.channels), "float32", workspace.data)
        self._multiply(jobs, load, output, partials)
        if work.schedule.is_stream_k:
            self._add_pieces(jobs, output, partials)

    @abstractmethod
    def _multiply(self, jobs: Jobs, load: Load, output: Output, partials: Any) -> None:
        """Emits the first kernel."""

    @T.inline
    def _finish(self, acc: Any, team: Team, job: Job, output: Output, partials: Any) -> None:
        sums = Sums.of_accumulator(self.mma.tile, acc, team, self.swapped)
        if job.is_whole:
            output.store(sums, job)
        else:
            sums.store(partials, job.slot * self.work.tokens, 0, job.end_row - job.token)

    @T.inline
    def _add_pieces(self, jobs: Jobs, output: Output, partials: Any) -> None:
        """Adds in the order of K, whichever block was done first. No block ever waits for another."""
        tokens, quads = self.work.tokens, self.work.channels // _QUAD
        parts, team = tokens // _PART_TOKENS, Team(_PART_TOKENS * quads)
        with T.Kernel(T.max(jobs.most_cut_tiles * parts, 1), threads=team.threads) as block:
            wait_for_inputs(self.dependent_launch)
            jobs.start(block)
            if block // parts < jobs.cut_tiles:
                job, first_slot, end_slot = jobs.cut_tile(block // parts)
                top, first = block % parts * _PART_TOKENS, (team.thread // quads, team.thread % quads * _QUAD)
                piece, total = T.alloc_local((_QUAD,), "float32"), T.alloc_local((_QUAD,), "float32")
                T.clear(total)
                if job.token + top + first[0] < job.end_row:
                    for slot in T.serial(first_slot, end_slot):
                        for i in T.vectorized(_QUAD):
                            piece[i] = partials[slot * tokens + top + first[0], first[1] + i]
                        for i in T.unroll(_QUAD):
                            total[i] += piece[i]
                sums = _in_one_row(total, first, (_PART_TOKENS, self.work.channels), team)
                output.store(sums, job._replace(token=variable(job.token + top)))


def _in_one_row(values: Any, first: tuple[Any, Any], tile: tuple[int, int], team: Team) -> Sums:
    return Sums(values, (1, _QUAD), lambda _, j: j, first, lambda _, j: (0, j), 2, tile, team)
