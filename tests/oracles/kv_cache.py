"""vLLM's page, byte by byte, and attention over it in float64. It restates the layout, and imports none."""

import ml_dtypes
import numpy as np
import torch


def parts_of(cache, slot, half, order="HND", interleaved=False):
    """Where in `cache.data[page]` a slot's codes [heads, bytes] and scales [heads, blocks] lie."""
    tokens, heads, dim = cache.page_size, cache.kv_heads, cache.head_dim
    width, blocks = (dim // 2, dim // 16) if str(cache.format) == "nvfp4" else (dim, dim // 32)
    token, head, block = slot % tokens, np.arange(heads)[:, None], np.arange(blocks)

    def row(token):
        return head * tokens + token if order == "HND" else token * heads + head

    start = half * -(-tokens * heads * (width + blocks) // 16) * 16
    scale_token = token
    if half and interleaved:
        scale_token, block = divmod(dim // 4 * (token // 4) + 4 * block + token % 4, blocks)
    scales = start + tokens * heads * width + row(scale_token) * blocks + block
    return start + row(token) * width + np.arange(width), scales


def values_at(cache, slots, half, **layout):
    """float64 [slots, heads, head_dim]."""
    data, out = cache.data.cpu().numpy(), np.zeros((len(slots), cache.kv_heads, cache.head_dim))
    for n, slot in enumerate(slots):
        codes, scales = (data[slot // cache.page_size][at] for at in parts_of(cache, slot, half, **layout))
        if str(cache.format) == "nvfp4":
            codes = np.stack((codes & 15, codes >> 4), -1).view(ml_dtypes.float4_e2m1fn)
            scales = scales.view(ml_dtypes.float8_e4m3fn)
        else:
            codes, scales = codes.view(ml_dtypes.float8_e4m3fn), scales.view(ml_dtypes.float8_e8m0fnu)
        blocks = codes.astype(np.float64).reshape(*scales.shape, -1) * scales.astype(np.float64)[..., None]
        out[n] = blocks.reshape(cache.kv_heads, -1) * (cache.v_scale if half else cache.k_scale)
    return torch.from_numpy(out)


def attention(q, cache, table, lengths, scale=None, window=None, **layout):
    """One token at a time, each over a list of the slots that it sees."""
    queries = (q if q.ndim == 4 else q[:, None]).cpu().double()
    out, size = torch.zeros_like(queries), cache.page_size
    for b, (pages, length) in enumerate(zip(table.tolist(), lengths.tolist(), strict=True)):
        keys = [n for n in range(min(length, len(pages) * size)) if 0 <= pages[n // size] < cache.pages]
        slots = [pages[n // size] * size + n % size for n in keys]
        k, v = (
            values_at(cache, slots, half, **layout).repeat_interleave(q.shape[-2] // cache.kv_heads, 1)
            for half in (0, 1)
        )
        for t, query in enumerate(queries[b]):
            last = length - queries.shape[1] + t
            seen = [i for i, n in enumerate(keys) if n <= last and (window is None or n > last - window)]
            scores = (k[seen] * query).sum(-1) * (q.shape[-1] ** -0.5 if scale is None else scale)
            out[b, t] = (scores.softmax(0)[..., None] * v[seen]).sum(0)
    return out.view(q.shape)
