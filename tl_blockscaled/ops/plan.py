"""Which kernel multiplies which operands, as a pure function of shapes and the target."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ..atoms import find_atom
from ..formats import Format
from ..kernels.epilogue import Epilogue
from ..kernels.fused_tile import fused_gemm, fused_tile
from ..kernels.fusion import Fusion
from ..kernels.gemm.decoding import DecodingGemm
from ..kernels.gemm.dense import DenseTile, dense_gemm
from ..kernels.gemm.small_m.gemm import small_m_gemm
from ..kernels.gemm.small_m.tile import SmallMTile
from ..kernels.gemm.wgmma.gemm import wgmma_gemm
from ..kernels.gemm.wgmma.tile import WgmmaTile
from ..tiling import Tile
from .choice import Shape, choose, is_tuned, menu
from .route import Route
from .sm120 import choice as sm120_choice
from .sm120.plan import Plan, workspace
from .target import Target

AnyTile = Tile | SmallMTile | WgmmaTile | DenseTile

_DENSE_TILES = (DenseTile(16, 64, threads=128, stages=4), DenseTile(128, 128, threads=256, stages=3))
_MOST_TOKENS_FOR_NARROW_DENSE = 64


@dataclass(frozen=True)
class Problem:
    """Everything that decides a product's kernels but the number of tokens."""

    target: Target
    n: int
    k: int
    route: Route
    epilogue: Epilogue
    fusion: Fusion | None = None

    @property
    def shape(self) -> Shape:
        route, target = self.route, self.target
        assert route.decoding is not None
        fused = (self.fusion.granule, self.fusion.experts) if self.fusion else ()
        return Shape(
            self.n, self.k, route.decoding, route.repacked, target.sm_count, target.has_wgmma, *fused
        )

    def tiles(self) -> tuple[AnyTile, ...]:
        """The few tiles that serve every M."""
        if self.route.is_block_scaled and self.fusion:
            return (self.tile(1),)
        if self.route.is_block_scaled:
            return self.sm120.tiles()
        return menu(self.shape) if self.route.decoding else _DENSE_TILES

    def tile(self, m: int) -> AnyTile:
        if self.route.is_block_scaled and self.fusion:
            return fused_tile(find_atom(self.target.arch, self.route.tokens, self.route.weights))
        if self.route.is_block_scaled:
            return self.sm120.tile(m)
        return (
            choose(self.shape, m) if self.route.decoding else _DENSE_TILES[m > _MOST_TOKENS_FOR_NARROW_DENSE]
        )

    def describe(self, tile: AnyTile, m: int) -> tuple[str, str]:
        """The kernel's name, and why it serves M = `m`."""
        if self.route.is_block_scaled and self.fusion:
            return "block-scaled fused GEMM", "these tensor cores take both operands as they are"
        if isinstance(tile, Tile):
            return self.sm120.describe(tile, m)
        if isinstance(tile, DenseTile):
            return "dense 16-bit GEMM", f"no kernel decodes these {self.route.weights} weights on the way"
        name = "wgmma GEMM" if isinstance(tile, WgmmaTile) else "small-M mma.sync GEMM"
        name += f", decoding {self.route.decoding}"
        if not self.target.has_wgmma:
            return name, "block-scaled MMAs would round these activations; this is exact, but slow at large M"
        best = "measured" if is_tuned(self.shape, m) else "estimated"
        return name, f"of the {len(self.tiles())} tiles for this N and K, it is {best} fastest at M = {m}"

    def prim_func(self, tile: AnyTile, m: int | None = None) -> Any:
        route = self.route
        gemm = DecodingGemm(self.n, self.k, self.epilogue, m, self.target.dependent_launch, self.fusion)
        if isinstance(tile, Tile):
            return fused_gemm(gemm, tile) if self.fusion else self.sm120.prim_func(tile, m)
        if isinstance(tile, DenseTile):
            assert isinstance(route.tokens, torch.dtype)
            return dense_gemm(gemm, route.tokens, tile, route.weights if route.scales_groups else None)
        assert route.decoding is not None
        if isinstance(tile, WgmmaTile):
            return wgmma_gemm(gemm, route.decoding, tile, self.target.sm_count)
        return small_m_gemm(gemm, route.decoding, tile, route.repacked)

    def workspace(self, tile: AnyTile, m: int, device: torch.device) -> tuple[torch.Tensor | None, ...]:
        """The arguments that follow the output."""
        return workspace(tile, device)

    @property
    def sm120(self) -> Plan:
        route, target = self.route, self.target
        assert isinstance(route.tokens, Format)
        shape = sm120_choice.Shape(self.n, self.k, route.tokens, route.weights, target.sm_count)
        return Plan(target, shape, self.epilogue)


@cache
def build(problem: Problem, tile: AnyTile, m: int | None = None) -> Any:
    return problem.target.build(problem.prim_func(tile, m))
