# mypy: disable-error-code="valid-type"
"""Builds flash attention on the block-scaled MMA. P goes from one product to the next in registers."""

import math
from functools import partial
from typing import Any

import tilelang.language as T

from ...atoms import find_atom
from ...formats.attention import TILE, probability_scale
from ...integers import round_up
from ...layouts import KMAJOR_CHUNK
from ...macros import BlockMma, Job, Pipeline, Schedule, Stage, variable
from ...macros.passes import OWN_GUARDS
from ...runtime import Target
from ...specs.attention import AttentionSpec, width_of
from ...specs.operands import dtype_name
from ...tiling import Tile

_WARPS = (8, 1)
_MOST_VALUE_COLUMNS = 128
"""Registers hold the sums of this many channels of V beside the scores. Wider heads take several jobs."""
_LOWEST = -3.0e38
"""A row's largest score starts finite, so that a step whose keys are all hidden subtracts no infinities."""


def prefill_tiles(spec: AttentionSpec, arch: str) -> tuple[Tile, Tile]:
    """Gives the tiles of Q @ K.T and of P @ V."""
    atom = find_atom(arch, spec.format, spec.format)
    depth = round_up(width_of(spec.head_size), KMAJOR_CHUNK.tile[1] * spec.format.block_size)
    columns = min(width_of(spec.value_size), _MOST_VALUE_COLUMNS)
    return Tile(atom, (TILE, TILE, depth), _WARPS, stages=1), Tile(atom, (TILE, columns, TILE), _WARPS)


