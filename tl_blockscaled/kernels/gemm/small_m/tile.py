"""The shape of one block of the small-M GEMM."""

from dataclasses import dataclass

from ....layouts.strips import STRIP_ROWS


@dataclass(frozen=True)
class SmallMTile:
    tokens: int = 8
    """A multiple of 8."""
    strips: int = 4
    warps: int = 16
    depth: int = 2
    """Steps of K that each warp has in registers."""
    prefetch_steps: int = 32
    """Records of each strip asked into L2 before the previous kernel has ended."""
    blocks_per_sm: int = 1

    @property
    def groups(self) -> int:
        """Of the 8 tokens that one MMA takes."""
        return self.tokens // 8

    @property
    def channels(self) -> int:
        return self.strips * STRIP_ROWS

    def __str__(self) -> str:
        return f"{self.tokens} tokens x {self.channels} channels, K shared among {self.warps} warps"
