"""Deals a schedule's work out to the blocks of a kernel, with or without experts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import tilelang.language as T
from tvm.tirx.script.builder import arg

from ..integers import ceil_div
from ..tiling.schedule import Work
from .bits import variable
from .experts import ExpertTiles

_BAND_TOKENS = 1024


class Job(NamedTuple):
    """Says which tile of the product a pipeline is working on. Its macros are given one.

    `block_m` and `block_n` number the tile along M and N, as `load` needs them. `token` and `channel` are its
    first row of M and of N. `batch` is a tuple with the index along each batch axis.

    With experts, `expert` is the expert's number, and `channel` counts through the weights of all of them.
    `column` is where the tile starts within its own expert's N, and may be negative. A tile may overhang its
    expert's rows and columns, so ask `has_row` and `has_column` before you store.
    """

    token: Any
    channel: Any
    first_row: Any
    end_row: Any
    """Only the rows between these two are stored."""
    column: Any
    first_step: Any
    end_step: Any
    """The job takes the steps of K from `first_step` up to this one."""
    work: Work
    found: Any = True
    """It is false for a tile beyond those that the counts ask for."""
    is_whole: Any = True
    """It is false for a piece of a tile that stream-K has cut along K."""
    slot: Any = None
    """A piece of a tile leaves its sums in this slot of stream-K's workspace."""
    expert: Any = 0
    batch: tuple[Any, ...] = ()
    flat_batch: Any = 0
    """This numbers the `batch`, as if its axes were one."""

    @property
    def block_m(self) -> Any:
        return self.token // self.work.tokens

    @property
    def block_n(self) -> Any:
        return self.channel // self.work.channels

    def row(self, i: Any) -> Any:
        """Gives the row of M that is the tile's row i, or past the job's own rows the nearest of them."""
        return T.max(T.min(self.token + i, self.end_row - 1), self.first_row)

    def has_row(self, i: Any) -> Any:
        """Tells whether the tile's row i lies within M, and belongs to the job's expert."""
        return T.And(self.first_row <= self.token + i, self.token + i < self.end_row)

    def has_column(self, j: Any) -> Any:
        """Tells whether the tile's column j lies within N. It is then column `column + j` of the product."""
        return T.And(self.column + j >= 0, self.column + j < self.work.n)

    def in_stacked_rows(self) -> "Job":
        """Gives the same job for an output that holds the matrices of all batches end to end."""
        if not self.batch:
            return self
        base = variable(self.flat_batch * self.work.m)
        return self._replace(token=base + self.token, first_row=base, end_row=base + self.end_row, batch=())


