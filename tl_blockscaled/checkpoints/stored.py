"""The tensors of safetensors files, as they lie there."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .errors import CheckpointError, fault, first_line, require
from .files import INDEX, Files

_DTYPES = {
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
DTYPES = frozenset(_DTYPES.values())

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000
_COPY_BYTES = 1 << 24

Stamp = tuple[int, int]
"""A file's size, and when it was written."""


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    stamp: Stamp
    """Of the file, when `offset` was read from it."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        """The library parses the whole header each time, so it reads only a file that has changed."""
        data = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        with self.file.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(data.numpy().data) == self.nbytes and _stamp(file.fileno()) == self.stamp:
                return data.view(self.dtype).view(self.shape)
        with _opened(self.file, self.name) as opened:
            return opened.get_tensor(self.name)

    def fault(self, problem: str) -> CheckpointError:
        return fault(self.file, problem, self.name)

    def expect(self, shape: tuple[int, ...], reason: str) -> None:
        if self.shape != shape:
            raise self.fault(f"its shape is {list(self.shape)}, and must be {list(shape)} {reason}")

    def expect_dtype(self, *dtypes: torch.dtype) -> None:
        if self.dtype not in dtypes:
            raise self.fault(f"its type is {self.dtype}, and must be {' or '.join(map(str, dtypes))}")


def list_tensors(files: Files) -> tuple[dict[str, Stored], dict[str, str]]:
    """Every tensor, and the files' metadata. It reads only headers."""
    tensors: dict[str, Stored] = {}
    metadata: dict[str, str] = {}
    for path in files.weights:
        stamp = _stamp(path)
        with _opened(path) as file:
            metadata |= file.metadata() or {}
            # The library has checked that the tensors lie end to end, up to the end of the file.
            offset = stamp[0]
            for name in reversed(file.offset_keys()):
                view = file.get_slice(name)
                if name in tensors:
                    raise fault(path, f"{tensors[name].file.name!r} holds it too; remove one file", name)
                if view.get_dtype() not in _DTYPES:
                    raise fault(path, f"its type, {view.get_dtype()}, is not supported", name)
                dtype, shape = _DTYPES[view.get_dtype()], tuple(view.get_shape())
                offset -= math.prod(shape) * dtype.itemsize
                tensors[name] = Stored(path, name, dtype, shape, offset, stamp)
    for name, shard in files.index.items():
        if name not in tensors or tensors[name].file != shard:
            raise fault(shard, f"{INDEX} puts it in this shard, which does not hold it", name)
    return dict(sorted(tensors.items())), metadata


def join_files(pieces: list[Path], target: Path, metadata: dict[str, str]) -> None:
    """One safetensors file from several. The library could only do that with every tensor in memory."""
    spans = []
    for piece in pieces:
        start, header = _header(piece)
        spans += [(name, info, piece, start) for name, info in header.items()]
    # The widest types go first, so that every tensor is aligned.
    spans.sort(key=lambda span: -_DTYPES[span[1]["dtype"]].itemsize)
    joined: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, info, _, _ in spans:
        begin, end = info["data_offsets"]
        joined[name] = info | {"data_offsets": [offset, offset + end - begin]}
        offset += end - begin
    text = json.dumps(joined).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with target.open("wb") as out:
        out.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for _, info, piece, start in spans:
            begin, end = info["data_offsets"]
            with piece.open("rb") as file:
                file.seek(start + begin)
                out.writelines(file.read(min(_COPY_BYTES, end - at)) for at in range(begin, end, _COPY_BYTES))


def _stamp(file: Path | int) -> Stamp:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


@contextmanager
def _opened(path: Path, tensor: str | None = None) -> Iterator[Any]:
    safetensors = require("safetensors")
    if tuple(map(int, safetensors.__version__.split(".")[:2])) < (0, 8):
        raise ImportError("this needs safetensors 0.8 or newer: pip install 'tl_blockscaled[checkpoints]'")
    # The library reports every failure to open as a missing file.
    path.open("rb").close()
    try:
        # With mmap, every page that was read would stay in this process's memory.
        with safetensors.safe_open(path, framework="pt", backend="pread") as file:
            yield file
    except (safetensors.SafetensorError, RuntimeError) as error:
        problem = f"not a whole safetensors file ({first_line(error)!r:.200}); fetch or copy it again"
        raise fault(path, problem, tensor or _first_cut_off(path)) from None


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and what is said of each tensor."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
    header.pop("__metadata__", None)
    return _LENGTH_BYTES + length, header


def _first_cut_off(path: Path) -> str | None:
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        start, header = _header(path)
        ends = {name: start + info["data_offsets"][1] for name, info in header.items()}
        return min((end, name) for name, end in ends.items() if end > os.path.getsize(path))[1]
    return None
