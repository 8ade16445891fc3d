"""Offers the public GEMM of SM120 and SM121, whose tensor cores apply block scales themselves."""

from dataclasses import dataclass, field
from typing import Any

from ..atoms import find_atom
from ..backends.persistent import PersistentTile, config_of
from ..backends.sm120 import full_tile, supports
from ..formats import NVFP4, Format, get_format
from ..macros import Epilogue
from ..runtime import Target
from ..specs.gemm import GemmSpec
from ..tiling import Tile
from ..tiling.checks import check_sizes
from .gemm.block import block_gemm

__all__ = ["GemmConfig", "PersistentTile", "gemm"]

_ARCH = "sm_120a"


@dataclass(frozen=True)
class GemmConfig:
    """Describes `[m, k] @ [n, k].T` on quantized operands. With no `m`, one kernel serves every positive M.

    The formats `a` and `w` are by default those of `tile`, or with no tile NVFP4. A `PersistentTile` brings
    its schedule with it. With `dependent_launch` it starts while the previous kernel on the stream drains.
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
        check_sizes(n=self.n, k=self.k, m=1 if self.m is None else self.m)
        own = (self.tile.atom.a.format, self.tile.atom.b.format) if self.tile else (NVFP4, NVFP4)
        if isinstance(self.tile, PersistentTile) and self.tile.swapped:
            own = own[::-1]
        for name, default in zip(("a", "w"), own, strict=True):
            object.__setattr__(self, name, get_format(getattr(self, name) or default))
        if not supports(self.a.for_kernels, self.w.for_kernels):
            raise ValueError(
                f"no atom multiplies {self.a} by {self.w} on {_ARCH!r} as they are; nvfp4 goes with nvfp4 "
                "and any MX format with any other, and `linear` takes the rest"
            )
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
        """Tells whether TMA can load the rows. If not, they go by cp.async, which is as exact but slower."""
        return self.chosen_tile.uses_tma(self.k)

    @property
    def chosen_tile(self) -> Tile:
        """Gives `tile`, or else the full tile with as many stages as are of use and fit."""
        return self.tile or full_tile(find_atom(_ARCH, self.a, self.w), self.k)


def gemm(config: GemmConfig) -> Any:
    """Gives the `T.prim_func`. Its tensors must be contiguous, and start on 16-byte boundaries.

    It takes A's codes and scales, W's, the epilogue's `a_scale`, `w_scale` and `bias`, and the output. With a
    `PersistentTile`, a float32 tensor of its `partials_shape` comes last, or None unless it splits K.
    """
    spec = GemmSpec(config.n, config.k, config.a, config.w, config.epilogue.for_library())
    target = Target(_ARCH, sm_count=1, dependent_launch=config.dependent_launch)
    return block_gemm(spec, config_of(config.chosen_tile), target, config.m)
