"""Quantizing in plain PyTorch. Every GPU kernel gives these bytes."""

import math

import torch

from ..formats import MIN_TENSOR_SCALE, Format, pack_codes
from ..formats.rules import tensor_scale_target
from ..tensor import QuantizedTensor, scale_layout
from .chunks import row_chunks
from .rules import divide, scale_blocks


def quantize(
    x: torch.Tensor, format: Format, rule: str, tensor_scale: torch.Tensor | None
) -> QuantizedTensor:
    """Quantizes [..., K]. A tensor scale is float32 of shape [] or [...]; None computes one if need be."""
    *leading, k = x.shape
    rows, element = math.prod(leading), format.element
    matrix = x.detach().reshape(rows, k)
    if tensor_scale is None and format.has_tensor_scale:
        tensor_scale = tensor_scale_for(largest_magnitude(matrix), format, rule)
    row_scales = None if tensor_scale is None else tensor_scale.expand(leading).reshape(rows, 1)
    codes = matrix.new_empty((rows, format.code_bytes(k)), dtype=torch.uint8)
    # A row of no elements may still have a scale.
    scales = matrix.new_ones((rows, format.blocks(k)), dtype=format.scale.dtype)
    for chunk in row_chunks(rows, k):
        scales[chunk], scaled, empty = scale_blocks(
            _as_blocks(matrix[chunk], format), format, rule, None if row_scales is None else row_scales[chunk]
        )
        elements = element.encode(scaled).masked_fill_(empty[..., None], element.zero_code)
        codes[chunk] = pack_codes(elements.flatten(1), element.bits)
    codes = codes.view(*leading, format.code_bytes(k))
    return QuantizedTensor(codes, scale_layout(format).pack(scales), format, x.shape, tensor_scale)


def _as_blocks(matrix: torch.Tensor, format: Format) -> torch.Tensor:
    """float32 [rows, blocks, block size], zero-padded."""
    k = matrix.shape[1]
    padded = torch.nn.functional.pad(matrix.float(), (0, format.padded(k) - k))
    return padded.unflatten(1, (format.blocks(k), -1))


def largest_magnitude(matrix: torch.Tensor) -> torch.Tensor:
    """float32 []. NaN and Inf do not count."""
    largest = matrix.new_zeros((), dtype=torch.float32)
    for chunk in row_chunks(*matrix.shape):
        largest = largest.maximum(matrix[chunk].detach().abs().nan_to_num_(0.0, 0.0).amax().float())
    return largest


def tensor_scale_for(largest: torch.Tensor, format: Format, rule: str) -> torch.Tensor:
    """What `rule` computes for a tensor whose largest magnitude is `largest`."""
    return divide(largest, tensor_scale_target(format, rule)).clamp(min=MIN_TENSOR_SCALE)
