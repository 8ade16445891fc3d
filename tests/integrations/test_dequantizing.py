"""`dequantize_model`."""

import copy

import pytest
import torch
from torch import nn

import tl_blockscaled as bs
from maint.tiny_models import logits_of, tiny_model
from tl_blockscaled.formats import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore:quantize_model left")


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "mixtral", "gpt_oss", "llama4_text"])
def test_a_fused_model_becomes_a_plain_one_that_transformers_saves_and_loads(family, tmp_path):
    original = tiny_model(family)
    model = bs.fuse_model(bs.quantize_model(copy.deepcopy(original)))
    wanted = logits_of(model)
    assert bs.dequantize_model(model) is model
    shapes = [{name: p.shape for name, p in each.named_parameters()} for each in (model, original)]
    assert shapes[0] == shapes[1]
    assert all(each.requires_grad for each in model.parameters())
    assert [type(each) for each in model.modules()] == [type(each) for each in original.modules()]
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    model.save_pretrained(tmp_path)
    for each in (model, type(original).from_pretrained(tmp_path)):
        torch.testing.assert_close(logits_of(each), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("format", FORMATS)
def test_scales_and_orders_of_the_input_are_folded_in(format):
    w, order, smoothing = bs.quantize(torch.randn(9, 70), format), torch.randperm(70), torch.rand(70) + 0.5
    layer = bs.Linear(w, torch.randn(9), "fp8", pre_quant_scale=smoothing, input_order=order)
    model, x = bs.dequantize_model(nn.Sequential(layer)), torch.randn(5, 70)
    torch.testing.assert_close(model(x), (x[:, order] * smoothing) @ bs.dequantize(w).T + layer.bias)
    assert vars(model[0]).keys() == vars(nn.Linear(1, 1)).keys()


def test_the_weights_take_the_models_type_or_the_one_given():
    for given, wanted in ((None, torch.float16), (torch.float64, torch.float64)):
        model = bs.quantize_model(nn.Sequential(nn.Linear(32, 8)).half())
        assert {each.dtype for each in bs.dequantize_model(model, given).parameters()} == {wanted}


def test_a_shared_layer_stays_shared_with_its_hooks_and_its_mode():
    layer, calls = nn.Linear(32, 32), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    model = bs.quantize_model(nn.Sequential(layer, layer).eval().requires_grad_(False))
    bs.dequantize_model(model)(torch.randn(32))
    assert model[0] is model[1]
    assert (len(calls), model[0].training, model[0].weight.requires_grad) == (2, False, False)


@pytest.mark.parametrize("family", ["llama", "bert", "t5", "bart", "switch_transformers"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_head_that_was_quantized_is_not_tied_again_and_other_ties_hold(family, tmp_path):
    model = bs.quantize_model(tiny_model(family, tie_word_embeddings=True), filter="*")
    wanted = logits_of(model)
    model.tie_weights()
    bs.save(model, tmp_path / "quantized")
    bs.save(bs.load(tmp_path / "quantized"), tmp_path / "again")
    bs.dequantize_model(model).tie_weights()
    torch.testing.assert_close(logits_of(model), wanted)
    model.save_pretrained(tmp_path / "wide")
    loaded = [bs.load_model(tmp_path / name) for name in ("quantized", "again")]
    for each in *loaded, type(model).from_pretrained(tmp_path / "wide"):
        torch.testing.assert_close(logits_of(each), wanted, atol=1e-4, rtol=1e-4)


def test_what_cannot_be_replaced_is_refused_before_anything_changes():
    class Doubling(bs.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    w = bs.quantize(torch.randn(8, 32), "nvfp4")
    model = nn.Sequential(bs.Linear(w), Doubling(w))
    with pytest.raises(TypeError, match="'1' is a Doubling"):
        bs.dequantize_model(model)
    assert isinstance(model[0], bs.Linear)
    with pytest.raises(TypeError, match="lone layer"):
        bs.dequantize_model(model[0])
    with pytest.raises(TypeError, match=r"not torch\.int8"):
        bs.dequantize_model(model, torch.int8)
