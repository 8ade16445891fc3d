"""`load_model`, against the logits of a model that holds each tool's own dequantized weights."""

import codecs

import peft
import pytest
import torch
import transformers

import tl_blockscaled as bs
from tests.checkpoints.helpers import (
    FIXTURES,
    LAYER,
    TOKENS,
    copy_of,
    editing,
    expected,
    relative_error,
    tiny_llama,
)
from tl_blockscaled.cli import main
from tl_blockscaled.nn import Experts

ACTIVATIONS = {"modelopt_nvfp4": "nvfp4", "modelopt_mxfp4": "fp8", "ct_nvfp4": "nvfp4", "ct_mxfp8": "mxfp8"}
ROUNDED_BY_THE_TOOL = {"ct_nvfp4": 1e-2, "ct_fp8": 1e-2, "ct_int4": 1e-2, "autoround": 1e-3}
ROUNDED_BY_THE_TOOL["ct_uint4"] = 1e-2
OTHERS = (
    "ct_mxfp6",
    "ct_rotated",
    "modelopt_awq",
    "fp8_blocks",
    "fp8_tensor",
    "mlx",
    "awq",
    "gptq_asymmetric",
    "gptq_activation_order",
)
STACKED = ("gpt_oss", "modelopt_experts")


@pytest.mark.parametrize("fixture", [*{**ACTIVATIONS, **ROUNDED_BY_THE_TOOL}, *OTHERS, *STACKED])
def test_logits(fixture):
    model = bs.load_model(FIXTURES / fixture, dtype=torch.float32, activations=None)
    assert sum(isinstance(layer, bs.Linear) for layer in model.modules()) == (
        0 if fixture == "gpt_oss" else 7
    )
    assert sum(isinstance(layer, Experts) for layer in model.modules()) == (fixture in STACKED)
    error = relative_error(model(TOKENS).logits, expected(fixture)["logits"])
    assert error < ROUNDED_BY_THE_TOOL.get(fixture, 1e-5)


@pytest.mark.parametrize("fixture", [*ACTIVATIONS, "modelopt_nvfp4_a16"])
def test_layers_quantize_activations_as_the_config_says(fixture):
    model = bs.load_model(FIXTURES / fixture)
    layer = model.get_submodule(LAYER)
    assert (layer.activations and layer.activations.name) == ACTIVATIONS.get(fixture)
    assert (layer.input_scale is not None) == (ACTIVATIONS.get(fixture) == "nvfp4")
    assert model(TOKENS).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("flavor", ["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("filter", [None, "*"])
def test_a_saved_model_comes_back_the_same(flavor, filter, tmp_path):
    model = tiny_llama(tie_word_embeddings=True, attention_bias=True)
    model.generation_config.max_new_tokens = 3
    torch.nn.init.normal_(model.get_submodule(LAYER).bias)
    bs.quantize_model(model, activations="nvfp4", filter=filter, share_scales=True, calibration=[TOKENS])
    bs.save(model, tmp_path, flavor)
    loaded = bs.load_model(tmp_path)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (filter is None)
    assert loaded.generation_config.max_new_tokens == 3


def test_experts_that_are_quantized_only_in_part_are_dequantized(tmp_path):
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(
        **sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=3
    )
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "plain")
    assert (
        main(["quantize", str(tmp_path / "plain"), str(tmp_path / "quantized"), "--exclude", "*.0.w2"]) == 0
    )
    with pytest.warns(UserWarning, match="8 quantized tensors"):
        model = bs.load_model(tmp_path / "quantized")
    assert isinstance(model.get_submodule(LAYER), bs.Linear)
    tensors = bs.load(tmp_path / "quantized")
    state = {k: bs.dequantize(v) if isinstance(v, bs.QuantizedTensor) else v for k, v in tensors.items()}
    dense = transformers.MixtralForCausalLM.from_pretrained(None, config=config, state_dict=state)
    assert relative_error(model(TOKENS).logits, dense(TOKENS).logits) < 1e-5


def test_an_untidy_config(tmp_path):
    file = (folder := copy_of("ct_mxfp4", tmp_path)) / "config.json"
    text = file.read_text().replace('"llama"', '"Llama"').replace("hidden_size", "Hidden_Size")
    file.write_bytes(codecs.BOM_UTF8 + text.replace("quantization_config", "Quantization_Config").encode())
    assert torch.equal(
        bs.load_model(folder)(TOKENS).logits, bs.load_model(FIXTURES / "ct_mxfp4")(TOKENS).logits
    )


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("intermediate_size", 128, r"model.safetensors', tensor '.*down_proj.weight'.*says \[64, 128\]"),
        ("num_hidden_layers", 2, r"config.json', tensor 'model.layers.1.*the checkpoint does not"),
        ("num_hidden_layers", 0, r"model.safetensors', tensor 'model.layers.0.*no such layer"),
        ("model_type", "unheard", r"config.json.*no model_type 'unheard'"),
        ("hidden_size", "wide", r"config.json.*refuses"),
    ],
)
def test_a_config_for_another_model(key, value, message, tmp_path):
    with editing((folder := copy_of("ct_mxfp4", tmp_path)) / "config.json") as config:
        config[key] = value
    with pytest.raises(bs.CheckpointError, match=message):
        bs.load_model(folder)


def test_activations_of_no_format_here_must_be_overridden(tmp_path):
    with editing((folder := copy_of("ct_int4", tmp_path)) / "config.json") as config:
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8}
    with pytest.raises(bs.CheckpointError, match="activations are 8-bit 'int'"):
        bs.load_model(folder)
    assert bs.load_model(folder, activations="fp8").get_submodule(LAYER).activations == bs.FP8


def test_a_file_alone_is_no_model():
    with pytest.raises(bs.CheckpointError, match=r"no config\.json"):
        bs.load_model(FIXTURES / "gguf")


@pytest.mark.parametrize("part", ["all", "a block", "data parallel"])
def test_a_wrapped_model_is_saved_under_its_own_names(part, tmp_path):
    given = model = bs.quantize_model(tiny_llama(), "fp8", "fp8")
    wanted = model(TOKENS).logits
    if part == "a block":
        model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    else:
        given = torch.compile(model, backend="eager") if part == "all" else torch.nn.DataParallel(model)
    bs.save(given, tmp_path)
    assert torch.equal(bs.load_model(tmp_path)(TOKENS).logits, wanted)


@pytest.mark.filterwarnings("ignore:quantize_model left")
def test_a_model_with_adapters_is_told_how_to_be_saved(tmp_path):
    wanted = bs.quantize_model(tiny_llama(), "fp8")(TOKENS).logits
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(r=16, target_modules=["q_proj"]))
    with pytest.warns(UserWarning, match=r"cannot place PEFT's names.*unload\(\)"):
        bs.save(bs.quantize_model(model, "fp8"), tmp_path)
    bs.save(model.unload(), tmp_path)
    assert torch.equal(bs.load_model(tmp_path)(TOKENS).logits, wanted)
