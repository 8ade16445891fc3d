"""`decode_attention` attends to a paged cache with the newest tokens of each sequence."""

import math
from numbers import Real

import torch
from torch.compiler import is_compiling

from ..backends.kv_cache import plan_decode
from ..reference import kv_cache as reference
from ..specs.kv_cache import MOST_KEYS, DecodeSpec
from ..specs.operands import check_extents
from .call import find_launch
from .kv_cache import KVCache, checked_count, pages_of
from .library import Op
from .operands import check_float_dtype, refuse_gradient


def decode_attention(
    q: torch.Tensor,
    cache: KVCache,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    emulate: str | None = None,
) -> torch.Tensor:
    """Attends with `q`, [B, H, D] or [B, T, H, D], to a cache that already holds those tokens' own keys.

    Sequence b has `lengths[b]` keys, in the pages `page_table[b]`, and its T tokens are the last of them.
    Each token sees the keys up to its own, or only the last `window` of those. Head h reads the cache's head
    `h // (H / kv_heads)`. `scale` multiplies the scores, and is by default one over the root of D.

    Keys whose page is not in the table, or not in the cache, are left out, and a token that sees no key gives
    zeros. The result is like `q`, and has no gradient. A GPU gives the same bits on every run, and the host
    does not wait for it.
    """
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, not {type(cache).__name__}")
    _check_queries(q, cache)
    sequences = q.shape[0]
    cache._check_indices("page_table", page_table, "[B, pages of a sequence], for q's B", (sequences, None))
    cache._check_indices("lengths", lengths, "[B], for q's B", (sequences,))
    if page_table.shape[1] * cache.page_size > MOST_KEYS:
        raise ValueError(
            f"a row of page_table may cover at most {MOST_KEYS:,} keys; pass fewer of its columns"
        )
    if scale is not None and not isinstance(scale, int | float | Real):
        raise TypeError(f"scale must be a number or None, not {type(scale).__name__}")
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    scale = cache.head_dim**-0.5 if scale is None else float(scale)
    window = None if window is None else min(checked_count("window", window), MOST_KEYS)
    run = DECODE_ATTENTION if is_compiling() else _decode_attention
    return run(q, cache._data, cache._form, *cache._scales, page_table, lengths, scale, window, emulate)


def _check_queries(q: torch.Tensor, cache: KVCache) -> None:
    cache._check_tensor("q", q)
    check_float_dtype(q.dtype, "q")
    if q.ndim not in (3, 4) or q.shape[-1] != cache.head_dim:
        raise ValueError(
            f"q must be [B, H, {cache.head_dim}] or [B, T, H, {cache.head_dim}] for this cache's head_dim, "
            f"not {tuple(q.shape)}"
        )
    if q.shape[-2] % cache.kv_heads:
        raise ValueError(
            f"q's {q.shape[-2]} heads must be a multiple of the cache's {cache.kv_heads} kv_heads"
        )
    check_extents(**{"B x T x H": q.numel() // cache.head_dim})
    refuse_gradient(q, "q", "decode_attention")


def _decode_attention(
    q: torch.Tensor,
    data: torch.Tensor,
    form: str,
    k_scale: float,
    v_scale: float,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    scale: float,
    window: int | None,
    emulate: str | None,
) -> torch.Tensor:
    if q.is_meta or not (q.numel() and page_table.shape[1]):
        return q.new_zeros(q.shape)
    pages = pages_of(data, form, k_scale, v_scale)
    if q.is_cpu and emulate is None:
        with torch.autocast("cpu", enabled=False):
            tokens = q if q.ndim == 4 else q[:, None]
            return reference.decode_attention(tokens, pages, page_table, lengths, scale, window).view(q.shape)
    group = q.shape[-2] // pages.layout.heads
    spec = DecodeSpec(pages.format, pages.layout, group, q.dtype, page_table.dtype, lengths.dtype)
    launch = find_launch(
        plan_decode, q.device, emulate, spec, q.shape, page_table.shape[1], window or MOST_KEYS
    )
    return launch(q, data, data.shape[0], page_table, lengths, scale * k_scale, v_scale)


DECODE_ATTENTION = Op("decode_attention", _decode_attention, fake=lambda q, **_: q.new_empty(q.shape))
