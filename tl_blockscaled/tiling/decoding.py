"""Describes how weights become the register operand of a tensor core that knows no block scales."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from ..formats import E2M1, E2M3, E3M2, E4M3, FP8, FP8_BLOCK, I4, NVFP4, UE4M3, Element, FloatScale, Format
from ..formats.integer import Integer
from ..layouts import strips
from ..layouts.strips import FOLDED_TOP, CodeBits, Strips

FP8_OPERAND = torch.float8_e4m3fn
FP8_TOKENS = (FP8, FP8_BLOCK)
"""The FP8 tensor cores take these activations as they are."""

PROMOTION_K = 128
"""FP8 tensor cores keep about 13 bits of a sum, so it moves to float32 after this many products."""

SHARED_ROWS = 128
"""In checkpoints of block FP8, this many rows of weights share their scales."""

_MMA_K_BYTES = 32
_HALF_TOP, _HALF_LEAST = 15, -24
"""These are the exponents of float16's largest and least powers of two."""
_WIDEST_FP8_FOLD = 14
"""The least weight of a row's largest block can be halved this often before e4m3 loses it."""

_PAIR_BITS: dict[Element, CodeBits] = {
    E4M3: strips.E4M3_INTERLEAVED,
    E2M1: strips.INTERLEAVED,
    E2M3: strips.E2M3_INTERLEAVED,
    E3M2: strips.E3M2_INTERLEAVED,
}
_QUAD_BITS: dict[Element, CodeBits] = {E2M1: strips.SIGNS_BY_BYTE, I4: strips.NIBBLES, E4M3: strips.BYTES}


@dataclass(frozen=True)
class Decoding:
    """Says how weights of `format` become the type `operand`. Only NVFP4 to FP8 is not exact."""

    format: Format = NVFP4
    operand: torch.dtype = torch.bfloat16
    folded: bool = False
    """It is set where `prepare` has made each MX scale relative to the largest of its row.

    That largest then multiplies the row's sums. No e4m3 code of folded weights is NaN.
    """
    fast_accumulation: bool = False
    shares_scales: bool = False
    """Each `SHARED_ROWS` rows have the same scales."""
    token_format: Format | None = None
    """FP8 tokens have this format if they have block scales, which then go on the sums."""

    def __str__(self) -> str:
        return f"{self.format} to {str(self.operand).removeprefix('torch.')}"

    @staticmethod
    def has_fp8_form(format: Format) -> bool:
        """Tells whether such weights can go to the FP8 tensor cores."""
        return format.element in _QUAD_BITS and (
            format.element == E2M1 or isinstance(format.scale, FloatScale)
        )

    @property
    def is_fp8(self) -> bool:
        return self.operand == FP8_OPERAND

    @property
    def token_dtype(self) -> str:
        """Names the type in which a kernel takes its tokens. FP8 comes as bytes."""
        return "uint8" if self.is_fp8 else str(self.operand).removeprefix("torch.")

    @property
    def is_integer(self) -> bool:
        return isinstance(self.format.element, Integer)

    @property
    def has_float_scales(self) -> bool:
        return isinstance(self.format.scale, FloatScale)

    @cached_property
    def strips(self) -> Strips:
        format, element = self.format, self.format.element
        # Only the strips bring a zero point to the main loop, so there a whole row's is repeated.
        scales = format.block_size or PROMOTION_K * format.has_zero_points, format.scale.dtype.itemsize
        if self.is_fp8:
            return Strips(strips.QUAD_CODES, _QUAD_BITS[element], *scales)
        bits = strips.BYTE_PAIRS if self.converts else _PAIR_BITS.get(element, strips.NIBBLES)
        return Strips(strips.PAIR_CODES, bits, *scales)

    @property
    def converts(self) -> bool:
        """Tells whether the hardware converts the codes. Moving their bits is faster, but loses NaN."""
        return self.format.element.bits == 8 and not (self.folded and self.format.element == E4M3)

    @property
    def mma_k(self) -> int:
        return _MMA_K_BYTES // self.operand.itemsize

    @property
    def scales_sums(self) -> bool:
        """Tells whether scales go on each group's sum. An element times a float fits no operand type."""
        return self.has_float_scales and not self.format.per_row

    @cached_property
    def promotion_k(self) -> int | None:
        """Gives the most products that the tensor cores may add before a sum is promoted, or None.

        To promote a partial sum is to scale it, and add it to a float32 total.
        """
        limits = [self.format.block_size] * self.scales_sums
        limits += [self.token_format.block_size] if self.token_format else []
        limits += [PROMOTION_K] * (self.is_fp8 and not self.fast_accumulation)
        return min(limits, default=None)

    @property
    def uses_table(self) -> bool:
        return self.is_fp8 and self.format.element == E2M1

    @property
    def looks_up_integers(self) -> bool:
        return self.is_fp8 and self.is_integer

    @property
    def table_entries(self) -> int:
        return FOLDED_TOP + 1 if self.folded else len(UE4M3.values)

    def table(self) -> torch.Tensor:
        """Tabulates e2m1's eight magnitudes times each scale byte, as e4m3 in uint32 [entries, 2]."""
        scale_bytes = torch.arange(self.table_entries, dtype=torch.uint8, device="cpu")
        scales = torch.exp2(scale_bytes.float() - FOLDED_TOP) if self.folded else UE4M3.decode(scale_bytes)
        magnitudes = torch.tensor(E2M1.values[:8], device="cpu")
        return E4M3.encode(scales[:, None] * magnitudes / self.unit).view(torch.uint32)

    @property
    def widest_fold(self) -> int:
        """Gives the most that a row's block exponents may differ by, for the operand to hold every weight.

        Both 16-bit types get float16's limit, so that they share their strips.
        """
        if self.is_fp8:
            return _WIDEST_FP8_FOLD
        return round(math.log2(self.format.element.values[1] / self.unit)) - _HALF_LEAST

    @property
    def unit(self) -> float:
        """Gives the factor that is left out of a decoded weight, to keep it within the operand's range."""
        element = self.format.element
        if self.format == NVFP4:
            # Dividing by 6 leaves the codes 1.5, 3 and 6 exact in FP8, and they carry most of the energy.
            return E2M1.max if self.is_fp8 else 2.0**7
        if self.folded and not isinstance(element, Integer):
            return 2.0**-6 if self.is_fp8 else 2.0 ** -min(element.bias, _HALF_TOP - element.max_exponent)
        return 1.0
