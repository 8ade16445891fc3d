"""Reads symmetric int4, as compressed-tensors, GPTQ and AutoRound store it."""

import torch

from ..formats import GROUP_SIZES, INT4, Format, get_format, pack_codes
from ..integers import ceil_div
from ..ops.operands import FLOAT_DTYPES
from ..tensor import QuantizedTensor
from .entry import Entry
from .parts import Parts, assemble
from .schemes import COMPRESSED_TENSORS, GPTQ, Scheme
from .stored import Stored

_CODES_PER_WORD = 8
_ZERO_POINTS = (0x77, 0x88)
"""Pairs of nibbles that mean 8. GPTQ stores a zero point less one."""


def packed(parts: Parts, scheme: Scheme | None) -> Entry:
    words, scales, extents = parts.codes, parts.take("_scale"), parts.take("_shape")
    extents.expect_dtype(torch.int64, torch.int32)
    extents.expect((max(len(words.shape), 1),), f"for codes of shape {list(words.shape)}")
    *rows, k = extents.read().tolist()
    if scheme is None:
        _refuse_other_widths(words, words.shape[-1:], k, "compressed-tensors")
    words.expect(
        (*rows, ceil_div(k, _CODES_PER_WORD)), f"for 4-bit weights whose {extents.name!r} is {[*rows, k]}"
    )
    order = parts.take("_g_idx") if parts.has("_g_idx") else None
    size = _group_size(words, k, scales.shape[-1:], scheme)
    scales.expect((*rows, ceil_div(k, size)), _for_groups(k, size, scheme))
    if parts.has("_zero_point"):
        _check_zero_points(parts.take("_zero_point"), (0x88,), rows[-1] if rows else 1)
    _check_order(order, k, size)
    format = _int4_format(scales, k, size, scheme)
    return parts.entry(
        format,
        (*rows, k),
        lambda: _int4(words.read(), scales.read(), scales, format, k, size),
        COMPRESSED_TENSORS,
    )


def unpacked(parts: Parts, scheme: Scheme | None) -> Entry:
    """compressed-tensors gives each element a byte where the activations are floats."""
    values, scales = parts.codes, parts.take("_scale")
    if scheme is None or not values.shape:
        raise values.fault("int8 weights are not supported; 4-bit ones in bytes need their config.json")
    *rows, k = values.shape
    size = _group_size(values, k, (), scheme)
    scales.expect((*rows, ceil_div(k, size)), _for_groups(k, size, scheme))
    format, element = _int4_format(scales, k, size, scheme), INT4.element

    def read() -> QuantizedTensor:
        codes = (torch.nn.functional.pad(values.read(), (0, k % 2)) + element.zero_code).view(torch.uint8)
        if (codes >> element.bits).any():
            raise values.fault(f"it holds values outside -8 to 7, and {scheme.said_by} says {scheme}")
        return _int4(pack_codes(codes, element.bits), scales.read(), scales, format, k, size)

    return parts.entry(format, values.shape, read, COMPRESSED_TENSORS)


def gptq(parts: Parts, scheme: Scheme | None) -> Entry:
    words, scales, zeros = parts.codes, parts.take("scales"), parts.take("qzeros")
    words.expect_dtype(torch.int32)
    if len(words.shape) != 2:
        raise words.fault(f"its shape is {list(words.shape)}, and must be [K / 8, N]")
    if scales.shape[1:] == (words.shape[1] * _CODES_PER_WORD,):
        raise words.fault("weights packed for AWQ are not supported; export them for GPTQ")
    _refuse_other_widths(words, zeros.shape[-1:], words.shape[1], "GPTQ")
    k, n = words.shape[0] * _CODES_PER_WORD, words.shape[1]
    order = parts.take("g_idx") if parts.has("g_idx") else None
    size = _group_size(words, k, scales.shape[:1], scheme)
    scales.expect((ceil_div(k, size), n), _for_groups(k, size, scheme))
    zeros.expect((ceil_div(k, size), ceil_div(n, _CODES_PER_WORD)), f"for 4-bit weights of shape {[n, k]}")
    _check_zero_points(zeros, _ZERO_POINTS, n, transposed=True)
    _check_order(order, k, size)
    format = _int4_format(scales, k, size, scheme)
    return parts.entry(
        format, (n, k), lambda: _int4(words.read().T, scales.read().T, scales, format, k, size), GPTQ
    )


def _refuse_other_widths(words: Stored, counts: tuple[int, ...], codes: int, tool: str) -> None:
    """`counts` is how many words hold so many codes."""
    for bits in (4, 8, 2, 3, 5, 6):
        if counts == (ceil_div(codes * bits, 32),):
            if bits != 4:
                raise words.fault(f"{tool} with {bits}-bit integers is not supported; only int4 is")
            return


def _group_size(words: Stored, k: int, groups: tuple[int, ...], scheme: Scheme | None) -> int:
    """The config's, or else the one that gives so many groups."""
    if k < 1:
        raise words.fault("it is quantized, and has no elements")
    if scheme and scheme.group_size:
        return k if scheme.group_size == "row" else max(scheme.group_size, 1)
    count = max((*groups, 1))
    usual = (size for size in GROUP_SIZES if isinstance(size, int) and ceil_div(k, size) == count)
    return k if count == 1 else next(usual, ceil_div(k, count))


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
        if (order.read() != torch.arange(k, device="cpu") // min(size, k)).any():
            raise order.fault("a g_idx that reorders K is not supported; quantize without activation order")


def _int4(
    words: torch.Tensor, values: torch.Tensor, scales: Stored, format: Format, k: int, size: int
) -> QuantizedTensor:
    codes = _as_bytes(words)
    codes = torch.nn.functional.pad(codes, (0, format.code_bytes(k) - codes.shape[-1]))
    if not format.per_row:
        values = values.repeat_interleave(size // format.block_size, -1)[..., : format.blocks(k)]
    return assemble(scales, codes, values, format, k=k)


def _as_bytes(words: torch.Tensor) -> torch.Tensor:
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
