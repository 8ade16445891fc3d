"""The tensors of a GGUF file. MXFP4 and Q4_0 stay quantized; gguf decodes its other types to float32."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..formats import INT4, MXFP4, Format, get_format, pack_codes
from ..tensor import QuantizedTensor
from .entry import Entry, Value
from .errors import CheckpointError, fault, first_line, require
from .parts import warn_of_bad_scales
from .schemes import GGUF

_MAGIC = b"GGUF"
_KINDS: dict[str, Format | torch.dtype] = {
    "MXFP4": MXFP4,
    "Q4_0": get_format(INT4, 32, torch.float16),
    "BF16": torch.bfloat16,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
}
_READER_ERRORS = (ValueError, LookupError, ArithmeticError, TypeError, RecursionError)


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(_MAGIC)) == _MAGIC


def list_gguf_entries(path: Path) -> dict[str, Entry]:
    entries = {}
    for tensor in _tensors(path):
        shape = tuple(reversed(tensor.shape.tolist()))
        if tensor.name in entries or not shape or 0 in shape:
            raise fault(path, "it is listed twice, or has no elements; fetch the file again", tensor.name)
        kind = _KINDS.get(tensor.tensor_type.name, torch.float32)
        flavors = (GGUF,) if isinstance(kind, Format) else ()
        entries[tensor.name] = Entry(path, shape, kind, tensor.n_bytes, partial(_read, path, tensor), flavors)
    return entries


def _tensors(path: Path) -> list[Any]:
    gguf, tensors = require("gguf"), []

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        def _get(self, offset: int, dtype: Any, count: int = 1, *args: Any, **kwargs: Any) -> Any:
            # Past the end, gguf reads empty values, and as many of them as a damaged count says.
            if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
                raise ValueError("it ends too soon")
            return super()._get(offset, dtype, count, *args, **kwargs)

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            # One at a time, to know which is damaged.
            for field in fields:
                try:
                    super()._build_tensors(start, [field])
                except _READER_ERRORS as error:
                    raise _damaged(path, error, field.name) from None
                tensors.extend(self.tensors)

    try:
        with np.errstate(over="raise"):
            reader = Reader(path)
    except CheckpointError:
        raise
    except _READER_ERRORS as error:
        raise _damaged(path, error) from None
    if reader.byte_order == "S":
        raise fault(path, "it has the other byte order; convert it with gguf-convert-endian")
    if (count := reader.get_field("split.count")) and count.contents() not in (0, 1):
        raise fault(path, "it is one part of a split model; join the parts with llama-gguf-split --merge")
    return tensors


def _damaged(path: Path, error: Exception, tensor: str | None = None) -> CheckpointError:
    return fault(path, f"not a whole GGUF file ({first_line(error)!r:.200}); fetch or copy it again", tensor)


def _read(path: Path, tensor: Any) -> Value:
    # Not through the reader's map, whose pages would stay in this process's memory.
    data = np.fromfile(path, np.uint8, tensor.n_bytes, offset=tensor.data_offset)
    if data.size != tensor.n_bytes:
        raise _damaged(path, ValueError("it ends too soon"), tensor.name)
    *rows, _ = reversed(tensor.shape.tolist())
    data, kind = data.reshape(*rows, -1), _KINDS.get(tensor.tensor_type.name)
    if isinstance(kind, Format):
        q = _from_blocks(torch.from_numpy(data), kind)
        warn_of_bad_scales(q, path, tensor.name)
        return q
    if kind is not None:
        return torch.from_numpy(data).view(kind)
    try:
        return torch.from_numpy(require("gguf").dequantize(data, tensor.tensor_type))
    except NotImplementedError:
        raise fault(path, f"gguf cannot decode its type, {tensor.tensor_type.name}", tensor.name) from None


def _from_blocks(data: torch.Tensor, format: Format) -> QuantizedTensor:
    """A block is its scale, then bytes whose low nibbles are its first half and high nibbles its second."""
    scale_bytes = format.scale.dtype.itemsize
    blocks = data.unflatten(-1, (-1, scale_bytes + format.block_bytes))
    scales, pairs = blocks[..., :scale_bytes].flatten(-2), blocks[..., scale_bytes:]
    scales = scales.clone(memory_format=torch.contiguous_format).view(format.scale.dtype)
    codes = pack_codes(torch.cat([pairs & 0xF, pairs >> 4], -1).flatten(-2), format.element.bits)
    return QuantizedTensor.from_parts(codes, scales, format, group_size=format.group_size)
