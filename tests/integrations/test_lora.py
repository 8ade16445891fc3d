"""PEFT on a quantized model, against PEFT on a float model that holds the same values."""

import copy
import pickle

import peft
import pytest
import torch
from torch import nn

import tl_blockscaled as bs
from maint.tiny_models import logits_of, tiny_model
from tests.checkpoints.helpers import relative_error
from tl_blockscaled.formats import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore:merging rounds", "ignore:quantize_model left")
IDS = torch.arange(3, 19)[None]


def quantized_and_float(family="qwen2", **options):
    plain = tiny_model(family, num_hidden_layers=1)
    quantized = bs.quantize_model(copy.deepcopy(plain), **options)
    for name, layer in quantized.named_modules():
        if isinstance(layer, bs.Linear):
            plain.get_submodule(name).weight.data = bs.dequantize(layer.weight)
    return quantized, plain


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))


def trained(model):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.2)
    torch.manual_seed(2)
    for _ in range(3):
        optimizer.zero_grad()
        model.train()(IDS, labels=IDS).loss.backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"use_dora": True, "lora_dropout": 0.2}])
def test_adapters_train_save_load_and_merge(options, is_fused, tmp_path):
    def base():
        model, _ = quantized_and_float(weights="mxfp8")
        return bs.fuse_model(model) if is_fused else model

    model = trained(adapted(base(), **options))
    wanted = logits_of(trained(adapted(quantized_and_float(weights="mxfp8")[1], **options)))
    assert relative_error(logits_of(base()), wanted) > 0.3
    assert relative_error(logits_of(model), wanted) < 1e-4
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
    assert relative_error(logits_of(pickle.loads(pickle.dumps(loaded))), wanted) < 1e-4
    assert relative_error(logits_of(bs.dequantize_model(model).merge_and_unload()), wanted) < 1e-4
    merged = loaded.merge_and_unload()
    assert merged.model.layers[0].mlp.up_proj.weight.format == bs.MXFP8
    assert relative_error(logits_of(merged), wanted) < 0.08
    bs.save(merged, tmp_path / "merged")
    assert relative_error(logits_of(bs.load_model(tmp_path / "merged")), logits_of(merged)) < 1e-5


@pytest.mark.parametrize("format", FORMATS)
def test_a_merge_rounds_once_and_an_unmerge_is_exact(format):
    w, order, smoothing = bs.quantize(torch.randn(48, 128), format), torch.randperm(128), torch.rand(128) + 1
    layer = bs.Linear(w, torch.randn(48), pre_quant_scale=smoothing, input_order=order)
    options = {
        "r": 4,
        "lora_alpha": 64,
        "target_modules": ["0"],
        "init_lora_weights": False,
        "lora_bias": True,
    }
    model = peft.get_peft_model(nn.Sequential(layer), peft.LoraConfig(**options))
    model.add_adapter("second", peft.LoraConfig(**options))
    model.base_model.set_adapter(["default", "second"])
    before, x = layer.state_dict(), torch.eye(128)
    before, wanted = copy.deepcopy(before), model(x).detach()
    model.merge_adapter(["default"])
    model.merge_adapter(["second"], safe_merge=True)
    matrix = (wanted - layer.bias).T[:, order] / smoothing
    rounding = relative_error(bs.dequantize(bs.quantize(matrix, format)), matrix)
    assert relative_error(bs.dequantize(layer.weight), matrix) < 1.05 * rounding
    model.unmerge_adapter()
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(model(x), wanted)


def test_a_small_update_keeps_shared_scales_and_is_warned_of():
    model = adapted(quantized_and_float(share_scales=True)[0], init_lora_weights=False, lora_alpha=0.01)
    with pytest.warns(UserWarning, match="call dequantize_model first"):
        attention = model.merge_and_unload().model.layers[0].self_attn
    assert attention.q_proj.weight.tensor_scale == attention.v_proj.weight.tensor_scale


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_model_may_be_quantized_after_it_was_adapted(family):
    model = trained(adapted(tiny_model(family), use_dora=True, fan_in_fan_out=family == "gpt2"))
    wanted = logits_of(model)
    assert relative_error(logits_of(bs.quantize_model(model, "mxfp8")), wanted) < 0.1
    assert (
        relative_error(logits_of(bs.dequantize_model(copy.deepcopy(model)).merge_and_unload()), wanted) < 0.1
    )
    assert relative_error(logits_of(model.merge_and_unload()), wanted) < 0.15


def test_the_layers_around_packed_experts_take_adapters():
    model = trained(adapted(bs.quantize_model(tiny_model("qwen2_moe"), "mxfp8")))
    wanted = logits_of(model)
    assert relative_error(logits_of(model.merge_and_unload()), wanted) < 0.15


def test_pissa_moves_part_of_the_weights_into_the_adapter():
    model, _ = quantized_and_float(weights="mxfp8")
    wanted = logits_of(model)
    model = adapted(model, init_lora_weights="pissa", r=16)
    assert relative_error(logits_of(model), wanted) < 0.06
    assert relative_error(logits_of(model.unload()), wanted) > 0.3


def test_a_broken_adapter_changes_nothing():
    model = adapted(quantized_and_float()[0], target_modules=["q_proj"])
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    layer.lora_B.default.weight.data[0, 0] = torch.nan
    before = layer.base_layer.state_dict()
    with pytest.raises(ValueError, match="NaNs"):
        model.merge_and_unload(safe_merge=True)
    torch.testing.assert_close(layer.base_layer.state_dict(), before, rtol=0, atol=0)


def test_an_old_peft_trains_plain_lora_and_is_named_for_the_rest(monkeypatch):
    model = adapted(quantized_and_float()[0])
    monkeypatch.setattr(peft, "__version__", "0.12.0")
    assert logits_of(trained(model)).isfinite().all()
    with pytest.raises(ImportError, match=r"needs peft>=0\.18,<1\.0, and this is 0\.12\.0"):
        model.merge_and_unload()


@pytest.mark.parametrize("is_converted_first", [False, True])
def test_an_adapter_merges_into_a_conv1d_that_trains_in_mxfp8(is_converted_first):
    plain, model = (tiny_model("gpt2", n_layer=1) for _ in range(2))
    options = {"target_modules": ["c_attn", "attn.c_proj"], "init_lora_weights": False}
    if is_converted_first:
        model = adapted(bs.convert_for_training(model, "mxfp8"), **options)
    else:
        model = bs.convert_for_training(adapted(model, **options), "mxfp8")
    wanted = adapted(plain, **options).merge_and_unload().state_dict()
    torch.testing.assert_close(model.merge_and_unload().state_dict(), wanted)


def test_a_float_model_gets_pefts_own_layer():
    model = adapted(tiny_model("llama"))
    assert type(model.base_model.model.model.layers[0].mlp.up_proj) is peft.tuners.lora.Linear
