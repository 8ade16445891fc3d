"""Defines the block-scaled formats, in which a value is element x block scale x tensor scale."""

import operator
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch

from .integer import I4, U4, Integer
from .minifloat import E2M1, E2M3, E3M2, E4M3, E5M2, UE4M3, Minifloat
from .packing import codes_per_group
from .scales import BFLOAT16, FLOAT16, FLOAT32, UE8M0, FloatScale, PowerOfTwo, ScaleAndZero

Element = Minifloat | Integer
Scale = Minifloat | PowerOfTwo | FloatScale
GroupSize = int | Literal["row"] | None

MIN_TENSOR_SCALE = 2.0**-120
"""No tensor scale to quantize with may be less, or 1 / (tensor scale x block scale) overflows float32."""

GROUP_SIZES: tuple[GroupSize, ...] = (128, 64, 32, "row")
INT4_SCALES = (BFLOAT16, FLOAT16)
"""These are the choices that int4 and uint4 have. The first of each is the default."""

_ROW = 0
_LEAST_BLOCK = 16


@dataclass(frozen=True, repr=False)
class Format:
    """Says what the bits of a quantized tensor mean. A format knows no layout and no GPU."""

    name: str
    element: Element
    scale: Scale
    block_size: int
    """This many consecutive elements of a row share one scale. It is 0 where the whole row does."""
    rules: tuple[str, ...]
    """These are the ways to choose a block's scale. The first is the default."""

    def __hash__(self) -> int:
        # Every call of an op hashes its formats, and all their fields would take microseconds.
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name.upper() + self.variant

    def __str__(self) -> str:
        return self.name

    @property
    def variant(self) -> str:
        """Says what sets this format apart from the one that its name alone means, if anything does."""
        if FORMATS.get(self.name, self) == self:
            return ""
        if not self.is_built_in:
            return _in_full(self)
        return f"(group_size={self.group_size!r}, scale_dtype=torch.{self.scale.name})"

    @property
    def is_built_in(self) -> bool:
        """Tells whether it is one of the library's formats, which `dataclasses.replace` has not changed."""
        return self in _BUILT_IN

    @property
    def for_kernels(self) -> "Format":
        """Gives the built-in format whose bits mean the same, or else this one."""
        if FORMATS.get(self.name) is self:
            return self
        return next((each for each in _BUILT_IN if _bits(each) == _bits(self)), self)

    @property
    def per_row(self) -> bool:
        """Tells whether a whole row is one block."""
        return self.block_size == _ROW

    @property
    def group_size(self) -> GroupSize:
        return "row" if self.per_row else self.block_size

    @property
    def has_tensor_scale(self) -> bool:
        """Only a minifloat has too little range to scale every tensor by itself."""
        return isinstance(self.scale, Minifloat)

    @property
    def has_zero_points(self) -> bool:
        """Tells whether each block has an integer that is taken from its elements before they are scaled."""
        return isinstance(self.scale, ScaleAndZero)

    @property
    def has_variants(self) -> bool:
        """Tells whether its name leaves a choice of group size and scale type."""
        return self.name in ("int4", "uint4")

    @property
    def max(self) -> float:
        """Gives the largest magnitude at a tensor scale of one."""
        return self.element.max * self.scale.max

    @property
    def block_bytes(self) -> int:
        return self.block_size * self.element.bits // 8

    def blocks(self, k: int) -> int:
        """Counts the scales in a row of `k` elements. The last block is padded with zeros."""
        return 1 if self.per_row else (k + self.block_size - 1) // self.block_size

    def padded(self, k: int) -> int:
        """Counts the codes that hold `k` elements: whole blocks, or whole bytes if the row is a block."""
        unit = self.block_size or codes_per_group(self.element.bits)
        return (k + unit - 1) // unit * unit

    def code_bytes(self, k: int) -> int:
        """Counts the bytes of codes in a row of `k` elements."""
        if self.per_row:
            return self.padded(k) * self.element.bits // 8
        return self.blocks(k) * self.block_bytes

    def resolve_rule(self, rule: str | None) -> str:
        if rule is None:
            return self.rules[0]
        if rule not in self.rules:
            raise ValueError(f"{self} has no scale rule {rule!r}; choose from {', '.join(self.rules)}")
        return rule

    def check_tensor_scale(self, tensor_scale: object) -> None:
        if tensor_scale is not None and not self.has_tensor_scale:
            raise ValueError(f"{self} has no tensor scale; leave tensor_scale out, or use nvfp4")


NVFP4 = Format("nvfp4", E2M1, UE4M3, block_size=16, rules=("nearest", "ceil", "search"))
MXFP4 = Format("mxfp4", E2M1, UE8M0, block_size=32, rules=("even", "floor", "ceil", "search"))
MXFP8 = Format("mxfp8", E4M3, UE8M0, block_size=32, rules=("ceil", "floor", "even", "search"))
MXFP8_E5M2 = replace(MXFP8, name="mxfp8_e5m2", element=E5M2)
MXFP6_E2M3 = replace(MXFP8, name="mxfp6_e2m3", element=E2M3)
MXFP6_E3M2 = replace(MXFP8, name="mxfp6_e3m2", element=E3M2)
FP8 = Format("fp8", E4M3, FLOAT32, block_size=_ROW, rules=("nearest",))
INT4 = Format("int4", I4, BFLOAT16, block_size=128, rules=("nearest",))
FP8_BLOCK = replace(FP8, name="fp8_block", block_size=128)
UINT4 = replace(INT4, name="uint4", element=U4, scale=ScaleAndZero(BFLOAT16))

