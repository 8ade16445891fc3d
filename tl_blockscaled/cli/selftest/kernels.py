"""Each family of quantizers and GEMMs, against the CPU's reference."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ...atoms import find_atom
from ...backends.persistent import PersistentTile, config_of
from ...backends.sm120 import full_tile, persistent_tiles
from ...formats import FORMATS, Format, get_format
from ...ops.arguments import GemmArguments
from ...ops.call import Pin, run_gemm
from ...ops.explain import explain
from ...ops.linear import linear
from ...ops.operands import activation_kind
from ...ops.quantize import dequantize, quantize
from ...ops.repacked import RepackedTensor
from ...tensor import QuantizedTensor
from ...testing import assert_matches, distinct_operands
from ...tiling import Tile
from .check import Check, Place

_BLOCKS = 3
"""The GEMMs get so few blocks that each takes several tiles of a small product."""

# Between them, each width of code on either side. NVFP4 gets every tile.
_OTHER_PAIRS = (
    ("mxfp4", "mxfp4", "128x128x256, split K"),
    ("mxfp8", "mxfp8_e5m2", "128x128x128"),
    ("mxfp6_e2m3", "mxfp4", "128x128x128, split K"),
    ("mxfp8", "mxfp6_e3m2", "64x16x128, swapped, split K"),
    ("mxfp4", "mxfp8", "64x128x128"),
)

_DECODED_N, _DECODED_K = 520, 2080
_MOST_ERROR, _MOST_FP8_ERROR = 1e-3, 2e-2
"""The largest error in any output, over the root mean square of all. FP8 sums keep about 13 bits."""


def quantizers(place: Place) -> Iterator[Check]:
    for format in FORMATS.values():
        yield Check(f"quantize {format}", partial(_check_quantizer, format))


def block_scaled(place: Place) -> Iterator[Check]:
    for a, w, only in (("nvfp4", "nvfp4", None), *_OTHER_PAIRS):
        for tile in persistent_tiles(get_format(a), get_format(w), _BLOCKS):
            if only in (None, str(tile)):
                yield Check(f"gemm {a} x {w} {tile}", partial(_check_persistent, a, w, tile))
    for way, k in (("TMA", 608), ("cp.async", 592)):
        yield Check(f"gemm nvfp4 x nvfp4 not persistent, by {way}", partial(_check_full_tile, k))


def wide_activations(place: Place) -> Iterator[Check]:
    yield decoded("bf16", "nvfp4", 5)
    yield decoded("bf16", "mxfp8", 130)


def hopper(place: Place) -> Iterator[Check]:
    for activations, weights, ms in (
        ("bf16", "nvfp4", (1, 64, 600)),
        ("fp16", "int4", (600,)),
        ("fp8", "mxfp4", (5, 600)),
        ("fp8", "int4", (600,)),
        ("nvfp4", "nvfp4", (40,)),
    ):
        yield from (decoded(activations, weights, m, repacked=True) for m in ms)
    yield decoded("bf16", "mxfp4", 600)
    yield decoded("bf16", "mxfp8", 130)


def ampere(place: Place) -> Iterator[Check]:
    """Each width of code and kind of scale meets both kernels. Ada multiplies the last two in FP8."""
    for activations, weights in (
        ("bf16", "nvfp4"),
        ("bf16", "mxfp8"),
        ("bf16", "mxfp6_e3m2"),
        ("fp16", "uint4"),
    ):
        yield from (decoded(activations, weights, m) for m in (5, 600))
    yield decoded("nvfp4", "nvfp4", 40)
    yield decoded("fp8", "fp8", 600)
    yield decoded("fp8_block", "int4", 130)


def decoded(activations: str, weights: str, m: int, repacked: bool = False) -> Check:
    """`linear` on random operands, with whichever kernel it takes."""
    name = f"linear {activations} x {weights} at M = {m}" + ", prepared" * repacked
    return Check(name, partial(_check_linear, activations, weights, m, repacked))


def _random(rows: int, k: int, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    sizes = 2.0 ** torch.randint(-2, 2, (rows, k // 32), generator=generator).repeat_interleave(32, 1)
    return (torch.randn(rows, k, generator=generator) * sizes).bfloat16()


def _check_quantizer(format: Format, place: Place) -> str:
    x = _random(130, 384, seed=0)
    x[0], x[1, 0], x[2, 0] = 0, torch.nan, torch.inf
    expected = quantize(x, format)
    assert_matches(quantize(x.to(place.device), format, emulate=place.emulate), expected)
    assert_matches(dequantize(expected.to(place.device), emulate=place.emulate), dequantize(expected))
    return "the CPU's bytes, and back to its values"


def _check_persistent(a: str, w: str, tile: PersistentTile, place: Place) -> str:
    """Eight tiles and then four, so that two and then one are left over. Every axis ends inside a tile."""
    n = config_of(tile).sides[1] * 3 + 6
    for m in (tile.tokens + 2, 1):
        _check_exact(a, w, m, n, 4 * tile.k + 64, tile, place)
    return "exact"


def _check_full_tile(k: int, place: Place) -> str:
    tile = full_tile(find_atom("sm_120a", "nvfp4", "nvfp4"), k)
    _check_exact("nvfp4", "nvfp4", 130, 134, k, tile, place)
    return "exact"


def _check_exact(a_format: str, w_format: str, m: int, n: int, k: int, tile: Tile, place: Place) -> None:
    a, w, expected = distinct_operands(m, n, k, a_format, w_format)
    given = GemmArguments(a.to(place.device), w.to(place.device), None, torch.float32)
    out = run_gemm(given, Pin(place.target, config_of(tile)))
    if isinstance(tile, PersistentTile) and tile.swapped:
        out, expected, a, w = out.T, expected.T, w, a
    try:
        assert_matches(out, expected, tile=tile, operands=(a, w))
    except AssertionError as error:
        raise AssertionError(
            f"at M = {m}, N = {n}, K = {k}, in the instruction's order of A and B:\n{error}"
        ) from None


def _check_linear(activations: str, weights: str, m: int, repacked: bool, place: Place) -> str:
    kind, x = activation_kind(activations), _random(m, _DECODED_K, seed=1)
    a: Any = quantize(x, kind) if isinstance(kind, Format) else x.to(kind)
    w: QuantizedTensor = quantize(_random(_DECODED_N, _DECODED_K, seed=2), weights)
    values = dequantize(a, torch.float64) if isinstance(kind, Format) else a.double()
    expected = values @ dequantize(w, torch.float64).T
    a, w = a.to(place.device), w.to(place.device)
    w = RepackedTensor(w, kind) if repacked else w
    out = linear(a, w, out_dtype=torch.float32, emulate=place.emulate)
    slack = (_MOST_FP8_ERROR if activations == "fp8" else _MOST_ERROR) * float(
        expected.square().mean().sqrt()
    )
    told = explain(a, w, out_dtype=torch.float32, arch=place.emulate)
    try:
        assert_matches(out, expected, atol=slack)
    except AssertionError as error:
        raise AssertionError(f"{told}\n{error}") from None
    return f"{told.kernel}; {told.tile}"
