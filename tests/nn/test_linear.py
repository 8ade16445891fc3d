"""`Linear` and `quantize_model`, against float64 products of the dequantized weights."""

import copy

import pytest
import torch
from safetensors.torch import load, save

import tl_blockscaled as bs
from tests.formats.cases import assert_same_bytes, normal
from tl_blockscaled.formats import FORMATS


def mlp(seed=0, k=80):
    torch.manual_seed(seed)
    return torch.nn.Sequential(
        torch.nn.Linear(k, 96), torch.nn.ReLU(inplace=True), torch.nn.Linear(96, 33, bias=False)
    )


def exact(q):
    return bs.dequantize(q, torch.float64)


@pytest.mark.parametrize("activations", [None, "nvfp4", "fp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_layer_multiplies_and_passes_gradients_straight_through(activations, dtype):
    layer = bs.Linear.from_float(mlp()[0].to(dtype), "nvfp4", activations)
    x, grad = normal(2, 5, 80).to(dtype).requires_grad_(), normal(2, 5, 96).to(dtype)
    y = layer(x)
    y.mul_(1).backward(grad)
    seen = x.double() if activations is None else exact(bs.quantize(x, activations))
    torch.testing.assert_close(y, (seen @ exact(layer.weight).T + layer.bias.double()).to(dtype))
    wanted = grad.double() @ exact(layer.weight)
    assert (x.grad - wanted).norm() < 4 * torch.finfo(dtype).eps * wanted.norm()
    torch.testing.assert_close(layer.bias.grad, grad.double().sum((0, 1)).to(dtype))


def test_autocast_sets_the_output_type():
    with torch.autocast("cpu", torch.bfloat16):
        assert bs.quantize_model(mlp())(normal(3, 80)).dtype == torch.bfloat16


@pytest.mark.parametrize("format", FORMATS)
def test_a_state_dict_restores_the_model_through_safetensors(format):
    saved, other = bs.quantize_model(mlp(0), format), bs.quantize_model(mlp(1), format)
    other.load_state_dict(load(save(saved.state_dict())))
    x = normal(3, 80)
    assert torch.equal(other(x), saved(x))
    assert torch.equal(copy.deepcopy(saved)(x), saved(x))


def test_the_state_dict_format_never_changes():
    state = {
        "weight_nvfp4": torch.tensor([[0x21] * 8 + [0xF7] * 8], dtype=torch.uint8),
        "weight_scales": torch.tensor([[0x38, 0x40]], dtype=torch.uint8),
        "weight_tensor_scale": torch.tensor(0.5),
        "input_scale": torch.tensor(0.25),
        "bias": torch.tensor([1.0]),
    }
    layer = bs.Linear.from_float(torch.nn.Linear(32, 1), activations="nvfp4")
    layer.load_state_dict(state)
    assert bs.dequantize(layer.weight).tolist() == [[0.25, 0.5] * 8 + [6.0, -6.0] * 8]
    assert layer(torch.full((32,), 6.0)).item() == 37
    torch.testing.assert_close(dict(layer.state_dict()), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: mlp().state_dict(), "0.weight: the state holds unquantized"),
        (
            lambda: bs.quantize_model(mlp(), "mxfp6_e3m2").state_dict(),
            "holds mxfp6_e3m2 and the layer mxfp6_e2m3",
        ),
        (
            lambda: bs.quantize_model(mlp(k=128), "mxfp6_e2m3").state_dict(),
            "0.weight: codes .* must have shape",
        ),
        (lambda: {"0.weight_scales": torch.zeros(96, 3)}, "lacks weight_mxfp6_e2m3"),
        (dict, "Missing key.*0.weight_mxfp6_e2m3"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_by_name(state, message):
    model = bs.quantize_model(mlp(1), "mxfp6_e2m3")
    before = model[0].weight
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state())
    assert model[0].weight is before


@pytest.mark.parametrize("format", ["nvfp4", "int4", "uint4", "fp8", "fp8_block"])
def test_a_change_of_dtype_leaves_the_weights_alone(format):
    model = bs.quantize_model(mlp(), format).half()
    assert_same_bytes(model[0].weight, bs.quantize(mlp()[0].weight, format))
    assert model[0].bias.dtype == torch.float16


@pytest.mark.parametrize(
    ("filter", "chosen"),
    [
        (None, {"body.0", "body.2"}),
        ("*", {"body.0", "body.2", "tied", "lm_head"}),
        (["*.2", "lm_*"], {"body.2", "lm_head"}),
        (lambda name, layer: layer.out_features == 96, {"body.0"}),
    ],
)
def test_the_filter_chooses_layers(filter, chosen):
    model = torch.nn.ModuleDict(
        {
            "embed": torch.nn.Embedding(7, 32),
            "body": mlp(),
            "attention": torch.nn.MultiheadAttention(32, 2),
            "tied": torch.nn.Linear(32, 7),
            "lm_head": torch.nn.Linear(32, 7),
        }
    )
    model.tied.weight, model["again"] = model.embed.weight, model.body[0]
    assert bs.quantize_model(model, filter=filter) is model
    assert {name for name, layer in model.named_modules() if isinstance(layer, bs.Linear)} == chosen
    assert model.again is model.body[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"filter": "*.mlp"}, "chooses none"),
        ({"filter": [0]}, "filter is a function"),
        ({"filter": torch.nn.Linear}, "filter is a function"),
        ({"progress": True}, "progress is a function"),
        ({"weights": "fp5"}, "unknown format"),
        ({"activations": "fp5"}, "unknown kind"),
        ({"rule": "floor"}, "no scale rule"),
    ],
)
def test_bad_arguments_leave_the_model_alone(arguments, message):
    model = mlp()
    with pytest.raises((TypeError, ValueError), match=message):
        bs.quantize_model(model, **arguments)
    assert not any(isinstance(layer, bs.Linear) for layer in model)


