"""Puts together the codes and scales of each quantized tensor in safetensors files."""

import math
from collections.abc import Callable

import torch

from ..formats import FP8, MXFP4, MXFP6_E2M3, MXFP8, MXFP8_E5M2, NVFP4, Format
from ..ops.operands import FLOAT_DTYPES
from ..tensor import QuantizedTensor
from . import int4
from .entry import Entry
from .parts import Parts, assemble
from .schemes import COMPRESSED_TENSORS, GPT_OSS, MODELOPT, Scheme
from .stored import Stored

CODE_DTYPES = (torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)

_BYTE_SCALES = (torch.uint8, torch.float8_e8m0fnu)
Reader = Callable[[Parts, Scheme | None], Entry]


def recognize(codes: Stored, stored: dict[str, Stored]) -> tuple[str, str, Reader] | None:
    """If these are the codes of a quantized tensor: its name, the stem of its parts, and its reader."""
    name = codes.name
    if name.rpartition(".")[2] == "qweight":
        return name.removesuffix("qweight") + "weight", name.removesuffix("qweight"), int4.gptq
    if name.endswith("_blocks") and codes.dtype == torch.uint8:
        return name.removesuffix("_blocks"), name.removesuffix("_blocks"), _gpt_oss
    stem = name.removesuffix("_packed")
    is_scaled = any(stem + suffix in stored for suffix in ("_scale", "_scale_2", "_global_scale"))
    if name.endswith("weight_packed") or (name != stem and is_scaled):
        return stem, stem, int4.packed if codes.dtype == torch.int32 else _floats
    if is_scaled and (codes.dtype in CODE_DTYPES or name.endswith(".weight")):
        return name, name, int4.unpacked if codes.dtype == torch.int8 else _floats
    return None


def read_tensor_scale(stored: Stored, divides: bool, metadata: dict[str, str]) -> torch.Tensor:
    """The float32 that multiplies. Where a reciprocal loses its last bit, `save` notes it in `metadata`."""
    stored.expect_dtype(*FLOAT_DTYPES)
    if math.prod(stored.shape) != 1:
        stored.expect((1,) if divides else (), "for a tensor scale")
    value = stored.read().float().reshape(())
    scale = value.reciprocal() if divides else value
    if not (value.isfinite() and scale.isfinite() and scale > 0):
        raise stored.fault(
            f"a tensor scale and its reciprocal must be finite and positive, not {value.item()}"
        )
    exact = metadata.get(stored.name)
    neighbours = scale.nextafter(scale.new_tensor([0.0, math.inf]))
    return next((n.clone() for n in neighbours if float(n).hex() == exact and n.reciprocal() == value), scale)


def _floats(parts: Parts, scheme: Scheme | None) -> Entry:
    """compressed-tensors and ModelOpt store these alike, but for names and the sense of the tensor scale."""
    codes, scales = parts.codes, parts.take("_scale")
    if len(codes.shape) < 1:
        raise codes.fault("codes must have at least one axis")
    format = _float_format(parts, scales, scheme)
    *rows, width = codes.shape
    k = width * 8 // format.element.bits
    if format.code_bytes(k) != width:
        raise codes.fault(f"its rows of {width} bytes are not whole {format} blocks of {format.block_bytes}")
    is_one_scale = format.per_row and math.prod(scales.shape) == 1
    if not is_one_scale and not (format.per_row and scales.shape == tuple(rows)):
        scales.expect((*rows, format.blocks(k)), f"for {format} weights of shape {[*rows, k]}")
    packed, tensor_scale = codes.name != parts.stem, None
    if format.has_tensor_scale:
        tensor_scale = parts.take("_global_scale" if packed else "_scale_2")

    def read() -> QuantizedTensor:
        values = scales.read().reshape(()).expand(rows) if is_one_scale else scales.read()
        scale = read_tensor_scale(tensor_scale, packed, parts.metadata) if tensor_scale else None
        return assemble(scales, codes.read(), values, format, scale)

    both = (COMPRESSED_TENSORS, MODELOPT)
    flavors = both if format.element.bits == 8 else (COMPRESSED_TENSORS if packed else MODELOPT,)
    return parts.entry(format, (*rows, k), read, *flavors)


def _float_format(parts: Parts, scales: Stored, scheme: Scheme | None) -> Format:
    codes = parts.codes
    if codes.dtype == torch.uint8:
        if scales.dtype == torch.float8_e4m3fn or parts.has("_scale_2") or parts.has("_global_scale"):
            scales.expect_dtype(torch.float8_e4m3fn, torch.uint8)
            return NVFP4
        if scales.dtype in _BYTE_SCALES:
            fits_six = scales.shape[-1:] == (codes.shape[-1] / MXFP6_E2M3.block_bytes,)
            return MXFP6_E2M3 if (scheme.weights == MXFP6_E2M3.name if scheme else fits_six) else MXFP4
    elif codes.dtype in CODE_DTYPES and scales.dtype in _BYTE_SCALES:
        return MXFP8 if codes.dtype == torch.float8_e4m3fn else MXFP8_E5M2
    elif codes.dtype == torch.float8_e4m3fn and scales.dtype in FLOAT_DTYPES:
        return FP8
    raise codes.fault(
        f"{codes.dtype} codes with {scales.dtype} scales in {scales.name!r} are no supported format"
    )


def _gpt_oss(parts: Parts, scheme: Scheme | None) -> Entry:
    blocks, scales = parts.codes, parts.take("_scales")
    blocks.expect((*(blocks.shape[:-1] or (1,)), MXFP4.block_bytes), "for mxfp4 blocks")
    scales.expect(blocks.shape[:-1], f"for blocks of shape {list(blocks.shape)}")
    scales.expect_dtype(*_BYTE_SCALES)
    *rows, count = scales.shape
    return parts.entry(
        MXFP4,
        (*rows, count * MXFP4.block_size),
        lambda: assemble(scales, blocks.read().flatten(-2), scales.read(), MXFP4),
        GPT_OSS,
    )
