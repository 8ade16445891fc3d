"""The tensors of a GGUF file. NVFP4, MXFP4 and Q4_0 stay quantized; gguf decodes other types to float32."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..formats import INT4, MXFP4, NVFP4, Format, get_format, pack_codes
from ..ops.operands import FLOAT_DTYPES
from ..tensor import QuantizedTensor, as_tensor_scale
from .entry import Entry, Value, layer_of
from .errors import CheckpointError, changed, fault, first_line, require
from .files import Stamp
from .parts import warn_of_bad_scales
from .schemes import GGUF
from .stored import read_bytes

_MAGIC = b"GGUF"
_KINDS: dict[str, Format | torch.dtype] = {
    "NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "Q4_0": get_format(INT4, 32, torch.float16),
    "BF16": torch.bfloat16,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
}
_NVFP4_BLOCKS = 4
_READER_ERRORS = (ValueError, LookupError, ArithmeticError, TypeError, RecursionError)


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(_MAGIC)) == _MAGIC


def list_gguf_entries(path: Path, stamp: Stamp) -> dict[str, Entry]:
    entries = {}
    for tensor in _tensors(path):
        shape = tuple(reversed(tensor.shape.tolist()))
        if tensor.name in entries or not shape or 0 in shape:
            raise fault(path, "it is listed twice, or has no elements; fetch the file again", tensor.name)
        kind = _KINDS.get(tensor.tensor_type.name, torch.float32)
        flavors = (GGUF,) if isinstance(kind, Format) else ()
        read = partial(_read, path, stamp, tensor)
        entries[tensor.name] = Entry(path, shape, kind, tensor.n_bytes, read, flavors)
    for name in [name for name, entry in entries.items() if entry.kind == NVFP4]:
        if scale := entries.pop(f"{layer_of(name)}.scale", None):
            entries[name] = _with_tensor_scale(name, entries[name], scale)
    return entries


def _with_tensor_scale(name: str, weight: Entry, scale: Entry) -> Entry:
    """Adds NVFP4's tensor scale, which GGUF keeps as a tensor of one value, or of one for each expert."""
    rows = weight.shape[:-1]
    if scale.kind not in FLOAT_DTYPES or scale.shape not in ((1,), rows[:-1]):
        raise fault(weight.file, f"a tensor scale of shape {list(scale.shape)} is not supported", name)

    def read() -> QuantizedTensor:
        q, values = weight.read(), scale.read()
        assert isinstance(q, QuantizedTensor)
        assert isinstance(values, torch.Tensor)
        try:
            by_row = values if values.numel() == 1 else values[..., None].expand(rows)
            return QuantizedTensor(
                q.codes, q.scales, NVFP4, q.shape, as_tensor_scale(by_row, q.shape, q.device)
            )
        except ValueError as error:
            raise fault(weight.file, str(error), name) from None

    return replace(weight, nbytes=weight.nbytes + scale.nbytes, read=read)


def _tensors(path: Path) -> list[Any]:
    gguf, tensors = require("gguf"), []
    known_types = set(gguf.GGMLQuantizationType)

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        def _get(self, offset: int, dtype: Any, count: int = 1, *args: Any, **kwargs: Any) -> Any:
            # Past the end, gguf reads empty values, and as many of them as a damaged count says.
            if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
                raise ValueError("it ends too soon")
            return super()._get(offset, dtype, count, *args, **kwargs)

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            # One at a time, to know which is damaged.
            for field in fields:
                if (kind := int(field.parts[4][0])) not in known_types:
                    problem = f"its GGUF type, number {kind}, is not supported by this version of gguf"
                    raise fault(path, problem, field.name)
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
        if version := re.search(r"version (\d+)", str(error)):
            raise fault(path, f"GGUF version {version[1]} is not supported") from None
        raise _damaged(path, error) from None
    if reader.byte_order == "S":
        raise fault(path, "it has the other byte order; convert it with gguf-convert-endian")
    if (count := reader.get_field("split.count")) and count.contents() not in (0, 1):
        raise fault(path, "it is one part of a split model; join the parts with llama-gguf-split --merge")
    return tensors


def _damaged(path: Path, error: Exception, tensor: str | None = None) -> CheckpointError:
    return fault(path, f"not a whole GGUF file ({first_line(error)!r:.200}); fetch or copy it again", tensor)


def _read(path: Path, stamp: Stamp, tensor: Any) -> Value:
    # Not through the reader's map, whose pages would stay in this process's memory.
    if (data := read_bytes(path, stamp, tensor.data_offset, tensor.n_bytes)) is None:
        raise changed(path, tensor.name)
    *rows, _ = reversed(tensor.shape.tolist())
    data, kind = data.view(*rows, -1), _KINDS.get(tensor.tensor_type.name)
    if isinstance(kind, Format):
        codes, scales = _from_blocks(data, kind)
        if kind == NVFP4:
            scales = _unsigned(scales, path, tensor.name)
        q = QuantizedTensor.from_parts(codes, scales, kind, group_size=kind.group_size)
        warn_of_bad_scales(q, path, tensor.name)
        return q
    if kind is not None:
        return data.view(kind)
    try:
        return torch.from_numpy(require("gguf").dequantize(data.numpy(), tensor.tensor_type))
    except NotImplementedError:
        raise fault(path, f"gguf cannot decode its type, {tensor.tensor_type.name}", tensor.name) from None


def _from_blocks(data: torch.Tensor, format: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales. A record is some blocks' scales, and then their bytes.

    The low nibbles of a block's bytes are its first half, and the high nibbles its second.
    """
    blocks = _NVFP4_BLOCKS if format == NVFP4 else 1
    scale_bytes = blocks * format.scale.dtype.itemsize
    records = data.unflatten(-1, (-1, scale_bytes + blocks * format.block_bytes))
    scales = records[..., :scale_bytes].flatten(-2).clone(memory_format=torch.contiguous_format)
    pairs = records[..., scale_bytes:].unflatten(-1, (blocks, -1))
    codes = pack_codes(torch.cat([pairs & 0xF, pairs >> 4], -1).flatten(-3), format.element.bits)
    return codes, scales.view(format.scale.dtype)


def _unsigned(scales: torch.Tensor, path: Path, name: str) -> torch.Tensor:
    """GGUF takes e4m3's NaN for zero and ignores the sign bit, so that 0xFF is 480, which e4m3 lacks."""
    if (scales == 0xFF).any():
        raise fault(path, "an NVFP4 block scale of 480 is not supported", name)
    return (scales & 0x7F).masked_fill_(scales == 0x7F, 0)
