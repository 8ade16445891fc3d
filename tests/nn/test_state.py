"""`load_state_dict` is as strict as nn.Linear's, and writes in place."""

import copy
import pickle

import pytest
import torch
from torch.utils import _pytree

import tl_blockscaled as bs
from tests.formats.cases import normal
from tl_blockscaled.formats import FORMATS
from tl_blockscaled.ops.repacked import RepackedTensor


def layer_of(seed, format="nvfp4", activations=None, k=256):
    scales = {}
    if activations == "nvfp4":
        scales = {"input_scale": 0.002 * (1 + seed), "pre_quant_scale": normal(k, seed=seed + 20).abs()}
    weight = bs.quantize((1 + seed) * normal(64, k, seed=seed), format)
    return bs.Linear(weight, normal(64, seed=seed + 10), activations, **scales)


def addresses(layer):
    held = (*_pytree.tree_leaves(layer.weight), layer.bias, layer.input_scale, layer.pre_quant_scale)
    return [each.data_ptr() for each in held if each is not None]


@pytest.mark.parametrize("key", ["weight_tensor_scale", "input_scale", "pre_quant_scale"])
def test_a_state_that_lacks_a_scale_is_an_error(key):
    del (state := layer_of(0, activations="nvfp4").state_dict())[key]
    with pytest.raises(RuntimeError, match=f"Missing key.*{key}"):
        layer_of(1, activations="nvfp4").load_state_dict(state)


@pytest.mark.parametrize("is_old_pickle", [False, True])
def test_a_number_that_is_assigned_as_the_input_scale_is_moved_saved_and_loaded(is_old_pickle):
    layer, other, x = layer_of(0, activations="nvfp4"), layer_of(1, activations="nvfp4"), normal(3, 256)
    if is_old_pickle:
        vars(layer)["input_scale"] = 0.25
        layer = pickle.loads(pickle.dumps(layer))
    else:
        layer.input_scale = 0.25
    assert torch.equal(layer.half().float().state_dict()["input_scale"], torch.tensor(0.25))
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(x), other(x))


@pytest.mark.parametrize("name", ["_device", "_weights", "_input", "_inputs", "_output", "_kind", "_product"])
def test_a_hook_may_keep_its_own_things_on_a_layer(name):
    layer, other, x = layer_of(0), layer_of(1), normal(3, 256)
    layer.register_forward_hook(lambda module, _, y: setattr(module, name, y))
    layer(x)
    layer.cpu().load_state_dict(other.state_dict())
    assert torch.equal(layer(x), other(x))


@pytest.mark.parametrize(("saved", "ours", "kind"), [(64, 60, None), (64, 60, dict), (60, 64, None)])
def test_a_state_of_another_k_is_an_error(saved, ours, kind):
    state = layer_of(0, k=saved).state_dict()
    with pytest.raises(RuntimeError, match="input features"):
        layer_of(1, k=ours).load_state_dict(kind(state) if kind else state)


@pytest.mark.parametrize(
    ("format", "activations", "is_repacked"),
    [
        *((name, None, False) for name in FORMATS),
        *((name, None, True) for name in ("nvfp4", "mxfp4", "int4", "fp8")),
        ("nvfp4", "nvfp4", False),
        ("nvfp4", "nvfp4", True),
        ("mxfp4", "fp8", True),
    ],
)
def test_new_weights_go_to_the_old_addresses(format, activations, is_repacked):
    layer, other, x = layer_of(0, format, activations), layer_of(1, format, activations), normal(4, 256)
    if is_repacked:
        layer.weight = RepackedTensor(layer.weight, layer.activations or torch.bfloat16)
    before = addresses(layer)
    layer.load_state_dict(other.state_dict())
    assert addresses(layer) == before
    assert torch.equal(layer(x), other(x))


def test_loading_changes_nothing_but_the_layer():
    weight = bs.quantize(normal(64, 256), "nvfp4")
    wanted, scale = bs.dequantize(weight), torch.tensor(0.5)
    layer, sibling = (bs.Linear(weight, None, "nvfp4", scale) for _ in range(2))
    earlier = layer.state_dict()
    layer.load_state_dict(bs.Linear(layer_of(1).weight, None, "nvfp4", 2.0).state_dict())
    assert scale == sibling.input_scale == 0.5
    assert torch.equal(bs.dequantize(weight), wanted)
    assert torch.equal(bs.dequantize(sibling.weight), wanted)
    layer.load_state_dict(earlier)
    assert torch.equal(bs.dequantize(layer.weight), wanted)


def test_a_layer_from_inference_mode_takes_a_state():
    with torch.inference_mode():
        layer = bs.Linear(bs.quantize(normal(64, 256), "nvfp4"))
    layer.load_state_dict((other := layer_of(1)).state_dict(), strict=False)
    assert torch.equal(bs.dequantize(layer.weight), bs.dequantize(other.weight))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_pass_through_a_layer_from_inference_mode(is_compiled):
    usual, x = layer_of(0, activations="nvfp4"), normal(4, 256).requires_grad_()
    with torch.inference_mode():
        layer = layer_of(0, activations="nvfp4")
    run = torch.compile(layer, backend="aot_eager") if is_compiled else layer
    assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (run, usual)))


def spread_layer(binades):
    """Strips fold an mxfp4 row's scales into its codes only while those are close together."""
    values = normal(64, 256, seed=binades)
    values[:, :32] *= 2.0**-binades
    layer = bs.Linear(bs.quantize(values, "mxfp4"), None, "fp8")
    layer.weight = RepackedTensor(layer.weight, bs.FP8)
    return layer


@pytest.mark.parametrize("binades", [18, 100])
def test_prepared_weights_keep_a_layout_that_can_hold_the_new_ones(binades):
    layer, other = spread_layer(binades), spread_layer(0)
    assert layer.weight.decoding != other.weight.decoding
    before = addresses(layer)
    layer.load_state_dict(other.state_dict())
    assert addresses(layer) == before
    assert torch.equal(bs.dequantize(layer.weight), bs.dequantize(other.weight))


def test_prepared_weights_that_need_another_layout_say_so():
    layer, other = spread_layer(0), spread_layer(100)
    with pytest.warns(UserWarning, match="must be captured again"):
        layer.load_state_dict(other.state_dict())
    assert torch.equal(bs.dequantize(layer.weight), bs.dequantize(other.weight))


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*could not be loaded in place")
@pytest.mark.parametrize(
    ("format", "activations"),
    [
        *((name, None) for name in ("nvfp4", "mxfp4", "mxfp8", "int4")),
        *((name, "fp8") for name in ("mxfp4", "int4", "fp8")),
        ("nvfp4", "nvfp4"),
    ],
)
def test_a_captured_cuda_graph_gives_the_new_weights_results(format, activations):
    first, second = (layer_of(seed, format, activations).bfloat16() for seed in range(2))
    layer, x = copy.deepcopy(first).cuda(), normal(8, 256).bfloat16().cuda()
    wanted = [copy.deepcopy(each).cuda()(x) for each in (second, first)]
    assert not torch.equal(*wanted)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        # This prepares the weights.
        layer(x)
        with torch.cuda.graph(graph):
            y = layer(x)
    for source, result in zip((second, first), wanted, strict=True):
        layer.load_state_dict(source.state_dict())
        graph.replay()
        assert torch.equal(y, result)
