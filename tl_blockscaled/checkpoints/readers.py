"""Puts together the codes and scales of each quantized tensor in safetensors files."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from ..formats import FP8, MXFP4, MXFP6_E2M3, MXFP8, MXFP8_E5M2, NVFP4, Format
from ..layouts import KMAJOR_CHUNK
from ..ops.operands import FLOAT_DTYPES
from ..tensor import QuantizedTensor
from . import fp8_blocks, int4, mlx
from .entry import Entry
from .parts import BYTE_SCALES, CODE_DTYPES, Found, Parts, assemble, read_tensor_scale, width_of
from .schemes import COMPRESSED_TENSORS, DEEPSEEK, GPT_OSS, MODELOPT, Scheme
from .stored import Stored


def recognize(codes: Stored, stored: Mapping[str, Stored]) -> Found | None:
    """Says how to read a quantized tensor, if these are the codes of one."""
    name = codes.name
    if name.rpartition(".")[2] == "qweight":
        return name.removesuffix("qweight") + "weight", name.removesuffix("qweight"), int4.gptq
    if name.endswith("_blocks") and codes.dtype == torch.uint8:
        return name.removesuffix("_blocks"), name.removesuffix("_blocks"), _gpt_oss
    if mlx.is_mlx_weight(codes, stored):
        return name, name.removesuffix("weight"), mlx.read
    if found := fp8_blocks.recognize(codes, stored):
        return found
    if codes.dtype in CODE_DTYPES and len(codes.shape) == 3 and f"{name}_weight_scale" in stored:
        return name, f"{name}_weight", _transposed_experts
    stem = name.removesuffix("_packed")
    is_scaled = any(stem + suffix in stored for suffix in ("_scale", "_scale_2", "_global_scale"))
    if name.endswith("weight_packed") or (name != stem and is_scaled):
        return stem, stem, int4.packed if codes.dtype == torch.int32 else _floats
    if is_scaled and (codes.dtype in CODE_DTYPES or name.endswith(".weight")):
        return name, name, int4.unpacked if codes.dtype == torch.int8 else _floats
    return None


def _floats(parts: Parts, scheme: Scheme | None) -> Entry:
    """compressed-tensors and ModelOpt store these alike, but for names and the sense of the tensor scale."""
    codes, scales = parts.codes, parts.take("_scale")
    if len(codes.shape) < 1:
        raise codes.fault("codes must have at least one axis")
    if fp8_blocks.has_blocks(codes, scales, scheme):
        return fp8_blocks.entry(parts, scales, scheme, COMPRESSED_TENSORS, MODELOPT, DEEPSEEK)
    return _by_rows(parts, codes, scales, scheme)


def _transposed_experts(parts: Parts, scheme: Scheme | None) -> Entry:
    """ModelOpt quantizes Llama 4's and gpt-oss's experts as [experts, N, K], and stores them turned back."""
    codes, scales = parts.codes.transposed(), parts.take("_scale")
    entry = _by_rows(parts, codes, scales.transposed() if len(scales.shape) == 3 else scales, scheme)
    return replace(entry, flavors=(MODELOPT,))


def _by_rows(parts: Parts, codes: Stored, scales: Stored, scheme: Scheme | None) -> Entry:
    format = _float_format(parts, codes, scales, scheme)
    *rows, width = codes.shape
    k = width_of(codes, format, width)
    is_one_scale = format.per_row and math.prod(scales.shape) == 1
    if not is_one_scale and not (format.per_row and scales.shape == tuple(rows)):
        _expect_row_major(scales, format, rows, k)
    packed, tensor_scale = codes.name == f"{parts.stem}_packed", None
    if format.has_tensor_scale:
        tensor_scale = parts.take("_global_scale" if packed else "_scale_2")

    def read() -> QuantizedTensor:
        values = scales.read().reshape(()).expand(rows) if is_one_scale else scales.read()
        scale = read_tensor_scale(tensor_scale, packed, parts.metadata, rows) if tensor_scale else None
        return assemble(scales, codes.read(), values, format, scale)

    of_eight_bits = (COMPRESSED_TENSORS, MODELOPT, DEEPSEEK)
    flavors = of_eight_bits if format.element.bits == 8 else (COMPRESSED_TENSORS if packed else MODELOPT,)
    return parts.entry(format, (*rows, k), read, *flavors)


def _expect_row_major(scales: Stored, format: Format, rows: list[int], k: int) -> None:
    shape = (*rows, format.blocks(k))
    if len(shape) == 2 and shape != scales.shape == KMAJOR_CHUNK.padded_shape(shape):
        raise scales.fault(
            "these scales are padded for a swizzled layout, which is not supported without a comfy_quant "
            "marker: nothing else tells the order of the nibbles"
        )
    scales.expect(shape, f"for {format} weights of shape {[*rows, k]}")


def _float_format(parts: Parts, codes: Stored, scales: Stored, scheme: Scheme | None) -> Format:
    if codes.dtype == torch.uint8:
        if scales.dtype == torch.float8_e4m3fn or parts.has("_scale_2") or parts.has("_global_scale"):
            scales.expect_dtype(torch.float8_e4m3fn, torch.uint8)
            return NVFP4
        if scales.dtype in BYTE_SCALES:
            fits_six = scales.shape[-1:] == (codes.shape[-1] / MXFP6_E2M3.block_bytes,)
            return MXFP6_E2M3 if (scheme.weights == MXFP6_E2M3.name if scheme else fits_six) else MXFP4
    elif codes.dtype in CODE_DTYPES and scales.dtype in BYTE_SCALES:
        return MXFP8 if codes.dtype == torch.float8_e4m3fn else MXFP8_E5M2
    elif codes.dtype == torch.float8_e4m3fn and scales.dtype in FLOAT_DTYPES:
        return FP8
    raise codes.fault(f"{codes.dtype} codes with {scales.dtype} scales in {scales.name!r} are not supported")


def _gpt_oss(parts: Parts, scheme: Scheme | None) -> Entry:
    blocks, scales = parts.codes, parts.take("_scales")
    blocks.expect((*(blocks.shape[:-1] or (1,)), MXFP4.block_bytes), "for mxfp4 blocks")
    scales.expect(blocks.shape[:-1], f"for blocks of shape {list(blocks.shape)}")
    scales.expect_dtype(*BYTE_SCALES)
    *rows, count = scales.shape
    return parts.entry(
        MXFP4,
        (*rows, count * MXFP4.block_size),
        lambda: assemble(scales, blocks.read().flatten(-2), scales.read(), MXFP4),
        GPT_OSS,
    )
