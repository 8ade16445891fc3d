"""Writes the plan of prefill attention: Q, K and V are surveyed and quantized, and then multiplied."""

from typing import NamedTuple

import torch

from ..atoms import find_atoms
from ..atoms.table import family_of
from ..formats import Format
from ..formats.attention import TILE
from ..integers import ceil_div
from ..runtime import Target
from ..specs.attention import AttentionShape, AttentionSpec, width_of
from ..specs.operands import dtype_name
from .plan import Plan, Slot
from .quantize import empty_scales

_MOST_RUNS = 16
"""This many blocks survey a head of K or V, and each block that quantizes it adds up their results."""
_TILES_AT_ONCE, _WAVES_AT_ONCE = 32, 8
"""A launch takes this many tiles of each head's queries, or enough for so many waves of blocks.

Each tile keeps a row of scores for its mean, so all at once would take memory that grows as queries x keys.
"""


class _Operand(NamedTuple):
    codes: Slot
    scales: Slot
    units: Slot


def check_target(target: Target, format: Format) -> None:
    """Refuses a GPU without the block-scaled `mma.sync`, which alone lets P stay in registers."""
    atoms = (atom for atom in find_atoms(a=format, b=format) if family_of(atom) == "mma.sync")
    archs = dict.fromkeys(arch for atom in atoms for arch in atom.archs)
    if target.arch not in archs:
        raise ValueError(
            f"attention has kernels for {' and '.join(archs)}, and none for {target.arch}; use PyTorch's "
            f"scaled_dot_product_attention there, or check the arithmetic with emulate={next(iter(archs))!r}"
        )


def plan_attention(target: Target, spec: AttentionSpec, shape: AttentionShape, with_lse: bool) -> Plan:
    """Takes q, k and v as [batch, heads, tokens, size], and the scale. Gives the output and any LSE."""
    check_target(target, spec.format)
    plan = Plan(target, inputs=4)
    q, k, v, scale = plan.inputs
    heads, kv_heads = shape.batch * shape.heads, shape.batch * shape.kv_heads
    query_tiles, key_tiles = ceil_div(shape.queries, TILE), ceil_div(shape.keys, TILE)
    queries, query_means = _add_centred(plan, spec, q, heads, query_tiles, spans=query_tiles)
    keys, key_means = _add_centred(plan, spec, k, kv_heads, key_tiles, spans=1)
    values = _add_transposed(plan, spec, v, kv_heads, key_tiles)

    out = plan.empty((heads, shape.queries, spec.value_size), spec.dtype)
    lse = plan.empty((heads, shape.queries), torch.float32)
    at_once = min(query_tiles, max(_TILES_AT_ONCE, ceil_div(_WAVES_AT_ONCE * target.sm_count, heads)))
    workspace = plan.empty((heads * at_once * key_tiles * TILE,), torch.float32)
    scorer = dtype_name(spec.dtype), width_of(spec.head_size)
    for first in range(0, query_tiles, at_once):
        scores = plan.call(_front, workspace, heads, min(at_once, query_tiles - first), key_tiles * TILE)
        plan.launch(_operands("mean_scores"), scorer, k, key_means, query_means, first, scores)
        operands = *queries, *keys, *values, scores, first, shape.keys, shape.reach, scale
        plan.launch("attention.prefill:prefill_kernel", (spec, target), *operands, out, lse)
    return plan.returning(out, plan.call(_uncentred, lse, q, key_means, scale) if with_lse else None)


def _add_centred(
    plan: Plan, spec: AttentionSpec, x: Slot, heads: int, tiles: int, spans: int
) -> tuple[_Operand, Slot]:
    """Quantizes Q or K less the mean of each of a head's `spans`. Gives those means too."""
    width, span = width_of(spec.head_size), tiles // spans
    sums, _ = _add_survey(plan, spec, x, heads, tiles, width, ceil_div(span, _MOST_RUNS))
    sums = plan.call(torch.Tensor.view, sums, (heads, spans, -1, width))
    means = plan.empty((heads, spans, width), torch.float32)
    made = _empty_operand(plan, spec.format, heads * tiles * TILE, width, (heads * tiles,))
    arguments = spec.format, dtype_name(spec.dtype), width, plan.target.arch
    plan.launch(_operands("centring"), arguments, x, span * TILE, sums, means, *made)
    return made, means


def _add_transposed(plan: Plan, spec: AttentionSpec, v: Slot, heads: int, tiles: int) -> _Operand:
    width = width_of(spec.value_size)
    _, peaks = _add_survey(plan, spec, v, heads, tiles, width, ceil_div(tiles, _MOST_RUNS))
    made = _empty_operand(plan, spec.format, heads * width, tiles * TILE, (heads, width))
    arguments = spec.format, dtype_name(spec.dtype), width, plan.target.arch
    plan.launch(_operands("transposing"), arguments, v, peaks, *made)
    return made


def _add_survey(
    plan: Plan, spec: AttentionSpec, x: Slot, heads: int, tiles: int, width: int, run: int
) -> list[Slot]:
    """Gives each channel's sums and peaks, for each `run` of tiles."""
    found = [plan.empty((heads, ceil_div(tiles, run), width), torch.float32) for _ in range(2)]
    plan.launch(_operands("survey"), (dtype_name(spec.dtype), width), x, run * TILE, *found)
    return found


def _empty_operand(plan: Plan, format: Format, rows: int, k: int, units: tuple[int, ...]) -> _Operand:
    codes = plan.empty((rows, format.code_bytes(k)), torch.uint8)
    return _Operand(codes, empty_scales(plan, format, rows, k), plan.empty(units, torch.float32))


def _operands(name: str) -> str:
    return f"attention.prefill_operands:{name}_kernel"


def _front(workspace: torch.Tensor, heads: int, tiles: int, keys: int) -> torch.Tensor:
    return workspace[: heads * tiles * keys].view(heads, tiles, keys)


def _uncentred(lse: torch.Tensor, q: torch.Tensor, key_means: torch.Tensor, scale: float) -> torch.Tensor:
    """Adds what centring K took from all of a row's scores."""
    grouped = q.unflatten(1, (len(key_means) // len(q), -1))
    means = key_means[..., : q.shape[-1]].reshape(len(q), -1, 1, 1, q.shape[-1])
    return lse.add_((grouped * means).sum(-1).reshape(lse.shape), alpha=scale)
