"""Reads FP8 with a scale for each block of rows and columns. As powers of two, they make mxfp8."""

import math
from collections.abc import Mapping
from functools import partial

import torch

from ..formats import FP8, FP8_BLOCK, MXFP4, MXFP8, UE8M0, Format
from ..integers import ceil_div
from ..ops.operands import FLOAT_DTYPES
from ..tensor import QuantizedTensor
from .entry import Entry
from .parts import BYTE_SCALES, Found, Parts, assemble
from .schemes import DEEPSEEK, Scheme
from .stored import Stored

_USUAL_BLOCKS = ((128, 128), (1, 32), (32, 32), (64, 64), (1, 128))
"""These are tried for a file that has no config."""


def recognize(codes: Stored, stored: Mapping[str, Stored]) -> Found | None:
    """Recognises DeepSeek's names. Despite its name, `weight_scale_inv` multiplies, as other scales do."""
    name = codes.name
    if scales := stored.get(f"{name}_scale_inv"):
        if f"{name}_scale" in stored:
            raise scales.fault("a weight with this and a weight_scale too is not supported")
        return name, name, partial(_deepseek, "_scale_inv")
    stem = name.removesuffix("weight")
    scales = (
        stored.get(f"{stem}scale")
        if stem != name and codes.dtype in (torch.float8_e4m3fn, torch.int8)
        else None
    )
    is_scaled = scales is not None and (codes.dtype != torch.int8 or scales.dtype in BYTE_SCALES)
    return (name, stem, partial(_deepseek, "scale")) if is_scaled else None


def has_blocks(codes: Stored, scales: Stored, scheme: Scheme | None) -> bool:
    """Tells FP8 in blocks from FP8 by rows, whose tensors have the same names."""
    if codes.dtype != torch.float8_e4m3fn or len(codes.shape) < 2:
        return False
    if scheme is not None:
        return scheme.block is not None
    grid = _scale_shape(codes, scales)
    if grid == _grid(codes.shape, (1, FP8_BLOCK.block_size)) and scales.dtype in FLOAT_DTYPES:
        return grid[-1] > 1
    return grid == _grid(codes.shape, _USUAL_BLOCKS[0]) and math.prod(scales.shape) > 1


def entry(parts: Parts, scales: Stored, scheme: Scheme | None, *flavors: str) -> Entry:
    codes = parts.codes
    # DeepSeek V4 packs its experts as two e2m1 codes in each int8.
    element = MXFP4 if codes.dtype == torch.int8 and scales.dtype in BYTE_SCALES else MXFP8
    if (element == MXFP8 and codes.dtype != torch.float8_e4m3fn) or len(codes.shape) < 2:
        raise codes.fault(
            f"{codes.dtype} of shape {list(codes.shape)} with scales in blocks is not supported"
        )
    scales.expect_dtype(*BYTE_SCALES, *FLOAT_DTYPES)
    *rows, k = shape = (*codes.shape[:-1], codes.shape[-1] * 8 // element.element.bits)
    height, width = _block(shape, _scale_shape(codes, scales), scales, None if element == MXFP4 else scheme)
    grid = _grid(shape, (height, width))
    # `save` marks its own, which stay fp8_block even where all their scales are powers of two.
    is_marked = parts.metadata.get(scales.name) == FP8_BLOCK.name
    format = _format(scales, element, (height, width), k, scheme, is_marked)

    def read() -> QuantizedTensor:
        values = scales.read().reshape(grid)
        if format.scale == UE8M0:
            values = values.view(torch.uint8) if scales.dtype in BYTE_SCALES else UE8M0.encode(values.float())
        if format != FP8:
            values = values[..., torch.arange(format.blocks(k), device="cpu") * format.block_size // width]
        data = torch.nn.functional.pad(
            codes.read().view(torch.uint8), (0, format.code_bytes(k) - codes.shape[-1])
        )
        return assemble(
            scales, data, values[..., torch.arange(rows[-1], device="cpu") // height, :], format, k=k
        )

    return parts.entry(format, shape, read, *flavors)


def _deepseek(suffix: str, parts: Parts, scheme: Scheme | None) -> Entry:
    return entry(parts, parts.take(suffix), scheme, DEEPSEEK)


def _grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return (*shape[:-2], *map(ceil_div, shape[-2:], block))


def _scale_shape(codes: Stored, scales: Stored) -> tuple[int, ...]:
    """ModelOpt gives each axis of the grid a second, of one. One scale for each matrix may have no axes."""
    if len(codes.shape) == 2 and scales.shape[1::2] == (1, 1) and len(scales.shape) == 4:
        return scales.shape[::2]
    matrices = codes.shape[:-2]
    return (*matrices, 1, 1) if math.prod(scales.shape) == math.prod(matrices) else scales.shape


def _block(
    shape: tuple[int, ...], grid: tuple[int, ...], scales: Stored, scheme: Scheme | None
) -> tuple[int, int]:
    if 0 in shape:
        raise scales.fault("its weight is quantized, and has no elements")
    if scheme is not None and scheme.block is not None:
        if _grid(shape, scheme.block) != grid:
            scales.expect(
                _grid(shape, scheme.block), f"for blocks of {list(scheme.block)}, as {scheme.said_by} says"
            )
        return scheme.block
    n, k = shape[-2:]
    for block in ((n, k), (1, k), *_USUAL_BLOCKS):
        if _grid(shape, block) == grid:
            return block
    raise scales.fault(
        f"scales of shape {list(scales.shape)} for weights of {list(shape)} are not supported without a "
        "config that gives their weight_block_size"
    )


def _format(
    scales: Stored, mx: Format, block: tuple[int, int], k: int, scheme: Scheme | None, is_marked: bool
) -> Format:
    """Gives the format that holds these values exactly. `mx` is the one that has their elements."""
    has_floats, is_one_block = scales.dtype in FLOAT_DTYPES, block[1] >= k
    is_declared = scheme is not None and scheme.weights == MXFP8.name
    fits_ours = has_floats and block[1] % FP8_BLOCK.block_size == 0
    if has_floats and is_one_block and not is_declared:
        return FP8
    if not (is_marked and fits_ours) and _are_powers_of_two(scales):
        if is_one_block or block[1] % mx.block_size == 0:
            return mx
        raise scales.fault(
            f"FP8 in blocks of {list(block)} is not supported; their width must be a multiple of 32"
        )
    if fits_ours or is_one_block:
        return FP8_BLOCK if fits_ours else FP8
    raise scales.fault(
        f"block FP8 of {block[0]} x {block[1]} is not supported: the width must be a multiple of 128, or "
        "else the scales powers of two (scale_fmt ue8m0)"
    )


def _are_powers_of_two(scales: Stored) -> bool:
    if scales.dtype in BYTE_SCALES:
        return True
    values = scales.read().float()
    return bool((UE8M0.decode(UE8M0.encode(values)) == values).all())
