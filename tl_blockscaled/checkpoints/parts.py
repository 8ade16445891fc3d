"""The stored tensors of one quantized tensor."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..formats import Format
from ..tensor import QuantizedTensor
from .entry import Entry
from .errors import where
from .stored import Stored


class Parts:
    """The stored tensors that make up one quantized tensor, named `stem` + a suffix."""

    def __init__(self, stored: dict[str, Stored], codes: Stored, stem: str, metadata: dict[str, str]) -> None:
        self.codes, self.stem, self.metadata = codes, stem, metadata
        self.taken = [codes]
        self._stored = stored

    def has(self, suffix: str) -> bool:
        return self.stem + suffix in self._stored

    def take(self, suffix: str) -> Stored:
        if not self.has(suffix):
            raise self.codes.fault(f"{self.stem + suffix!r}, which goes with it, is missing")
        self.taken.append(self._stored[self.stem + suffix])
        return self.taken[-1]

    def entry(
        self, format: Format, shape: tuple[int, ...], read: Callable[[], QuantizedTensor], *flavors: str
    ) -> Entry:
        if 0 in self.codes.shape:
            raise self.codes.fault("it is quantized, and has no elements")
        nbytes = sum(part.nbytes for part in self.taken)
        return Entry(self.codes.file, shape, format, nbytes, read, flavors)


def assemble(
    stored_scales: Stored,
    codes: torch.Tensor,
    scales: torch.Tensor,
    format: Format,
    tensor_scale: torch.Tensor | None = None,
    k: int | None = None,
) -> QuantizedTensor:
    shape = None if k is None else (*codes.shape[:-1], k)
    try:
        q = QuantizedTensor.from_parts(codes, scales, format, tensor_scale, shape, format.group_size)
    except (TypeError, ValueError) as error:
        raise stored_scales.fault(str(error)) from None
    warn_of_bad_scales(q, stored_scales.file, stored_scales.name)
    return q


def warn_of_bad_scales(q: QuantizedTensor, file: Path, name: str) -> None:
    """It is no error: `quantize` gives such a scale to a block that holds NaN or Inf, and `save` keeps it."""
    scales = q.scales
    bad: Any = ~scales.isfinite() if scales.is_floating_point() else scales == q.format.scale.nan_code
    if count := int(bad.count_nonzero()):
        warnings.warn(
            f"{where(file, name)}: {count:,} of its block scales are NaN or Inf, and so is every output that "
            "they reach; the file is damaged, or the weights held such values when they were quantized",
            stacklevel=2,
        )
