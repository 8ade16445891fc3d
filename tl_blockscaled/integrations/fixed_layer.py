"""A quantized cache's layer of a fixed size, so that its steps compile and replay in a CUDA graph."""

from dataclasses import replace
from typing import Any

import torch
from torch.compiler import is_compiling

from ..integers import ceil_div
from .attending import Decoding, Prompt
from .cache_layers import QuantizedLayer, Settings
from .ledger import MOST_DECODED_TOKENS, PAGE_SIZE, Ledger

_SKIPPED = (
    "with max_cache_len, every step must reach the cache's first and last layers; call reset() if a step was "
    "interrupted, or leave max_cache_len out if the model skips layers"
)


class Counts:
    """Holds a ledger in tensors that stay where they are, for all the layers that have one window.

    The first of those layers works out each step, and the last one enters it.
    """

    def __init__(self, window: int | None, positions: int) -> None:
        self.window, self.positions, self.layers = window, positions, 0
        self.pages = ceil_div(positions, PAGE_SIZE)
        self.ranks: Any = None
        self.lengths: Any = None
        self.end: Any = None
        self.page_table: Any = None
        self.step: Any = None

    def empty(self, batch: int, device: torch.device) -> Ledger:
        return replace(Ledger.empty(self.window, batch, device), pages=self.pages, is_fixed=True)

    def read(self) -> Ledger:
        end, fewest = torch.stack((self.end, self.lengths.min())).tolist()
        fields = self.window, self.ranks[:, :end], self.lengths, end, self.pages
        return Ledger(*fields, has_padding=fewest < end, is_fixed=True)

    def write(self, ledger: Ledger) -> None:
        if not _is_like(self.lengths, ledger.lengths):
            self.ranks = _static(ledger.ranks.new_zeros((len(ledger.lengths), self.positions)))
            self.lengths = _static(torch.zeros_like(ledger.lengths))
            self.end, self.page_table = _static(ledger.lengths.new_zeros(())), _static(ledger.page_table())
        self.ranks[:, : ledger.end] = ledger.ranks
        self.lengths.copy_(ledger.lengths)
        self.end.fill_(ledger.end)

    @torch.inference_mode()
    def clear(self) -> None:
        self.step = None
        if self.end is not None:
            self.end.zero_(), self.lengths.zero_()

    def check_turn(self, layer: int) -> None:
        if (self.step is None) != (layer == 0):
            raise ValueError(_SKIPPED)

    def plan_on_device(self, tokens: int, mask: torch.Tensor | None) -> None:
        """Takes every new token to be real. What the host would refuse, the device can only assert."""
        ranks = self.lengths[:, None] + torch.arange(tokens, device=self.lengths.device)
        is_served = self.end + tokens <= self.positions
        if mask is not None:
            seen = ranks + 1 if self.window is None else (ranks + 1).clamp(max=self.window)
            is_served = is_served & (mask[:, 0].sum(-1) == seen).all()
        torch._assert_async(
            is_served, "a quantized cache is past max_cache_len, or its padding is not masked"
        )
        slots = torch.where(ranks < self.positions, self.page_table[:, :1] * PAGE_SIZE + ranks, -1)
        self.step = ranks, slots.flatten(), self.lengths + tokens

    def enter_on_device(self) -> None:
        (ranks, _, lengths), self.step = self.step, None
        positions = self.end + torch.arange(ranks.shape[1], device=ranks.device)
        self.ranks.index_copy_(1, positions.clamp(max=self.positions - 1), ranks)
        self.lengths.copy_(lengths)
        self.end.add_(ranks.shape[1])


class FixedLayer(QuantizedLayer):
    """Holds every position, even under a sliding window."""

    is_compileable = True

    def __init__(self, settings: Settings, window: int | None, counts: Counts) -> None:
        super().__init__(settings, window)
        self._counts, self._number = counts, counts.layers
        counts.layers += 1

    def reset(self) -> None:
        """Keeps its tensors and scales, which a CUDA graph may hold."""
        self.is_initialized = False
        self._counts.clear()

    def get_seq_length(self) -> Any:
        if self.is_initialized and self._counts.end is None:
            raise ValueError(_SKIPPED)
        return self._counts.end if self.is_initialized else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._counts.positions, 0

    def get_max_length(self) -> int:
        return self._counts.positions

    def take(self, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> Decoding | Prompt:
        self._counts.check_turn(self._number)
        is_traced = is_compiling() or (k.is_cuda and torch.cuda.is_current_stream_capturing())
        if not (is_traced and self.is_initialized and k.shape[2] <= MOST_DECODED_TOKENS):
            return self._take_on_host(k, v, mask)
        counts = self._counts
        self._check(k, v, counts.lengths)
        if self._number == 0:
            counts.plan_on_device(k.shape[2], mask)
        _, slots, lengths = counts.step
        self._append(k, v, slots)
        if self._is_last:
            counts.enter_on_device()
        return self._decoding(counts.page_table, lengths, v)

    @property
    def _is_last(self) -> bool:
        return self._number == self._counts.layers - 1

    @torch.compiler.disable
    def _take_on_host(self, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> Decoding | Prompt:
        counts = self._counts
        if self._number == 0:
            before = counts.read() if self.is_initialized else counts.empty(len(k), k.device)
            self._check(k, v, before.lengths)
            if (end := before.end + k.shape[2]) > counts.positions:
                raise ValueError(f"the cache has a max_cache_len of {counts.positions}, and needs {end}")
            counts.step = before, before.advanced(mask, k.shape[2], True, bool(self.settings.prefill))
        before, step = counts.step
        self._check(k, v, before.lengths)
        way = self._follow(before, step, k, v)
        if self._is_last:
            counts.write(step.after)
            counts.step = None
        return way

    def _make_room(self, k: torch.Tensor, v: torch.Tensor, key_means: torch.Tensor, pages: int) -> None:
        if _is_like(self.key_means, key_means):
            self.key_means.copy_(key_means)
        else:
            super()._make_room(k, v, key_means, pages)
            _static(self.pages.data), _static(self.key_means)

    def _take_back(self, count: int) -> None:
        if self._is_last and count:
            before = self._counts.read()
            self._counts.write(before.cropped(min(count, before.end)))

    def _keep(self, sequences: torch.Tensor, data: torch.Tensor, key_means: torch.Tensor) -> None:
        if not _is_like(self.key_means, key_means):
            self.pages, self.key_means = self._holding(_static(data)), _static(key_means)
        else:
            self.pages.data.copy_(data)
            self.key_means.copy_(key_means)
        if self._is_last:
            self._counts.write(self._counts.read().selected(sequences))


def _is_like(held: torch.Tensor | None, new: torch.Tensor) -> bool:
    return held is not None and (held.shape, held.device) == (new.shape, new.device)


def _static(tensor: torch.Tensor) -> torch.Tensor:
    """Without this mark, a compiled step's CUDA graph would work on a copy."""
    torch._dynamo.mark_static_address(tensor)
    return tensor
