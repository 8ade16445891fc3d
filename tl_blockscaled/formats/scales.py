"""Defines the other types of scale: a bare exponent, PyTorch's floats, and floats with a zero point."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import torch

from .minifloat import FLOAT32_BIAS, FLOAT32_MANTISSA_BITS, Rounding, check_rounding, look_up

ZERO_POINT_MASK = 0xFF


@dataclass(frozen=True, repr=False)
class PowerOfTwo:
    """Describes a byte that is a float32's exponent field. It has no sign and no zero."""

    name: str
    bits = 8
    nan_code = 0xFF
    max_code = 0xFE
    dtype = torch.uint8

    def __repr__(self) -> str:
        return self.name.upper()

    @property
    def max(self) -> float:
        return self.values[self.max_code]

    @cached_property
    def values(self) -> tuple[float, ...]:
        """Lists what each code means, in code order."""
        return (*(2.0 ** (code - FLOAT32_BIAS) for code in range(self.nan_code)), math.nan)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """Gives the float32 value of each uint8 code."""
        return look_up(self.name, self.values, codes)

    def encode(self, x: torch.Tensor, rounding: Rounding = "nearest") -> torch.Tensor:
        """Gives each value's uint8 code, to nearest with ties up, or up with "ceil". Both ends saturate."""
        check_rounding(rounding)
        x = x.float()
        carry = 1 << FLOAT32_MANTISSA_BITS - 1 if rounding == "nearest" else (1 << FLOAT32_MANTISSA_BITS) - 1
        codes = x.nan_to_num(0.0).clamp_(0.0, self.max).view(torch.int32) + carry >> FLOAT32_MANTISSA_BITS
        # The least value is subnormal in float32, where the carry does not find the boundary.
        least = x < 1.5 * self.values[0] if rounding == "nearest" else x <= self.values[0]
        return codes.masked_fill_(least, 0).masked_fill_(x.isnan(), self.nan_code).byte()


@dataclass(frozen=True, repr=False)
class FloatScale:
    """Describes a scale that is stored as a PyTorch float, and so is its own code. It may be negative."""

    dtype: torch.dtype

    def __repr__(self) -> str:
        return self.name.upper()

    @property
    def precision(self) -> torch.dtype:
        """The scale is rounded to this type."""
        return self.dtype

    @property
    def name(self) -> str:
        return str(self.precision).removeprefix("torch.")

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def max(self) -> float:
        return torch.finfo(self.precision).max

    @property
    def nan_code(self) -> int:
        """Gives the bits of the one NaN that every back end writes."""
        return (1 << self.bits - 1) - 1

    def decode(self, scales: torch.Tensor) -> torch.Tensor:
        return scales.float()

    def encode(self, x: torch.Tensor, rounding: Rounding = "nearest") -> torch.Tensor:
        """Rounds to nearest with ties to even, or away from zero with "ceil", and saturates."""
        check_rounding(rounding)
        capped = x.float().clamp(-self.max, self.max)
        scales = capped.to(self.dtype)
        bits = scales.view(getattr(torch, f"int{self.bits}"))
        if rounding == "ceil":
            bits += scales.float().abs() < capped.abs()
        bits.masked_fill_(x.isnan(), self.nan_code)
        return scales


@dataclass(frozen=True, repr=False)
class ScaleAndZero(FloatScale):
    """Holds a block's scale and its zero point in one word, so that whatever moves the one moves the other.

    The word is the scale as a float32. Being a `half`, that leaves its low byte free for the zero point.
    """

    dtype: torch.dtype = field(default=torch.int32, init=False)
    half: FloatScale

    @property
    def precision(self) -> torch.dtype:
        return self.half.dtype

    @property
    def nan_code(self) -> int:
        return 0x7FFF0000

    def decode(self, scales: torch.Tensor) -> torch.Tensor:
        return (scales & ~ZERO_POINT_MASK).view(torch.float32)

    def zero_points(self, scales: torch.Tensor) -> torch.Tensor:
        return (scales & ZERO_POINT_MASK).byte()

    def encode(self, x: torch.Tensor, rounding: Rounding = "nearest") -> torch.Tensor:
        """Rounds as `half` does. The zero points are zero."""
        return self.words(self.half.encode(x, rounding))

    def words(self, halves: torch.Tensor) -> torch.Tensor:
        """Gives the words of scales that have this precision already, with zero points of zero."""
        return halves.float().view(torch.int32).masked_fill(halves.isnan(), self.nan_code)


UE8M0 = PowerOfTwo("ue8m0")
FLOAT16 = FloatScale(torch.float16)
BFLOAT16 = FloatScale(torch.bfloat16)
FLOAT32 = FloatScale(torch.float32)
