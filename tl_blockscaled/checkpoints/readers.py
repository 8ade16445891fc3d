"""Puts together the codes and scales of each quantized tensor in safetensors files."""

import math
from collections.abc import Callable
from functools import partial

import torch

from ..formats import FP8, GROUP_SIZES, INT4, MXFP4, MXFP6_E2M3, MXFP8, MXFP8_E5M2, NVFP4, Format, get_format
from ..ops.operands import FLOAT_DTYPES
from ..tensor import QuantizedTensor
from .entry import Entry
from .schemes import COMPRESSED_TENSORS, GPT_OSS, GPTQ, MODELOPT, Scheme
from .stored import Stored

CODE_DTYPES = (torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)

_BYTE_SCALES = (torch.uint8, torch.float8_e8m0fnu)
_CODES_PER_WORD = 8
_ZERO_POINTS = (0x77, 0x88)
"""Pairs of nibbles that mean 8. GPTQ stores a zero point less one."""


class Parts:
    """The stored tensors that make up one quantized tensor, named `stem` + a suffix."""

    def __init__(self, stored: dict[str, Stored], codes: Stored, stem: str, metadata: dict[str, str]) -> None:
        self.codes, self.stem, self.metadata = codes, stem, metadata
        self.taken = [codes]
        self._stored = stored

    def has(self, suffix: str) -> bool:
        return self.stem + suffix in self._stored

    def take(self, suffix: str) -> Stored:
        if not self.has(suffix):
            raise self.codes.fault(f"{self.stem + suffix!r}, which goes with it, is missing")
        self.taken.append(self._stored[self.stem + suffix])
        return self.taken[-1]

    def entry(
        self, format: Format, shape: tuple[int, ...], read: Callable[[], QuantizedTensor], *flavors: str
    ) -> Entry:
        if 0 in self.codes.shape:
            raise self.codes.fault("it is quantized, and has no elements")
        nbytes = sum(part.nbytes for part in self.taken)
        return Entry(self.codes.file, shape, format, nbytes, read, flavors)


Reader = Callable[[Parts, Scheme | None], Entry]


def recognize(codes: Stored, stored: dict[str, Stored]) -> tuple[str, str, Reader] | None:
    """If these are the codes of a quantized tensor: its name, the stem of its parts, and its reader."""
    name = codes.name
    if name.rpartition(".")[2] == "qweight":
        return name.removesuffix("qweight") + "weight", name.removesuffix("qweight"), _gptq
    if name.endswith("_blocks") and codes.dtype == torch.uint8:
        return name.removesuffix("_blocks"), name.removesuffix("_blocks"), _gpt_oss
    stem = name.removesuffix("_packed")
    is_scaled = any(stem + suffix in stored for suffix in ("_scale", "_scale_2", "_global_scale"))
    if name.endswith("weight_packed") or (name != stem and is_scaled):
        return stem, stem, _packed_int4 if codes.dtype == torch.int32 else _floats
    if is_scaled and (codes.dtype in CODE_DTYPES or name.endswith(".weight")):
        return name, name, _floats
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
        return _assemble(scales, codes.read(), values, format, scale)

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
        lambda: _assemble(scales, blocks.read().flatten(-2), scales.read(), MXFP4),
        GPT_OSS,
    )


