"""`autotune`: times the block-scaled tiles on the GPU at hand, and remembers the fastest."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from ..tensor import QuantizedTensor
from .linear import forget_launches, launching
from .operands import Activations, check_operands, kind_of
from .target import target_of
from .timing import Burst, HostBurst, burst_length, clones, race

Multiply = Callable[[Any, QuantizedTensor], torch.Tensor]

_MOST_ERROR = 2**-6
"""Tiles add in different orders, which may move a bfloat16 output by one step."""


def autotune(
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    emulate: str | None = None,
) -> dict[str, float]:
    """Times every tile that SM120's block-scaled GEMM has for these operands. Gives microseconds, best first.

    From then on `linear` takes the winner, in every process, for this N, K and kind of GPU and for any M with
    as many tiles. Winners are kept in the file that TL_BLOCKSCALED_TUNING names, by default
    ~/.cache/tl_blockscaled/tuning.json.

    With `emulate` it times the emulation, and only `linear(..., emulate=...)` takes that winner.
    """
    from .sm120 import choice, store

    check_operands(a, w, bias, out_dtype)
    if w.device.type == "cpu" and emulate is None:
        raise ValueError("autotune times kernels on their GPU; move the tensors there with .cuda()")
    target, m, launch = target_of(w.device, emulate), math.prod(a.shape[:-1]), launching()
    if m == 0 or 0 in w.shape:
        raise ValueError(f"there is nothing to time in {tuple(a.shape)} x {tuple(w.shape)}; give some rows")
    call = launch.Call.of(target, a, w, bias, out_dtype)
    problem = call.problem
    if problem.route.staged:
        raise ValueError(f"autotune has no tiles to try for {target.arch}; linear chooses there by the shape")
    if not problem.route.is_block_scaled:
        raise ValueError(
            f"autotune is for tensor cores that apply block scales, and {target.arch} has none for "
            f"{kind_of(a)} x {w.format}; linear needs no tuning there"
        )
    store.read(store.tuning_file())  # One that cannot be added to is refused before the work.
    plan = problem.sm120
    tiles = plan.shape.full_tile, *choice.candidates(plan.shape, m)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda tile: launch.build(problem, tile, None), tiles))

    def multiply(tile: Any, weights: QuantizedTensor) -> torch.Tensor:
        return launch.multiply(call, a, weights, bias, tile)

    _check_agreement(tiles, multiply, w)
    times = _time(tiles, multiply, w, m, target.emulated)
    ranked = sorted(times, key=times.__getitem__)
    gpu = "cpu" if w.device.type == "cpu" else torch.cuda.get_device_name(w.device)
    plan.tuning.remember(m, ranked[0], {"gpu": gpu, "microseconds": round(times[ranked[0]], 2)})
    forget_launches()
    return {_name(tile, tiles[0]): times[tile] for tile in ranked}


def _name(tile: Any, full_tile: Any) -> str:
    return "x".join(map(str, tile.shape)) + ", not persistent" if tile == full_tile else str(tile)


def _check_agreement(tiles: Sequence[Any], multiply: Multiply, w: QuantizedTensor) -> None:
    expected = multiply(tiles[0], w).float()
    slack = _MOST_ERROR * float(expected.nan_to_num(0, 0, 0).abs().max())
    for tile in tiles[1:]:
        if not torch.allclose(multiply(tile, w).float(), expected, rtol=0, atol=slack, equal_nan=True):
            raise RuntimeError(
                f"the tiles {tile} and {_name(tiles[0], tiles[0])} give different products, so nothing was "
                "remembered; please report this with the output of `tl-blockscaled selftest`"
            )


def _time(
    tiles: Sequence[Any], multiply: Multiply, w: QuantizedTensor, m: int, emulated: bool
) -> dict[Any, float]:
    copies = [w] if w.device.type == "cpu" else clones(w)

    def call(tile: Any, index: int) -> torch.Tensor:
        return multiply(tile, copies[index % len(copies)])

    if w.device.type == "cpu":
        return race({tile: HostBurst(partial(call, tile)) for tile in tiles}, rounds=1)
    length = 1 if emulated else burst_length(m, w.nbytes)
    with torch.cuda.device(w.device):
        return race({tile: Burst(partial(call, tile), length) for tile in tiles})
