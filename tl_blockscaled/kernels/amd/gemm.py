"""One block for each tile of the output; or stream-K, where each block takes an equal run of all turns."""

from typing import Any

import tilelang.language as T

from ...integers import ceil_div
from ...macros.bits import variable
from ..gemm.decoding import OWN_SYNCHRONISATION
from .config import GemmConfig
from .mainloop import MainLoop

_FIX_UP_THREADS = 256


def gemm(config: GemmConfig) -> Any:
    """The `T.prim_func`. Its tensors must be contiguous, and start on 16-byte boundaries.

    It takes A's codes and scales, W's, the epilogue's three, the output, and stream-K's workspace or None.
    """
    tile, epilogue, n = config.tile, config.epilogue, config.n
    m = T.dynamic("m") if config.m is None else config.m
    loop, turns, across = MainLoop(config, m), ceil_div(config.k, tile.k), ceil_div(n, tile.n)
    tiles = T.ceildiv(m, tile.m) * across
    blocks = T.dynamic("blocks") if config.stream_k else tiles
    workspace_shape = (blocks, 2, tile.m, tile.n) if config.stream_k else (1,)

    def hold_share() -> Any:
        """The turns of each block. As an expression, it would slow every proof that TileLang attempts."""
        return variable(T.ceildiv(tiles * turns, blocks))

    @T.macro
    def write(acc: Any, index: Any, a_scale: Any, w_scale: Any, bias: Any, out: Any) -> None:
        for i, j in T.Parallel(tile.m, tile.n):
            row = index // across * tile.m + i
            col = index % across * tile.n + j
            # Unlike guarded loads, clamped ones are shared along a row or column.
            value = epilogue.apply(acc[i, j], T.min(row, m - 1), T.min(col, n - 1), a_scale, w_scale, bias)
            if row < m and col < n:
                out[T.cast(row, "int64"), col] = value

    @T.macro
    def fix_up(workspace: Any, a_scale: Any, w_scale: Any, bias: Any, out: Any) -> None:
        """Adds a tile's parts in the order of K. As a second launch, it has no block wait for another."""
        parts = tile.m * tile.n // _FIX_UP_THREADS
        with T.Kernel(tiles, parts, threads=_FIX_UP_THREADS) as (index, part):
            i = (part * _FIX_UP_THREADS + T.get_thread_binding()) // tile.n
            j = (part * _FIX_UP_THREADS + T.get_thread_binding()) % tile.n
            row = index // across * tile.m + i
            col = index % across * tile.n + j
            total, lowest, highest = T.alloc_var("float32"), T.alloc_var("int32"), T.alloc_var("int32")
            share = hold_share()
            lowest = index * turns // share
            highest = (index * turns + turns - 1) // share
            if lowest < highest and row < m and col < n:
                total = 0
                for owner in T.serial(lowest, highest + 1):
                    total += workspace[owner, T.cast(owner * share < index * turns, "int32"), i, j]
                out[T.cast(row, "int64"), col] = epilogue.apply(total, row, col, a_scale, w_scale, bias)

    @T.prim_func
    def amd_gemm(
        a_codes: loop.a.codes_type,  # type: ignore[name-defined]
        a_scales: loop.a.scales_type,  # type: ignore[name-defined]
        w_codes: loop.w.codes_type,  # type: ignore[name-defined]
        w_scales: loop.w.scales_type,  # type: ignore[name-defined]
        a_scale: epilogue.a_scale_param(m),  # type: ignore[valid-type]
        w_scale: epilogue.w_scale_param(n),  # type: ignore[valid-type]
        bias: epilogue.bias_param(n),  # type: ignore[valid-type]
        out: epilogue.out_param(m, n),  # type: ignore[valid-type]
        workspace: T.Tensor(workspace_shape, "float32"),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        with T.Kernel(blocks, threads=tile.threads) as block:
            loop.a.allocate(a_codes, a_scales)
            loop.w.allocate(w_codes, w_scales)
            acc = loop.mma.alloc_accumulator()
            if not config.stream_k:
                loop.run(acc, block // across, block % across, 0, turns)
                write(acc, block, a_scale, w_scale, bias, out)
            else:
                begin, end, first, last = (T.alloc_var("int32") for _ in range(4))
                share = hold_share()
                begin = T.min(block * share, tiles * turns)
                end = T.min(begin + share, tiles * turns)
                for visit in T.serial(variable(T.ceildiv(end, turns) - begin // turns)):
                    index = variable(begin // turns + visit)
                    first = T.max(begin - index * turns, 0)
                    last = T.min(end - index * turns, turns)
                    T.clear(acc)
                    loop.run(acc, index // across, index % across, first, last)
                    if last - first == turns:
                        write(acc, index, a_scale, w_scale, bias, out)
                    else:
                        # Only a block's first tile and its last can be partial.
                        for i, j in T.Parallel(tile.m, tile.n):
                            workspace[block, T.min(visit, 1), i, j] = acc[i, j]

        if config.stream_k:
            fix_up(workspace, a_scale, w_scale, bias, out)

    return amd_gemm
