"""Describes how 4-bit weights become the register operand of a tensor core that knows no block scales."""

from dataclasses import dataclass

import torch

from ..formats import E2M1, E4M3, I4, MXFP4, NVFP4, UE4M3, Format
from ..layouts.strips import FOLDED_TOP, INTERLEAVED, NIBBLES, PAIR_CODES, QUAD_CODES, SIGNS_BY_BYTE, Strips

FP8_OPERAND = torch.float8_e4m3fn

PROMOTION_K = 128
"""FP8 tensor cores keep about 13 bits of a sum, so it moves to float32 after this many products."""

_MMA_K_BYTES = 32


@dataclass(frozen=True)
class Decoding:
    """Every decoding is exact but one: NVFP4 to FP8 rounds."""

    format: Format = NVFP4
    operand: torch.dtype = torch.bfloat16
    folded: bool = False
    """MX scales are relative to their row's largest, which multiplies the row's sums instead."""
    fast_accumulation: bool = False

    def __str__(self) -> str:
        return f"{self.format} to {str(self.operand).removeprefix('torch.')}"

    @staticmethod
    def exists_for(format: Format) -> bool:
        return format.is_built_in and format.element in (E2M1, I4)

    @property
    def is_fp8(self) -> bool:
        return self.operand == FP8_OPERAND

    @property
    def is_integer(self) -> bool:
        return self.format.element == I4

    @property
    def strips(self) -> Strips:
        codes = QUAD_CODES if self.is_fp8 else PAIR_CODES
        if self.is_integer:
            return Strips(codes, NIBBLES, self.format.block_size, scale_size=2)
        return Strips(codes, SIGNS_BY_BYTE if self.is_fp8 else INTERLEAVED, self.format.block_size)

    @property
    def mma_k(self) -> int:
        return _MMA_K_BYTES // self.operand.itemsize

    @property
    def scales_sums(self) -> bool:
        """int4 times its scale fits no operand type, so the scale goes on each group's sum."""
        return self.is_integer and not self.format.per_row

    @property
    def promotion_k(self) -> int | None:
        """Gives the most products that the tensor cores may add before their sum moves on, or None."""
        if self.scales_sums:
            return self.format.block_size
        return PROMOTION_K if self.is_fp8 and not self.fast_accumulation else None

    @property
    def uses_table(self) -> bool:
        return self.is_fp8 and not self.is_integer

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
        return 14 if self.is_fp8 else 24

    @property
    def unit(self) -> float:
        """Gives the factor that is left out of a decoded weight, to keep it within the operand's range."""
        if self.format == NVFP4:
            # Dividing by 6 leaves the codes 1.5, 3 and 6 exact in FP8, and they carry most of the energy.
            return E2M1.max if self.is_fp8 else 2.0**7
        if self.format == MXFP4 and self.folded:
            return 2.0**-6 if self.is_fp8 else 2.0**-1
        return 1.0
