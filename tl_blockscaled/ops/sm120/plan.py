"""The block-scaled half of a `Problem`."""

from dataclasses import dataclass
from typing import Any

import torch

from ...kernels.epilogue import Epilogue
from ...kernels.sm120 import GemmConfig, PersistentTile, gemm
from ...tiling import Tile
from ..target import Target
from .choice import Shape, choose, menu, size_class
from .store import Tuning


@dataclass(frozen=True)
class Plan:
    target: Target
    shape: Shape
    epilogue: Epilogue

    @property
    def tuning(self) -> Tuning:
        return Tuning(self.target, self.shape)

    def tiles(self) -> tuple[Tile, ...]:
        return tuple(dict.fromkeys((*menu(self.shape), *self.tuning.winners().values())))

    def tile(self, m: int) -> Tile:
        return self.tuning.winners().get(size_class(m)) or choose(self.shape, m)

    def describe(self, tile: Tile, m: int) -> tuple[str, str]:
        reasons = ["these tensor cores take both operands as they are"]
        if not tile.uses_tma(self.shape.k):
            reasons.append("rows of this K are too odd for TMA, and go by the slower cp.async")
        if size_class(m) in self.tuning.winners():
            reasons.append("autotune measured this tile fastest")
        if not isinstance(tile, PersistentTile):
            return "block-scaled full-tile GEMM", "; ".join(reasons)
        reasons.append(f"at M = {m} it keeps {self.shape.work(tile, m).busy:.0%} of {tile.blocks} SMs busy")
        traits = [", operands swapped"] * tile.swapped + [", split K"] * tile.split_k
        return "block-scaled persistent GEMM" + "".join(traits), "; ".join(reasons)

    def prim_func(self, tile: Tile, m: int | None) -> Any:
        shape, early = self.shape, self.target.dependent_launch
        return gemm(GemmConfig(shape.n, shape.k, m, self.epilogue, tile, shape.a, shape.w, early))


def workspace(tile: object, device: torch.device) -> tuple[torch.Tensor | None, ...]:
    """The arguments that follow the output. Each call has its own, so streams and graphs share nothing."""
    if not isinstance(tile, PersistentTile):
        return ()
    return (torch.empty(tile.partials_shape, dtype=torch.float32, device=device) if tile.split_k else None,)
