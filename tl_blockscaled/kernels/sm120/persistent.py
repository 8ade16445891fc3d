"""The persistent GEMM: one warp feeds a ring of stages by TMA, and two warpgroups multiply."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ...integers import ceil_div
from ...macros import BlockMma, assembly, instructions
from ...macros.bits import variable
from ...macros.buffers import named
from ...tiling.tile import WARPGROUP_THREADS
from ..gemm.decoding import OWN_SYNCHRONISATION, DecodingGemm
from ..raster import place
from .output import QUAD, Output
from .stages import Stages
from .tile import CONSUMER_THREADS, PersistentTile, Work

_FIRST_TURN_BARRIER = 1
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
"""Between them, the 168 that each of three warpgroups is launched with."""
_MOST_ACCUMULATORS_AS_LAUNCHED = 64


@dataclass(frozen=True)
class _Job:
    """What a block does in one turn: a whole tile, or a piece of one whose sums go to `slot`."""

    blocks: tuple[Any, Any]
    first_step: Any
    last_step: Any
    is_whole: Any = True
    slot: Any = None


class _Jobs:
    """One block's part of the work."""

    def __init__(self, work: Work, block: Any) -> None:
        self._work, self._block = work, block
        self.turns = self._whole_turns = variable(ceil_div(work.whole_tiles - block, work.tile.blocks))
        if work.tile.split_k:
            share, steps = variable(work.share), work.steps
            self._start = variable(block * share)
            self._end = variable(T.min(self._start + share, work.cut_tiles * steps))
            pieces = T.truncdiv(self._end - 1, steps) - T.truncdiv(self._start, steps) + 1
            self.turns = variable(self._whole_turns + T.Select(self._start < self._end, pieces, 0))

    def __getitem__(self, turn: Any) -> _Job:
        work, whole = self._work, self._block + turn * self._work.tile.blocks
        if not work.tile.split_k:
            return _Job(self._place(whole), 0, work.steps)
        is_whole = turn < self._whole_turns
        cut = variable(T.truncdiv(self._start, work.steps) + turn - self._whole_turns)
        return _Job(
            self._place(T.Select(is_whole, whole, work.whole_tiles + cut)),
            variable(T.Select(is_whole, 0, T.max(self._start - cut * work.steps, 0))),
            variable(T.Select(is_whole, work.steps, T.min(self._end - cut * work.steps, work.steps))),
            is_whole,
            self._block + cut,
        )

    def _place(self, index: Any) -> tuple[Any, Any]:
        work = self._work
        return place(variable(index), work.token_tiles, work.channel_tiles, work.tile.tokens)


def _alloc_accumulator(tile: PersistentTile) -> Any:
    acc = named("acc", T.alloc_local((tile.accumulators,), tile.atom.accumulator))
    with assembly.declare_mma(tile.atom):
        T.evaluate(T.clear(acc))
    return acc


@T.macro
def _produce(tile: PersistentTile, jobs: _Jobs, stages: Stages) -> None:
    for turn in T.serial(jobs.turns):
        job = jobs[turn]
        for step in T.serial(job.first_step, job.last_step):
            stages.fill(tile.in_order(*job.blocks), step)


@T.macro
def _consume(
    tile: PersistentTile, team: Any, jobs: _Jobs, stages: Stages, output: Output, partials: Any
) -> None:
    thread = T.get_thread_binding() % tile.threads
    for turn in T.serial(jobs.turns):
        job = jobs[turn]
        if tile.teams == 1 or turn % tile.teams == team:
            acc = _alloc_accumulator(tile)
            # A team that ran ahead would also mistake an earlier lap of the ring for its own.
            if tile.teams > 1 and turn > 0:
                instructions.barrier_sync(_FIRST_TURN_BARRIER + team, CONSUMER_THREADS)
            for step in T.serial(job.first_step, job.last_step):
                stages.multiply(tile.in_order(*job.blocks), step, acc)
            if tile.teams > 1 and turn + 1 < jobs.turns:
                instructions.barrier_arrive(_FIRST_TURN_BARRIER + 1 - team, CONSUMER_THREADS)
            if job.is_whole:
                output.store(acc, thread, job.blocks)
            else:
                output.store_piece(acc, thread, partials, job.slot)
        else:
            stages.ring.skip(job.last_step - job.first_step)


def persistent_gemm(problem: DecodingGemm, tile: PersistentTile) -> Any:
    """The parameters of the full-tile GEMM, and last `partials`, which only split K uses."""
    m, n, k, epilogue, mma = problem.rows(), problem.n, problem.k, problem.epilogue, BlockMma(tile)
    work, (tokens, weights) = Work(tile, m, n, k), tile.in_order(mma.a, mma.b)
    sharers = ceil_div(work.cut_tiles * work.steps, T.max(work.share, 1))
    quads, lanes = tile.accumulators // QUAD, tile.atom.lanes
    is_widened = tile.atom.a.is_widened or tile.atom.b.is_widened
    # Only a whole warpgroup can give up its registers.
    trades_registers = tile.accumulators > _MOST_ACCUMULATORS_AS_LAUNCHED or is_widened
    threads = CONSUMER_THREADS + (WARPGROUP_THREADS if trades_registers else lanes)

    @T.prim_func
    def sm120_persistent_gemm(
        a_codes: tokens.codes(m, k),  # type: ignore[valid-type]
        a_scales: tokens.scales(m, k),  # type: ignore[valid-type]
        w_codes: weights.codes(n, k),  # type: ignore[valid-type]
        w_scales: weights.scales(n, k),  # type: ignore[valid-type]
        a_scale: epilogue.a_scale_param(m),  # type: ignore[valid-type]
        w_scale: epilogue.w_scale_param(n),  # type: ignore[valid-type]
        bias: epilogue.bias_param(n),  # type: ignore[valid-type]
        out: epilogue.out_param(m, n),  # type: ignore[valid-type]
        partials: T.Tensor(tile.partials_shape if tile.split_k else (1,), "float32"),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        output = Output(tile, epilogue, a_scale, w_scale, bias, out)
        with T.Kernel(T.min(work.whole_tiles + sharers, tile.blocks), threads=threads) as block:
            T.import_source(instructions.SOURCE)
            stages = Stages(mma, *tile.in_order((a_codes, a_scales), (w_codes, w_scales)))
            jobs = _Jobs(work, block)
            stages.ring.start()
            problem.wait_for_inputs()
            # After a shuffle, ptxas knows that a warp branches as one, and uses uniform registers.
            warp = variable(T.shfl_sync(T.get_thread_binding() // lanes, 0))
            if warp >= CONSUMER_THREADS // lanes:
                if trades_registers:
                    T.dec_max_nreg(_PRODUCER_REGISTERS)
                if warp == CONSUMER_THREADS // lanes:
                    _produce(tile, jobs, stages)
            else:
                if trades_registers:
                    T.inc_max_nreg(_CONSUMER_REGISTERS)
                _consume(tile, warp // (tile.threads // lanes), jobs, stages, output, partials)
        if tile.split_k:
            with T.Kernel(T.max(work.cut_tiles * quads, 1), threads=tile.threads) as part:
                problem.wait_for_inputs()
                if work.cut_tiles > 0:
                    output.add_pieces(work, partials, part // quads, part % quads, T.get_thread_binding())

    return sm120_persistent_gemm
