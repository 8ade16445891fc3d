"""Every tcgen05 atom by itself, and each tile and schedule of SM100's GEMM."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import tilelang.language as T
import torch

from ...atoms import Atom, tcgen05
from ...backends.block import BlockConfig
from ...backends.decoding.configs import SmallMConfig
from ...backends.gemm import backend_for
from ...formats import NVFP4, get_format
from ...macros import BlockMma
from ...ops.arguments import GemmArguments
from ...ops.call import Pin, run_gemm
from ...ops.quantize import dequantize
from ...runtime import Target
from ...specs.gemm import GemmSpec
from ...tensor import QuantizedTensor
from ...testing import assert_matches, distinct_operands
from ...tiling import Tile
from .check import Check, Place

_BLOCKS = 3
"""The GEMMs get so few blocks that each takes several tiles of a small product."""
_ATOM_N, _ATOM_STEPS = 32, 8
"""That many steps take every scale id, and more than one chunk of scales."""

_TMA_K, _ODD_K = 1056, 1040
"""Both end inside a chunk of scales."""
_OTHERS = (
    ("nvfp4", "nvfp4", "128x256x256", _ODD_K),
    ("mxfp4", "mxfp4", "128x256x256, split K", _TMA_K),
    ("mxfp8", "mxfp8_e5m2", "128x128x128", _TMA_K),
    ("mxfp8", "mxfp4", "16x128x128, split K", _TMA_K),
    ("mxfp6_e2m3", "mxfp6_e3m2", "128x256x128", _TMA_K),
)


def atoms(place: Place) -> Iterator[Check]:
    for atom in tcgen05.ATOMS:
        yield Check(f"atoms tcgen05 {atom.kind}, {atom.a.name} x {atom.b.name}", partial(_check_atom, atom))


def gemms(place: Place) -> Iterator[Check]:
    for a, w, only, k in (("nvfp4", "nvfp4", None, _TMA_K), *_OTHERS):
        # With experts, every tile is a candidate for any M.
        spec = GemmSpec(1, k, get_format(a), get_format(w), experts=1)
        for config in backend_for(spec, Target(place.arch, _BLOCKS)).candidates(1):
            if only in (None, str(config)):
                name = f"gemm {a} x {w} {config}" + ", by cp.async" * (k == _ODD_K)
                yield Check(name, partial(_check_gemm, a, w, config, k))


def small_m(place: Place) -> Iterator[Check]:
    """With all the SMs of a B200, a product that is small enough to check would not get this kernel."""
    yield Check("linear bf16 x nvfp4 on the small-M GEMM", _check_small_m)


def _check_small_m(place: Place) -> str:
    w = distinct_operands(1, 134, _TMA_K)[1]
    x = torch.randint(-2, 3, (5, _TMA_K), generator=torch.Generator().manual_seed(0)).bfloat16()
    given = GemmArguments(x.to(place.device), w.to(place.device), None, torch.float32)
    config = next(
        each
        for each in backend_for(given.spec(), place.target).candidates(5)
        if isinstance(each, SmallMConfig)
    )
    assert_matches(run_gemm(given, Pin(place.target, config)), x.double() @ dequantize(w, torch.float64).T)
    return f"exact; {config}"


def _check_atom(atom: Atom, place: Place) -> str:
    tile = Tile(atom, (atom.m, _ATOM_N, _ATOM_STEPS * atom.k))
    a, b, expected = distinct_operands(*tile.shape, atom.a.format, atom.b.format)
    out = torch.full(expected.shape, torch.nan, device=place.device)
    parts = (part.to(place.device) for each in (a, b) for part in (each.codes, each.scales))
    place.target.build(_one_tile(BlockMma(tile)))(*parts, out)
    try:
        assert_matches(out, expected, tile=tile, operands=(a, b))
    except AssertionError as error:
        raise AssertionError(f"{atom.instruction} gives a wrong product:\n{error}") from None
    return "exact, with every scale id"


def _one_tile(mma: BlockMma) -> Any:
    m, n, k = mma.tile.shape

    @T.prim_func
    def one_tile(
        A: mma.a.codes(m, k),  # type: ignore[valid-type]
        SFA: mma.a.scales(m, k),  # type: ignore[valid-type]
        B: mma.b.codes(n, k),  # type: ignore[valid-type]
        SFB: mma.b.scales(n, k),  # type: ignore[valid-type]
        C: T.Tensor((m, n), "float32"),  # type: ignore[valid-type]
    ) -> None:
        with T.Kernel(1, threads=mma.tile.threads):
            a, b, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            a.load(A, SFA, 0, 0)
            b.load(B, SFB, 0, 0)
            mma(a, b, acc)
            T.copy(acc, C)

    return one_tile


def _check_gemm(a_format: str, w_format: str, config: BlockConfig, k: int, place: Place) -> str:
    """Eight tiles and then four, so that two and then one are left over. Every axis ends inside a tile."""
    tile = config.tile
    for m in (tile.m + 2, 1):
        a, w, expected = distinct_operands(m, n := 3 * tile.n + 6, k, a_format, w_format)
        tokens, weights = (_with_nan_padding(each).to(place.device) for each in (a, w))
        given = GemmArguments(tokens, weights, None, torch.float32)
        try:
            assert_matches(run_gemm(given, Pin(place.target, config)), expected, tile=tile, operands=(a, w))
        except AssertionError as error:
            raise AssertionError(f"at M = {m}, N = {n}, K = {k}:\n{error}") from None
    return "exact"


def _with_nan_padding(q: QuantizedTensor) -> QuantizedTensor:
    """The kernel must clear these bytes before it copies their chunks to tensor memory."""
    nan = 0x7F if q.format == NVFP4 else 0xFF
    scales = q.layout.pack(q.scale_bytes() ^ nan) ^ nan
    return QuantizedTensor(q.codes, scales, q.format, q.shape, q.tensor_scale)
