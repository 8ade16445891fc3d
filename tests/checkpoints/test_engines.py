"""What engines assume of a checkpoint: `save` gives them that, or warns and names the engine."""

import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tl_blockscaled as bs
from maint.tiny_models import logits_of, tiny_model
from tests.checkpoints.helpers import LAYER, copy_of, editing, read_json, relative_error
from tl_blockscaled.cli import main

CT, MODELOPT = "compressed-tensors", "modelopt"
DOWN, EXPERT = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.experts.0.down_proj"
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


@pytest.mark.parametrize(
    ("flavor", "layer", "weights", "activations", "engines"),
    [
        (CT, DOWN, "nvfp4", None, ""),
        (CT, DOWN, "nvfp4", "nvfp4", ""),
        (CT, DOWN, "int4", None, ""),
        (CT, DOWN, "fp8", "fp8", ""),
        (CT, DOWN, "fp8", None, ""),
        (CT, DOWN, "mxfp4", "mxfp8", ""),
        (CT, DOWN, "mxfp6_e2m3", None, ""),
        (CT, DOWN, "nvfp4", "fp8", "vLLM"),
        (CT, DOWN, "nvfp4", "mxfp8", "vLLM"),
        (CT, DOWN, "int4", "mxfp8", "vLLM"),
        (CT, DOWN, "int4", "fp8", "vLLM"),
        (CT, DOWN, "mxfp6_e2m3", "fp8", "vLLM"),
        (CT, DOWN, "mxfp4", None, "vLLM"),
        (CT, EXPERT, "fp8", None, "vLLM"),
        (CT, EXPERT, "mxfp6_e2m3", None, "vLLM"),
        (CT, EXPERT, "nvfp4", None, "transformers"),
        (CT, "model.layers.0.mlp.router", "nvfp4", None, "vLLM"),
        (MODELOPT, DOWN, "nvfp4", "nvfp4", "transformers"),
        (MODELOPT, DOWN, "mxfp8", "mxfp8", "transformers"),
        (MODELOPT, DOWN, "mxfp4", None, "vLLM transformers"),
        (MODELOPT, "vision_tower.fc1", "nvfp4", None, "vLLM transformers"),
    ],
)
def test_a_warning_names_each_engine_that_goes_wrong(flavor, layer, weights, activations, engines, tmp_path):
    tensors = {f"{layer}.weight": bs.quantize(torch.randn(32, 128), weights)}
    tensors |= {f"{layer}.input_scale": torch.tensor(0.01)} if activations == "nvfp4" else {}
    with warnings.catch_warnings(record=True, action="always") as caught:
        bs.save(tensors, tmp_path, flavor, activations=activations, config={"model_type": "some"})
    assert [str(each.message).split()[0] for each in caught] == engines.split()


@pytest.mark.filterwarnings("ignore:transformers 5")
def test_modelopts_fp8_scales_have_one_axis(tmp_path):
    bs.save(
        {f"{DOWN}.weight": bs.quantize(torch.randn(48, 64), "fp8")}, tmp_path, MODELOPT, activations="fp8"
    )
    assert load_file(tmp_path / "model.safetensors")[f"{DOWN}.weight_scale"].shape == (48,)


def test_wide_experts_are_ignored_under_the_names_that_vllm_asks_about(tmp_path):
    from compressed_tensors.utils import match_name

    bs.save(bs.quantize_model(tiny_model("mixtral"), filter="*.self_attn.*", share_scales=True), tmp_path)
    ignored = read_json(tmp_path / "config.json")["quantization_config"]["ignore"]
    assert any(match_name("model.layers.1.block_sparse_moe.experts.0.w1", each) for each in ignored)
    assert not any(match_name(LAYER, each) for each in ignored)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llava", ["--exclude", "*vision_tower*", "--exclude", "*projector*"]),
        ("whisper", ["--weights", "int4"]),
    ],
    ids=["layers that it renames", "a tied head that is not called lm_head"],
)
def test_transformers_finds_what_is_not_quantized(family, options, tmp_path):
    (model := tiny_model(family).bfloat16()).save_pretrained(tmp_path / "source")
    assert main(["quantize", str(tmp_path / "source"), str(tmp_path / "out"), *options]) == 0
    theirs = type(model).from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    assert relative_error(logits_of(theirs), logits_of(bs.load_model(tmp_path / "out"))) < 0.05


@pytest.fixture
def with_kv_cache(tmp_path):
    def make(scheme):
        with editing((folder := copy_of("ct_nvfp4", tmp_path)) / "config.json") as config:
            config["quantization_config"]["kv_cache_scheme"] = scheme
        with editing(folder / "model-00002-of-00002.safetensors") as stored:
            stored |= {f"model.layers.0.self_attn.{x}_scale": torch.tensor([0.02]) for x in "kv"}
        return str(folder)

    return make


def test_convert_keeps_an_fp8_kv_cache_there_and_back(with_kv_cache, tmp_path):
    there, back = tmp_path / "there", tmp_path / "back"
    assert main(["convert", with_kv_cache(FP8_CACHE), str(there), "--flavor", MODELOPT]) == 0
    assert read_json(there / "hf_quant_config.json")["quantization"]["kv_cache_quant_algo"] == "FP8"
    assert bs.load(there)["model.layers.0.self_attn.k_proj.k_scale"] == 0.02
    assert main(["convert", str(there), str(back)]) == 0
    assert read_json(back / "config.json")["quantization_config"]["kv_cache_scheme"] == FP8_CACHE
    assert bs.load(back)["model.layers.0.self_attn.v_scale"] == 0.02
    assert isinstance(bs.load_model(there), transformers.LlamaForCausalLM)


def test_a_kv_cache_that_the_flavor_has_no_words_for_is_reported(with_kv_cache, tmp_path, capsys):
    source = with_kv_cache(FP8_CACHE | {"strategy": "attn_head"})
    assert main(["convert", source, str(tmp_path / "out"), "--flavor", MODELOPT]) == 0
    assert "cannot say how the source quantizes its KV cache" in capsys.readouterr().err
