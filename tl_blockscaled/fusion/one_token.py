"""Lets a compiler see through the attention of one token with grouped heads.

With a mask, transformers copies the whole cache for each head of a group, and PyTorch's kernel then pads the
one query to a tile. Written as sums, it compiles to kernels that read the cache in place.
"""

from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from .overriding import Override, override


class _AsSums(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_attention if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))


class _OneTokenForward(Override):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() and not torch.is_grad_enabled():
            x = args[0] if args else kwargs.get("hidden_states")
            if isinstance(x, torch.Tensor) and x.ndim == 3 and x.shape[1] == 1:
                with _AsSums():
                    return super().forward(*args, **kwargs)  # type: ignore[misc]
        return super().forward(*args, **kwargs)  # type: ignore[misc]


def fuse_one_token(module: torch.nn.Module) -> None:
    """Recognises an attention module by the attribute in which transformers keeps the size of its groups."""
    group = vars(module).get("num_key_value_groups")
    if isinstance(group, int) and group > 1 and not isinstance(module, Override):
        override(module, _OneTokenForward)


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *others: Any, **options: Any
) -> torch.Tensor:
    mask, scale = options.get("attn_mask"), options.get("scale")
    is_plain = not (
        others or options.get("dropout_p") or options.get("is_causal") or options.get("enable_gqa")
    )
    if mask is None or not is_plain or query.shape[-2] != 1 or torch.is_autocast_enabled(query.device.type):
        return scaled_dot_product_attention(query, key, value, *others, **options)
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = (query.to(wide) * key).sum(-1)[..., None, :] * (
        query.shape[-1] ** -0.5 if scale is None else scale
    )
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    # A row that sees no key gives zeros, as PyTorch's does.
    weights = (scores - scores.amax(-1, keepdim=True).clamp(min=torch.finfo(wide).min)).exp()
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1)
    return (weights.mT * value).sum(-2, keepdim=True).to(query.dtype)
