"""Appends to a paged KV cache, reads it and attends to it, in plain PyTorch."""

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


@torch.inference_mode()
def append(cache: Pages, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    """Like the kernel, it writes to pages that were made in any mode."""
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
        attending = _Attending(q[sequence], cache.layout.heads, length, scale, window)
        for chunk in row_chunks(end - first, cache.layout.heads * cache.head_dim):
            keys = torch.arange(first + chunk.start, min(first + chunk.stop, end), device=q.device)
            pages = page_table[sequence, keys // page_size].long()
            kept = (pages >= 0) & (pages < len(cache.data))
            slots = (pages * page_size + keys % page_size)[kept]
            if len(slots):
                attending.add(
                    keys[kept], *(read(cache, half, slots, torch.float32) for half in (KEYS, VALUES))
                )
        out[sequence] = attending.result()
    return out


class _Attending:
    """Keeps a running softmax for the tokens of one sequence, so that its keys can come a chunk at a time."""

    def __init__(self, q: torch.Tensor, kv_heads: int, length: int, scale: float, window: int | None) -> None:
        self._q, self._scale, self._window = q.float().unflatten(1, (kv_heads, -1)), scale, window
        self._positions = torch.arange(length - len(q), length, device=q.device)
        self._sums = torch.zeros_like(self._q)
        self._total = torch.zeros_like(self._sums[..., :1])
        # The top score starts finite, so that a chunk of unseen keys subtracts no infinities.
        self._top = torch.full_like(self._total, torch.finfo(torch.float32).min)

    def add(self, positions: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
        for own in row_chunks(len(self._q), self._total[0].numel() * len(k)):
            ages = self._positions[own, None, None, None] - positions
            unseen = (ages < 0) if self._window is None else (ages < 0) | (ages >= self._window)
            scores = torch.einsum("thgd,khd->thgk", self._q[own], k).mul_(self._scale)
            top = scores.masked_fill_(unseen, -torch.inf).amax(-1, keepdim=True).maximum(self._top[own])
            weights, fading = (scores - top).exp_(), (self._top[own] - top).exp_()
            self._sums[own] = self._sums[own] * fading + torch.einsum("thgk,khd->thgd", weights, v)
            self._total[own] = self._total[own] * fading + weights.sum(-1, keepdim=True)
            self._top[own] = top

    def result(self) -> torch.Tensor:
        """A token that has seen no key gives zeros."""
        return (self._sums / self._total.masked_fill(self._total == 0, 1)).flatten(1, 2)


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
