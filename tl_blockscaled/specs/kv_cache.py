"""Says what is asked of the kernels of a paged KV cache."""

from typing import NamedTuple

import torch

from ..formats import Format
from ..layouts.pages import PageLayout

HEAD_DIMS = (64, 128, 256)

MOST_KEYS = 1 << 30
"""Kernels count a sequence's keys, and the bytes of a page, in 32 bits."""


class AppendSpec(NamedTuple):
    format: Format
    rule: str
    layout: PageLayout
    k_type: torch.dtype
    v_type: torch.dtype
    slot_type: torch.dtype


class DecodeSpec(NamedTuple):
    format: Format
    layout: PageLayout
    group: int
    """This many heads of the queries share each head of the cache."""
    dtype: torch.dtype
    page_type: torch.dtype
    length_type: torch.dtype

    @property
    def head_dim(self) -> int:
        return self.layout.blocks * self.format.block_size
