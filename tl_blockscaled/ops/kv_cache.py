"""`KVCache` holds one layer's keys and values, quantized, in pages."""

import math
from functools import cache
from numbers import Real
from typing import Any

import torch
from torch.compiler import is_compiling

from ..backends.kv_cache import plan_append
from ..formats import MIN_TENSOR_SCALE, NVFP4, Format, get_format
from ..layouts.pages import INTERLEAVED_TOKENS, KEYS, VALUES, PageLayout
from ..reference import kv_cache as reference
from ..specs.kv_cache import HEAD_DIMS, AppendSpec
from ..toolchain.targets import VECTOR_BYTES
from .attention_arguments import attention_format
from .call import find_launch, runs_kernels
from .library import Changed, Op, needs_op
from .limits import check_cache_sizes, check_slot_count
from .operands import check_float_dtype, check_floats, check_indices, check_same_device, checked_count

_ORDERS = ("HND", "NHD")


class KVCache:
    """Holds `pages` pages of `page_size` tokens, in "nvfp4" or "mxfp8". It starts as zeros.

    Slot i is token `i % page_size` of page `i // page_size`. In NVFP4, `k_scale` and `v_scale` are the tensor
    scales of the keys and of the values. `rule` chooses block scales, as for `quantize`.

    `data` holds the pages as uint8 [pages, bytes of a page], in vLLM's layout. Give it to use an engine's own
    memory, and say how that lies with `order` and `interleave_v_scales`.

    `head_dim` is 64, 128 or 256. There are at most 2^31 - 2^16 pages, of at most 2^30 bytes each. One call of
    `append` or `read` takes at most 2^31 - 2^16 heads, over all its slots.
    """

    def __init__(
        self,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        format: str | Format,
        device: torch.device | str | int | None = None,
        *,
        k_scale: float | torch.Tensor = 1.0,
        v_scale: float | torch.Tensor = 1.0,
        rule: str | None = None,
        order: str = "HND",
        interleave_v_scales: bool = False,
        data: torch.Tensor | None = None,
    ) -> None:
        format = attention_format(format)
        pages, page_size = checked_count("pages", pages), checked_count("page_size", page_size)
        kv_heads, head_dim = checked_count("kv_heads", kv_heads), checked_count("head_dim", head_dim)
        if head_dim not in HEAD_DIMS:
            raise ValueError(f"head_dim must be one of {HEAD_DIMS}, not {head_dim}; pad each head with zeros")
        if order not in _ORDERS:
            raise ValueError(f"order must be 'HND' or 'NHD', not {order!r}")
        if interleave_v_scales and (format != NVFP4 or page_size % INTERLEAVED_TOKENS):
            raise ValueError(
                f"interleave_v_scales needs nvfp4 and pages of a multiple of {INTERLEAVED_TOKENS} tokens, "
                f"not {format} and {page_size}"
            )
        sizes = page_size, kv_heads, format.code_bytes(head_dim), format.blocks(head_dim)
        layout = PageLayout(*sizes, order, bool(interleave_v_scales))
        check_cache_sizes(pages, layout.nbytes)
        fields = format, format.resolve_rule(rule), *sizes, order, int(layout.interleaves_v_scales)
        # A registered op takes only tensors, numbers and text, so it gets the cache's settings as text.
        self._form = " ".join(map(str, fields))
        self._format, self._layout = format, layout
        self._scales = _checked_scale("k_scale", k_scale, format), _checked_scale("v_scale", v_scale, format)
        if data is None:
            self._data = torch.zeros((pages, layout.nbytes), dtype=torch.uint8, device=device)
        else:
            self._data = _checked_data(data, (pages, layout.nbytes), device)

    def __repr__(self) -> str:
        sizes = ", ".join(
            f"{name}={getattr(self, name)}" for name in ("pages", "page_size", "kv_heads", "head_dim")
        )
        return f"KVCache({sizes}, format={self.format}, device={self.device})"

    @property
    def data(self) -> torch.Tensor:
        return self._data

    @property
    def format(self) -> Format:
        return self._format

    @property
    def pages(self) -> int:
        return self._data.shape[0]

    @property
    def page_size(self) -> int:
        return self._layout.tokens

    @property
    def kv_heads(self) -> int:
        return self._layout.heads

    @property
    def head_dim(self) -> int:
        return self._layout.blocks * self._format.block_size

    @property
    def k_scale(self) -> float:
        return self._scales[KEYS]

    @property
    def v_scale(self) -> float:
        return self._scales[VALUES]

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        return self._data.numel()

    def to(self, device: torch.device | str | int) -> "KVCache":
        """Gives the cache on `device`. It shares its pages if they are there already."""
        moved = object.__new__(KVCache)
        vars(moved).update(vars(self), _data=self._data.to(torch.device(device)))
        return moved

    def append(
        self, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor, *, emulate: str | None = None
    ) -> None:
        """Quantizes `k` and `v`, each [tokens, kv_heads, head_dim], into `slots`, in one kernel.

        A slot that is negative, or past the last page, is skipped. No other may be named twice.
        """
        self._check_slots(slots)
        if slots.ndim != 1:
            raise ValueError(f"slots must be [tokens], not {tuple(slots.shape)}")
        for name, x in (("k", k), ("v", v)):
            check_floats(x, name)
            check_same_device(name, x, "the cache", self._data)
            if x.shape != (wanted := (slots.shape[0], self.kv_heads, self.head_dim)):
                raise ValueError(
                    f"{name} must be [tokens, kv_heads, head_dim], which is {wanted} for these slots and "
                    f"this cache, not {tuple(x.shape)}"
                )
        run = APPEND if needs_op(k, emulate) else _append
        run(self._data, self._form, *self._scales, k.detach(), v.detach(), slots, emulate)

    def read(
        self, slots: torch.Tensor, dtype: torch.dtype = torch.float32
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives k and v, dequantized, each [*slots.shape, kv_heads, head_dim]. A missing slot gives zeros."""
        self._check_slots(slots)
        if dtype != torch.float64:
            check_float_dtype(dtype, "dtype")
        if not is_compiling():
            check_slot_count(slots.numel(), self.kv_heads)
        pages = pages_of(self._data, self._form, *self._scales)
        k, v = (reference.read(pages, half, slots.reshape(-1), dtype) for half in (KEYS, VALUES))
        shape = *slots.shape, self.kv_heads, self.head_dim
        return k.view(shape), v.view(shape)

    def _check_slots(self, slots: torch.Tensor) -> None:
        check_indices(slots, "slots")
        check_same_device("slots", slots, "the cache", self._data)


def pages_of(data: torch.Tensor, form: str, k_scale: float, v_scale: float) -> reference.Pages:
    """Undoes the flattening of a cache to the arguments that a registered op can take."""
    return reference.Pages(data, *_parsed(form), k_scale, v_scale)


@cache
def _parsed(form: str) -> tuple[Format, str, PageLayout]:
    format, rule, *sizes, order, interleaves = form.split()
    tokens, heads, code_bytes, blocks = map(int, sizes)
    return get_format(format), rule, PageLayout(tokens, heads, code_bytes, blocks, order, interleaves == "1")


def _checked_scale(name: str, scale: Any, format: Format) -> float:
    if not isinstance(scale, Real) and not (isinstance(scale, torch.Tensor) and scale.numel() == 1):
        raise TypeError(f"{name} must be one number for the whole layer, not {scale!r:.60}")
    number = torch.tensor(float(scale), dtype=torch.float32, device="cpu").item()
    if not MIN_TENSOR_SCALE <= number < math.inf:
        raise ValueError(f"{name} must be finite and at least {MIN_TENSOR_SCALE:.3g}, not {float(scale)}")
    if number != 1 and not format.has_tensor_scale:
        raise ValueError(f"{format} has no tensor scale; leave {name} out, or use nvfp4")
    return number


def _checked_data(data: Any, shape: tuple[int, int], device: Any) -> torch.Tensor:
    if not isinstance(data, torch.Tensor) or data.dtype != torch.uint8:
        raise TypeError(
            f"data must be a tensor of torch.uint8, not {getattr(data, 'dtype', type(data).__name__)}"
        )
    if data.numel() != math.prod(shape):
        raise ValueError(f"data must hold {shape[0]} pages of {shape[1]} bytes, not {tuple(data.shape)}")
    if not data.is_contiguous() or data.data_ptr() % VECTOR_BYTES:
        raise ValueError(f"data must be contiguous, and start on a multiple of {VECTOR_BYTES} bytes")
    if device is not None and torch.empty(0, device=device).device != data.device:
        raise ValueError(f"data is on {data.device}, and device is {device}; leave device out")
    return data.view(shape)


def _append(
    data: Changed,
    form: str,
    k_scale: float,
    v_scale: float,
    k: torch.Tensor,
    v: torch.Tensor,
    slots: torch.Tensor,
    emulate: str | None,
) -> None:
    check_slot_count(k.shape[0], k.shape[1])
    if data.is_meta:
        return
    if not runs_kernels(data.device, emulate):
        reference.append(pages_of(data, form, k_scale, v_scale), k, v, slots)
    elif slots.shape[0]:
        spec = AppendSpec(*_parsed(form), k.dtype, v.dtype, slots.dtype)
        find_launch(plan_append, data.device, emulate, spec)(data, k, v, slots, k_scale, v_scale)


APPEND = Op("append_to_cache", _append, fake=lambda **_: None)
