"""A `Quantizer` on the CPU: against the oracle, and the properties that training relies on."""

import pickle
import random
from dataclasses import FrozenInstanceError

import pytest
import torch

import tl_blockscaled as bs
from tests.formats.cases import NAMES, assert_as_the_oracle_says, assert_same_bytes, normal, quantizer_inputs
from tests.oracles.quantizer import philox


def test_the_oracles_generator_gives_random123s_known_answers():
    assert philox((0, 0, 0, 0), (0, 0), 10) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert philox((0, 0, 0, 0), (0, 0), 7) == (0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48)


@pytest.mark.parametrize("name", NAMES)
def test_any_mix_of_options_is_as_the_oracle_says(name):
    for seed in range(12):
        draw = random.Random(f"{name} {seed}")
        quantizer = bs.Quantizer(
            name,
            (None, "given")[seed % 2],
            rounding=("nearest", "stochastic")[seed // 2 % 2],
            block_rows=draw.choice((1, 1, 16, 32, 128)),
            transposed=draw.random() < 0.5,
        )
        x, inputs = quantizer_inputs(quantizer, (draw.randint(33, 140), draw.randint(41, 140)), seed)
        assert_as_the_oracle_says(bs.quantize(x, quantizer, **inputs), x, quantizer, **inputs)


@pytest.mark.parametrize("name", NAMES)
def test_the_error_of_a_mean_of_draws_falls_as_one_over_their_number(name):
    x = normal(4, 256)
    draws = bs.dequantize(bs.quantize(x.repeat(1024, 1, 1), name, rounding="stochastic", seed=5)).double()
    one, mean = (draws - x).square().mean(), (draws.mean(0) - x).square().mean()
    assert 0.75 < 1024 * mean / one < 1.3


def test_grid_values_stay_and_others_go_up_in_proportion():
    x = torch.tensor([0, 0.5, -1, 1.5, 2, -3, 4, 6, 0.1, -0.1, 5.5, 0, 0, 0, 0, 0]).repeat(20_000, 1)
    y = bs.dequantize(bs.quantize(x, "nvfp4", tensor_scale=1.0, rounding="stochastic", seed=1))
    assert torch.equal(y[:, :8], x[:, :8])
    shares = (y[:, 8:11] == torch.tensor([0.5, -0.5, 6])).double().mean(0)
    assert shares.tolist() == pytest.approx([0.2, 0.2, 0.75], abs=0.01)


def test_a_generator_repeats_its_bits_and_moves_on():
    def codes(**how):
        return bs.quantize(x, "mxfp4", rounding="stochastic", **how).codes

    x, generator = normal(8, 64), torch.Generator().manual_seed(3)
    first, second = codes(generator=generator), codes(generator=generator)
    assert torch.equal(first, codes(generator=generator.manual_seed(3)))
    assert not torch.equal(first, second)
    assert not torch.equal(codes(), codes())
    assert torch.equal(codes(seed=2**64 - 1), codes(seed=torch.tensor(-1)))
    assert not torch.equal(codes(seed=1), codes(seed=1 + 2**32))


def test_square_blocks_have_the_values_of_their_transpose():
    w = normal(70, 100)
    forward, backward = (bs.dequantize(bs.quantize(each, "nvfp4", block_rows=16)) for each in (w, w.T))
    assert torch.equal(forward, backward.T)


def test_no_block_spans_two_experts():
    w = normal(3, 24, 64) * torch.tensor([1, 100, 0.01])[:, None, None]
    together = bs.quantize(w, "mxfp8", block_rows=16)
    for expert in range(3):
        assert_same_bytes(together[expert], bs.quantize(w[expert], "mxfp8", block_rows=16))


@pytest.mark.parametrize("name", NAMES)
def test_a_tensors_own_scales_give_it_back(name):
    q = bs.quantize(normal(2, 5, 200), name)
    again = bs.quantize(bs.dequantize(q), name, tensor_scale=q.tensor_scale, block_scales=q.scale_values())
    assert_same_bytes(again, q)


@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (2, 0, 32), (0, 3, 32), (40,)])
def test_empty_tensors_and_vectors_take_every_option(shape):
    q = bs.quantize(torch.ones(shape), "mxfp4", rounding="stochastic", block_rows=16, block_scales=0.5)
    assert torch.equal(bs.dequantize(q), torch.ones(shape))


def test_it_is_a_value():
    quantizer = bs.Quantizer("nvfp4", rounding="stochastic", block_rows=16)
    same = bs.Quantizer(bs.NVFP4, "ceil", rounding="stochastic", block_rows=16)
    assert {quantizer, same, pickle.loads(pickle.dumps(quantizer))} == {same} != {bs.Quantizer("nvfp4")}
    with pytest.raises(FrozenInstanceError):
        quantizer.block_rows = 1


def test_it_compiles_whole():
    def step(x, seed):
        return bs.dequantize(bs.quantize(x, "nvfp4", rounding="stochastic", block_rows=16, seed=seed))

    x, compiled = normal(20, 64), torch.compile(step, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, torch.tensor(4)), step(x, 4))
    assert not torch.equal(compiled(x, None), compiled(x, None))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rounding": "up"}, ValueError, "'nearest' or 'stochastic', not 'up'"),
        ({"block_rows": 24}, ValueError, r"block_rows is one of \(1, 16, 32, 64, 128\), not 24"),
        ({"rule": "search", "block_rows": 16}, ValueError, "'search' weighs the errors of one row's block"),
        ({"seed": 1}, ValueError, "is for rounding='stochastic'"),
        ({"rounding": "stochastic", "seed": 0.5}, TypeError, "seed must be an int.*not float"),
        ({"rounding": "stochastic", "seed": 2**64}, ValueError, "a seed has 64 bits"),
        ({"rounding": "stochastic", "seed": 1, "generator": torch.Generator()}, ValueError, "not both"),
        ({"rule": "given"}, ValueError, "pass them as block_scales="),
        ({"rule": "ceil", "block_scales": 1.0}, ValueError, "block_scales is for the rule 'given'"),
        ({"block_scales": torch.ones(4, 3)}, ValueError, r"one per block, \(4, 2\), not \(4, 3\)"),
        ({"block_scales": torch.ones(4, 2).byte()}, TypeError, "not torch.uint8"),
        ({"block_scales": -1.0}, ValueError, "nvfp4 scales have no sign"),
        ({"block_rows": 16, "tensor_scale": torch.ones(4)}, ValueError, "share a tensor scale too"),
        ({"format": bs.Quantizer("nvfp4"), "block_rows": 16}, ValueError, "set them there"),
        ({"format": bs.Quantizer("nvfp4"), "rule": "ceil"}, ValueError, "has its own rule, 'nearest'"),
    ],
)
def test_misuse_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        bs.quantize(torch.ones(4, 32), **{"format": "nvfp4", **arguments})
