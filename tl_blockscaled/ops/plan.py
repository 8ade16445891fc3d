"""Which kernel multiplies which operands, as a pure function of shapes and the target."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ..formats import Format
from ..kernels import sm120
from ..kernels.decoding import DecodingGemm
from ..kernels.epilogue import Epilogue
from ..kernels.hopper.gemm import wgmma_gemm
from ..kernels.hopper.tile import WgmmaTile
from ..kernels.small_m.gemm import small_m_gemm
from ..kernels.small_m.tile import SmallMTile
from ..tiling import Tile
from . import tile_choice
from .operands import ActivationKind, dtype_name
from .target import Target

AnyTile = Tile | SmallMTile | WgmmaTile


@dataclass(frozen=True)
class Problem:
    """Everything that decides a product's kernels but the number of tokens. K is whole blocks."""

    target: Target
    n: int
    k: int
    activations: ActivationKind
    repacked: bool
    epilogue: Epilogue

    @property
    def is_block_scaled(self) -> bool:
        """Whether the tensor cores take both operands as they are."""
        return isinstance(self.activations, Format) and not self.target.has_wgmma

    @property
    def operand_dtype(self) -> torch.dtype:
        """What the other kernels decode weights to."""
        return torch.float16 if self.activations == torch.float16 else torch.bfloat16

    def tiles(self) -> tuple[AnyTile, ...]:
        """The few tiles that serve every M."""
        if self.is_block_scaled:
            return (sm120.GemmConfig(self.n, self.k).chosen_tile,)
        return tile_choice.menu(self._shape())

    def tile(self, m: int) -> AnyTile:
        return self.tiles()[0] if self.is_block_scaled else tile_choice.choose(self._shape(), m)

    def reads_strips(self, tile: AnyTile) -> bool:
        return isinstance(tile, WgmmaTile) or (isinstance(tile, SmallMTile) and self.repacked)

    def describe(self, tile: AnyTile, m: int) -> tuple[str, str]:
        """The kernel's name, and why it serves M = `m`."""
        if isinstance(tile, Tile):
            uses_tma = sm120.GemmConfig(self.n, self.k).uses_tma
            by_tma = "" if uses_tma else "; rows of this K are too odd for TMA, and go by the slower cp.async"
            return "block-scaled full-tile GEMM", f"these tensor cores take both operands as they are{by_tma}"
        name = "wgmma GEMM" if isinstance(tile, WgmmaTile) else "small-M mma.sync GEMM"
        if not self.target.has_wgmma:
            return (
                name,
                "block-scaled MMAs would round 16-bit activations; this is exact, but slow at large M",
            )
        return (
            name,
            f"of the {len(self.tiles())} tiles for this N and K, it has the least estimated time at M = {m}",
        )

    def prim_func(self, tile: AnyTile, m: int | None = None, dependent_launch: bool = True) -> Any:
        if isinstance(tile, Tile):
            return sm120.gemm(sm120.GemmConfig(self.n, self.k, m, self.epilogue, tile))
        gemm = DecodingGemm(
            self.n, self.k, dtype_name(self.operand_dtype), self.epilogue, m, dependent_launch
        )
        if isinstance(tile, WgmmaTile):
            return wgmma_gemm(gemm, tile, self.target.sm_count)
        return small_m_gemm(gemm, tile, self.repacked)

    def _shape(self) -> tile_choice.Shape:
        return tile_choice.Shape(self.n, self.k, self.target.sm_count, self.target.has_wgmma, self.repacked)


@cache
def build(problem: Problem, tile: AnyTile, m: int | None = None) -> Any:
    return problem.target.build(problem.prim_func(tile, m))
