"""A paged KV cache in plain PyTorch: appending to it, reading it, and attending to it."""

from typing import NamedTuple

import torch

from ..formats import Format
from ..layouts.pages import KEYS, VALUES, PageLayout
from ..tensor import QuantizedTensor, scale_layout
from .chunks import row_chunks
from .dequantize import dequantize
from .quantize import quantize


class Pages(NamedTuple):
    """Holds a cache's bytes, as [pages, bytes of a page], with what they mean."""

    data: torch.Tensor
    format: Format
    rule: str
    layout: PageLayout
    k_scale: float
    v_scale: float

    @property
    def head_dim(self) -> int:
        return self.layout.blocks * self.format.block_size

    def has(self, slots: torch.Tensor) -> torch.Tensor:
        return (slots >= 0) & (slots < len(self.data) * self.layout.tokens)


def append(cache: Pages, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    for chunk in row_chunks(len(slots), k.shape[1] * k.shape[2]):
        kept = cache.has(own := slots[chunk].long())
        for half, x in ((KEYS, k), (VALUES, v)):
            q = quantize(x[chunk][kept], cache.format, cache.rule, _tensor_scale(cache, half))
            rows, row_places, scale_places = _places(cache, half, own[kept])
            rows[row_places] = q.codes
            cache.data.view(-1)[scale_places] = q.scale_bytes().view(scale_places.shape)


def read(cache: Pages, half: int, slots: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Gives [slots, heads, head_dim], with zeros for a slot that the cache does not have."""
    out = cache.data.new_zeros((len(slots), cache.layout.heads, cache.head_dim), dtype=dtype)
    for chunk in row_chunks(len(slots) if len(cache.data) else 0, out.shape[1] * out.shape[2]):
        kept = cache.has(own := slots[chunk].long())
        rows, row_places, scale_places = _places(cache, half, own * kept)
        scales = scale_layout(cache.format).pack(cache.data.view(-1)[scale_places].flatten(0, 1))
        q = QuantizedTensor(
            rows[row_places], scales, cache.format, out[chunk].shape, _tensor_scale(cache, half)
        )
        out[chunk] = dequantize(q, dtype).masked_fill_(~kept[:, None, None], 0)
    return out


def decode_attention(
    q: torch.Tensor,
    cache: Pages,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    scale: float,
    window: int | None,
) -> torch.Tensor:
    """Takes `q` as [sequences, tokens, heads, head_dim], and computes in float32."""
    out, tokens, page_size = q.new_zeros(q.shape), q.shape[1], cache.layout.tokens
    for sequence, length in enumerate(lengths.tolist()):
        first = 0 if window is None else max(length - tokens + 1 - window, 0)
        end = min(length, page_table.shape[1] * page_size)
        if end <= first:
            continue
        keys = torch.arange(first, end, device=q.device)
        pages = page_table[sequence, keys // page_size].long()
        kept = (pages >= 0) & (pages < len(cache.data))
        keys, slots = keys[kept], (pages * page_size + keys % page_size)[kept]
        k, v = (read(cache, half, slots, torch.float32) for half in (KEYS, VALUES))
        for chunk in row_chunks(tokens, q.shape[2] * len(keys)):
            ages = torch.arange(tokens, device=q.device)[chunk, None] + (length - tokens) - keys
            unseen = (ages < 0) if window is None else (ages < 0) | (ages >= window)
            groups = q[sequence, chunk].float().unflatten(1, (cache.layout.heads, -1))
            scores = torch.einsum("thgd,khd->hgtk", groups, k).mul_(scale).masked_fill_(unseen, -torch.inf)
            weights = scores.softmax(-1).masked_fill_(unseen.all(-1, keepdim=True), 0)
            out[sequence, chunk] = torch.einsum("hgtk,khd->thgd", weights, v).flatten(1, 2)
    return out


def _tensor_scale(cache: Pages, half: int) -> torch.Tensor | None:
    scale = cache.k_scale if half == KEYS else cache.v_scale
    return cache.data.new_full((), scale, dtype=torch.float32) if cache.format.has_tensor_scale else None


def _places(cache: Pages, half: int, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Gives a view with a row of codes from every byte on, each head's row in it, and its scales' bytes."""
    layout, device = cache.layout, slots.device
    start, token = (slots // layout.tokens * layout.nbytes)[:, None], (slots % layout.tokens)[:, None]
    head, block = torch.arange(layout.heads, device=device), torch.arange(layout.blocks, device=device)
    rows = cache.data.view(-1).unfold(0, layout.code_bytes, 1)
    scales = start[..., None] + layout.scale(half, token[..., None], head[:, None], block)
    return rows, start + layout.code(half, token, head, 0), scales
