"""Defines the kinds and sizes of operand that kernels take."""

from typing import Any

import torch

from ..formats import Format

ActivationKind = torch.dtype | Format

_MAX_EXTENT = 2**31 - 2**16
"""Kernels count rows and columns in 32 bits, and round them up to tiles. Offsets have 64 bits."""


def check_extents(**extents: int) -> None:
    for name, extent in extents.items():
        if extent > _MAX_EXTENT:
            raise ValueError(
                f"{name} is at most {_MAX_EXTENT:,}, not {extent:,}; reshape or split the tensor"
            )


def kind_name(kind: ActivationKind) -> str:
    return f"{kind}{kind.variant}" if isinstance(kind, Format) else dtype_name(kind)


def dtype_name(dtype: Any) -> Any:
    """Spells a dtype as TileLang does."""
    return str(dtype).removeprefix("torch.")
