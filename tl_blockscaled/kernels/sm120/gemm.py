"""A GEMM's config, and the schedule that its tile asks for."""

from dataclasses import dataclass, field, replace
from typing import Any

from ...atoms import find_atom, find_atoms
from ...formats import NVFP4, Format, get_format
from ...tiling import Tile
from ..epilogue import Epilogue
from ..fused_tile import fused_gemm
from ..gemm.decoding import DecodingGemm
from .persistent import persistent_gemm
from .tile import PersistentTile

_ARCH = "sm_120a"
_MAX_STAGES = 4


def supports(a: Format, w: Format) -> bool:
    """Whether these tensor cores multiply the two formats as they are."""
    return bool(find_atoms(_ARCH, a, w))


@dataclass(frozen=True)
class GemmConfig:
    """`[m, k] @ [n, k].T` on quantized operands. With no `m`, one kernel serves every positive M.

    The formats `a` and `w` are by default those of `tile`, or with no tile NVFP4. A `PersistentTile` brings
    its schedule with it, and with `dependent_launch` starts while the previous kernel on the stream drains.
    """

    n: int
    k: int
    m: int | None = None
    epilogue: Epilogue = field(default_factory=Epilogue)
    tile: Tile | None = None
    a: Format = None  # type: ignore[assignment]
    w: Format = None  # type: ignore[assignment]
    dependent_launch: bool = True

    def __post_init__(self) -> None:
        for name, extent in (("n", self.n), ("k", self.k), ("m", 1 if self.m is None else self.m)):
            if not isinstance(extent, int) or extent <= 0:
                raise ValueError(f"{name} must be a positive int, not {extent!r}")
        own = (self.tile.atom.a.format, self.tile.atom.b.format) if self.tile else (NVFP4, NVFP4)
        if isinstance(self.tile, PersistentTile):
            own = self.tile.in_order(*own)
        for name, default in zip(("a", "w"), own, strict=True):
            object.__setattr__(self, name, get_format(getattr(self, name) or default))
        find_atom(_ARCH, self.a, self.w)
        if self.tile and (self.a, self.w) != own:
            raise ValueError(
                f"the tile is made of {self.tile.atom}, which does not take {self.a} x {self.w}; "
                "leave the tile out, or make it of find_atom(arch, a, w)"
            )
        if isinstance(self.tile, PersistentTile) and not self.uses_tma:
            raise ValueError(
                f"a persistent tile loads by TMA, which cannot address {self.a} x {self.w} rows of "
                f"K = {self.k}; leave the tile out, or use a Tile"
            )

    @property
    def uses_tma(self) -> bool:
        """False where rows are too odd for TMA. They go by cp.async, which is as exact but slower."""
        return self.chosen_tile.uses_tma(self.k)

    @property
    def chosen_tile(self) -> Tile:
        """`tile`, or else the full tile, with as many stages as are of use and fit."""
        if self.tile:
            return self.tile
        tile = Tile(find_atom(_ARCH, self.a, self.w))
        # Beside cp.async's addresses, or those of codes to widen, four warps' accumulators would spill.
        roomy = tile.uses_tma(self.k) and not (tile.atom.a.is_widened or tile.atom.b.is_widened)
        return replace(tile, warps=(2, 2) if roomy else (4, 2), stages=min(tile.most_stages, _MAX_STAGES))


def gemm(config: GemmConfig) -> Any:
    """The `T.prim_func`. Its tensors must be contiguous, and start on 16-byte boundaries."""
    problem = DecodingGemm(config.n, config.k, config.epilogue, config.m, config.dependent_launch)
    if isinstance(config.tile, PersistentTile):
        return persistent_gemm(problem, config.tile)
    return fused_gemm(problem, config.chosen_tile)
