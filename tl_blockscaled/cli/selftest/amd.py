"""gfx950's and gfx1201's GEMM in each of its schedules, and the chained engine."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import tilelang.language as T
import torch

from ...atoms import find_atom
from ...kernels.amd import GemmConfig, column_major, gemm
from ...kernels.epilogue import Epilogue
from ...layouts import CHAIN_STORED
from ...macros import ChainMma
from ...testing import assert_matches, distinct_operands
from ...tiling import Tile
from .._cases import Case
from . import speed
from .check import Check, Place
from .kernels import decoded

_M, _N, _K = 130, 134, 1056
_STREAM_K_BLOCKS = 3
_WIDTH = 32

# Between them, each width of code on either side.
_SCHEDULES: tuple[tuple[str, str, str, dict[str, Any]], ...] = (
    ("mxfp4", "mxfp4", "prefetch 2", {}),
    ("mxfp8", "mxfp6_e2m3", "prefetch 1", {"prefetch": 1}),
    ("mxfp6_e3m2", "mxfp8_e5m2", "prefetch 0", {"prefetch": 0}),
    ("mxfp8", "mxfp4", "column-major", {"a_order": "col_major", "w_order": "col_major"}),
    ("mxfp4", "mxfp8", "stream-K", {"stream_k": True}),
)


def gemms(place: Place) -> Iterator[Check]:
    for a, w, name, options in _SCHEDULES:
        yield Check(f"gemm {a} x {w} {name}", partial(_check_gemm, a, w, options))
    yield decoded("fp8", "mxfp4", 5)
    yield decoded("fp8", "int4", 130)
    yield decoded("fp16", "int4", 5)
    yield decoded("nvfp4", "nvfp4", 130)
    yield from speed.checks(place, Case("mxfp4", "mxfp4"), (16, 4096), peer="fp8")


def chained(place: Place) -> Iterator[Check]:
    yield Check("chain of two phases", _check_chain)


def _check_gemm(a_format: str, w_format: str, options: dict[str, Any], place: Place) -> str:
    tile = Tile(find_atom(place.arch, a_format, w_format), warps=(4, 2))
    config = GemmConfig(tile, _N, _K, _M, Epilogue("float32"), **options)
    a, w, expected = distinct_operands(_M, _N, _K, a_format, w_format)
    sides = ((a, config.a_order), (w, config.w_order))
    parts = [
        part
        for q, order in sides
        for part in (column_major(q) if order == "col_major" else q.codes, q.scales)
    ]
    out = torch.full((_M, _N), torch.nan, device=place.device)
    workspace = config.workspace(_STREAM_K_BLOCKS, place.device) if config.stream_k else None
    place.target.build(gemm(config))(
        *(part.to(place.device) for part in parts), None, None, None, out, workspace
    )
    assert_matches(out, expected, operands=(a, w))
    return "exact"


def _check_chain(place: Place) -> str:
    chain = ChainMma(_WIDTH)

    @T.prim_func
    def two_phases(
        X: T.Tensor((_WIDTH, _WIDTH), "uint8"),  # type: ignore[valid-type]
        W: chain.weights(_WIDTH, _WIDTH),  # type: ignore[valid-type]
        Y: T.Tensor((_WIDTH, _WIDTH), "float32"),  # type: ignore[valid-type]
    ) -> None:
        with T.Kernel(1, threads=chain.threads):
            image, weights = chain.alloc_image(_WIDTH), chain.prepare(W, _WIDTH, _WIDTH)
            first, second = chain.alloc_accumulator(_WIDTH), chain.alloc_accumulator(_WIDTH)
            T.copy(X, image)
            chain(weights, image, first)
            chain.activate(first)
            chain.stage(first, image)
            chain(weights, image, second)
            chain.store(second, Y)

    # Sums are multiples of 8, where the activation is a ReLU. Some saturate.
    x, w = torch.randint(-4, 5, (2, _WIDTH, _WIDTH), generator=torch.Generator().manual_seed(0)).float()
    x *= 8
    hidden = (x @ w.T).clamp(0, 448).to(torch.float8_e4m3fn).double()
    x_bytes, w_bytes = (each.to(torch.float8_e4m3fn).view(torch.uint8) for each in (x, w))
    out = torch.full((_WIDTH, _WIDTH), torch.nan, device=place.device)
    place.target.build(two_phases)(x_bytes.to(place.device), CHAIN_STORED.pack(w_bytes).to(place.device), out)
    assert_matches(out, hidden @ w.double().T)
    return "exact"
