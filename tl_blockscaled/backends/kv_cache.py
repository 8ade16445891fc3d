"""Writes the plans that append to a paged KV cache, and that attend to it."""

from typing import NamedTuple

import torch

from ..integers import ceil_div
from ..runtime import Target
from ..specs.kv_cache import AppendSpec, DecodeSpec
from ..tensor import aligned
from ..toolchain import get_arch
from .plan import Plan
from .tensors import has_aligned_rows, strided_rows

STEP_KEYS = 16
"""A warp takes this many keys at a time."""

MMA_ROWS = 8
"""An instruction takes this many rows of queries. A row is one head of one token."""

PARTIAL_EXTRA = 4
"""A row's partial result has this many floats after its sums: its top score, its total, and padding."""


class DecodeTile(NamedTuple):
    rows: int
    warps: int
    blocks_per_sm: int

    @staticmethod
    def default(spec: DecodeSpec, tokens: int) -> "DecodeTile":
        """Registers decide: a lane holds its share of the queries, of the sums, and of one step's codes."""
        rows = 2 * MMA_ROWS if tokens * spec.group > MMA_ROWS and spec.head_dim <= 128 else MMA_ROWS
        if rows * spec.head_dim > MMA_ROWS * 128:
            return DecodeTile(rows, 8, 1)
        has_room = spec.format.element.bits == 4 and spec.dtype != torch.float32
        return DecodeTile(rows, 8 if has_room else 6, 2)


def plan_append(target: Target, spec: AppendSpec) -> Plan:
    """The inputs are the cache's bytes, k, v, the slots, and the two tensor scales."""
    plan = Plan(target, inputs=6)
    data, k, v, slots, *scales = plan.inputs
    width = spec.layout.heads * spec.layout.blocks * spec.format.block_size
    rows = [plan.call(_aligned_rows, x, width) for x in (k, v)]
    slots = plan.call(torch.Tensor.contiguous, slots)
    plan.launch("attention.append:append_kernel", (spec, target), *rows, slots, data, *scales)
    return plan.returning(data)


def plan_decode(
    target: Target, spec: DecodeSpec, shape: tuple[int, ...], table_width: int, window: int
) -> Plan:
    """The inputs are q, the cache's bytes and count of pages, the page table, the lengths and two factors.

    The first factor multiplies the scores, and the second the result.
    """
    if get_arch(target.arch).is_amd:
        raise ValueError(f"decode_attention has kernels for NVIDIA's GPUs, and none for {target.arch}")
    plan, tokens = Plan(target, inputs=7), shape[1] if len(shape) == 4 else 1
    q, data, pages, table, lengths, *factors = plan.inputs
    tile = DecodeTile.default(spec, tokens)
    units = shape[0] * spec.layout.heads * ceil_div(tokens * spec.group, tile.rows)
    keys = min(table_width * spec.layout.tokens, window + tokens - 1)
    laps = units * (ceil_div(keys, STEP_KEYS * tile.warps) + 1)
    blocks = min(laps, target.sm_count * tile.blocks_per_sm)

    out = plan.empty(shape, spec.dtype)
    partials = plan.empty((2 * blocks, tile.rows, spec.head_dim + PARTIAL_EXTRA), torch.float32)
    owned = plan.empty((blocks, 2), torch.int32)
    operands = (
        plan.call(_aligned_rows, q, shape[-2] * shape[-1]),
        plan.joined(data, 1),
        plan.call(strided_rows, table),
        plan.call(torch.Tensor.contiguous, lengths),
    )
    results = plan.joined(out, 2), partials, owned
    sizes = pages, tokens, window
    plan.launch("attention.decode:decode_kernel", (spec, tile, target), *operands, *results, *sizes, *factors)
    plan.launch("attention.merge:merge_kernel", (spec, tile.rows, target), *results, tokens, factors[1])
    return plan.returning(out)


def _aligned_rows(x: torch.Tensor, width: int) -> torch.Tensor:
    """Gives a row for each token. A slice of a joined projection is read where it lies."""
    rows = x.detach().reshape(-1, width)
    return rows if rows.stride(1) == 1 and has_aligned_rows(rows) else aligned(rows)
