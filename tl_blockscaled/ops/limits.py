"""States the size limits of the ops. PyTorch's twins keep the kernels' limits, so every device has the same.

An op checks them when it runs, before it allocates or compiles. It does not while it is traced, where
comparing a symbolic size with a limit would put a bound on that size.
"""

import math
from collections.abc import Sequence

from ..backends.quantize import LONGEST_ROW
from ..formats.attention import TILE
from ..integers import round_up
from ..specs.kv_cache import MOST_KEYS
from ..specs.operands import MAX_EXTENT, check_extents

_MOST_TOKENS = 1 << 29
"""A token may become three rows of a GEMM, or be padded to a round count, and that must fit in 32 bits."""

_LEAST_LAP_KEYS = 96
"""The smallest block of the decoding kernel takes this many keys in one lap."""


def check_rows(shape: Sequence[int]) -> None:
    """These are the limits of a tensor that is quantized or dequantized."""
    check_extents(rows=math.prod(shape[:-1]), K=shape[-1])


def check_training_sizes(shape: Sequence[int], weight_shape: Sequence[int]) -> None:
    _check("the count of tokens", math.prod(shape[:-1]), _MOST_TOKENS, "split the batch")
    check_extents(N=weight_shape[0], K=weight_shape[1])


def check_moe_sizes(slots: int, experts: int, hidden: int, intermediate: int) -> None:
    _check("tokens x top k", slots, _MOST_TOKENS, "split the batch")
    for name, rows in (("E x 2I", 2 * intermediate), ("E x H", hidden)):
        _check(name, experts * rows, MAX_EXTENT, "share the experts among several calls")


def check_scaled_by_token(name: str, width: int, scale_name: str) -> None:
    """One block holds a whole row in its registers to find that row's tensor scale."""
    _check(f"with a tensor scale for each token, {name}", width, LONGEST_ROW, f"give {scale_name}")


def check_attention_sizes(all_heads: int, queries: int, keys: int) -> None:
    """The kernels lay the heads of all sequences end to end, each in whole tiles of tokens."""
    rows = all_heads * (round_up(queries, TILE) + round_up(keys, TILE))
    _check("batch x heads x (queries + keys)", rows, MAX_EXTENT, "split the batch, the heads or the keys")


def check_cache_sizes(pages: int, page_bytes: int) -> None:
    _check("pages", pages, MAX_EXTENT, "use fewer pages of more tokens")
    _check("a page's size in bytes", page_bytes, MOST_KEYS, "use more pages of fewer tokens")


def check_slot_count(tokens: int, kv_heads: int) -> None:
    _check("tokens x kv_heads", tokens * kv_heads, MAX_EXTENT, "pass fewer slots at a time")


def check_decoding_sizes(shape: Sequence[int], table_keys: int, window: int | None) -> None:
    """`shape` is that of the queries. The kernel numbers the laps of all of them in 32 bits."""
    _check("the count of keys in a row of page_table", table_keys, MOST_KEYS, "pass fewer of its columns")
    tokens = shape[1] if len(shape) == 4 else 1
    keys = table_keys if window is None else min(table_keys, window + tokens - 1)
    laps = math.prod(shape[:-1]) * (keys // _LEAST_LAP_KEYS + 2)
    _check("H x D", shape[-2] * shape[-1], MAX_EXTENT, "pass fewer heads at a time")
    _check("B x T x H x (keys / 96 + 2)", laps, MAX_EXTENT, "split the batch, or pass a narrower page_table")


def _check(name: str, size: int, most: int, way_out: str) -> None:
    if size > most:
        raise ValueError(f"{name} is at most {most:,}, not {size:,}; {way_out}")
