"""What was attached to a layer still acts once it is quantized, or the user is told."""

import copy

import accelerate
import pytest
import torch
from torch.nn import utils
from torch.nn.utils import prune

import tl_blockscaled as bs
from tests.checkpoints.helpers import TOKENS, relative_error, tiny_llama


def pair(wrap=lambda layer: layer):
    return torch.nn.Sequential(torch.nn.Linear(64, 64), wrap(torch.nn.Linear(64, 32)))


@pytest.mark.parametrize(
    "attach",
    [
        lambda layer: layer.register_forward_hook(lambda _, inputs, output: -3 * output),
        lambda layer: layer.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
        lambda layer: layer.register_forward_hook(lambda _, a, kw, output: -output, with_kwargs=True),
    ],
    ids=["forward", "before", "with kwargs"],
)
def test_a_hook_still_acts_and_its_handle_still_removes_it(attach):
    model, x = pair(), torch.randn(8, 64)
    plain, handle = model(x), attach(model[1])
    hooked = model(x)
    assert isinstance(bs.quantize_model(model, "mxfp8")[1], bs.Linear)
    assert relative_error(model(x), hooked) < 0.1
    handle.remove()
    assert relative_error(model(x), plain) < 0.1


def test_a_backward_hook_still_acts():
    model, x = pair(), torch.randn(8, 64, requires_grad=True)
    model[1].register_full_backward_hook(lambda _, inputs, outputs: (0 * inputs[0],))
    bs.quantize_model(model)(x).sum().backward()
    assert not x.grad.any()


def test_a_forward_that_was_set_on_the_layer_is_kept():
    model, x = pair(), torch.randn(8, 64)
    model[1].forward = lambda x, inner=model[1].forward: -inner(x)
    wanted = model(x)
    with pytest.warns(UserWarning, match="a forward of their own"):
        assert relative_error(bs.quantize_model(model, "mxfp8")(x), wanted) < 0.1


@pytest.mark.parametrize(
    "wrap",
    [
        utils.spectral_norm,
        utils.weight_norm,
        utils.parametrizations.spectral_norm,
        utils.parametrizations.weight_norm,
        lambda layer: prune.random_unstructured(layer, "weight", 0.5),
    ],
    ids=["spectral_norm", "weight_norm", "new spectral_norm", "new weight_norm", "prune"],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_computed_weight_is_quantized_as_it_would_be_computed_now(wrap):
    """Loading a state leaves the `weight` attribute stale until the next call."""
    x, trained, model = torch.randn(8, 64), pair(wrap), pair(wrap).eval()
    with torch.no_grad():
        for parameter in trained[1].parameters():
            parameter.mul_(10)
    trained(x)
    model.load_state_dict(trained.state_dict())
    assert isinstance(bs.quantize_model(model, "mxfp8")[1], bs.Linear)
    assert relative_error(model(x), trained.eval()(x)) < 0.1
    assert set(model[1].state_dict()) == {"weight_mxfp8", "weight_scales", "bias"}


@pytest.mark.parametrize("to_disk", [False, True])
def test_an_offloaded_model_is_refused_and_still_works(to_disk, tmp_path):
    wanted = (model := tiny_llama())(TOKENS).logits
    if to_disk:
        accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    else:
        accelerate.cpu_offload(model, execution_device="cpu")
    with pytest.raises(ValueError, match="accelerate has offloaded"):
        bs.quantize_model(model)
    assert torch.equal(model(TOKENS).logits, wanted)


def test_a_model_that_accelerate_has_only_placed_is_quantized():
    wanted = bs.quantize_model(copy.deepcopy(model := tiny_llama()))(TOKENS).logits
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    assert torch.equal(bs.quantize_model(model)(TOKENS).logits, wanted)


def test_save_pretrained_sends_the_user_to_save(tmp_path):
    model = bs.quantize_model(tiny_llama(), "int4", group_size=32)
    with pytest.warns(UserWarning, match=r"use tl_blockscaled\.save"):
        model.save_pretrained(tmp_path)
    with pytest.raises(bs.CheckpointError, match="as save_pretrained writes it"):
        bs.load_model(tmp_path)


def test_assigning_to_a_weights_data_is_refused():
    with pytest.raises(AttributeError, match="before quantizing"):
        bs.quantize_model(pair())[1].weight.data = torch.zeros(32, 64)
