"""Quantizes in plain PyTorch. Every GPU kernel gives these bytes."""

import math
from collections.abc import Iterator

import torch

from ..formats import MIN_TENSOR_SCALE, Format, Quantizer, pack_codes
from ..formats.rules import tensor_scale_target
from ..integers import ceil_div
from ..tensor import QuantizedTensor, scale_layout
from . import stochastic
from .chunks import row_chunks
from .rules import divide, scale_blocks


def quantize(
    x: torch.Tensor, format: Format, rule: str, tensor_scale: torch.Tensor | None
) -> QuantizedTensor:
    """Quantizes [..., K]. A tensor scale is float32 of shape [] or [...]; None computes one if need be."""
    return quantize_as(x, Quantizer(format, rule), tensor_scale)


def quantize_as(
    x: torch.Tensor,
    quantizer: Quantizer,
    tensor_scale: torch.Tensor | None = None,
    seed: torch.Tensor | None = None,
    block_scales: torch.Tensor | None = None,
) -> QuantizedTensor:
    """Does all that a `Quantizer` asks. A seed is int64, and given scales are float32, one for each block."""
    x, format = x.mT if quantizer.transposed else x, quantizer.format
    *leading, k = x.shape
    rows, element = math.prod(leading), format.element
    matrix = x.detach().reshape(rows, k)
    if tensor_scale is None and format.has_tensor_scale:
        tensor_scale = tensor_scale_for(largest_magnitude(matrix), format, quantizer.rule)
    row_scales = None if tensor_scale is None else tensor_scale.expand(leading).reshape(rows, 1)
    given = None if block_scales is None else torch.atleast_2d(block_scales).flatten(0, -2)
    codes = matrix.new_empty((rows, format.code_bytes(k)), dtype=torch.uint8)
    # A row of no elements may still have a scale.
    scales = format.scale.encode(matrix.new_ones(())).repeat(rows, format.blocks(k))
    for chunk, bands in _bands(x.shape, quantizer.block_rows):
        shared, scaled, empty = scale_blocks(
            _as_blocks(matrix[chunk], format, quantizer.block_rows),
            format,
            quantizer.rule,
            None if row_scales is None else row_scales[chunk][:: quantizer.block_rows],
            None if given is None else given[bands],
            seed is not None,
        )
        count = chunk.stop - chunk.start
        scales[chunk] = shared.repeat_interleave(quantizer.block_rows, 0)[:count]
        scaled = _as_rows(scaled.masked_fill_(empty[..., None], 0), quantizer.block_rows)[:count]
        if seed is None:
            elements = element.encode(scaled)
        else:
            numbers = torch.arange(chunk.start, chunk.stop, device=x.device)
            elements = stochastic.encode(element, scaled, stochastic.noise(seed, numbers, scaled.shape[1]))
        codes[chunk] = pack_codes(elements, element.bits)
    codes = codes.view(*leading, format.code_bytes(k))
    return QuantizedTensor(codes, scale_layout(format).pack(scales), format, x.shape, tensor_scale)


def _bands(shape: torch.Size, block_rows: int) -> Iterator[tuple[slice, slice]]:
    """Gives chunks of rows, and of the bands of `block_rows` that they make. No band spans two matrices."""
    rows = math.prod(shape[:-1])
    height = shape[-2] if len(shape) > 1 and shape[-2] % block_rows else rows
    bands = ceil_div(height, block_rows)
    for index in range(rows and rows // height):
        for chunk in row_chunks(bands, shape[-1] * block_rows):
            first, end, top = chunk.start, min(chunk.stop, bands), index * height
            yield (
                slice(top + first * block_rows, top + min(end * block_rows, height)),
                slice(index * bands + first, index * bands + end),
            )


def _as_blocks(matrix: torch.Tensor, format: Format, block_rows: int) -> torch.Tensor:
    """Gives float32 [bands, blocks, elements of a block], padded with zeros."""
    rows, k = matrix.shape
    padded = torch.nn.functional.pad(matrix.float(), (0, format.padded(k) - k, 0, -rows % block_rows))
    return (
        padded.unflatten(1, (format.blocks(k), -1)).unflatten(0, (-1, block_rows)).transpose(1, 2).flatten(2)
    )


def _as_rows(blocks: torch.Tensor, block_rows: int) -> torch.Tensor:
    return blocks.unflatten(2, (block_rows, -1)).transpose(1, 2).flatten(2).flatten(0, 1)


def largest_magnitude(matrix: torch.Tensor) -> torch.Tensor:
    """Gives one float32. NaN and Inf do not count."""
    largest = matrix.new_zeros((), dtype=torch.float32)
    for chunk in row_chunks(*matrix.shape):
        largest = largest.maximum(matrix[chunk].detach().abs().nan_to_num_(0.0, 0.0).amax().float())
    return largest


def tensor_scale_for(largest: torch.Tensor, format: Format, rule: str) -> torch.Tensor:
    """Gives the tensor scale that `rule` chooses for a tensor whose largest magnitude is `largest`."""
    return divide(largest, tensor_scale_target(format, rule)).clamp(min=MIN_TENSOR_SCALE)
