# mypy: disable-error-code="valid-type"
"""Multiplies a few tokens of 16-bit or FP8 activations by quantized weights, whose reading is the whole cost.

Weights go from global memory straight to registers, and take the 16-row side of `mma.sync`. A block owns a
few strips of rows, for all of K or for its part of a cluster's. Its warps take turns along K.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import tilelang.language as T

from ....backends.decoding.configs import SmallMConfig
from ....integers import ceil_div
from ....layouts.strips import RECORD_K, STRIP_ROWS
from ....macros import instructions
from ....macros.bits import WARP_LANES
from ....macros.codes import SOURCE
from ....macros.instructions import wait_for_inputs
from ....macros.jobs import Job, Jobs
from ....macros.output import OutputParameters
from ....macros.passes import OWN_SYNCHRONISATION
from ....macros.prepared.table import table_param
from ....macros.prepared.token_scales import declare_token_scales
from ....runtime import Target
from ....specs.gemm import GemmSpec
from ....toolchain.targets import VECTOR_BYTES
from ..order import activation_rows, declare_order
from .pairs import PairStep
from .quads import QuadStep
from .step import Held
from .sums import finish
from .weights import RowMajorWeights, StripWeights


def small_m_gemm(spec: GemmSpec, tile: SmallMConfig, target: Target, static_m: int | None) -> Any:
    """Builds the kernel. If the weights are repacked, `W` is strips and `SFW` is the decoding's table."""
    m, n, k, decoding = static_m or T.dynamic("m"), spec.weight_rows, spec.token_k, spec.decoding
    assert decoding is not None
    weights = StripWeights(decoding.strips, n, spec.k) if spec.storage else RowMajorWeights(spec.w, n, spec.k)
    scales_param = weights.scales_param() if isinstance(weights, RowMajorWeights) else table_param(decoding)
    stepper: Any = (QuadStep if decoding.is_fp8 else PairStep)(tile, decoding, weights)  # type: ignore[arg-type]
    strips = ceil_div(n, STRIP_ROWS)
    rows = activation_rows(spec, m)
    steps, vector_k = ceil_div(spec.k, stepper.k), VECTOR_BYTES // decoding.operand.itemsize
    groups, threads = tile.groups, tile.threads
    ahead = min(tile.prefetch_records, ceil_div(spec.k, RECORD_K) // tile.split_k)
    cluster = tile.split_k if tile.split_k > 1 else None

    def find_sources(Order: Any, job: Job, lines: tuple[Any, ...]) -> Callable[[Any, int], Any]:
        """Gives the row of the activations for a group of tokens, and one of a lane's `lines` in it."""

        def row(group: Any, which: int) -> Any:
            return T.min(job.token + 8 * group + lines[which], job.end_row - 1)

        if Order is None:
            return row
        listed = T.alloc_local((groups, len(lines)), "int32")
        for group, which in product(range(groups), range(len(lines))):
            T.buffer_store(listed, Order[row(group, which)], [group, which])
        return lambda group, which: listed[group, which]

    @T.macro
    def load(operands: Any, held: Held, slot: int, origin: Any, step: Any) -> None:
        A, SFA, W, SFW = operands
        sources, first_strip, g, q = origin
        for strip in T.unroll(tile.strips):
            overhangs = strips % tile.strips != 0 or spec.experts is not None
            source = T.int64(T.min(first_strip + strip, strips - 1) if overhangs else first_strip + strip)
            stepper.load_weights(W, SFW, source, step, g, q, held, slot * tile.strips + strip)
        for group in T.unroll(groups):
            token = T.int64(sources(group, 0))
            for half in (0, 1):
                column = step * stepper.k + (2 * q + half) * vector_k
                inside = None if k == steps * stepper.k else column < k
                held.tokens[slot * groups + group, 4 * half : 4 * half + 4] = T.ldg128(
                    A[token, column], inside
                )
            if SFA is not None:
                for own in (0, 1):
                    row = T.int64(sources(group, 1 + own))
                    held.token_scales[slot * groups + group, own] = SFA[row * steps + step]

    @T.prim_func
    def small_m(
        A: T.Tensor((rows, k), decoding.token_dtype),
        W: weights.codes_param(),
        SFW: scales_param,
    ) -> None:
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        SFA = declare_token_scales(decoding, rows, spec.k)
        Order = declare_order(spec, m)
        output, jobs = OutputParameters.of(spec, m, target.arch, Order), Jobs(tile.work(spec, target, m))
        with T.Kernel(jobs.blocks, threads=threads, cluster_dims=cluster) as block:
            T.import_source(instructions.SOURCE + SOURCE)
            T.annotate_min_blocks_per_sm(tile.blocks_per_sm)
            codes = T.alloc_local((tile.depth * tile.strips, stepper.code_words), "uint32")
            scales = T.alloc_local((tile.depth * tile.strips, weights.scale_words), "uint32")
            tokens = T.alloc_local((tile.depth * groups, 8), "uint32")
            token_scales = T.alloc_local((tile.depth * groups, 2), "float32")
            acc = T.alloc_local((tile.strips, groups, 4), "float32")

            thread = T.get_thread_binding()
            warp, g, q = thread // WARP_LANES, thread % WARP_LANES // 4, thread % 4
            if not spec.knows_jobs_early:
                wait_for_inputs(target.dependent_launch)
            jobs.start(block)
            job = jobs[0]
            first_strip = job.channel // STRIP_ROWS
            stream = thread % weights.prefetch_streams
            prefetched = first_strip + thread // weights.prefetch_streams
            if ahead and job.found and prefetched < T.min(first_strip + tile.strips, strips):
                weights.prefetch(W, prefetched, stream, job.first_step * (stepper.k // RECORD_K), ahead)
            if spec.knows_jobs_early:
                wait_for_inputs(target.dependent_launch)

            if job.found:
                held = Held(codes, scales, tokens, token_scales)
                origin = find_sources(Order, job, (g, 2 * q, 2 * q + 1)), first_strip, g, q
                T.clear(acc)
                first, end = warp + job.first_step, job.end_step
                for slot in tuple(range(tile.depth)):
                    if first + slot * tile.warps < end:
                        load((A, SFA, W, SFW), held, slot, origin, first + slot * tile.warps)
                lookup = stepper.alloc_lookup(SFW)
                stride = tile.depth * tile.warps
                for turn in T.unroll(ceil_div(steps, stride * tile.split_k), unroll_factor=1):
                    for slot in tuple(range(tile.depth)):
                        step = turn * stride + slot * tile.warps + first
                        if step < end:
                            stepper.multiply(held, slot, step, q, lookup, acc)
                        if step + stride < end:
                            load((A, SFA, W, SFW), held, slot, origin, step + stride)
                finish(tile, acc, decoding.unit, job, block % tile.split_k, output)
            output.clear_rest(jobs, threads)

    return small_m
