"""Holds what a pipeline is to run, and the parts of running it that do not depend on how tiles are loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import tilelang.language as T

from ...specs.epilogue import STAGED_ROWS, staging_bytes
from ...tiling import Tile
from ...tiling.schedule import Work
from .. import passes
from ..accumulator import Accumulator
from ..block_mma import BlockMma
from ..jobs import Job, Jobs
from ..loads import Loader, Window
from ..operand import Operand, SharedOperand
from ..output import OutputParameters
from ..sums import Sums
from ..team import Role, Team, call_in
from .rehearsal import rehearse, shared_bytes

_ENOUGH_STAGES = 3
"""Beyond this many stages, nothing else in shared memory grows with them."""
_TILELANGS_BYTES = 3 * 1024
"""This is room for the barriers, and for the workspaces that TileLang adds to reductions."""
_WARPGROUP_STAGED_SUMS = 64 * 128
"""Hopper and SM100 have the room to stage this many sums at a time, which saves barriers."""


class Stage:
    """Holds one step's tile of each operand, as an attribute with the operand's name.

    By default those are `a` for M's side and `b` for N's. In `load` they offer the loads of a
    `SharedOperand`, and in `multiply` they go to a `BlockMma`. `job` and `step` say where the pipeline is.
    """

    def __init__(self, tiles: Mapping[str, Any], job: Job, step: Any) -> None:
        self.job, self.step, self._names = job, step, list(tiles)
        vars(self).update(tiles)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a stage has no operand {name!r}; it has {', '.join(vars(self).get('_names', ()))}"
        )


class State(NamedTuple):
    """Holds what lives from a job's first step to its end."""

    accumulators: tuple[Accumulator, ...]
    own: tuple[Any, ...]
    """This is what the author's `start` returned."""

    def settle(self) -> None:
        for acc in self.accumulators:
            acc.settle()


@dataclass(frozen=True)
class Program:
    """Holds a pipeline's options, and the author's macros."""

    mma: BlockMma
    work: Work
    operands: Mapping[str, Operand]
    accumulators: int
    swapped: bool
    dependent_launch: bool
    load: Callable[..., None]
    multiply: Callable[..., None] | None
    finish: Callable[..., None]
    start: Callable[..., Any] | None
    partials: Any = None
    """This is stream-K's workspace, as a matrix."""

    @property
    def tile(self) -> Tile:
        return self.mma.tile

    @property
    def is_plain(self) -> bool:
        """Tells whether all but the loads are the library's own, and so need no guards or barriers added."""
        return self.multiply is None and self.start is None and isinstance(self.finish, OutputParameters)

    def set_pass_configs(self) -> None:
        passes.add_pass_configs(passes.OWN_SYNCHRONISATION if self.is_plain else passes.OWN_ROLES)

    def role(self, team: Team) -> Role:
        return Role(
            replace(team, staged_rows=self._staged_rows), self.tile, self.swapped, bool(self.work.experts)
        )

    def stages(
        self, emit: Callable[[int], None], most: int, least: int, teams: int = 1, other_bytes: int = 0
    ) -> int:
        """Counts the stages that fit beside all else, and refuses a tile of which too few do.

        `emit(stages)` traces the kernel. Only that shows what an author's macros allocate.
        """
        each = sum(operand.tile.stage_bytes for operand in self.operands.values())
        if isinstance(self.finish, OutputParameters) and self.is_plain:
            rows = 0 if self.finish.staging is None else teams * min(self._staged_rows, self.work.tokens)
            beside = other_bytes + staging_bytes(rows, self.work.channels) + self.tile.fixed_bytes
        else:
            trial = min(most, _ENOUGH_STAGES)
            beside = shared_bytes(rehearse(partial(emit, trial))) - trial * each + _TILELANGS_BYTES
        limit = self.tile.shared_limit
        if beside + least * each > limit:
            raise ValueError(
                f"this pipeline needs {least} x {each:,} bytes of shared memory for its stages and "
                f"{beside:,} for all else, and a block has {limit:,}; use a smaller tile"
            )
        return min(most, (limit - beside) // each)

    def trace_load(self, job: Job, step: Any, take: Callable[[str, Window], None]) -> None:
        loaders = {name: Loader(operand, partial(take, name)) for name, operand in self.operands.items()}
        self.load(Stage(loaders, job, step), job, step)

    def rehearse_step(self, on_step: Callable[[Job, Any], None]) -> Any:
        """Traces `on_step` for a job and a step of which nothing is known."""

        def emit() -> None:
            with T.Kernel(1) as unknown:
                job = Job._make([unknown] * len(Job._fields))
                job = job._replace(work=self.work, batch=(unknown,) * len(self.work.batch))
                on_step(job, unknown)

        return rehearse(emit)

    def begin(self, role: Role, job: Job) -> State:
        own = () if self.start is None else call_in(role, self.start, job)
        own = () if own is None else tuple(own) if isinstance(own, tuple | list) else (own,)
        return State(tuple(self.mma.alloc_registers() for _ in range(self.accumulators)), own)

    def step(
        self,
        role: Role,
        tiles: Mapping[str, SharedOperand],
        job: Job,
        step: Any,
        state: State,
        release: passes.Release,
    ) -> None:
        if self.multiply is None:
            a, b = tiles.values()
            for each in (a, b):
                each.check_loaded()
            ordered = (b, a) if self.swapped else (a, b)
            call_in(role, self.mma.multiply, *ordered, *state.accumulators, release)
            return
        call_in(role, self.multiply, Stage(tiles, job, step), *state.accumulators, *state.own)
        if release is not None:
            release()

    @T.inline
    def end(self, role: Role, job: Job, state: State) -> None:
        """Finishes a whole tile, or leaves a piece of one for stream-K's second kernel."""
        if job.is_whole:
            call_in(role, self.finish, job, *state.accumulators, *state.own)
        else:
            sums = Sums.of_accumulator(self.tile, state.accumulators[0].values, role.team, self.swapped)
            sums.store(self.partials, job.slot * self.work.tokens, 0, job.end_row - job.token)

    def clear_rest(self, role: Role, jobs: Jobs, threads: int) -> None:
        for output in role.outputs:
            output.clear_rest(jobs, threads)

    @property
    def _staged_rows(self) -> int:
        if not self.tile.by_warpgroups:
            return STAGED_ROWS // 2
        return _WARPGROUP_STAGED_SUMS // self.work.channels // 8 * 8