FORMATS = {
    format.name: format
    for format in (NVFP4, MXFP4, MXFP6_E2M3, MXFP6_E3M2, MXFP8, MXFP8_E5M2, FP8, FP8_BLOCK, INT4, UINT4)
}

_BUILT_IN = {
    *FORMATS.values(),
    *(
        replace(format, scale=scale, block_size=_ROW if size == "row" else size or _ROW)
        for half in INT4_SCALES
        for format, scale in ((INT4, half), (UINT4, ScaleAndZero(half)))
        for size in GROUP_SIZES
    ),
}


def get_format(
    format: str | Format, group_size: GroupSize = None, scale_dtype: torch.dtype | None = None
) -> Format:
    """Finds a format by name, or takes one as it is. Only integers have a choice of group and scale type."""
    if isinstance(format, str):
        if format.lower() not in FORMATS:
            raise ValueError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
        format = FORMATS[format.lower()]
    elif not isinstance(format, Format):
        raise TypeError(f"a format is a name such as 'nvfp4' or a Format, not {format!r}")
    if group_size is not None:
        # GPTQ's and AutoRound's configs spell a whole row as -1.
        format = _with_group_size(format, "row" if group_size == -1 else group_size)
    return format if scale_dtype is None else _with_scale_dtype(format, scale_dtype)


def checked_name(format: Format) -> str:
    """Gives the name for where it must stand for the format, and refuses one that would mean other bits."""
    if format.has_variants:
        is_true = (
            format.element == FORMATS[format.name].element
            and format.scale in [_scale_like(FORMATS[format.name], half) for half in INT4_SCALES]
            and format.group_size in GROUP_SIZES
        )
    else:
        is_true = format.name in FORMATS and _bits(FORMATS[format.name]) == _bits(format)
    if not is_true:
        raise ValueError(
            f"only a built-in format can be used here, and {format}{_in_full(format)} is not one; "
            f"choose from {', '.join(FORMATS)}"
        )
    return format.name


def check_for_kernels(format: Format) -> None:
    """Refuses a changed format that the quantizers' kernels would get wrong."""
    has_float_scale = isinstance(format.scale, FloatScale)
    faults = {
        "its element type is new": all(format.element != each.element for each in _BUILT_IN),
        "its scale type is new": all(format.scale != each.scale for each in _BUILT_IN),
        f"its block is no multiple of {_LEAST_BLOCK}": format.block_size % _LEAST_BLOCK != 0,
        "integers need a float scale": isinstance(format.element, Integer) and not has_float_scale,
        "zero points are for unsigned integers": format.has_zero_points != (format.element == U4),
        "a whole row needs a float scale": format.per_row and not has_float_scale,
    }
    if found := [fault for fault, holds in faults.items() if holds]:
        raise ValueError(f"no kernel takes {format}{_in_full(format)}, as {found[0]}; use it on the CPU")


def format_key(format: Format) -> str:
    """Gives one word for the format, for where only text can go. It means the same in every process."""
    # With dynamic=True, torch.compile takes every int that it finds for a variable.
    return f"{checked_name(format)}/{operator.index(format.block_size)}/{format.scale.name}"


@cache
def format_of_key(key: str) -> Format:
    name, block_size, scale = key.split("/")
    dtype = getattr(torch, scale) if FORMATS[name].has_variants else None
    return get_format(name, int(block_size) or "row", dtype)


def _bits(format: Format) -> tuple[Element, Scale, int]:
    return format.element, format.scale, format.block_size


def _in_full(format: Format) -> str:
    return f"(element={format.element.name}, scale={format.scale.name}, group_size={format.group_size!r})"


def _with_group_size(format: Format, group_size: int | Literal["row"]) -> Format:
    if group_size == format.group_size:
        return format
    if not format.has_variants:
        raise ValueError(
            f"{format} has a fixed group size, {format.group_size!r}; leave group_size out, or use int4"
        )
    if group_size not in GROUP_SIZES:
        raise ValueError(f"{format}'s group_size is one of {GROUP_SIZES}, not {group_size!r}")
    return replace(format, block_size=_ROW if group_size == "row" else int(group_size))


def _with_scale_dtype(format: Format, dtype: torch.dtype) -> Format:
    if dtype == getattr(format.scale, "precision", format.scale.dtype):
        return format
    if not format.has_variants:
        raise ValueError(f"{format} scales are always {format.scale.name}; leave scale_dtype out")
    if FloatScale(dtype) not in INT4_SCALES:
        raise TypeError(
            f"{format}'s scale_dtype is {' or '.join(str(each.dtype) for each in INT4_SCALES)}, not {dtype!r}"
        )
    return replace(format, scale=_scale_like(format, FloatScale(dtype)))


def _scale_like(format: Format, half: FloatScale) -> FloatScale:
    return ScaleAndZero(half) if format.has_zero_points else half