def test_a_layer_says_what_takes_quantized_inputs():
    q = bs.quantize(torch.ones(2, 16), "nvfp4")
    with pytest.raises(TypeError, match="not QuantizedTensor; `linear` takes"):
        bs.Linear(q)(q)


def test_a_model_on_the_meta_device_takes_a_state():
    saved = bs.quantize_model(mlp())
    for assign in (True, False):
        model = bs.quantize_model(mlp().to("meta"))
        (model if assign else model.to_empty(device="cpu")).load_state_dict(saved.state_dict(), assign=assign)
        assert torch.equal(model(normal(3, 80)), saved(normal(3, 80)))


def test_a_layer_with_a_fast_path_calls_ours():
    block = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    quantized = bs.quantize_model(copy.deepcopy(block))
    for name in ("linear1", "linear2"):
        block.get_submodule(name).weight.data = bs.dequantize(quantized.get_submodule(name).weight)
    with torch.no_grad():
        torch.testing.assert_close(quantized(normal(2, 5, 32)), block(normal(2, 5, 32)))


@pytest.mark.gpu
def test_on_a_gpu_weights_are_held_once_and_saved_row_major():
    host = bs.Linear(bs.quantize(normal(48, 256), "nvfp4"))
    layer, x = copy.deepcopy(host).cuda(), normal(6, 256).bfloat16()
    given, copied = x.cuda().requires_grad_(), x.clone().requires_grad_()
    ours, wanted = layer(given), host(copied)
    torch.testing.assert_close(ours.cpu(), wanted)
    ours.sum().backward(), wanted.sum().backward()
    torch.testing.assert_close(given.grad.cpu(), copied.grad, rtol=0.02, atol=0.1)
    assert layer.weight.nbytes <= host.weight.nbytes
    torch.testing.assert_close(layer.state_dict(), host.state_dict(), rtol=0, atol=0, check_device=False)
    layer.load_state_dict(host.state_dict())
    assert torch.equal(layer(given), ours)
    assert_same_bytes(layer.cpu().weight, host.weight)
