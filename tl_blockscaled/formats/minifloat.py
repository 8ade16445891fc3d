"""Defines floating-point types of at most eight bits, and their bit-exact codecs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

Rounding = Literal["nearest", "ceil"]

FLOAT32_MANTISSA_BITS = 23
FLOAT32_BIAS = 127


@dataclass(frozen=True, repr=False)
class Minifloat:
    """Describes a type with an exponent, a mantissa and perhaps a sign. It has subnormals."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    signed: bool = True
    nan_code: int | None = None
    """NaN is given this magnitude code. Every code above `max_code` but infinity's means NaN."""
    infinity_code: int | None = None

    def __repr__(self) -> str:
        return self.name.upper()

    @property
    def magnitude_bits(self) -> int:
        return self.exponent_bits + self.mantissa_bits

    @property
    def bits(self) -> int:
        return self.magnitude_bits + self.signed

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def max_code(self) -> int:
        return (self.infinity_code or self.nan_code or 1 << self.magnitude_bits) - 1

    @property
    def zero_code(self) -> int:
        return 0

    @property
    def dtype(self) -> torch.dtype:
        """Codes are stored as this type."""
        return torch.uint8

    @property
    def max(self) -> float:
        return self.values[self.max_code]

    @property
    def max_exponent(self) -> int:
        return (self.max_code >> self.mantissa_bits) - self.bias

    @property
    def min_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @cached_property
    def values(self) -> tuple[float, ...]:
        """Lists what each code means, in code order."""
        magnitudes = [self._magnitude(code) for code in range(1 << self.magnitude_bits)]
        return (*magnitudes, *(-value for value in magnitudes if self.signed))

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """Gives the float32 value of each uint8 code. A byte that is no code of this type is NaN."""
        return look_up(self.name, self.values, codes)

    def encode(self, x: torch.Tensor, rounding: Rounding = "nearest") -> torch.Tensor:
        """Gives the uint8 code of each value, taken as float32.

        Magnitudes round to nearest with ties to even, or up with "ceil", and saturate. NaN becomes the NaN
        code, or zero where there is none. An unsigned type encodes negative values as zero.
        """
        check_rounding(rounding)
        x = x.float()
        magnitude = (x.abs() if self.signed else x).nan_to_num(0.0).clamp_(0.0, self.max)
        lowest_binade = FLOAT32_BIAS + 1 - self.bias
        binade, step = self._binade_and_step(magnitude)
        steps = magnitude.div_(step)
        steps = steps.round_() if rounding == "nearest" else steps.ceil_()
        # A normal value's implicit one, and any carry out of the mantissa, add to the exponent field.
        codes = ((binade - lowest_binade) << self.mantissa_bits).add_(steps.int()).to(torch.uint8)
        if self.signed:
            codes |= x.signbit().to(torch.uint8) << self.magnitude_bits
        return codes.masked_fill_(x.isnan(), self.nan_code or 0)

    def round_magnitude(self, magnitude: torch.Tensor) -> torch.Tensor:
        """Gives `decode(encode(magnitude))`, for float32 values that are not negative."""
        magnitude = magnitude.clamp(max=self.max)
        _, step = self._binade_and_step(magnitude)
        return magnitude.div_(step).round_().mul_(step)

    def _binade_and_step(self, magnitude: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives the float32 exponent field, and the distance between this type's values there."""
        binade = magnitude.clamp(min=self.min_normal).view(torch.int32) >> FLOAT32_MANTISSA_BITS
        return binade, ((binade - self.mantissa_bits) << FLOAT32_MANTISSA_BITS).view(torch.float32)

    def _magnitude(self, code: int) -> float:
        if code > self.max_code:
            return math.inf if code == self.infinity_code else math.nan
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        significand = (exponent > 0) + mantissa / (1 << self.mantissa_bits)
        return significand * 2.0 ** (max(exponent, 1) - self.bias)


def look_up(name: str, values: tuple[float, ...], codes: torch.Tensor) -> torch.Tensor:
    """Gives `values[codes]` as float32, and NaN beyond the table's end."""
    if codes.dtype != torch.uint8:
        raise TypeError(f"{name} codes must be torch.uint8, not {codes.dtype}")
    table = values + (math.nan,) * (256 - len(values))
    return torch.tensor(table, dtype=torch.float32, device=codes.device)[codes.int()]


def check_rounding(rounding: str) -> None:
    if rounding not in ("nearest", "ceil"):
        raise ValueError(f"rounding must be 'nearest' or 'ceil', not {rounding!r}")


E2M1 = Minifloat("e2m1", exponent_bits=2, mantissa_bits=1)
E2M3 = Minifloat("e2m3", exponent_bits=2, mantissa_bits=3)
E3M2 = Minifloat("e3m2", exponent_bits=3, mantissa_bits=2)
E4M3 = Minifloat("e4m3", exponent_bits=4, mantissa_bits=3, nan_code=0x7F)
E5M2 = Minifloat("e5m2", exponent_bits=5, mantissa_bits=2, nan_code=0x7E, infinity_code=0x7C)
UE4M3 = Minifloat("ue4m3", exponent_bits=4, mantissa_bits=3, signed=False, nan_code=0x7F)
