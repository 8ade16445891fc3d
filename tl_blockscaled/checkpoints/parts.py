"""The stored tensors of one quantized tensor."""

from collections.abc import Callable

import torch

from ..formats import Format
from ..tensor import QuantizedTensor
from .entry import Entry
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
        return QuantizedTensor.from_parts(codes, scales, format, tensor_scale, shape, format.group_size)
    except (TypeError, ValueError) as error:
        raise stored_scales.fault(str(error)) from None
