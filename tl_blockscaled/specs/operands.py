"""Defines the kinds and sizes of operand that kernels take."""

from typing import Any

import torch

from ..formats import Format

ActivationKind = torch.dtype | Format

MAX_EXTENT = 2**31 - 2**16
"""Kernels count rows and columns in 32 bits, and round them up to tiles. Offsets have 64 bits."""


def check_extents(**extents: int) -> None:
    for name, extent in extents.items():
        if extent > MAX_EXTENT:
            raise ValueError(f"{name} is at most {MAX_EXTENT:,}, not {extent:,}; reshape or split the tensor")


def kind_name(kind: ActivationKind) -> str:
    return f"{kind}{kind.variant}" if isinstance(kind, Format) else dtype_name(kind)


def dtype_name(dtype: Any) -> Any:
    """Spells a dtype as TileLang does."""
    return str(dtype).removeprefix("torch.")


def count_words(counts: torch.Tensor) -> torch.Tensor:
    """Views counts as one or two int32 each, so that one kernel serves int32 and int64."""
    dense = counts if counts.stride() == (1,) else counts.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.int32)
