"""Reads ComfyUI's files. They have ModelOpt's names, so only their markers tell them from ModelOpt's."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..formats import FP8, MXFP8, NVFP4, Format
from ..layouts import KMAJOR_CHUNK
from ..ops.operands import FLOAT_DTYPES
from ..tensor import QuantizedTensor
from .entry import INPUT_SCALE, Entry, layer_of
from .parts import Found, Parts, assemble, read_tensor_scale, width_of
from .schemes import COMFYUI, MODELOPT, Scheme
from .settings import Settings
from .stored import Stored

_MARKER, _METADATA = "comfy_quant", "_quantization_metadata"
_FORMATS = {"nvfp4": NVFP4, "mxfp8": MXFP8, "float8_e4m3fn": FP8, "fp8": FP8}
_OLDER_SCALE = "scale_weight"
"""The scale's name in ComfyUI's "scaled FP8" files, which have no markers."""


class Markers:
    """A layer's marker is a tensor of JSON beside it, or an entry in the file's metadata."""

    def __init__(self, stored: Mapping[str, Stored], metadata: dict[str, str]) -> None:
        self._stored, self._listed = stored, dict[str, Any]()
        if _METADATA in metadata and stored:
            file = next(iter(stored.values())).file
            self._listed = Settings.read(file, metadata[_METADATA]).section("layers").values
        self._is_comfyui = _METADATA in metadata or any(name.rpartition(".")[2] == _MARKER for name in stored)

    def recognize(self, codes: Stored) -> Found | None:
        stem = codes.name.removesuffix("weight")
        if codes.name.rpartition(".")[2] != "weight" or codes.dtype in FLOAT_DTYPES:
            return None
        if (marker := self._marker_of(codes, stem)) is not None:
            return codes.name, stem, partial(_read, marker)
        if stem + _OLDER_SCALE in self._stored:
            return codes.name, stem, partial(_read, Settings(codes.file, {"format": "fp8"}))
        if self._is_comfyui and f"{codes.name}_scale" in self._stored:
            raise codes.fault(
                f"the file is ComfyUI's, and this layer has no {_MARKER} to say how it is stored"
            )
        return None

    def _marker_of(self, codes: Stored, stem: str) -> Settings | None:
        if tensor := self._stored.get(stem + _MARKER):
            tensor.expect_dtype(torch.uint8)
            return Settings.read(tensor.file, tensor.read().numpy().tobytes().rstrip(b"\0"))
        # The metadata may leave out a prefix such as "model.diffusion_model".
        path = layer_of(codes.name).split(".")
        for start in range(len(path)):
            if (values := self._listed.get(".".join(path[start:]))) is not None:
                return Settings(codes.file, values if isinstance(values, dict) else {"format": values})
        return None


def _read(marker: Settings, parts: Parts, scheme: Scheme | None) -> Entry:
    codes, word = parts.codes, marker.word("format")
    if parts.has(_MARKER):
        parts.take(_MARKER)
    if marker.raw("convrot") or marker.section("params").raw("convrot"):
        raise codes.fault("ComfyUI's ConvRot rotates activations, which is not supported")
    if (format := _FORMATS.get(word)) is None:
        raise codes.fault(
            f"ComfyUI's format {word!r} is not supported; these are: nvfp4, mxfp8, float8_e4m3fn"
        )
    if codes.dtype not in (torch.uint8, torch.uint8 if format == NVFP4 else torch.float8_e4m3fn):
        raise codes.fault(f"ComfyUI's {format} with {codes.dtype} codes is not supported")
    if len(codes.shape) not in (2, 3):
        raise codes.fault(f"ComfyUI's {format} of shape {list(codes.shape)} is not supported")
    if scheme is not None and format != FP8:
        raise codes.fault(
            f"it has both a config, in {scheme.said_by}, and ComfyUI's marker, which disagree on the order "
            "of its nibbles and on whether its scales are swizzled; that is not supported"
        )
    entry = _fp8(parts) if format == FP8 else _swizzled(parts, format, marker)
    # Without a fixed scale, no other tool could quantize activations to NVFP4.
    is_weight_only = marker.raw("full_precision_matrix_mult") or (
        format == NVFP4 and not parts.has(INPUT_SCALE)
    )
    return replace(entry, activations=None if is_weight_only else format.name)


def _fp8(parts: Parts) -> Entry:
    codes, scales = parts.codes, parts.take(_OLDER_SCALE if parts.has(_OLDER_SCALE) else "weight_scale")
    rows, count = codes.shape[:-1], math.prod(scales.shape)
    if count not in (1, math.prod(rows[:-1]), math.prod(rows)):
        raise scales.fault(f"scales of shape {list(scales.shape)} for ComfyUI's fp8 are not supported")

    def read() -> QuantizedTensor:
        values = scales.read().flatten().repeat_interleave(math.prod(rows) // count)
        return assemble(scales, codes.read(), values.view(rows), FP8)

    return parts.entry(FP8, codes.shape, read, COMFYUI, MODELOPT)


def _swizzled(parts: Parts, format: Format, marker: Settings) -> Entry:
    codes, scales = parts.codes, parts.take("weight_scale")
    *experts, n, row_bytes = codes.shape
    k = width_of(codes, format, row_bytes)
    grid = (n, format.blocks(k))
    if scales.dtype.itemsize != 1 or scales.nbytes != math.prod(experts) * KMAJOR_CHUNK.size(grid):
        scales.expect((*experts, *KMAJOR_CHUNK.padded_shape(grid)), f"for ComfyUI's swizzled {format}")
        scales.expect_dtype(torch.uint8, torch.float8_e4m3fn if format == NVFP4 else torch.float8_e8m0fnu)
    tensor_scale = parts.take("weight_scale_2") if format.has_tensor_scale else None
    shape = _unpadded(codes, format, marker, (*experts, n, k))

    def read() -> QuantizedTensor:
        data = codes.read().view(torch.uint8)[..., : shape[-2], :]
        chunks = scales.read().view(torch.uint8).view(math.prod(experts), -1)
        values = torch.stack([KMAJOR_CHUNK.unpack(each, grid) for each in chunks]).view(*experts, *grid)
        if format == NVFP4:
            # The even element is in the high nibble.
            data = data << 4 | data >> 4
        scale = read_tensor_scale(tensor_scale, False, {}, shape[:-1]) if tensor_scale else None
        return assemble(scales, data, values[..., : shape[-2], :], format, scale, shape[-1])

    return parts.entry(format, shape, read, COMFYUI)


def _unpadded(codes: Stored, format: Format, marker: Settings, padded: tuple[int, ...]) -> tuple[int, ...]:
    """N and K are padded to whole blocks. ComfyUI knows them from its model; some converters note them."""
    shape = tuple(marker.get("orig_shape", list(padded)))
    is_valid = len(shape) == len(padded) and all(type(size) is int and size > 0 for size in shape)
    if shape != padded and not (
        is_valid
        and shape[:-2] == padded[:-2]
        and shape[-2] <= padded[-2]
        and format.padded(shape[-1]) == padded[-1]
    ):
        raise codes.fault(f"its marker's orig_shape, {list(shape)!r:.60}, does not fit {list(padded)}")
    return shape