def _packed_int4(parts: Parts, scheme: Scheme | None) -> Entry:
    words, scales, extents = parts.codes, parts.take("_scale"), parts.take("_shape")
    extents.expect_dtype(torch.int64, torch.int32)
    extents.expect((max(len(words.shape), 1),), f"for codes of shape {list(words.shape)}")
    *rows, k = extents.read().tolist()
    words.expect(
        (*rows, -(-k // _CODES_PER_WORD)), f"for 4-bit weights whose {extents.name!r} is {[*rows, k]}"
    )
    order = parts.take("_g_idx") if parts.has("_g_idx") else None
    size = _group_size(words, k, scales.shape[-1:], scheme)
    scales.expect((*rows, -(-k // size)), _for_groups(k, size, scheme))
    if parts.has("_zero_point"):
        _check_zero_points(parts.take("_zero_point"), (0x88,), rows[-1] if rows else 1)
    _check_order(order, k, size)
    format = _int4_format(scales, k, size, scheme)
    read = partial(_int4, words, scales, format, k, size, transposed=False)
    return parts.entry(format, (*rows, k), read, COMPRESSED_TENSORS)


def _gptq(parts: Parts, scheme: Scheme | None) -> Entry:
    words, scales, zeros = parts.codes, parts.take("scales"), parts.take("qzeros")
    words.expect_dtype(torch.int32)
    if len(words.shape) != 2:
        raise words.fault(f"its shape is {list(words.shape)}, and must be [K / 8, N]")
    k, n = words.shape[0] * _CODES_PER_WORD, words.shape[1]
    order = parts.take("g_idx") if parts.has("g_idx") else None
    size = _group_size(words, k, scales.shape[:1], scheme)
    scales.expect((-(-k // size), n), _for_groups(k, size, scheme))
    zeros.expect((-(-k // size), -(-n // _CODES_PER_WORD)), f"for 4-bit weights of shape {[n, k]}")
    _check_zero_points(zeros, _ZERO_POINTS, n, transposed=True)
    _check_order(order, k, size)
    format = _int4_format(scales, k, size, scheme)
    read = partial(_int4, words, scales, format, k, size, transposed=True)
    return parts.entry(format, (n, k), read, GPTQ)


def _group_size(words: Stored, k: int, groups: tuple[int, ...], scheme: Scheme | None) -> int:
    """The config's, or else the one that gives so many groups."""
    if k < 1:
        raise words.fault("it is quantized, and has no elements")
    if scheme and scheme.group_size:
        return k if scheme.group_size == "row" else max(scheme.group_size, 1)
    count = max((*groups, 1))
    usual = (size for size in GROUP_SIZES if isinstance(size, int) and -(-k // size) == count)
    return k if count == 1 else next(usual, -(-k // count))


def _for_groups(k: int, size: int, scheme: Scheme | None) -> str:
    return f"for K = {k} in groups of {size}" + (f", as {scheme.said_by} says" if scheme else "")


def _int4_format(scales: Stored, k: int, size: int, scheme: Scheme | None) -> Format:
    """A larger group is several of ours with one scale."""
    scales.expect_dtype(*FLOAT_DTYPES)
    format = INT4 if scales.dtype == torch.float32 else get_format(INT4, scale_dtype=scales.dtype)
    if size > k or (size == k and (size not in GROUP_SIZES or (scheme and scheme.group_size == "row"))):
        return get_format(format, "row")
    for ours in GROUP_SIZES:
        if isinstance(ours, int) and size % ours == 0:
            return get_format(format, ours)
    raise scales.fault(f"groups of {size} are not supported; quantize with a multiple of 32")


def _check_zero_points(zeros: Stored, allowed: tuple[int, ...], n: int, transposed: bool = False) -> None:
    zeros.expect_dtype(torch.int32)
    if len(zeros.shape) >= 2 and 0 not in zeros.shape:
        # Nibbles past the last row are padding.
        pairs = _as_bytes(zeros.read() if transposed else zeros.read().mT)[..., : max(n // 2, 1)]
        if any((pairs == pair).all() for pair in allowed):
            return
    raise zeros.fault("asymmetric zero points are not supported; quantize symmetrically")


def _check_order(order: Stored | None, k: int, size: int) -> None:
    if order is not None:
        order.expect_dtype(torch.int32, torch.int64)
        order.expect((k,), f"for K = {k}")
        if (order.read() != torch.arange(k) // min(size, k)).any():
            raise order.fault("a g_idx that reorders K is not supported; quantize without activation order")


def _int4(
    words: Stored, scales: Stored, format: Format, k: int, size: int, transposed: bool
) -> QuantizedTensor:
    codes, values = (part.read().mT if transposed else part.read() for part in (words, scales))
    codes = _as_bytes(codes)
    codes = torch.nn.functional.pad(codes, (0, format.code_bytes(k) - codes.shape[-1]))
    if not format.per_row:
        values = values.repeat_interleave(size // format.block_size, -1)[..., : format.blocks(k)]
    return _assemble(scales, codes, values, format, k=k)


def _as_bytes(words: torch.Tensor) -> torch.Tensor:
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _assemble(
    stored_scales: Stored,
    codes: torch.Tensor,
    scales: torch.Tensor,
    format: Format,
    tensor_scale: torch.Tensor | None = None,
    k: int | None = None,
) -> QuantizedTensor:
    shape = None if k is None else (*codes.shape[:-1], k)
    try:
        return QuantizedTensor.from_parts(codes, scales, format, tensor_scale, shape, format.group_size)
    except (TypeError, ValueError) as error:
        raise stored_scales.fault(str(error)) from None
