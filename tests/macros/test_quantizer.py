"""A `Quantizer` in an author's kernel gives the oracle's values and the CPU's bytes, however it is tiled."""

import pytest
import tilelang.language as T
import torch

import tl_blockscaled as bs
from tests.formats.cases import assert_as_the_oracle_says, assert_same_bytes, quantizer_inputs
from tests.macros.places import place_of, run
from tl_blockscaled.formats import Quantizer
from tl_blockscaled.macros import QuantizedMatrix


def round_trip(matrix, shape, tile_shape, given_shape=(1, 1), threads=128, **misuse):
    quantizer = matrix.quantizer

    @T.prim_func
    def main(
        X: T.Tensor(shape, "float32"),
        Seed: T.Tensor((1,), "int64"),
        Given: T.Tensor(given_shape, "float32"),
        Codes: matrix.codes(),
        Scales: matrix.scales(),
        Y: T.Tensor(shape, "float32"),
    ):
        with T.Kernel(*map(T.ceildiv, shape, tile_shape), threads=threads) as (y, x):
            tile = T.alloc_fragment(tile_shape, "float32")
            row, col = y * tile_shape[0], x * tile_shape[1]
            for i, j in T.Parallel(*tile_shape):
                tile[i, j] = T.if_then_else(
                    row + i < shape[0] and col + j < shape[1], X[row + i, col + j], 1e9
                )
            inputs = {
                "tensor_scale": 0.03 if matrix.format.has_tensor_scale else None,
                "seed": Seed if quantizer.rounding == "stochastic" else None,
                "block_scales": Given if quantizer.rule == "given" else None,
            }
            matrix.quantize(tile, Codes, Scales, row, col, **inputs | misuse)
            T.sync_threads()
            matrix.dequantize(Codes, Scales, row, col, tile)
            T.copy(tile, Y[row, col])

    return main


CASES = [
    (Quantizer("nvfp4", rounding="stochastic", block_rows=16, transposed=True), (32, 48), "sm_120a"),
    (Quantizer("nvfp4", "given", block_rows=16), (16, 64), "sm_90a"),
    (Quantizer("mxfp6_e2m3", "given", rounding="stochastic"), (8, 96), "gfx950"),
    (Quantizer("mxfp8", block_rows=32, transposed=True), (64, 32), "gfx950"),
    (Quantizer("int4", rounding="stochastic", block_rows=128), (128, 128), "sm_90a"),
]


@pytest.mark.parametrize(
    ("quantizer", "tile_shape", "emulate"),
    [*CASES, *(pytest.param(*case[:2], None, marks=pytest.mark.gpu) for case in CASES)],
)
def test_tiles_are_as_the_oracle_says(quantizer, tile_shape, emulate):
    place, shape = place_of(emulate), (141, 150)
    x, inputs = quantizer_inputs(quantizer, shape)
    seed, given = torch.tensor([inputs.get("seed", 0)]), inputs.get("block_scales", torch.ones(1, 1))
    sizes = (T.dynamic("m"), shape[1]) if quantizer.format == bs.MXFP8 else shape
    matrix = QuantizedMatrix(quantizer, sizes, place.arch)
    q, y = matrix.empty("cpu", inputs.get("tensor_scale"), *shape), torch.empty(shape)
    q.codes.fill_(0x55), q.scales.fill_(3)
    run(
        place, round_trip(matrix, sizes, tile_shape, tuple(given.shape)), x, seed, given, q.codes, q.scales, y
    )
    assert_as_the_oracle_says(q, x, quantizer, **inputs)
    assert_same_bytes(q, bs.quantize(x, quantizer, **inputs))
    unscaled = bs.dequantize(bs.QuantizedTensor(q.codes, q.scales, q.format, q.shape))
    torch.testing.assert_close(y.T if quantizer.transposed else y, unscaled, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("options", "misuse", "error", "message"),
    [
        ({"rounding": "stochastic"}, {"seed": None}, ValueError, "needs a seed"),
        ({"rounding": "stochastic"}, {"seed": 0.5}, TypeError, "a seed is an integer, not float"),
        ({}, {"seed": 1}, ValueError, "is for rounding='stochastic'"),
        ({"rule": "given"}, {}, TypeError, r"floats of shape \[64, 2\] in global or shared memory"),
        ({"block_rows": 16}, {}, ValueError, "16 rows share a scale, so tile must have a multiple of that"),
        ({"transposed": True}, {}, ValueError, "columns of tile must be whole mxfp4 blocks.*32 tall"),
    ],
)
def test_misuse_fails_while_tracing(options, misuse, error, message):
    matrix = QuantizedMatrix(Quantizer("mxfp4", **options), (64, 64), "sm_120a")
    with pytest.raises(error, match=message):
        round_trip(matrix, (64, 64), (8, 64), **misuse)


def test_a_quantizer_of_another_format_is_refused():
    with pytest.raises(ValueError, match="takes a Quantizer of MXFP4, not one of NVFP4"):
        QuantizedMatrix("mxfp4", (8, 64), "sm_120a", Quantizer("nvfp4"))
