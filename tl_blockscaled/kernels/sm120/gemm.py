"""The full-tile GEMM: one thread block for each tile of the output."""

from dataclasses import dataclass, field
from typing import Any

import tilelang.language as T

from ...atoms import ATOMS, find_atom
from ...formats import NVFP4, Format
from ...macros import BlockMma
from ...macros.operand import tma_can_load
from ...tiling import Tile
from ..epilogue import Epilogue


def supports(a: Format, w: Format) -> bool:
    """Whether these tensor cores multiply the two formats as they are."""
    return any((atom.a.format, atom.b.format) == (a, w) for atom in ATOMS)


@dataclass(frozen=True)
class GemmConfig:
    """`[m, k] @ [n, k].T` on quantized operands. With no `m`, one kernel serves every positive M."""

    n: int
    k: int
    m: int | None = None
    epilogue: Epilogue = field(default_factory=Epilogue)
    tile: Tile | None = None
    a: Format = NVFP4
    w: Format = NVFP4

    def __post_init__(self) -> None:
        for name, extent in (("n", self.n), ("k", self.k), ("m", 1 if self.m is None else self.m)):
            if not isinstance(extent, int) or extent <= 0:
                raise ValueError(f"{name} must be a positive int, not {extent!r}")

    @property
    def uses_tma(self) -> bool:
        """False where rows are too odd for TMA. They go by cp.async, which is as exact but slower."""
        return tma_can_load(NVFP4.code_bytes(self.k))

    @property
    def chosen_tile(self) -> Tile:
        """`tile`, or else the full tile. With cp.async's addresses to hold, four warps of it would spill."""
        warps = (2, 2) if self.uses_tma else (4, 2)
        return self.tile or Tile(find_atom("sm_120a", self.a, self.w), warps=warps)


def gemm(config: GemmConfig) -> Any:
    """The `T.prim_func`. Its tensors must be contiguous, and start on 16-byte boundaries."""
    tile, epilogue, n, k = config.chosen_tile, config.epilogue, config.n, config.k
    m = T.dynamic("m") if config.m is None else config.m
    mma = BlockMma(tile)

    @T.prim_func
    def sm120_gemm(
        a_codes: mma.a.codes(m, k),  # type: ignore[valid-type]
        a_scales: mma.a.scales(m, k),  # type: ignore[valid-type]
        w_codes: mma.b.codes(n, k),  # type: ignore[valid-type]
        w_scales: mma.b.scales(n, k),  # type: ignore[valid-type]
        a_scale: epilogue.a_scale_param(m),  # type: ignore[valid-type]
        w_scale: epilogue.w_scale_param(n),  # type: ignore[valid-type]
        bias: epilogue.bias_param(n),  # type: ignore[valid-type]
        out: epilogue.out_param(m, n),  # type: ignore[valid-type]
    ) -> None:
        # Only a grid's first axis goes beyond 65,535.
        with T.Kernel(T.ceildiv(m, tile.m) * T.ceildiv(n, tile.n), threads=tile.threads) as block:
            bm = block // T.ceildiv(n, tile.n)
            bn = block % T.ceildiv(n, tile.n)
            a, w, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            for ko in T.Pipelined(T.ceildiv(k, tile.k), num_stages=tile.stages):
                a.load(a_codes, a_scales, bm, ko)
                w.load(w_codes, w_scales, bn, ko)
                mma(a, w, acc)
            for i, j in T.Parallel(tile.m, tile.n):
                # Unlike guarded loads, clamped ones are shared along a row or column, and so spill nothing.
                row = T.min(bm * tile.m + i, m - 1)
                col = T.min(bn * tile.n + j, n - 1)
                acc[i, j] = epilogue.apply(acc[i, j], row, col, a_scale, w_scale, bias)
            T.copy(acc, out[bm * tile.m, bn * tile.n])

    return sm120_gemm