def prefill_kernel(spec: AttentionSpec, target: Target) -> Any:
    """Attends with the tiles of queries that `MeanScores` has, which are those from `first_tile` on.

    The operands are those of `prefill_operands`. Query i sees the keys up to i + reach. `Lse` gets the
    log-sum-exp of the scores with the centred keys.
    """
    qk, pv = map(BlockMma, prefill_tiles(spec, target.arch))
    width, value_width, columns = width_of(spec.head_size), width_of(spec.value_size), pv.tile.n
    names = "heads", "kv_heads", "queries", "count", "steps", "query_tiles", "key_tiles"
    heads, kv_heads, queries, count, steps, query_tiles, key_tiles = map(T.dynamic, names)
    p_scale = probability_scale(spec.format)
    p_unit = p_scale or 1.0

    def kv_head_of(job: Job) -> Any:
        return job.batch[0] // (heads // kv_heads)

    def per_row() -> Any:
        return T.alloc_fragment((TILE,), "float32")

    @T.macro
    def load(K: Any, SFK: Any, Vt: Any, SFV: Any, stage: Stage, job: Job, step: Any) -> None:
        kv_head = variable(kv_head_of(job))
        stage.k.load(K, SFK, kv_head * steps + step, 0)
        stage.v.load(Vt, SFV, kv_head * (value_width // columns) + job.block_n, step)

    @T.macro
    def start(Q: Any, SFQ: Any, QUnits: Any, KUnits: Any, first_tile: Any, job: Job) -> Any:
        q, top, total = qk.a.alloc_shared(), per_row(), per_row()
        tile = variable(job.batch[0] * T.ceildiv(queries, TILE) + first_tile + job.block_m)
        q.load(Q, SFQ, tile, 0)
        T.fill(top, _LOWEST)
        T.clear(total)
        q_unit, first_key_tile = variable(QUnits[tile]), variable(kv_head_of(job) * steps)
        return q, lambda step: q_unit * KUnits[first_key_tile + step], top, total, pv.alloc_accumulator()

    @T.macro
    def multiply(
        MeanScores: Any,
        scale: Any,
        last_key: Any,
        stage: Stage,
        q: Any,
        unit_of: Any,
        top: Any,
        total: Any,
        out: Any,
    ) -> None:
        p, fading, added = qk.alloc_accumulator(), per_row(), per_row()
        job, key, unit = stage.job, stage.step * TILE, variable(unit_of(stage.step))
        qk(q, stage.k, p)
        for i, j in T.Parallel(TILE, TILE):
            p[i, j] = (p[i, j] * unit + MeanScores[job.batch[0], job.block_m, key + j]) * scale
        if key + TILE - 1 > last_key(job, 0):
            for i, j in T.Parallel(TILE, TILE):
                p[i, j] = T.Select(key + j <= last_key(job, i), p[i, j], -T.infinity("float32"))
        T.copy(top, fading)
        T.reduce_max(p, top, clear=False)
        for i, j in T.Parallel(TILE, TILE):
            p[i, j] = T.exp2(p[i, j] - top[i])
        T.reduce_sum(p, added)
        for i in T.Parallel(TILE):
            fading[i] = T.exp2(fading[i] - top[i])
            total[i] = total[i] * fading[i] + added[i]
        for i, j in T.Parallel(TILE, columns):
            out[i, j] *= fading[i]
        pv(pv.a.from_fragment(p, p_scale), stage.v, out)

    @T.macro
    def finish(
        VUnits: Any,
        Out: Any,
        Lse: Any,
        first_tile: Any,
        job: Job,
        q: Any,
        unit_of: Any,
        top: Any,
        total: Any,
        out: Any,
    ) -> None:
        head, first, kv_head = job.batch[0], first_tile * TILE + job.token, variable(kv_head_of(job))
        factor = per_row()
        for i in T.Parallel(TILE):
            factor[i] = p_unit / total[i]
            if first + i < queries and job.channel == 0:
                Lse[head, first + i] = (top[i] + T.log2(total[i])) * math.log(2)
        for i, j in T.Parallel(TILE, columns):
            if first + i < queries and job.channel + j < spec.value_size:
                mean = out[i, j] * factor[i] * VUnits[kv_head, job.channel + j]
                Out[head, first + i, job.channel + j] = T.Select(total[i] == 0, T.float32(0), mean)

    @T.prim_func
    def prefill_attention(
        Q: qk.a.codes(TILE * query_tiles, width),
        SFQ: qk.a.scales(TILE * query_tiles, width),
        QUnits: T.Tensor((query_tiles,), "float32"),
        K: qk.b.codes(TILE * key_tiles, width),
        SFK: qk.b.scales(TILE * key_tiles, width),
        KUnits: T.Tensor((key_tiles,), "float32"),
        Vt: pv.b.codes(value_width * kv_heads, TILE * steps),
        SFV: pv.b.scales(value_width * kv_heads, TILE * steps),
        VUnits: T.Tensor((kv_heads, value_width), "float32"),
        MeanScores: T.Tensor((heads, count, TILE * steps), "float32"),
        first_tile: T.int32,
        keys: T.int32,
        reach: T.int32,
        scale: T.float32,
        Out: T.Tensor((heads, queries, spec.value_size), dtype_name(spec.dtype)),
        Lse: T.Tensor((heads, queries), "float32"),
    ) -> None:
        T.annotate_pass_configs(OWN_GUARDS)
        last_key = partial(_last_key, first_tile, keys, reach)
        pipeline = Pipeline(
            pv,
            Schedule.per_tile(),
            (TILE * count, spec.value_size, TILE * steps),
            batch=heads,
            operands={"k": qk.b, "v": pv.b},
            accumulators=0,
            steps=lambda job: last_key(job, TILE - 1) // TILE + 1,
            dependent_launch=target.dependent_launch,
        )
        pipeline.run(
            partial(load, K, SFK, Vt, SFV),
            partial(multiply, MeanScores, scale * math.log2(math.e), last_key),
            partial(finish, VUnits, Out, Lse, first_tile),
            start=partial(start, Q, SFQ, QUnits, KUnits, first_tile),
        )

    return prefill_attention


def _last_key(first_tile: Any, keys: Any, reach: Any, job: Job, row: Any) -> Any:
    """Gives the last key that a row of the job's tile sees. It is negative if the row sees none."""
    return T.min(first_tile * TILE + job.token + row + reach, keys - 1)
