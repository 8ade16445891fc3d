"""Offers the public GEMM of gfx950 and gfx1201."""

from dataclasses import dataclass, field
from typing import Any, get_args

import tilelang.language as T
import torch

from ..atoms.amd import is_amd
from ..backends.amd import WaveConfig
from ..backends.block import ROW_BY_ROW
from ..layouts import KMAJOR_CHUNK, Layout
from ..layouts.layout import Order
from ..macros import BlockMma, Epilogue, Schedule, Storage
from ..runtime import typical_target
from ..specs.gemm import GemmSpec
from ..tensor import QuantizedTensor
from ..tiling import Tile
from ..tiling.checks import check_choice, check_sizes
from ..tiling.waves import WaveTile
from .gemm.block import block_gemm

__all__ = ["GemmConfig", "column_major", "gemm"]


@dataclass(frozen=True)
class GemmConfig:
    """Describes `[m, k] @ [n, k].T` on the operands of `tile`. With no `m`, one kernel serves every M."""

    tile: Tile
    n: int
    k: int
    m: int | None = None
    epilogue: Epilogue = field(default_factory=Epilogue)
    prefetch: int = 2
    """Loads run this many steps ahead. At 1 they wait in registers, and at 2 also in a second stage."""
    a_order: Order = "row_major"
    w_order: Order = "row_major"
    """"col_major" takes the codes that `column_major` gives, or a plain matrix's contiguous transpose."""
    scale_layout: Layout = KMAJOR_CHUNK
    """Both operands' scale bytes lie like this. Float scales are row-major."""
    stream_k: bool = False
    """The blocks share the steps of a last wave of tiles evenly. The kernel then takes a `workspace`."""

    def __post_init__(self) -> None:
        if not isinstance(self.tile, WaveTile) or not is_amd(self.tile.atom):
            raise TypeError(f"this GEMM takes a Tile of a gfx950 or gfx1201 atom, not {self.tile!r}")
        check_sizes(n=self.n, k=self.k, m=1 if self.m is None else self.m)
        check_choice("prefetch", self.prefetch, (0, 1, 2))
        check_choice("a_order", self.a_order, get_args(Order))
        check_choice("w_order", self.w_order, get_args(Order))
        if not isinstance(self.scale_layout, Layout):
            raise TypeError(f"scale_layout must be a Layout, such as MFMA_GROUP, not {self.scale_layout!r}")
        if self.m is None and self.a_order == "col_major" and self.tile.a.stored_bits < 8:
            raise ValueError("packed codes in a column-major A do not say how many rows it has; give m")
        if self.stages > self.tile.stages:
            raise ValueError("prefetch=2 needs a tile with stages=2; give it those, or use prefetch=1")

    @property
    def stages(self) -> int:
        return max(1, self.prefetch)

    def workspace(self, blocks: int, device: torch.device | str) -> torch.Tensor:
        """Allocates stream-K's last argument, whose size says how many blocks to use. It is not cleared."""
        check_sizes(blocks=blocks)
        return torch.empty((blocks, 2, self.tile.m, self.tile.n), dtype=torch.float32, device=device)


def gemm(config: GemmConfig) -> Any:
    """Gives the `T.prim_func`. Its tensors must be contiguous, and start on 16-byte boundaries.

    It takes A's codes and scales, W's, the epilogue's `a_scale`, `w_scale` and `bias`, the output, and
    stream-K's workspace or None.
    """
    a, b = (Storage(config.scale_layout, order) for order in (config.a_order, config.w_order))
    mma: Any = BlockMma(config.tile, a=a, b=b)
    schedule = Schedule.stream_k(T.dynamic("blocks")) if config.stream_k else ROW_BY_ROW
    formats = mma.a.tile.format, mma.b.tile.format
    spec = GemmSpec(config.n, config.k, *formats, config.epilogue.for_library())
    target = typical_target(config.tile.atom.archs[0])
    return block_gemm(
        spec, WaveConfig(config.tile, schedule, prefetch=config.prefetch), target, config.m, mma
    )


def column_major(q: QuantizedTensor) -> torch.Tensor:
    """Transposes the codes of `q` to uint8 [K, rows x bits / 8], with both axes padded as they pack."""
    return Storage(order="col_major").codes_of(q).contiguous()
