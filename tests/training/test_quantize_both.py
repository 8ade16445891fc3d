import os

import numpy as np
import pytest
import torch

import tl_blockscaled as bs
from tests.oracles.quantizer import quantized_values
from tl_blockscaled.testing import assert_matches

EVERYTHING = bool(os.environ.get("TL_BLOCKSCALED_TEST_ALL"))
NEAREST, STOCHASTIC = bs.Quantizer("nvfp4"), bs.Quantizer("nvfp4", rounding="stochastic")
SQUARES = bs.Quantizer("nvfp4", block_rows=16)


def rotation():
    signs = [1 if sign == "+" else -1 for sign in "+++-+------+-+--"]
    hadamard = [[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]
    return torch.tensor(signs).double()[:, None] * torch.tensor(hadamard) / 4


def rotated(x):
    """Exact, for small integers."""
    padded = torch.nn.functional.pad(x.double(), (0, -x.shape[1] % 16))
    return (padded.unflatten(1, (-1, 16)) @ rotation()).flatten(1).float()


def hard(rows, k, dtype):
    """Rows of very different sizes, with zeros, a NaN and an Inf."""
    x = torch.randn(rows, k) * 2.0 ** torch.randint(-22, 3, (rows, 1))
    x[rows // 2 :, : k // 3] = 0
    x[0, 0], x[-1, -1] = float("nan"), float("inf")
    return x.to(dtype)


@pytest.mark.parametrize("tokens", [1, 17, 48])
@pytest.mark.parametrize("quantizer", [NEAREST, STOCHASTIC, bs.Quantizer("mxfp8")], ids=str)
def test_both_results_are_what_the_oracle_gives(quantizer, tokens):
    x, seed = torch.randint(-99, 99, (tokens, 40)).float(), 5 if quantizer.is_stochastic else None
    for rotate in False, True:
        both = bs.quantize_both(x, quantizer, seed=seed, rotate=rotate)
        sources = (x, seed), (rotated(x.T) if rotate else x.T, seed and ~seed)
        for q, (source, own_seed) in zip(both, sources, strict=True):
            scale = float(source.abs().max() / 2688) if q.format == bs.NVFP4 else 1.0
            expected = quantized_values(source, quantizer, scale, own_seed) * scale
            np.testing.assert_array_equal(bs.dequantize(q, torch.float64), expected)


def test_rotations_cancel_for_17_tokens():
    a, b = torch.randn(17, 24), torch.randn(17, 40)
    left, right = (bs.quantize_both(each, "mxfp8", rotate=True)[1] for each in (a, b))
    product = bs.linear(left, right, out_dtype=torch.float32)
    assert left.shape == (24, 32)
    assert (product - a.T @ b).norm() < 0.05 * (a.T @ b).norm()


def test_squares_are_the_same_both_ways():
    forward, backward = bs.quantize_both(torch.randn(50, 70), SQUARES)
    assert torch.equal(bs.dequantize(forward), bs.dequantize(backward).T)


@pytest.mark.parametrize("rotate", [False, True])
def test_the_error_of_a_mean_falls_as_one_over_n(rotate):
    x, n = torch.randn(16, 32), 1024
    # Each copy has a place of its own, and so bits of its own.
    q = bs.quantize_both(x.repeat(n, 1), STOCHASTIC, rotate=rotate)
    by_row = bs.dequantize(q[0]).view(n, 16, 32) - x
    by_column = bs.dequantize(q[1]).view(32, n, 16).transpose(0, 1) - (rotated(x.T) if rotate else x.T)
    for errors in by_row, by_column:
        assert 0.7 < errors.mean(0).square().mean() * n / errors.square().mean() < 1.3


@pytest.mark.parametrize("tensor_scale", [1.0, 0.7, 1e-25, 3e21])
def test_a_value_that_the_format_holds_never_moves(tensor_scale):
    """Some of a million elements draw the least and the greatest noise."""
    values = torch.tensor([6, -6, 0.5, 1, 1.5, 2, 3, 4, -0.5, -1, -1.5, -2, -3, -4, 0, 6.0])
    scales = (torch.arange(1, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()).repeat(512)
    elements = values * scales[:, None]
    q = bs.quantize(elements * tensor_scale, STOCHASTIC, tensor_scale=tensor_scale)
    # Where a product has been rounded up, so may the scale be.
    kept = q.scale_values()[:, 0] == scales
    assert kept.float().mean() > 0.5
    assert torch.equal(bs.dequantize(q)[kept], (elements * tensor_scale)[kept])


GRADIENT = STOCHASTIC, STOCHASTIC, True
CASES = [
    ("sm_90a", torch.bfloat16, 136, NEAREST, STOCHASTIC, True),
    ("sm_120a", torch.float32, 45, SQUARES, bs.Quantizer("mxfp4", block_rows=32), False),
]
MORE_CASES = [
    ("sm_120a", torch.float16, 21, *GRADIENT),
    ("gfx950", torch.bfloat16, 264, *GRADIENT),
    (
        "sm_80",
        torch.bfloat16,
        200,
        bs.Quantizer("mxfp8"),
        bs.Quantizer("mxfp8", rounding="stochastic"),
        False,
    ),
    ("sm_90a", torch.bfloat16, 72, bs.Quantizer("mxfp6_e2m3"), bs.Quantizer("nvfp4", "ceil"), True),
    ("sm_90a", torch.float16, 144, bs.Quantizer("nvfp4", "ceil", block_rows=128), SQUARES, False),
]
GPU_CASES = [(None, torch.bfloat16, 1160, *GRADIENT), (None, torch.float32, 45, SQUARES, SQUARES, False)]


@pytest.mark.parametrize(
    ("arch", "dtype", "k", "first", "second", "rotate"),
    [*CASES, *MORE_CASES * EVERYTHING, *(pytest.param(*case, marks=pytest.mark.gpu) for case in GPU_CASES)],
)
def test_the_kernel_gives_the_bytes_of_the_cpu(arch, dtype, k, first, second, rotate, monkeypatch):
    empty, device = torch.empty, "cpu" if arch else "cuda"
    monkeypatch.setattr(torch, "empty", lambda *shape, **options: empty(*shape, **options).fill_(77))
    options = {"transposed": second, "rotate": rotate, "seed": 2**63 + 9 if second.is_stochastic else None}
    has_scale = bs.NVFP4 in (first.format, second.format)
    for rows, factor, given in (1, 1, None), (130, 1, None), (33, 2.0**-100, None), (300, 1, 1e-3):
        x, given = (hard(rows, k + 8, dtype) * factor), given if has_scale else None
        actual = bs.quantize_both(x.to(device)[:, 8:], first, None, given, emulate=arch, **options)
        for ours, expected in zip(
            actual, bs.quantize_both(x[:, 8:], first, None, given, **options), strict=True
        ):
            assert_matches(ours.cpu(), expected)
            assert torch.equal(ours.scales.cpu(), expected.scales)


def test_every_square_of_a_tall_matrix_is_visited():
    # Squares are visited in bands of 16, and this has a whole band and a short one.
    x, quantizer = torch.randn(18 * 128 + 5, 3 * 128).bfloat16(), bs.Quantizer("mxfp8")
    for ours, source in zip(bs.quantize_both(x, quantizer, emulate="sm_90a"), (x, x.T), strict=True):
        assert_matches(ours, bs.quantize(source, quantizer))


@pytest.mark.parametrize("shape", [(0, 32), (5, 0)])
def test_an_empty_matrix(shape):
    first, second = bs.quantize_both(torch.ones(shape), STOCHASTIC)
    assert (first.shape, second.shape) == (shape, shape[::-1])


def test_a_generator_repeats_its_bits():
    x = torch.randn(32, 32)
    draws = [
        bs.quantize_both(x, STOCHASTIC, generator=torch.Generator().manual_seed(n))[1] for n in (1, 1, 2)
    ]
    assert torch.equal(draws[0].codes, draws[1].codes)
    assert not torch.equal(draws[0].codes, draws[2].codes)


def test_it_compiles_for_any_number_of_rows():
    def both(x):
        first, second = bs.quantize_both(
            x, "nvfp4", rounding="stochastic", seed=3, rotate=True, tensor_scale=0.01
        )
        return bs.dequantize(first), bs.dequantize(second)

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in torch.randn(17, 40), torch.randn(50, 40):
        assert all(map(torch.equal, compiled(x), both(x)))


@pytest.mark.parametrize(
    ("shape", "format", "options", "message"),
    [
        ((2, 3, 16), "nvfp4", {}, "takes a matrix"),
        ((2, 16), "int4", {}, "call quantize twice"),
        ((2, 16), "nvfp4", {"transposed": "fp8"}, "call quantize twice"),
        ((2, 16), SQUARES, {"rotate": True}, "shares no scales"),
        ((2, 16), NEAREST, {"block_rows": 16}, "set them there"),
        ((2, 16), bs.Quantizer("nvfp4", transposed=True), {}, "does the transposing"),
        ((2, 16), "nvfp4", {"seed": 1}, "is for rounding='stochastic'"),
        ((2, 16), "nvfp4", {"tensor_scale": (1.0, None)}, "both, or neither"),
        ((2, 16), "nvfp4", {"tensor_scale": torch.ones(2)}, "one value"),
        ((2, 16), "nvfp4", {"tensor_scale": -1.0}, "finite and"),
        ((2, 16), "mxfp8", {"tensor_scale": 1.0}, "tensor.scale"),
    ],
)
def test_refusals(shape, format, options, message):
    with pytest.raises(ValueError, match=message):
        bs.quantize_both(torch.ones(shape), format, **options)
