"""`chained_linear` against its steps, one after the other."""

import pytest
import torch
from torch.nn.functional import gelu, silu

import tl_blockscaled as bs
from tl_blockscaled.ops.chain import CHAINED_LINEAR
from tl_blockscaled.ops.repacked import RepackedTensor

CPU, SM120, HOPPER = ("cpu", None), ("cpu", "sm_120a"), ("cpu", "sm_90a")
GPU = pytest.param("cuda", None, marks=pytest.mark.gpu)


def layer(n, k, format):
    generator = torch.Generator().manual_seed(n + k)
    return bs.quantize(torch.randn(n, k, generator=generator) / k**0.5, format), torch.randn(
        n, generator=generator
    )


def tokens(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_near(y, expected):
    """A hidden value near a tie may round the other way. Not rounding them at all would be 3% to 10% off."""
    assert y.shape == expected.shape
    assert (y.cpu().float() - expected).norm() < 0.004 * expected.norm()


def run(device, emulate, *tensors, **options):
    return bs.chained_linear(*(each.to(device) for each in tensors), emulate=emulate, **options)


@pytest.mark.parametrize(("device", "emulate"), [CPU, SM120, HOPPER, GPU])
@pytest.mark.parametrize("hidden_scale", [None, 0.01])
def test_nvfp4_with_one_scale_or_one_for_each_token(device, emulate, hidden_scale):
    a = bs.quantize_per_token(tokens(2, 21, 416) * torch.logspace(-1, 1, 21)[:, None])
    (w1, b1), (w2, b2) = layer(224, 416, "nvfp4"), layer(700, 224, "nvfp4")
    h = gelu(bs.dequantize(a) @ bs.dequantize(w1).T + b1)
    h = bs.quantize(h, "nvfp4", tensor_scale=hidden_scale or h.abs().amax(-1) / (6 * 448))
    y = run(device, emulate, a, w1, w2, b1, b2, activation=gelu, hidden_scale=hidden_scale)
    assert y.dtype == torch.bfloat16
    assert_near(y, bs.dequantize(h) @ bs.dequantize(w2).T + b2)


@pytest.mark.parametrize(("device", "emulate"), [CPU, SM120, ("cpu", "gfx950"), GPU])
def test_mixed_formats_and_a_function_of_ones_own(device, emulate):
    def capped(x):
        return 2 * torch.tanh(x / 2) + 0.25

    a = bs.quantize(tokens(9, 96), "mxfp8")
    (w1, b1), (w2, b2) = layer(200, 96, "mxfp8"), layer(150, 200, "mxfp4")
    h = bs.quantize(capped(bs.dequantize(a) @ bs.dequantize(w1).T + b1), "mxfp8")
    y = run(device, emulate, a, w1, w2, b1, b2, out_dtype=torch.float32, activation=capped)
    assert_near(y, bs.dequantize(h) @ bs.dequantize(w2).T + b2)


@pytest.mark.parametrize(
    ("device", "emulate", "hidden_scale"),
    [
        (*CPU, None),
        (*CPU, 0.01),
        *(pytest.param("cuda", None, scale, marks=pytest.mark.gpu) for scale in (None, 0.01)),
    ],
)
def test_a_wide_hidden_layer_means_the_same_and_repeats(device, emulate, hidden_scale):
    a = bs.quantize(tokens(9, 128), "nvfp4")
    (w1, b1), (w2, b2) = layer(640, 128, "nvfp4"), layer(128, 640, "nvfp4")
    h = silu(bs.dequantize(a) @ bs.dequantize(w1).T + b1)
    h = bs.quantize(h, "nvfp4", tensor_scale=hidden_scale or h.abs().amax(-1) / (6 * 448))
    options = {"out_dtype": torch.float32, "activation": silu, "hidden_scale": hidden_scale}
    y, again = (run(device, emulate, a, w1, w2, b1, b2, **options) for _ in range(2))
    assert_near(y, bs.dequantize(h) @ bs.dequantize(w2).T + b2)
    assert torch.equal(y, again)


@pytest.mark.parametrize(("device", "emulate"), [CPU, HOPPER])
def test_plain_activations_and_rows_that_tma_cannot_load(device, emulate):
    a, w1, w2 = tokens(5, 144).bfloat16(), layer(48, 144, "nvfp4")[0], layer(300, 48, "nvfp4")[0]
    h = bs.quantize(silu(a.float() @ bs.dequantize(w1).T), "mxfp4")
    y = run(device, emulate, a, w1, w2, activation=silu, hidden_format="mxfp4")
    assert_near(y, bs.dequantize(h) @ bs.dequantize(w2).T)


@pytest.mark.parametrize("hidden_scale", [None, 0.01])
def test_prepared_weights_stay_prepared_however_narrow(monkeypatch, hidden_scale):
    a, w1, w2 = tokens(5, 128).bfloat16(), layer(64, 128, "nvfp4")[0], layer(96, 64, "nvfp4")[0]
    h = silu(a.float() @ bs.dequantize(w1).T)
    h = bs.quantize(h, "nvfp4", tensor_scale=hidden_scale or h.abs().amax(-1) / (6 * 448))
    prepared = [RepackedTensor(w, torch.bfloat16) for w in (w1, w2)]
    monkeypatch.setattr(RepackedTensor, "codes", property(lambda _: pytest.fail("the repack was undone")))
    y = bs.chained_linear(a, *prepared, activation=silu, hidden_scale=hidden_scale, emulate="sm_90a")
    assert_near(y, bs.dequantize(h) @ bs.dequantize(w2).T)


@pytest.mark.parametrize("n", [32, 320])
def test_it_compiles_into_one_graph(n):
    def mlp(a, w1, w2):
        return bs.chained_linear(a, w1, w2, activation=torch.relu, hidden_scale=0.01)

    arguments = tokens(3, 64).bfloat16(), layer(n, 64, "nvfp4")[0], layer(8, n, "nvfp4")[0]
    assert torch.equal(torch.compile(mlp, backend="aot_eager", fullgraph=True)(*arguments), mlp(*arguments))


def test_the_op_that_exported_programs_hold_gives_the_same_bits():
    (w1, b1), (w2, b2), a = layer(32, 64, "nvfp4"), layer(8, 32, "nvfp4"), tokens(3, 64).bfloat16()
    out = CHAINED_LINEAR(a, w1, w2, b1, b2, torch.float32, "tanh 0,same 1", bs.NVFP4, None, None)
    assert torch.equal(out, bs.chained_linear(a, w1, w2, b1, b2, torch.float32, activation=torch.tanh))


def test_no_gradients_flow():
    (w1, b1), (w2, b2) = layer(32, 64, "nvfp4"), layer(8, 32, "nvfp4")
    a, b1, b2 = (each.requires_grad_() for each in (tokens(3, 64).bfloat16(), b1, b2))
    assert not bs.chained_linear(a, w1, w2, b1, b2).requires_grad


@pytest.mark.parametrize("emulate", [None, "sm_120a"])
def test_no_tokens(emulate):
    a = bs.quantize(torch.ones(0, 64), "nvfp4")
    assert run("cpu", emulate, a, layer(32, 64, "nvfp4")[0], layer(8, 32, "nvfp4")[0]).shape == (0, 8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"w2": layer(8, 64, "mxfp4")[0]}, ValueError, r"w2 must be \[N, 32\]"),
        ({"w2": layer(8, 32, "fp8")[0]}, ValueError, "not fp8; call linear twice"),
        ({"activation": "tanh"}, TypeError, "expected a function such as torch.relu"),
        ({"hidden_scale": 1.0}, ValueError, "mxfp4 has no tensor scale"),
        ({"a": torch.ones(2, 64)}, TypeError, "quantized or torch.bfloat16, not torch.float32"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    given = {
        "a": torch.ones(2, 64).bfloat16(),
        "w1": layer(32, 64, "mxfp4")[0],
        "w2": layer(8, 32, "mxfp4")[0],
    }
    with pytest.raises(error, match=message):
        bs.chained_linear(**given | changes)
