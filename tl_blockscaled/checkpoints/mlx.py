"""Reads MLX's nvfp4, mxfp4 and mxfp8. The bytes of its words are our codes, and its scales are row-major."""

from collections.abc import Mapping

import torch

from ..formats import MXFP4, MXFP8, NVFP4
from ..tensor import QuantizedTensor
from .entry import Entry
from .parts import Parts, assemble, read_tensor_scale, width_of
from .schemes import MLX, Scheme
from .stored import Stored

MLX_FORMATS = {format.name: format for format in (NVFP4, MXFP4, MXFP8)}
"""The formats by MLX's `mode`. Each has a different number of bytes of codes for one scale."""


def is_mlx_weight(tensor: Stored, stored: Mapping[str, Stored]) -> bool:
    layer, dot, part = tensor.name.rpartition(".")
    return part == "weight" and tensor.dtype == torch.uint32 and f"{layer}{dot}scales" in stored


def read(parts: Parts, scheme: Scheme | None) -> Entry:
    words, scales = parts.codes, parts.take("scales")
    if parts.has("biases") or scales.dtype.is_floating_point:
        raise words.fault("MLX's affine quantization is not supported; its nvfp4, mxfp4 and mxfp8 are")
    scales.expect_dtype(torch.uint8)
    if not words.shape or not scales.shape:
        raise words.fault("codes and their scales must have at least one axis")
    rows, row_bytes = words.shape[:-1], words.shape[-1] * words.dtype.itemsize
    fitting = (each for each in MLX_FORMATS.values() if each.block_bytes * scales.shape[-1] == row_bytes)
    if (format := next(fitting, None)) is None:
        raise scales.fault(f"{scales.shape[-1]} scales for {row_bytes} bytes fit none of MLX's modes")
    k = width_of(words, format, row_bytes)
    scales.expect((*rows, format.blocks(k)), f"for {format} weights of shape {[*rows, k]}")
    largest = parts.take("global_scale") if parts.has("global_scale") else None

    def read_tensor() -> QuantizedTensor:
        # MLX stores the largest magnitude, which the largest code and scale stand for.
        scale = read_tensor_scale(largest, False, {}, rows) / format.max if largest else None
        return assemble(scales, words.read().view(torch.uint8), scales.read(), format, scale)

    return parts.entry(format, (*rows, k), read_tensor, MLX)
