"""The stored tensors of one quantized tensor."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from ..formats import Format
from ..ops.operands import FLOAT_DTYPES
from ..tensor import QuantizedTensor
from .entry import Entry
from .errors import where
from .schemes import Scheme
from .stored import Stored

CODE_DTYPES = (torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
BYTE_SCALES = (torch.uint8, torch.float8_e8m0fnu)


class Parts:
    """The stored tensors that make up one quantized tensor, named `stem` + a suffix."""

    def __init__(
        self, stored: Mapping[str, Stored], codes: Stored, stem: str, metadata: dict[str, str]
    ) -> None:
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


EntryReader = Callable[[Parts, Scheme | None], Entry]
Found = tuple[str, str, EntryReader]
"""A quantized tensor's name, the stem of its parts' names, and its reader."""


def read_tensor_scale(
    stored: Stored, divides: bool, metadata: dict[str, str], rows: Sequence[int] = ()
) -> torch.Tensor:
    """Reads a tensor scale as a float32 that multiplies, though the file's may divide.

    Where a reciprocal loses its last bit, `save` has noted the exact value in `metadata`. Stacked experts,
    whose `rows` are [experts, N], may have a scale each, which is then repeated for each row.
    """
    stored.expect_dtype(*FLOAT_DTYPES)
    count = math.prod(stored.shape)
    if count != 1 and not (len(rows) == 2 and stored.shape[0] == count == rows[0]):
        stored.expect((1,) if divides else (), "for a tensor scale")
    value = stored.read().float().flatten()
    scale = value.reciprocal() if divides else value
    for bad in value[~(value.isfinite() & scale.isfinite() & (scale > 0))].tolist():
        raise stored.fault(f"a tensor scale and its reciprocal must be finite and positive, not {bad}")
    if count != 1:
        return scale[:, None].expand(*rows)
    exact, scale = metadata.get(stored.name), scale.reshape(())
    neighbours = scale.nextafter(scale.new_tensor([0.0, math.inf]))
    return next((n.clone() for n in neighbours if float(n).hex() == exact and n.reciprocal() == value), scale)


def width_of(codes: Stored, format: Format, row_bytes: int) -> int:
    """Gives K, for rows that must be whole blocks."""
    k = row_bytes * 8 // format.element.bits
    if format.code_bytes(k) != row_bytes:
        raise codes.fault(
            f"its rows of {row_bytes} bytes are not whole {format} blocks of {format.block_bytes}"
        )
    return k


def assemble(
    stored_scales: Stored,
    codes: torch.Tensor,
    scales: torch.Tensor,
    format: Format,
    tensor_scale: torch.Tensor | None = None,
    k: int | None = None,
    zero_points: torch.Tensor | None = None,
) -> QuantizedTensor:
    shape = None if k is None else (*codes.shape[:-1], k)
    try:
        q = QuantizedTensor.from_parts(
            codes, scales, format, tensor_scale, shape, format.group_size, zero_points
        )
    except (TypeError, ValueError) as error:
        raise stored_scales.fault(str(error)) from None
    warn_of_bad_scales(q, stored_scales.file, stored_scales.name)
    return q


def warn_of_bad_scales(q: QuantizedTensor, file: Path, name: str) -> None:
    """It is no error: `quantize` gives such a scale to a block that holds NaN or Inf, and `save` keeps it."""
    kind, scales = q.format.scale, q.scales
    bad = scales.eq(kind.nan_code or 0) if scales.dtype == torch.uint8 else ~kind.decode(scales).isfinite()
    if count := int(bad.count_nonzero()):
        warnings.warn(
            f"{where(file, name)}: {count:,} of its block scales are NaN or Inf, and so is every output that "
            "they reach; the file is damaged, or the weights held such values when they were quantized",
            stacklevel=2,
        )
