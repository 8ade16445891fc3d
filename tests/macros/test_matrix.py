"""`QuantizedMatrix` gives the bytes of the CPU's quantizer, and reads them back."""

import pytest
import tilelang.language as T
import torch

import tl_blockscaled as bs
from tests.macros.places import GPU, SM120, place_of, run
from tl_blockscaled.formats import get_format
from tl_blockscaled.macros import QuantizedMatrix
from tl_blockscaled.testing import Place, assert_matches


def round_trip(matrix, tile_shape, threads=512, codes=None, first_col=None):
    rows, k = matrix.rows, matrix.k

    @T.prim_func
    def main(
        X: T.Tensor((rows, k), "float32"),
        S: T.Tensor((rows,), "float32"),
        Codes: codes or matrix.codes(),
        Scales: matrix.scales(),
        GivenCodes: matrix.codes(),
        GivenScales: matrix.scales(),
        Y: T.Tensor((rows, k), "float32"),
    ):
        with T.Kernel(T.ceildiv(rows, tile_shape[0]), T.ceildiv(k, tile_shape[1]), threads=threads) as (y, x):
            tile = T.alloc_fragment(tile_shape, "float32")
            row, col = y * tile_shape[0], x * tile_shape[1] if first_col is None else first_col
            for i, j in T.Parallel(*tile_shape):
                tile[i, j] = T.if_then_else(row + i < rows and col + j < k, X[row + i, col + j], 1e9)
            per_row = S if matrix.format.has_tensor_scale else None
            matrix.quantize(tile, Codes, Scales, row, col, per_row)
            matrix.dequantize(GivenCodes, GivenScales, row, col, tile)
            T.copy(tile, Y[row, col])

    return main


@pytest.mark.parametrize("emulate", [SM120, GPU])
@pytest.mark.parametrize(
    ("format", "rule", "k", "tile_shape"),
    [
        ("nvfp4", None, 200, (48, 128)),
        ("mxfp6_e3m2", "search", 150, (48, 32)),
        ("fp8", None, 48, (16, 64)),
        ("uint4", None, 130, (8, 128)),
    ],
)
def test_tiles_have_the_bytes_of_the_whole_tensor(emulate, format, rule, k, tile_shape):
    place = place_of(emulate)
    generator = torch.Generator().manual_seed(k)
    x = torch.randn(131, k, generator=generator) * torch.logspace(-3, 3, 131)[:, None]
    x[3, 40], x[7, 0], x[9] = torch.nan, torch.inf, 0
    row_scales = torch.logspace(-5, 1, 131)
    expected = bs.quantize(x, format, rule, row_scales if get_format(format).has_tensor_scale else None)
    matrix = QuantizedMatrix(format, (T.dynamic("rows"), k), place.arch, rule)
    q, y = matrix.empty("cpu", rows=131), torch.empty_like(x)
    q.codes.fill_(0x55), q.scales.fill_(3)
    run(
        place,
        round_trip(matrix, tile_shape),
        x,
        row_scales,
        q.codes,
        q.scales,
        expected.codes,
        expected.scales,
        y,
    )
    assert torch.equal(q.scales.view(torch.uint8), expected.scales.view(torch.uint8))
    assert torch.equal(q.codes, expected.codes)
    unscaled = bs.QuantizedTensor(expected.codes, expected.scales, expected.format, x.shape)
    torch.testing.assert_close(y, bs.dequantize(unscaled), rtol=0, atol=0, equal_nan=True)


def test_a_dynamic_k_may_be_a_multiple_that_leaves_the_scales_no_padding():
    steps = T.dynamic("steps")
    matrix = QuantizedMatrix("mxfp8", (8, 128 * steps), "sm_120a")

    @T.prim_func
    def main(X: T.Tensor((steps, 8, 128), "float32"), Codes: matrix.codes(), Scales: matrix.scales()):
        with T.Kernel(steps, threads=64) as step:
            tile = T.alloc_fragment((8, 128), "float32")
            T.copy(X[step, :, :], tile)
            matrix.quantize(tile, Codes, Scales, 0, 128 * step)

    x, q = torch.randn(2, 8, 128), matrix.empty("cpu", columns=256)
    Place().build(main)(x, q.codes, q.scales)
    assert_matches(q, bs.quantize(torch.cat(tuple(x), 1), "mxfp8"))


@pytest.mark.parametrize(
    ("format", "k", "misuse", "error", "message"),
    [
        ("mxfp4", 96, {"tile_shape": (8, 48)}, ValueError, "whole mxfp4 blocks of 32, not 48"),
        ("mxfp4", 96, {"first_col": 16}, ValueError, "start on a mxfp4 block of 32, not at 16"),
        ("fp8", 96, {}, ValueError, "must be 128 wide to hold it all, not 64"),
        ("fp8", 1024, {"tile_shape": (8, 1024)}, ValueError, "multiple of 16 up to 512, not 1024"),
        ("nvfp4", 96, {"threads": 48}, ValueError, "one multiple of 32, not 48"),
        ("nvfp4", 96, {"codes": T.Tensor((8, 96), "uint8")}, TypeError, r"Codes as this matrix's codes\(\)"),
    ],
)
def test_misuse_fails_while_tracing(format, k, misuse, error, message):
    with pytest.raises(error, match=message):
        round_trip(QuantizedMatrix(format, (8, k), "sm_120a"), **{"tile_shape": (8, 64), **misuse})
