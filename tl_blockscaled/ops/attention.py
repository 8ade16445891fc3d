"""`attention` is prefill attention with both of its products in a block-scaled format."""

import math
from typing import Literal, overload

import torch

from ..backends.attention import check_target, plan_attention
from ..formats import Format
from ..reference import attention as reference
from ..runtime import target_of
from ..specs.attention import WIDTHS, AttentionShape, AttentionSpec
from .attention_arguments import attention_format, refuse_gradient, score_scale
from .call import find_launch, runs_kernels
from .library import Op, needs_op
from .limits import check_attention_sizes
from .operands import check_floats, check_same_device, check_same_dtype

Causal = bool | Literal["top_left", "bottom_right"]


@overload
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: Causal = False,
    scale: float | None = None,
    format: str | Format = "nvfp4",
    return_lse: Literal[False] = False,
    emulate: str | None = None,
) -> torch.Tensor: ...
@overload
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: Causal = False,
    scale: float | None = None,
    format: str | Format = "nvfp4",
    return_lse: Literal[True],
    emulate: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]: ...
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: Causal = False,
    scale: float | None = None,
    format: str | Format = "nvfp4",
    return_lse: bool = False,
    emulate: str | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Computes `softmax(q @ k.mT * scale) @ v`, with both products in `format`: "nvfp4" or the safer "mxfp8".

    The shapes are those of `scaled_dot_product_attention`: `q` is [..., H, L, D], `k` is [..., G, S, D] and
    `v` is [..., G, S, Dv], with any strides. G divides H, D and Dv are at most 256, and `scale` is by default
    1 / sqrt(D). The result is [..., H, L, Dv], in their dtype. `return_lse` adds each row's log-sum-exp.

    With `causal=True` or "top_left", query i sees the keys up to i, as in PyTorch. With "bottom_right" the
    queries are the last L of the S tokens, as in generation. A query that sees no key gives zeros.

    With L and S rounded up to multiples of 128, the count of heads in the whole batch times L + S is at most
    2^31 - 2^16. Memory grows with L + S, and not with their product.

    It changes no input, never waits for the GPU, and has no gradient.
    """
    format = attention_format(format)
    _check_tensors(q, k, v)
    _check_shapes(q, k, v)
    if not isinstance(causal, bool | str) or causal not in (False, True, "top_left", "bottom_right"):
        raise ValueError(f"causal must be False, True, 'top_left' or 'bottom_right', not {causal!r}")
    corner = None if causal is False else "top_left" if causal is True else causal
    run = ATTENTION if needs_op(q, emulate) else _attention
    out, *lse = run(q, k, v, corner, score_scale(scale, q.shape[-1]), format, bool(return_lse), emulate)
    return (out, lse[0]) if return_lse else out


def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: str | None,
    scale: float,
    format: Format,
    return_lse: bool,
    emulate: str | None,
) -> list[torch.Tensor]:
    rows, queries, keys = _rows(q, k, v), q.shape[-2], k.shape[-2]
    if causal == "top_left":
        # No query sees the later keys, so they must not move K's mean or V's scales.
        k, v, keys = k[..., :queries, :], v[..., :queries, :], min(keys, queries)
    check_attention_sizes(math.prod(rows[:-1]), queries, keys)
    if q.is_meta:
        return _empty_results(q, k, v, return_lse)
    q, k, v = (_as_heads(each.detach(), rows[:-2]) for each in (q, k, v))
    batch, heads, _, size = q.shape
    reach = {None: keys, "top_left": 0, "bottom_right": keys - queries}[causal]
    if has_kernel := runs_kernels(q.device, emulate):
        check_target(target_of(q.device, emulate), format)
    if has_kernel and q.numel() and keys:
        spec = AttentionSpec(format, q.dtype, size, v.shape[-1])
        shape = AttentionShape(batch, heads, k.shape[1], queries, keys, reach)
        out, lse = find_launch(plan_attention, q.device, emulate, spec, shape, return_lse)(q, k, v, scale)
    else:
        with torch.autocast(q.device.type, enabled=False):
            out, lse = reference.attention(q, k, v, format, scale, reach)
    out = out.view(*rows, v.shape[-1])
    return [out, lse.view(rows)] if return_lse else [out]


def _empty_results(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, return_lse: bool, **_: object
) -> list[torch.Tensor]:
    rows = _rows(q, k, v)
    out = q.new_empty((*rows, v.shape[-1]))
    return [out, q.new_empty(rows, dtype=torch.float32)] if return_lse else [out]


ATTENTION = Op("attention", _attention, fake=_empty_results)


def _rows(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[int, ...]:
    """Gives all but the last axis of the result."""
    batch = q.shape[:-3]
    if not batch == k.shape[:-3] == v.shape[:-3]:
        batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
    return (*batch, *q.shape[-3:-1])


def _as_heads(x: torch.Tensor, batch: tuple[int, ...]) -> torch.Tensor:
    """Gives [batch, heads, tokens, size]. Only several axes of batch that cannot be joined need a copy."""
    own = x.shape[-3:] if x.ndim > 2 else (1, *x.shape)
    return x.expand(*batch, *own).reshape(math.prod(batch), *own)


def _check_tensors(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_floats(x, name)
        check_same_dtype(name, x, "q", q)
        check_same_device(name, x, "q", q)
        refuse_gradient(x, name, "attention")


def _check_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    def refusal(fault: str) -> ValueError:
        return ValueError(f"{fault}: q is {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}")

    if not 2 <= q.ndim == k.ndim == v.ndim:
        raise refusal("q, k and v must all be [..., heads, tokens, size], with the same number of axes")
    if q.shape[-1] != k.shape[-1]:
        raise refusal("q and k must have the same head size")
    if not (1 <= q.shape[-1] <= WIDTHS[-1] and 1 <= v.shape[-1] <= WIDTHS[-1]):
        raise refusal(f"a head's size must be from 1 to {WIDTHS[-1]}")
    if k.shape[-3:-1] != v.shape[-3:-1]:
        raise refusal("k and v must have the same heads and tokens")
    if q.ndim > 2 and q.shape[-3] and (k.shape[-3] == 0 or q.shape[-3] % k.shape[-3]):
        raise refusal("the heads of k and v must divide those of q, and come before the tokens")
    for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True):
        wide = [size for size in sizes if size != 1]
        if any(size != wide[0] for size in wide):
            raise refusal("the axes before the heads must be equal, or 1")
