"""Reads 4-bit integers with or without zero points, as compressed-tensors, GPTQ, AutoRound and AWQ do."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ..formats import GROUP_SIZES, I4, INT4, UINT4, Format, get_format, pack_codes, unpack_codes
from ..integers import ceil_div
from ..ops.operands import FLOAT_DTYPES
from ..tensor import QuantizedTensor
from .entry import Entry
from .parts import Parts, assemble
from .schemes import AWQ, COMPRESSED_TENSORS, GPTQ, Scheme
from .stored import Stored

_CODES_PER_WORD = 8
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of a word in which AWQ keeps each of eight columns."""
_ONE_IN_EACH_NIBBLE = 0x11111111

Read = Callable[[], torch.Tensor]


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
    size = _group_size(words, k, scales.shape[-1:], scheme)
    return _of_compressed_tensors(parts, scheme, lambda: _as_bytes(words.read()), scales, (*rows, k), size)


def unpacked(parts: Parts, scheme: Scheme | None) -> Entry:
    """compressed-tensors gives each element a byte where the activations are floats."""
    values, scales = parts.codes, parts.take("_scale")
    if scheme is None or not values.shape:
        raise values.fault("int8 weights are not supported; 4-bit ones in bytes need their config.json")
    k = values.shape[-1]

    def read() -> torch.Tensor:
        return _paired(_from_signed(values, f", and {scheme.said_by} says {scheme}"))

    return _of_compressed_tensors(
        parts, scheme, read, scales, values.shape, _group_size(values, k, (), scheme)
    )


def gptq(parts: Parts, scheme: Scheme | None) -> Entry:
    """AWQ has GPTQ's names, and packs along N where GPTQ packs along K."""
    words, scales, zeros = parts.codes, parts.take("scales"), parts.take("qzeros")
    words.expect_dtype(torch.int32)
    zeros.expect_dtype(torch.int32)
    if len(words.shape) != 2:
        raise words.fault(f"its shape is {list(words.shape)}, and must be [K / 8, N]")
    is_awq = scales.shape[1:] == (words.shape[1] * _CODES_PER_WORD,)
    if is_awq:
        k, n = words.shape[0], words.shape[1] * _CODES_PER_WORD
    else:
        if (
            scheme is None
            and len(scales.shape) == 2
            and zeros.shape[-1:] == words.shape[1:] != scales.shape[1:]
        ):
            _refuse_other_widths(words, words.shape[1:], scales.shape[1], "AWQ")
        _refuse_other_widths(words, zeros.shape[-1:], words.shape[1], "GPTQ")
        k, n = words.shape[0] * _CODES_PER_WORD, words.shape[1]
    size = _group_size(words, k, scales.shape[:1], scheme)
    scales.expect((ceil_div(k, size), n), _for_groups(k, size, scheme))
    zeros.expect((ceil_div(k, size), ceil_div(n, _CODES_PER_WORD)), f"for 4-bit weights of shape {[n, k]}")

    def codes() -> torch.Tensor:
        return _paired(_from_awq(words.read()).T) if is_awq else _as_bytes(words.read().T)

    def zero_points() -> torch.Tensor:
        return (_from_awq(zeros.read()) if is_awq else _from_gptq(zeros.read(), scheme))[:, :n].T

    # With no zero points of its own, GPTQ stores 8 or else that less one.
    stored, plain = (zero_points(), [8]) if is_awq else (_nibbles(zeros.read())[:, :n], [7, 8])
    is_asymmetric = _is_asymmetric(zeros, stored, plain, scheme)
    if is_asymmetric and scheme is None and not is_awq:
        raise zeros.fault(
            "asymmetric zero points are not supported without their config, which alone tells whether they "
            "are stored less one"
        )
    groups = scales.transposed(), zero_points if is_asymmetric else None
    return _entry(parts, scheme, codes, *groups, (n, k), size, "g_idx", AWQ if is_awq else GPTQ)


def _of_compressed_tensors(
    parts: Parts, scheme: Scheme | None, codes: Read, scales: Stored, shape: tuple[int, ...], size: int
) -> Entry:
    *rows, k = shape
    scales.expect((*rows, ceil_div(k, size)), _for_groups(k, size, scheme))
    if not parts.has("_zero_point") and not (scheme and scheme.weights == UINT4.name):
        return _entry(parts, scheme, codes, scales, None, shape, size, "_g_idx", COMPRESSED_TENSORS)
    if scheme and not parts.has("_zero_point"):
        raise parts.codes.fault(f"it has no zero points, and {scheme.said_by} says that it is asymmetric")
    zeros = parts.take("_zero_point")
    zeros.expect_dtype(torch.int32, torch.int8)
    # They are packed along N, unless the codes or the tool's version are from before that.
    is_packed, grid = zeros.dtype == torch.int32 and bool(rows), scales.shape
    zeros.expect(
        (*grid[:-2], ceil_div(grid[-2], _CODES_PER_WORD), grid[-1]) if is_packed else grid,
        f"for scales of shape {list(grid)}",
    )

    def read() -> torch.Tensor:
        return _nibbles(zeros.read().mT).mT[..., : rows[-1], :] if is_packed else _from_signed(zeros)

    zero_points = read if _is_asymmetric(zeros, read(), [I4.zero_code], scheme) else None
    return _entry(parts, scheme, codes, scales, zero_points, shape, size, "_g_idx", COMPRESSED_TENSORS)


