"""Describes what is asked of prefill attention."""

from typing import NamedTuple

import torch

from ..formats import Format

WIDTHS = (64, 128, 256)
"""A head is padded with zeros to the first of these that holds it."""


class AttentionSpec(NamedTuple):
    format: Format
    dtype: torch.dtype
    head_size: int
    value_size: int


class AttentionShape(NamedTuple):
    """Holds the sizes of one call, none of which is compiled in."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    reach: int
    """Query i sees the keys up to i + reach."""

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads


def width_of(size: int) -> int:
    return next(width for width in WIDTHS if size <= width)
