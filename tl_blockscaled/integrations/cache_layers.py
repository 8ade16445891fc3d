"""Layers of transformers' cache that keep a `KVCache`: what all of them do, and the one that grows."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import CacheLayerMixin

from ..formats import Format
from ..ops.kv_cache import KVCache
from ..specs.kv_cache import HEAD_DIMS
from .attending import Arrival, Decoding, Prompt, by_tokens
from .ledger import PAGE_SIZE, Ledger, Step

_PROMPT_BINADE = 8
"""A tensor scale puts the prompt's largest magnitude just below 2 to this power, a tenth of NVFP4's range."""
_LEAST_TENSOR_SCALE = 2.0**-3
"""No scale is less than this. A short prompt's keys and values may be far smaller than later ones."""


class Settings(NamedTuple):
    format: Format
    rule: str
    prefill: Format | None
    centre_keys: bool
    emulate: str | None


class Memo:
    """Lets the layers that have one window do each step's bookkeeping once between them."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[tuple[Any, ...], Any]] = {}

    def once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Tensors count as the same only if they are one object."""
        known, result = self._last.get(function.__name__, ((), None))
        if not known or not all(map(_is_same, known, arguments)):
            result = function(*arguments)
            self._last[function.__name__] = arguments, result
        return result


class QuantizedLayer(CacheLayerMixin):
    """Its keys and values are [batch, heads, tokens, size], as transformers has them."""

    is_croppable, supports_early_init = True, False

    def __init__(self, settings: Settings, window: int | None) -> None:
        super().__init__()
        self.settings, self.window, self.is_sliding = settings, window, window is not None
        self.pages: Any = None
        self.key_means: Any = None

    def reset(self) -> None:
        self.is_initialized, self.pages, self.key_means = False, None, None

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Does nothing, since the first step chooses the scales."""

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        arrival = Arrival(self.take, key_states, value_states)
        return arrival, arrival

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes -n to remove the last n tokens, not {tokens_to_remove}")
        if self.is_initialized:
            self._take_back(-int(tokens_to_remove))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.is_initialized:
            indices = torch.as_tensor(indices)
            own, rings = (
                indices.to(self.pages.device),
                self.pages.data.unflatten(0, (len(self.key_means), -1)),
            )
            self._keep(indices, rings[own].flatten(0, 1), self.key_means[own])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(len(self.key_means)).repeat_interleave(repeats))

    def get_max_cache_shape(self) -> int:
        """Older releases of transformers ask by this name."""
        return self.get_max_length()

    @abstractmethod
    def take(self, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> Decoding | Prompt:
        """Stores the new tokens, and gives the way to attend to all that they may see."""

    @abstractmethod
    def _take_back(self, count: int) -> None: ...

    @abstractmethod
    def _keep(self, sequences: torch.Tensor, data: torch.Tensor, key_means: torch.Tensor) -> None:
        """Keeps only these sequences, whose pages and means are given."""

    def _check(self, k: torch.Tensor, v: torch.Tensor, lengths: torch.Tensor) -> None:
        if len(k) != len(lengths) or k.device != lengths.device:
            raise ValueError(
                f"the cache holds {len(lengths)} sequences on {lengths.device}, and got {len(k)} on "
                f"{k.device}; call its reset() first"
            )
        if (size := max(k.shape[-1], v.shape[-1])) > HEAD_DIMS[-1]:
            raise ValueError(f"a quantized cache takes heads of at most {HEAD_DIMS[-1]}, not {size}")

    def _follow(self, before: Ledger, step: Step, k: torch.Tensor, v: torch.Tensor) -> Decoding | Prompt:
        """Does to the pages what `step` says."""
        if not self.is_initialized:
            self._start(k, v, step)
        prompt = self._prompt(before, step, k, v) if step.page_table is None else None
        if step.moves is not None:
            data = self.pages.data.new_zeros((len(k) * step.after.pages, self.pages.data.shape[1]))
            data[step.moves[1]] = self.pages.data[step.moves[0]]
            self.pages = self._holding(data)
        self._append(k, v, step.slots)
        self.is_initialized = True
        return prompt or self._decoding(step.page_table, step.after.lengths, v)

    def _start(self, k: torch.Tensor, v: torch.Tensor, step: Step) -> None:
        """Takes the keys' means and the tensor scales from the prompt."""
        real = (step.ranks >= 0)[:, None, :, None]
        keys, values = (each.nan_to_num(0.0, 0.0, 0.0).where(real, 0) for each in (k, v))
        means = keys.sum(2, keepdim=True, dtype=torch.float32) / real.sum(2, keepdim=True).clamp(min=1)
        self._make_room(keys, values, means if self.settings.centre_keys else means.zero_(), step.after.pages)

    def _make_room(self, k: torch.Tensor, v: torch.Tensor, key_means: torch.Tensor, pages: int) -> None:
        """Each sequence gets so many `pages`."""
        settings, self.key_means = self.settings, key_means
        options: dict[str, Any] = {"rule": settings.rule}
        if settings.format.has_tensor_scale:
            peaks = torch.stack([each.abs().amax().float() for each in (k, v)])
            for name, binade in zip(("k_scale", "v_scale"), peaks.frexp()[1].tolist(), strict=True):
                options[name] = max(2.0 ** (binade - _PROMPT_BINADE), _LEAST_TENSOR_SCALE)
        head_dim = next(size for size in HEAD_DIMS if size >= max(k.shape[-1], v.shape[-1]))
        sizes = len(k) * pages, PAGE_SIZE, k.shape[1], head_dim
        self.pages = KVCache(*sizes, settings.format, k.device, **options)

    def _append(self, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        centred = k - self.key_means if self.settings.centre_keys else k
        keys, values = by_tokens(centred, self.pages), by_tokens(v, self.pages)
        self.pages.append(keys.flatten(0, 1), values.flatten(0, 1), slots, emulate=self.settings.emulate)

    def _decoding(self, page_table: Any, lengths: torch.Tensor, v: torch.Tensor) -> Decoding:
        return Decoding(self.pages, page_table, lengths, self.window, v.shape[-1], self.settings.emulate)

    def _prompt(self, before: Ledger, step: Step, k: torch.Tensor, v: torch.Tensor) -> Prompt:
        if before.end:
            keys, values = (each.transpose(1, 2) for each in self.pages.read(before.slots(before.visible)))
            keys, values = keys[..., : k.shape[-1]] + self.key_means, values[..., : v.shape[-1]]
            k, v = torch.cat((keys.to(k.dtype), k), 2), torch.cat((values.to(v.dtype), v), 2)
        real = torch.cat((before.visible, step.ranks), 1) >= 0 if step.after.has_padding else None
        format = self.settings.prefill if step.is_causal else None
        return Prompt(k, v, before.columns(step.ranks.shape[1]), real, format, self.settings.emulate)

    def _holding(self, data: torch.Tensor) -> KVCache:
        old = self.pages
        options = {"k_scale": old.k_scale, "v_scale": old.v_scale, "rule": self.settings.rule, "data": data}
        return KVCache(len(data), PAGE_SIZE, old.kv_heads, old.head_dim, old.format, **options)


class GrowingLayer(QuantizedLayer):
    """Counts its tokens on the host, and takes pages as it needs them."""

    def __init__(self, settings: Settings, window: int | None, memo: Memo) -> None:
        super().__init__(settings, window)
        self.record_past, self._memo = False, memo
        self._ledger: Any = None

    def get_seq_length(self) -> int:
        return self._ledger.end if self.is_initialized else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        visible = self._ledger.visible.shape[1] if self.is_initialized else 0
        return visible + query_length, self.get_seq_length() - visible

    def get_max_length(self) -> int:
        return -1 if self.window is None else self.window

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    @torch.compiler.disable
    def take(self, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> Decoding | Prompt:
        once = self._memo.once
        before = self._ledger if self.is_initialized else once(Ledger.empty, self.window, len(k), k.device)
        self._check(k, v, before.lengths)
        step = once(Ledger.advanced, before, mask, k.shape[2], self.record_past, bool(self.settings.prefill))
        way, self._ledger = self._follow(before, step, k, v), step.after
        return way

    def _take_back(self, count: int) -> None:
        if count >= self._ledger.end:
            self.reset()
        else:
            self._ledger = self._memo.once(Ledger.cropped, self._ledger, count)

    def _keep(self, sequences: torch.Tensor, data: torch.Tensor, key_means: torch.Tensor) -> None:
        self.pages, self.key_means = self._holding(data), key_means
        self._ledger = self._memo.once(Ledger.selected, self._ledger, sequences)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, int | torch.device) and a == b)
