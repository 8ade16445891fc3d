"""Makes a kernel's faults show: a byte that it leaves unwritten, or one that it writes outside its output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from tl_blockscaled.backends import plan

_GUARD_BYTES, _POISON = 256, 0xFF


@contextmanager
def guarding() -> Iterator[list[torch.Tensor]]:
    """Poisons each empty tensor that any thread makes, and puts guard bytes on both sides. Lists those."""
    guards: list[torch.Tensor] = []

    def guarded(make: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        out = make(*args, **kwargs)
        if out.is_meta or not out.numel():
            return out
        buffer = torch.full((out.nbytes + 2 * _GUARD_BYTES,), _POISON, dtype=torch.uint8, device=out.device)
        guards.extend((buffer[:_GUARD_BYTES], buffer[-_GUARD_BYTES:]))
        return buffer[_GUARD_BYTES:-_GUARD_BYTES].view(out.dtype).view(out.shape)

    makers = {name: partial(guarded, getattr(torch, name)) for name in ("empty", "empty_like")}
    with patch.multiple(torch, **makers):
        yield guards


def are_intact(guards: list[torch.Tensor], device: str) -> torch.Tensor:
    """Gives one bool on `device`, without waiting for it."""
    own = [guard for guard in guards if guard.device.type == device]
    assert own, "no output was guarded"
    return (torch.cat(own) == _POISON).all()


@contextmanager
def guardable_plans() -> Iterator[None]:
    """On a GPU a plan goes around `torch.empty`. One that is bound in here does not while that is guarded."""
    empty, direct = torch.empty, plan._empty_strided_cuda

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if torch.empty is empty:
            return direct(shape, strides, dtype)
        return torch.empty(shape, dtype=dtype, device="cuda")

    with patch.object(plan, "_empty_strided_cuda", allocate):
        yield