class Jobs:
    """Finds the jobs of each block. After `start`, a block has `count` of them, which indexing gives.

    Make it before `T.Kernel`, since with experts it appends the parameter that takes their counts. Whole
    warps must then ask for a job. `steps(job)` may cut a job short after so many steps.
    """

    def __init__(self, work: Work, steps: Callable[[Job], Any] | None = None) -> None:
        self._counts, self._steps = None, steps
        if work.experts:
            self._counts = arg("Counts", T.Tensor((T.dynamic("count_words"),), "int32"))
            # No counts can ask for more than this.
            work = replace(work, counted=T.min(work.m, work.token_tiles + work.experts))
        self.work = self._most = work

    @property
    def blocks(self) -> Any:
        """Gives the size of the grid. It has one axis, because the others end at 65,535."""
        work, schedule = self._most, self._most.schedule
        if not schedule.is_persistent:
            return work.tiles * schedule.blocks
        if schedule.ranks > 1:
            return T.min(work.tiles, schedule.clusters) * schedule.ranks
        shares = T.min(work.tiles, schedule.blocks) * (work.steps if schedule.is_stream_k else 1)
        return T.min(shares, schedule.blocks)

    @property
    def most_cut_tiles(self) -> Any:
        work = self._most
        return T.min(work.tiles, work.schedule.blocks) if work.experts else work.cut_tiles

    def start(self, block: Any) -> None:
        """With experts this reads the counts, so it must wait for the kernel that wrote them."""
        work, schedule = self._most, self._most.schedule
        self.block, self.count = block, 1
        if work.experts:
            self._experts = ExpertTiles(work, self._counts)
            self.work = work = replace(work, counted=self._experts.token_tiles)
        if schedule.is_stream_k:
            # As expressions, these would slow every proof that TileLang attempts.
            self.cut_tiles, self._whole_tiles, self._share = map(
                variable, (work.cut_tiles, work.whole_tiles, work.share)
            )
            self._whole_jobs = variable(ceil_div(self._whole_tiles - block, schedule.blocks))
            self._start = variable(block * self._share)
            self._end = variable(T.min(self._start + self._share, self.cut_tiles * work.steps))
            pieces = T.truncdiv(self._end - 1, work.steps) - T.truncdiv(self._start, work.steps) + 1
            self.count = variable(self._whole_jobs + T.Select(self._start < self._end, pieces, 0))
        elif schedule.is_persistent:
            left = work.tiles - block // schedule.ranks
            self.count = T.truncdiv(left + (schedule.clusters - 1), schedule.clusters)

    def __getitem__(self, number: Any) -> Job:
        steps, schedule, block = self.work.steps, self.work.schedule, self.block
        if not schedule.is_persistent:
            return self._own_part(self._needed_steps(self._tile(block // schedule.ranks)))
        whole = block // schedule.ranks + number * schedule.clusters
        if not schedule.is_stream_k:
            return self._own_part(self._needed_steps(self._tile(variable(whole))))
        is_whole = number < self._whole_jobs
        cut = variable(T.truncdiv(self._start, steps) + number - self._whole_jobs)
        return self._tile(variable(T.Select(is_whole, whole, self._whole_tiles + cut)))._replace(
            first_step=variable(T.Select(is_whole, 0, T.max(self._start - cut * steps, 0))),
            end_step=variable(T.Select(is_whole, steps, T.min(self._end - cut * steps, steps))),
            found=True,
            is_whole=is_whole,
            slot=block + cut,
        )

    def cut_tile(self, number: Any) -> tuple[Job, Any, Any]:
        """Gives one of stream-K's cut tiles, and where the slots of its pieces start and end."""
        first, last = (
            T.truncdiv(number * self.work.steps + step, self._share) for step in (0, self.work.steps - 1)
        )
        job = self._tile(variable(self._whole_tiles + number))
        return job, variable(first + number), variable(last + number + 1)

    def used_rows(self) -> Any:
        """Counts the rows that belong to any expert."""
        return self._experts.rows

    def _own_part(self, job: Job) -> Job:
        """The blocks of a cluster take a tile's steps in the order of their ranks."""
        if (ranks := self.work.schedule.ranks) == 1:
            return job
        first, last = ((self.block % ranks + end) * job.end_step // ranks for end in (0, 1))
        if isinstance(self.work.steps, int) and self.work.steps <= ranks:
            # If TileLang sees that a loop has at most one turn, it takes that turn even where there is none.
            first, last = variable(first), variable(last)
        return job._replace(first_step=first, end_step=last)

    def _needed_steps(self, job: Job) -> Job:
        """Cuts a job short as `steps` says. A tile that the counts do not ask for gets no steps."""
        if self._steps is not None:
            wanted = T.cast(self._steps(job), "int32")
            job = job._replace(end_step=variable(T.max(T.min(wanted, job.end_step), 0)))
        if job.found is True:
            return job
        return job._replace(end_step=variable(T.Select(job.found, job.end_step, 0)))

    def _tile(self, index: Any) -> Job:
        work = self.work
        if work.experts:
            return self._experts_tile(index)
        batch: list[Any] = []
        flat = rest = 0
        if work.batch:
            each = work.token_tiles * work.channel_tiles
            flat = rest = variable(index // each)
            for size in reversed(work.batch):
                batch, rest = [variable(rest % size), *batch], rest // size
            index = variable(index - flat * each)
        if work.schedule.in_bands:
            band = max(1, _BAND_TOKENS // work.tokens)
            down, across = in_bands(index, work.token_tiles, work.channel_tiles, band)
        else:
            down, across = index // work.channel_tiles, index % work.channel_tiles
        token, channel = down * work.tokens, across * work.channels
        job = Job(token, channel, 0, work.m, channel, 0, work.steps, work)
        return job._replace(batch=tuple(batch), flat_batch=flat)

    def _experts_tile(self, index: Any) -> Job:
        work = self.work
        token_tile = variable(index // work.channel_tiles)
        expert, token, first, end = self._experts[token_tile]
        start = expert * work.n
        channel = variable(start - start % work.alignment[1] + index % work.channel_tiles * work.channels)
        found = work.schedule.is_persistent or token_tile < work.token_tiles
        return Job(token, channel, first, end, channel - start, 0, work.steps, work, found, expert=expert)


@T.macro
def in_bands(index: Any, rows: Any, columns: Any, band: int) -> tuple[Any, Any]:
    """Gives the row and column of a tile, in an order that takes `band` rows at a time, column by column."""
    # TileLang would repeat the divisions at every use of an expression.
    row, column = T.alloc_var("int32"), T.alloc_var("int32")
    first, within = index // (band * columns) * band, index % (band * columns)
    height = T.min(band, rows - first)
    row = first + T.truncmod(within, height)
    column = T.truncdiv(within, height)
    return row, column
