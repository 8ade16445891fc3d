"""`decode_attention` attends to a paged cache with the newest tokens of each sequence."""

import torch

from ..backends.kv_cache import plan_decode
from ..reference import kv_cache as reference
from ..specs.kv_cache import MOST_KEYS, DecodeSpec
from .attention_arguments import refuse_gradient, score_scale
from .call import find_launch, runs_kernels
from .kv_cache import KVCache, pages_of
from .library import Op, needs_op
from .limits import check_decoding_sizes
from .operands import check_floats, check_indices, check_same_device, checked_count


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

    A row of `page_table` covers at most 2^30 keys, and a greater length counts as that. Where a token could
    see `keys` of them, B x T x H x (keys / 96 + 2) is at most 2^31 - 2^16, and so is H x D.
    """
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, not {type(cache).__name__}")
    _check_queries(q, cache)
    _check_by_sequence("page_table", page_table, ("B", "pages of a sequence"), q)
    _check_by_sequence("lengths", lengths, ("B",), q)
    scale = score_scale(scale, cache.head_dim)
    window = None if window is None else min(checked_count("window", window), MOST_KEYS)
    run = DECODE_ATTENTION if needs_op(q, emulate) else _decode_attention
    return run(q, cache._data, cache._form, *cache._scales, page_table, lengths, scale, window, emulate)


def _check_queries(q: torch.Tensor, cache: KVCache) -> None:
    check_floats(q, "q")
    check_same_device("q", q, "the cache", cache._data)
    if q.ndim not in (3, 4) or q.shape[-1] != cache.head_dim:
        raise ValueError(
            f"q must be [B, H, {cache.head_dim}] or [B, T, H, {cache.head_dim}] for this cache's head_dim, "
            f"not {tuple(q.shape)}"
        )
    if q.shape[-2] % cache.kv_heads:
        raise ValueError(
            f"q's {q.shape[-2]} heads must be a multiple of the cache's {cache.kv_heads} kv_heads"
        )
    refuse_gradient(q, "q", "decode_attention")


def _check_by_sequence(name: str, x: torch.Tensor, axes: tuple[str, ...], q: torch.Tensor) -> None:
    check_indices(x, name)
    check_same_device(name, x, "the cache", q)
    if x.ndim != len(axes) or x.shape[0] != q.shape[0]:
        raise ValueError(
            f"{name} must be [{', '.join(axes)}], where q's B is {q.shape[0]}, not {tuple(x.shape)}"
        )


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
    pages = pages_of(data, form, k_scale, v_scale)
    check_decoding_sizes(q.shape, page_table.shape[1] * pages.layout.tokens, window)
    has_kernel = not q.is_meta and runs_kernels(q.device, emulate)
    if q.is_meta or not (q.numel() and page_table.shape[1]):
        return q.new_zeros(q.shape)
    if not has_kernel:
        with torch.autocast("cpu", enabled=False):
            tokens, lengths = q if q.ndim == 4 else q[:, None], lengths.clamp(0, MOST_KEYS)
            return reference.decode_attention(tokens, pages, page_table, lengths, scale, window).view(q.shape)
    group = q.shape[-2] // pages.layout.heads
    spec = DecodeSpec(pages.format, pages.layout, group, q.dtype, page_table.dtype, lengths.dtype)
    launch = find_launch(
        plan_decode, q.device, emulate, spec, q.shape, page_table.shape[1], window or MOST_KEYS
    )
    return launch(q, data, data.shape[0], page_table, lengths, scale * k_scale, v_scale)


DECODE_ATTENTION = Op("decode_attention", _decode_attention, fake=lambda q, **_: q.new_empty(q.shape))