def _entry(
    parts: Parts,
    scheme: Scheme | None,
    codes: Read,
    scales: Stored,
    zero_points: Read | None,
    shape: tuple[int, ...],
    size: int,
    groups_suffix: str,
    flavor: str,
) -> Entry:
    """`codes` gives rows of bytes. The columns of a weight in activation order are sorted by their group."""
    k, format = shape[-1], _format(scales, INT4 if zero_points is None else UINT4, shape[-1], size, scheme)
    groups = parts.take(groups_suffix) if parts.has(groups_suffix) else None
    order = None if groups is None or _order(groups, k, size) is None else lambda: _order(groups, k, size)

    def in_our_groups(values: torch.Tensor) -> torch.Tensor:
        """A larger group is several of ours with one scale."""
        return values.repeat_interleave(size // (format.block_size or size), -1)[..., : format.blocks(k)]

    def read() -> QuantizedTensor:
        data = codes()
        if order is not None:
            data = _paired(unpack_codes(data, I4.bits)[..., order()])
        data = torch.nn.functional.pad(data, (0, format.code_bytes(k) - data.shape[-1]))
        zeros = None if zero_points is None else in_our_groups(zero_points())
        return assemble(scales, data, in_our_groups(scales.read()), format, k=k, zero_points=zeros)

    return replace(parts.entry(format, shape, read, flavor), input_order=order)


def _refuse_other_widths(words: Stored, counts: tuple[int, ...], codes: int, tool: str) -> None:
    """`counts` is how many words hold so many codes."""
    for bits in (4, 8, 2, 3, 5, 6):
        if counts == (ceil_div(codes * bits, 32),):
            if bits != 4:
                raise words.fault(f"{tool} with {bits}-bit integers is not supported; only int4 is")
            return


def _group_size(words: Stored, k: int, groups: tuple[int, ...], scheme: Scheme | None) -> int:
    """Gives the config's group size, or else the one that makes that many groups."""
    if k < 1:
        raise words.fault("it is quantized, and has no elements")
    if scheme and scheme.group_size:
        return k if scheme.group_size == "row" else max(scheme.group_size, 1)
    count = max((*groups, 1))
    usual = (size for size in GROUP_SIZES if isinstance(size, int) and ceil_div(k, size) == count)
    return k if count == 1 else next(usual, ceil_div(k, count))


def _for_groups(k: int, size: int, scheme: Scheme | None) -> str:
    return f"for K = {k} in groups of {size}" + (f", as {scheme.said_by} says" if scheme else "")


def _format(scales: Stored, format: Format, k: int, size: int, scheme: Scheme | None) -> Format:
    scales.expect_dtype(*FLOAT_DTYPES)
    format = format if scales.dtype == torch.float32 else get_format(format, scale_dtype=scales.dtype)
    if size > k or (size == k and (size not in GROUP_SIZES or (scheme and scheme.group_size == "row"))):
        return get_format(format, "row")
    for ours in GROUP_SIZES:
        if isinstance(ours, int) and size % ours == 0:
            return get_format(format, ours)
    raise scales.fault(f"groups of {size} are not supported; quantize with a multiple of 32")


def _is_asymmetric(zeros: Stored, values: torch.Tensor, plain: list[int], scheme: Scheme | None) -> bool:
    """The config says, or else the zero points do: symmetric ones all have one of the `plain` values."""
    if scheme and scheme.weights == UINT4.name:
        return True
    if any((values == each).all() for each in plain):
        return False
    if scheme:
        raise zeros.fault(f"these zero points are asymmetric, and {scheme.said_by} says {scheme}; mend it")
    return True


def _order(groups: Stored, k: int, size: int) -> torch.Tensor | None:
    """Gives the columns in the order of their groups, unless they have it already."""
    groups.expect_dtype(torch.int32, torch.int64)
    groups.expect((k,), f"for K = {k}")
    numbers, in_order = groups.read(), torch.arange(k, device="cpu") // min(size, k)
    # compressed-tensors fills an unused one with -1.
    if (numbers == in_order).all() or (numbers == -1).all():
        return None
    ordered, order = numbers.sort(stable=True)
    if (ordered != in_order).any():
        raise groups.fault(f"it must give each group {size} columns, and any that are left to the last")
    return order


def _from_gptq(words: torch.Tensor, scheme: Scheme | None) -> torch.Tensor:
    """A zero point of 0 that is stored less one wraps around, and in GPTQModel borrows from the next."""
    if scheme and scheme.zero_points == "as they are":
        return _nibbles(words)
    if scheme and scheme.zero_points == "less one in words":
        return _nibbles(words + _ONE_IN_EACH_NIBBLE)
    return _nibbles(words) + 1 & 0xF


def _from_awq(words: torch.Tensor) -> torch.Tensor:
    return _nibbles(words).unflatten(-1, (-1, _CODES_PER_WORD))[..., _AWQ_PLACES].flatten(-2)


def _from_signed(values: Stored, context: str = "") -> torch.Tensor:
    values.expect_dtype(torch.int8)
    codes = (values.read() + I4.zero_code).view(torch.uint8)
    if (codes >> I4.bits).any():
        raise values.fault(f"it holds values outside -8 to 7{context}")
    return codes


def _paired(codes: torch.Tensor) -> torch.Tensor:
    """Packs two codes to a byte, and pads a row of odd length."""
    return pack_codes(torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2)), I4.bits)


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    return unpack_codes(_as_bytes(words), I4.bits)


def _as_bytes(words: torch.Tensor) -> torch.Tensor:
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
