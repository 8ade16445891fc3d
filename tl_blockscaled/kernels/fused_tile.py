"""A GEMM made of `BlockMma` alone, with a thread block for each tile, and perhaps with a `Fusion`.

An expert's tiles lie on the chunks of scales, and store their part.
"""

from typing import Any

import tilelang.language as T

from ..atoms import Atom
from ..macros import BlockMma
from ..tiling import Tile
from .finish import ONE_ROLE
from .gemm.decoding import DecodingGemm
from .grid import Grid, Place


def fused_tile(atom: Atom) -> Tile:
    """Two stages of it leave shared memory for the finish, whatever the formats."""
    return Tile(atom, shape=(128, 128, 128), warps=(4, 2), stages=2)


def fused_gemm(problem: DecodingGemm, tile: Tile) -> Any:
    m, n, k, epilogue, mma = problem.rows(), problem.weight_rows, problem.k, problem.epilogue, BlockMma(tile)
    grid = problem.grid(m, tile.m, tile.n, alignments=(tile.m, tile.n))

    @T.prim_func
    def tile_gemm(
        a_codes: mma.a.codes(m, k),  # type: ignore[valid-type]
        a_scales: mma.a.scales(m, k),  # type: ignore[valid-type]
        w_codes: mma.b.codes(n, k),  # type: ignore[valid-type]
        w_scales: mma.b.scales(n, k),  # type: ignore[valid-type]
        a_scale: epilogue.a_scale_param(m),  # type: ignore[valid-type]
        w_scale: epilogue.w_scale_param(n),  # type: ignore[valid-type]
        bias: epilogue.bias_param(n),  # type: ignore[valid-type]
        out: problem.out_param(m),  # type: ignore[valid-type]
    ) -> None:
        finish = problem.declare_finish(out)
        if finish is not None:
            T.annotate_pass_configs(ONE_ROLE)
        # Only a grid's first axis goes beyond 65,535.
        with T.Kernel(grid.tiles, threads=tile.threads) as block:
            a, w, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            walker = grid.walk(finish)
            at = _row_by_row(grid, block) if finish is None else walker.place(block)
            if at.found:
                for ko in T.Pipelined(T.ceildiv(k, tile.k), num_stages=tile.stages):
                    a.load(a_codes, a_scales, at.token // tile.m, ko)
                    w.load(w_codes, w_scales, at.channel // tile.n, ko)
                    mma(a, w, acc)
                epilogue.apply_to_tile(acc, at, (m, n), a_scale, w_scale, bias)
                if finish is None:
                    T.copy(acc, out[at.token, at.channel])
                else:
                    finish.store_fragment(acc, at, tile.threads)
            if finish is not None:
                finish.clear_rest(walker, block, grid.tiles, T.get_thread_binding(), tile.threads)

    return tile_gemm


def _row_by_row(grid: Grid, block: Any) -> Place:
    channel = block % grid.channel_tiles * grid.channels
    return Place(block // grid.channel_tiles * grid.tokens, channel, 0, grid.m, channel)
