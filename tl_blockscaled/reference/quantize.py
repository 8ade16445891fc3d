"""Quantizing in plain PyTorch. Every GPU kernel gives these bytes."""

import math

import torch

from ..formats import MIN_TENSOR_SCALE, Format, pack_codes
from ..layouts import KMAJOR_CHUNK
from ..tensor import QuantizedTensor
from .chunks import row_chunks


def quantize(
    x: torch.Tensor, format: Format, rule: str, tensor_scale: torch.Tensor | None
) -> QuantizedTensor:
    """Quantizes [..., K]. A tensor scale is float32 of shape [] or [...]; None computes one."""
    *leading, k = x.shape
    rows, blocks = math.prod(leading), format.blocks(k)
    matrix = x.detach().reshape(rows, k)
    if tensor_scale is None:
        tensor_scale = _tensor_scale_for(matrix, format)
    row_scales = tensor_scale.expand(leading).reshape(rows, 1)
    codes = matrix.new_empty((rows, format.code_bytes(k)), dtype=torch.uint8)
    scales = matrix.new_empty((rows, blocks), dtype=torch.uint8)
    for chunk in row_chunks(rows, k):
        elements, scales[chunk] = _quantize_blocks(
            _as_blocks(matrix[chunk], format), format, rule, row_scales[chunk]
        )
        codes[chunk] = pack_codes(elements.flatten(1), format.element.bits)
    codes = codes.view(*leading, format.code_bytes(k))
    return QuantizedTensor(codes, KMAJOR_CHUNK.pack(scales), format, x.shape, tensor_scale)


def _as_blocks(matrix: torch.Tensor, format: Format) -> torch.Tensor:
    """float32 [rows, blocks, block size], zero-padded."""
    padding = -matrix.shape[1] % format.block_size
    return torch.nn.functional.pad(matrix.float(), (0, padding)).unflatten(1, (-1, format.block_size))


def _tensor_scale_for(matrix: torch.Tensor, format: Format) -> torch.Tensor:
    """The scale that puts the largest finite magnitude on the format's largest value."""
    largest = matrix.new_zeros((), dtype=torch.float32)
    for chunk in row_chunks(*matrix.shape):
        largest = largest.maximum(matrix[chunk].abs().nan_to_num_(0.0, 0.0).amax().float())
    return _divide(largest, format.max).clamp(min=MIN_TENSOR_SCALE)


def _quantize_blocks(
    blocks: torch.Tensor, format: Format, rule: str, tensor_scale: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Element codes and scale codes."""
    largest = blocks.abs().amax(-1)
    wanted = _divide(largest, format.element.max) / tensor_scale
    wanted.masked_fill_(~largest.isfinite(), math.nan)
    if rule == "nearest":
        scales = format.scale.encode(wanted.clamp(min=format.scale.min_normal))
        scaled = blocks * (tensor_scale.reciprocal() / format.scale.decode(scales))[..., None]
    else:
        scales = format.scale.encode(wanted, "ceil")
        scaled = blocks / (format.scale.decode(scales) * tensor_scale)[..., None]
    empty = (largest == 0) | (scales == 0) | (scales == format.scale.nan_code)
    return format.element.encode(scaled).masked_fill_(empty[..., None], 0), scales


def _divide(x: torch.Tensor, divisor: float) -> torch.Tensor:
    # On a GPU, PyTorch multiplies by the reciprocal of a Python number, which rounds twice.
    return x / x.new_full((), divisor)
