"""The tensors of safetensors files, as they lie there."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from .errors import CheckpointError, changed, fault, first_line, require
from .files import INDEX, Files, Stamp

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
_HEADER_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    stamp: Stamp
    """The file's stamp when `offset` was read from it."""
    is_transposed: bool = False
    """Whether the file has the last two axes the other way round."""

    def transposed(self) -> "Stored":
        return replace(self, shape=_turned(self.shape), is_transposed=not self.is_transposed)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        """Reads the bytes itself, since the safetensors library would parse the whole header each time."""
        data = read_bytes(self.file, self.stamp, self.offset, self.nbytes)
        if data is None:
            # Where what is there now is damaged, this says how.
            with suppress(FileNotFoundError), _opened(self.file, self.name):
                pass
            raise changed(self.file, self.name)
        if self.is_transposed:
            return data.view(self.dtype).view(_turned(self.shape)).mT.contiguous()
        return data.view(self.dtype).view(self.shape)

    def fault(self, problem: str) -> CheckpointError:
        return fault(self.file, problem, self.name)

    def expect(self, shape: tuple[int, ...], reason: str) -> None:
        if self.shape != shape:
            found, wanted = (
                list(_turned(each) if self.is_transposed else each) for each in (self.shape, shape)
            )
            raise self.fault(f"its shape is {found}, and must be {wanted} {reason}")

    def expect_dtype(self, *dtypes: torch.dtype) -> None:
        if self.dtype not in dtypes:
            raise self.fault(f"its type is {self.dtype}, and must be {' or '.join(map(str, dtypes))}")


def _turned(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *reversed(shape[-2:]))


def read_bytes(path: Path, stamp: Stamp, offset: int, count: int) -> torch.Tensor | None:
    """Gives None if the file is no longer the one with that stamp."""
    data = torch.empty(count, dtype=torch.uint8, device="cpu")
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        if file.readinto(data.numpy().data) == count and Stamp.of(file.fileno()) == stamp:
            return data
    return None


def list_tensors(files: Files) -> tuple[dict[str, Stored], dict[str, str]]:
    """Every tensor, and the files' metadata. It reads only headers."""
    tensors: dict[str, Stored] = {}
    metadata: dict[str, str] = {}
    for path in files.weights:
        stamp = Stamp.of(path)
        with _opened(path) as file:
            metadata |= file.metadata() or {}
            # The library has checked that the tensors lie end to end, up to the end of the file.
            offset = stamp.size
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
    """Joins safetensors files into one. The library could only do that with every tensor in memory."""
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
        if unknown := _first_of_unknown_type(path):
            raise fault(path, f"its type, {unknown[1]!r}, is not supported", unknown[0]) from None
        problem = f"not a whole safetensors file ({first_line(error)!r:.200}); fetch or copy it again"
        raise fault(path, problem, tensor or _first_cut_off(path)) from None


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and what is said of each tensor."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
    header.pop("__metadata__", None)
    return _LENGTH_BYTES + length, header


def _first_of_unknown_type(path: Path) -> tuple[str, str] | None:
    """The library refuses a whole file for one type that is newer than it is."""
    with suppress(*_HEADER_ERRORS):
        return min(
            (name, info["dtype"]) for name, info in _header(path)[1].items() if info["dtype"] not in _DTYPES
        )
    return None


def _first_cut_off(path: Path) -> str | None:
    with suppress(*_HEADER_ERRORS):
        start, header = _header(path)
        ends = {name: start + info["data_offsets"][1] for name, info in header.items()}
        return min((end, name) for name, end in ends.items() if end > os.path.getsize(path))[1]
    return None
