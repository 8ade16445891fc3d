# mypy: disable-error-code="valid-type"
"""Multiplies 16-bit or FP8 activations by quantized weights on Hopper's wgmma.

The operands are swapped: weights are decoded into the register operand, and tokens are the instruction's N.
One warp feeds a ring of stages by TMA. Blocks are persistent, or else a cluster of them shares one tile's K.
Only a transposed tile has its tokens in registers.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import tilelang.language as T

from ....backends.decoding.configs import WgmmaConfig
from ....macros import codes, instructions
from ....macros.instructions import wait_for_inputs
from ....macros.jobs import Jobs
from ....macros.lookup import hold_int4_constants
from ....macros.output import OutputParameters
from ....macros.passes import OWN_SYNCHRONISATION
from ....macros.prepared.consumer import Consumer
from ....macros.prepared.table import stage_table, table_param
from ....macros.prepared.token_scales import declare_token_scales
from ....macros.prepared.transposed import TransposedConsumer
from ....macros.ring import Hooks
from ....macros.team import Team
from ....runtime import Target
from ....specs.gemm import GemmSpec
from ..order import activation_rows, declare_order
from .cluster import reduce_share
from .main_loop import FIRST_FREE_BARRIER, MainLoop, sync_consumers
from .share import Share, alloc_staged
from .stages import Stages, alloc_stages


def wgmma_gemm(spec: GemmSpec, tile: WgmmaConfig, target: Target, static_m: int | None) -> Any:
    """Builds the kernel. `W` is strips, and `Table` is the decoding's table, if it has one."""
    decoding, m = spec.decoding, static_m or T.dynamic("m")
    assert decoding is not None
    tile.check(decoding)
    tile.check_for(spec)
    rows = activation_rows(spec, m)
    work, cluster = tile.work(spec, target, m), tile.split_k if tile.split_k > 1 else None

    @T.macro
    def multiply_and_store(loop: MainLoop, share: Share) -> None:
        factors = share.load(decoding.unit)
        loop.multiply(share.job.first_step, share.job.end_step)
        if cluster is None:
            loop.stages.release_previous()
            share.store(loop.consumer.acc, factors)
        else:
            share.store(reduce_share(share, loop.consumer.acc, loop.stages.tokens), factors)
            T.cluster_wait()

    def at_least_width(loop: MainLoop, share: Share, widths: list[int]) -> None:
        """Takes the first of `widths` that covers the job's rows. Each has sums and an epilogue of its own,
        since ptxas finds no registers for sums that several instructions share.
        """
        width, *wider = widths

        def emit() -> None:
            multiply_and_store(
                replace(loop, consumer=loop.consumer.narrowed(width)), replace(share, width=width)
            )

        if not wider:
            return emit()
        with T.If(share.job.end_row - share.job.token <= width):
            with T.Then():
                emit()
            with T.Else():
                at_least_width(loop, share, wider)

    @T.macro
    def consume(stages: Stages, jobs: Jobs, Table: Any, output: OutputParameters, warp: Any) -> None:
        table = stage_table(decoding, Table) if decoding.uses_table else None
        if decoding.uses_table:
            sync_consumers(tile)
        lookup = hold_int4_constants() if decoding.looks_up_integers else table
        kind = TransposedConsumer if tile.transposed else Consumer
        consumer = kind.alloc(tile, decoding, cluster is not None, stages.token_scales)
        consumer.point_at(stages.tokens, stages.weights)
        consumer.start_turns()
        staged = alloc_staged(tile)
        for number in T.serial(jobs.count):
            job = jobs[number]
            loop = MainLoop(consumer, stages, lookup)
            share = Share(tile, job, jobs.block % tile.split_k, output, staged, tile.tokens)
            if isinstance(consumer, TransposedConsumer):
                loop.multiply(job.first_step, job.end_step)
                stages.release_previous()
                team = Team(tile.consumer_threads, barrier=FIRST_FREE_BARRIER, staged_rows=tile.staged_tokens)
                output.store_sums(consumer.sums(team), job)
            elif spec.experts is None:
                multiply_and_store(loop, share)
            else:
                at_least_width(loop, share, tile.widths)
        consumer.finish_turns()
        output.clear_rest(jobs, tile.consumer_threads)

    @T.prim_func
    def wgmma(
        A: T.Tensor((rows, spec.token_k), decoding.token_dtype),
        W: T.Tensor(decoding.strips.shape(spec.weight_rows, spec.k), "uint32"),
        Table: table_param(decoding),
    ) -> None:
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        SFA = declare_token_scales(decoding, rows, spec.k)
        Order = declare_order(spec, m)
        output, jobs = OutputParameters.of(spec, m, target.arch, Order), Jobs(work)
        with T.Kernel(jobs.blocks, threads=tile.threads, cluster_dims=cluster) as block:
            T.import_source(instructions.SOURCE + codes.SOURCE)
            T.annotate_min_blocks_per_sm(tile.blocks_per_sm)
            stages = alloc_stages(tile, decoding, Order)
            wait_for_inputs(target.dependent_launch and not spec.knows_jobs_early)
            wait = partial(wait_for_inputs, target.dependent_launch and spec.knows_jobs_early)
            hooks = Hooks(partial(stages.prefetch, W, jobs), wait, stages.begin)
            roles = partial(stages.fill, A, SFA, W), partial(consume, stages, jobs, Table, output)
            stages.ring.run(jobs, block, stages.crew, *roles, hooks=hooks)

    return wgmma
