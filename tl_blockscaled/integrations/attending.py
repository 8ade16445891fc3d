"""The attention function for transformers, and the two ways in which it attends to a quantized cache.

transformers gives a cache no mask, and only the mask tells padding from tokens. So a layer's `update` only
hands the new keys and values on, as an `Arrival`, and the attention function has them stored.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..formats import Format
from ..ops.attention import attention
from ..ops.decode_attention import decode_attention
from ..ops.kv_cache import KVCache

NAME = "tl_blockscaled"

_UNSERVED = {"softcap": "capped scores", "s_aux": "attention sinks", "position_bias": "a bias on the scores"}


class Decoding(NamedTuple):
    """Attends to the pages, which hold the new tokens too."""

    pages: KVCache
    page_table: torch.Tensor
    lengths: torch.Tensor
    window: int | None
    value_size: int
    emulate: str | None

    def attend(
        self, module: Any, q: torch.Tensor, mask: Any, scale: float, others: dict[str, Any]
    ) -> torch.Tensor:
        given = by_tokens(q, self.pages), self.pages, self.page_table, self.lengths
        out = decode_attention(*given, scale=scale, window=self.window, emulate=self.emulate)
        return out[..., : self.value_size].contiguous()


class Prompt(NamedTuple):
    """Attends to the new keys and values as they came, after any earlier ones, dequantized."""

    k: torch.Tensor
    v: torch.Tensor
    columns: slice
    """These are the keys' columns of the mask."""
    real: torch.Tensor | None
    """If the batch has any padding, this tells which keys are not."""
    format: Format | None
    """The format for `attention`, which is set only where the mask asks for causality and no more."""
    emulate: str | None

    def attend(
        self, module: Any, q: torch.Tensor, mask: Any, scale: float, others: dict[str, Any]
    ) -> torch.Tensor:
        if self.format is None:
            own = None if mask is None else mask[..., self.columns]
            return sdpa_attention_forward(module, q, self.k, self.v, own, scaling=scale, **others)[0]
        options: dict[str, Any] = {"scale": scale, "format": self.format, "emulate": self.emulate}
        # Under autocast, a rotary embedding leaves q and k wider than v.
        q, k, v = q.to(self.v.dtype), self.k.to(self.v.dtype), self.v
        if self.real is None:
            return attention(q, k, v, causal="bottom_right", **options).transpose(1, 2).contiguous()
        out = q.new_zeros((len(q), q.shape[2], q.shape[1], v.shape[-1]))
        for n, keys in enumerate(self.real):
            queries = keys[-q.shape[2] :]
            given = q[n][:, queries], k[n][:, keys], v[n][:, keys]
            out[n, queries] = attention(*given, causal="bottom_right", **options).transpose(0, 1)
        return out


class Arrival:
    """Stands for both keys and values, from `update` to the attention function. Any other use is refused."""

    def __init__(self, take: Callable[..., Decoding | Prompt], k: torch.Tensor, v: torch.Tensor) -> None:
        self._take, self._k, self._v = take, k, v
        self._way: Decoding | Prompt | None = None

    def to(self, device: Any) -> "Arrival":
        """A layer that shares another's keys and values asks for them on its own device."""
        return self if device == self._k.device else _refuse()

    def attend(
        self, module: Any, q: torch.Tensor, mask: Any, scale: float, others: dict[str, Any]
    ) -> torch.Tensor:
        _check_options(module, others)
        if torch.is_grad_enabled() and (q.requires_grad or self._k.requires_grad or self._v.requires_grad):
            raise RuntimeError("a quantized cache has no gradient; call the model under torch.no_grad()")
        if self._way is None:
            self._way = self._take(self._k, self._v, mask)
        return self._way.attend(module, q, mask, scale, others)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        _refuse()

    def __getitem__(self, _: Any) -> NoReturn:
        _refuse()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse()


def attention_function(
    module: Any,
    query: torch.Tensor,
    key: Any,
    value: Any,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """With any other cache, or none, it is transformers' "sdpa"."""
    if not isinstance(key, Arrival):
        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scaling, **others)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return key.attend(module, query, attention_mask, scale, others), None


def by_tokens(x: torch.Tensor, pages: KVCache) -> torch.Tensor:
    """Gives [batch, tokens, heads, size], with each head padded to the size that the pages have."""
    x = x.transpose(1, 2)
    return x if x.shape[-1] == pages.head_dim else pad(x, (0, pages.head_dim - x.shape[-1]))


def _check_options(module: Any, others: dict[str, Any]) -> None:
    unserved = [what for name, what in _UNSERVED.items() if others.get(name) is not None]
    if others.get("dropout"):
        unserved.append("dropout")
    if not (getattr(module, "is_causal", True) if others.get("is_causal") is None else others["is_causal"]):
        unserved.append("attention that is not causal")
    if unserved:
        raise ValueError(f"a quantized cache does not serve {unserved[0]}; use the model's usual cache")


def _refuse() -> NoReturn:
    raise TypeError(
        f"only the attention function {NAME!r} can read a quantized cache, and the model used its keys or "
        "values elsewhere; keep the attention that quantized_cache set, or if the model works on its cached "
        "keys itself, use its usual cache"
    )


AttentionInterface.register(NAME, attention_function)
AttentionMaskInterface.register(NAME, sdpa_mask)
