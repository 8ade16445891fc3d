"""The emulated GPU's global memory: the caller's tensors, copied to a file that the kernel's process maps."""

import ctypes
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import torch

# Far apart, so that an index that runs off one tensor does not land in another.
_FIRST_ADDRESS, _SPACING = 1 << 44, 1 << 38


@dataclass
class Region:
    """Bytes that one tensor covers, or several that overlap."""

    host: int
    size: int
    address: int = 0
    """Where the kernel sees them."""
    offset: int = 0
    """Where they lie in the file. All three places agree within a page, which keeps the alignment."""

    @property
    def view(self) -> Any:
        """The caller's own bytes, with no copy."""
        return (ctypes.c_char * self.size).from_address(self.host)

    @property
    def pages(self) -> tuple[int, int, int]:
        """The address, length and file offset to map."""
        lead = self.host % mmap.PAGESIZE
        return (
            self.address - lead,
            -(-(lead + self.size) // mmap.PAGESIZE) * mmap.PAGESIZE,
            self.offset - lead,
        )


def _span_bytes(value: Any) -> int:
    """From a tensor's first byte to its last."""
    if not isinstance(value, torch.Tensor) or not value.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    return (last + 1) * value.itemsize


class GlobalMemory:
    def __init__(self, arguments: Sequence[Any]) -> None:
        self.regions: list[Region] = []
        spans = [(each.data_ptr(), size) if (size := _span_bytes(each)) else (0, 0) for each in arguments]
        for start, size in sorted(span for span in spans if span[1]):
            if self.regions and start < (last := self.regions[-1]).host + last.size:
                last.size = max(last.size, start + size - last.host)
            else:
                self.regions.append(Region(start, size))
        self._file_bytes = 0
        for number, region in enumerate(self.regions):
            region.address = _FIRST_ADDRESS + number * _SPACING + region.host % mmap.PAGESIZE
            region.offset = self._file_bytes + region.host % mmap.PAGESIZE
            self._file_bytes += region.pages[1]
        self.addresses = [self._address_of(start) for start, _ in spans]
        """Of each argument, or 0 where it has no bytes."""
        self.sizes = [size for _, size in spans]

    def save(self, file: IO[bytes]) -> None:
        file.truncate(self._file_bytes)
        for region in self.regions:
            file.seek(region.offset)
            file.write(region.view)
        file.flush()

    def restore(self, file: IO[bytes]) -> None:
        """Writes back only what changed: an input may lie in memory that cannot be written."""
        for region in self.regions:
            file.seek(region.offset)
            if (content := file.read(region.size)) != bytes(region.view):
                ctypes.memmove(region.host, content, region.size)

    def _address_of(self, host: int) -> int:
        inside = (
            each.address + host - each.host for each in self.regions if 0 <= host - each.host < each.size
        )
        return next(inside, 0)
