"""`BlockScaledConfig`, against `quantize_model` and against transformers' own reading of what it saves."""

import json
import pickle
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import tl_blockscaled as bs
from maint.tiny_models import logits_of, tiny_model
from tests.checkpoints.helpers import relative_error
from tl_blockscaled.integrations import arriving
from tl_blockscaled.integrations.pages import release_pages

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DENSE = "llama mistral qwen2 qwen3 gemma2 phi phi3 olmo2 granite starcoder2 opt bert llava"


def assert_same_state(model, wanted):
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny_model("llama", num_hidden_layers=4, tie_word_embeddings=True).save_pretrained(folder)
    return folder


def load(folder, config=None, **options):
    config = config or bs.BlockScaledConfig("nvfp4")
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **options)


@pytest.mark.parametrize(
    ("family", "weights"),
    [*((each, "nvfp4") for each in DENSE.split()), ("mixtral", "mxfp4"), ("qwen3_moe", "fp8")],
)
def test_loading_fusing_saving_and_loading_again_give_the_same_logits(family, weights, tmp_path):
    original = tiny_model(family)
    original.save_pretrained(tmp_path / "wide")
    kind, wanted = type(original), logits_of(bs.quantize_model(original, weights))
    model = kind.from_pretrained(tmp_path / "wide", quantization_config=bs.BlockScaledConfig(weights))
    assert torch.equal(logits_of(model), wanted)
    assert relative_error(logits_of(bs.fuse_model(model)), wanted) < 1e-5
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits_of(bs.load_model(tmp_path / "saved")), wanted)
    theirs = kind.from_pretrained(tmp_path / "saved", dtype=torch.bfloat16)
    assert theirs.quantization_method == "compressed-tensors"
    assert relative_error(logits_of(theirs), wanted) < 0.04


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "nvfp4", "rule": "search", "share_scales": True, "activations": "nvfp4"},
        {"weights": "int4", "group_size": 32, "filter": "*.mlp.*"},
        {"weights": bs.FP8_BLOCK, "block_rows": 128, "activations": bs.FP8_BLOCK},
        {"weights": "mxfp4", "filter": "*"},
        {"weights": "uint4", "filter": lambda name, layer: layer.out_features > 64},
    ],
)
def test_each_option_does_what_it_does_for_quantize_model(options, llama):
    config = bs.BlockScaledConfig(**options)
    wanted = bs.quantize_model(AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float16), **options)
    model = load(llama, config, dtype=torch.float16)
    assert_same_state(model, wanted)
    assert repr(model) == repr(wanted)
    stored = json.loads(model.config.to_json_string())["quantization_config"]
    if not callable(config.filter):
        assert_same_state(load(llama, stored, dtype=torch.float16), wanted)


def test_no_more_than_one_group_of_weights_is_ever_wide(llama, monkeypatch):
    take, counts = arriving.Arrivals.take, []

    def counting(self, model, key, tensor):
        weights = (each for name, each in model.named_parameters() if "_proj" in name and not each.is_meta)
        counts.append(1 + sum(each.untyped_storage().nbytes() > 4 for each in weights))
        return take(self, model, key, tensor)

    monkeypatch.setattr(arriving.Arrivals, "take", counting)
    load(llama)
    assert counts == [1] * 28
    load(llama, bs.BlockScaledConfig(share_scales=True))
    assert max(counts) == 3


def test_the_pages_of_a_mapped_file_lose_no_value_when_they_are_released(tmp_path):
    file = tmp_path / "weights"
    file.write_bytes(bytes([7]) * 2**20)
    mapped = torch.from_file(str(file), shared=False, size=2**20, dtype=torch.uint8)
    mapped[0] = 9
    release_pages([str(file)])
    assert mapped.sum() == 7 * 2**20 + 2


def test_the_footprint_and_the_device_map_count_quantized_sizes(llama):
    wide = AutoModelForCausalLM.from_pretrained(llama).get_memory_footprint()
    elements = 4 * (4 * 64 * 64 + 3 * 64 * 128)
    least = wide - elements * 4 + elements * 9 // 16
    model = load(llama, device_map="auto", max_memory={"cpu": wide // 2})
    # Scales are padded to 128 rows, and joined layers have a tensor scale for each row.
    assert least <= model.get_memory_footprint() <= least + elements // 16
    assert least <= bs.fuse_model(model).get_memory_footprint() <= least + elements // 8


def test_only_unquantized_layers_may_be_offloaded(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "wide")
    options = {"folder": tmp_path / "wide", "offload_folder": tmp_path / "offloaded"}
    wanted = logits_of(load(tmp_path / "wide"))
    model = load(device_map={"model": "cpu", "lm_head": "disk"}, **options)
    torch.testing.assert_close(logits_of(bs.fuse_model(model)), wanted)
    torch.testing.assert_close(logits_of(bs.dequantize_model(model)), wanted)
    for device_map in ({"model": "disk", "lm_head": "cpu"}, "auto"):
        with pytest.raises(ValueError, match=r"offloads 'model\.layers\..*cannot be offloaded"):
            load(device_map=device_map, max_memory={"cpu": 60_000}, **options)


def test_a_layer_that_the_checkpoint_lacks_is_initialized_and_then_quantized(llama):
    config = bs.BlockScaledConfig("fp8", filter="*")
    model = AutoModelForSequenceClassification.from_pretrained(llama, quantization_config=config)
    assert 0.01 < bs.dequantize(model.score.weight).std() < 0.03


def test_save_pretrained_shards_and_refuses_what_it_would_ignore(llama, tmp_path):
    model = pickle.loads(pickle.dumps(load(llama)))
    model.save_pretrained(tmp_path / "shards", max_shard_size="40KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    assert_same_state(bs.load_model(tmp_path / "shards"), model)
    model.save_pretrained(tmp_path / "other", is_main_process=False)
    with pytest.raises(ValueError, match="does not take variant"):
        model.save_pretrained(tmp_path / "other", variant="small")
    assert not (tmp_path / "other").exists()


def test_nvfp4_activations_with_no_fixed_scale_are_saved_only_by_leaving_them_out(llama, tmp_path):
    model = load(llama, bs.BlockScaledConfig("nvfp4", "nvfp4"))
    with pytest.raises(ValueError, match="save with activations=None"):
        model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, activations=None)
    assert torch.equal(logits_of(bs.load_model(tmp_path)), logits_of(load(llama)))


def test_transformers_own_dequantize_leaves_a_plain_model(llama, tmp_path):
    model = load(llama)
    wanted = logits_of(model)
    model.dequantize().save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    torch.testing.assert_close(logits_of(AutoModelForCausalLM.from_pretrained(tmp_path)), wanted)


def test_trainer_trains_an_adapter_that_transformers_loads(llama, tmp_path):
    model = bs.fuse_model(load(llama))
    before = logits_of(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj", "up_proj"]))
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, learning_rate=0.02, gradient_checkpointing=True, use_cpu=True, report_to=[]
    )
    samples = [{"input_ids": list(range(3, 19)), "labels": list(range(3, 19))}] * 2
    transformers.Trainer(model, arguments, train_dataset=samples).train()
    assert relative_error(logits_of(model.eval()), before) > 0.1
    torch.testing.assert_close(logits_of(load(tmp_path / "checkpoint-2")), logits_of(model))


def test_a_checkpoint_that_is_quantized_already_is_refused(llama, tmp_path):
    bs.save(load(llama, bs.BlockScaledConfig("fp8", "fp8")), tmp_path, "modelopt")
    with pytest.raises(ValueError, match="quantized already; read it with load_model"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "nf4"}, "unknown format 'nf4'"),
        ({"activations": "int3"}, "unknown kind of activations"),
        ({"rule": "floor"}, "no scale rule 'floor'"),
        ({"filter": 3}, "filter is a function"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bs.BlockScaledConfig(**options)


@pytest.mark.parametrize("version", ["4.57.1", "6.0.0.dev0"])
def test_another_release_of_transformers_is_named(version, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(ImportError, match=rf"needs transformers>=5\.16,<6\.0, and this is {version}"):
        bs.BlockScaledConfig()


WITHOUT_THEM = """
import sys
sys.modules.update(dict.fromkeys(("transformers", "peft", "vllm", "accelerate")))
import torch
from tl_blockscaled import *
model = fuse_model(quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 8))))
print(type(dequantize_model(model)[0]).__module__)
try:
    BlockScaledConfig("nvfp4")
except ImportError as error:
    print(error)
"""


def test_the_package_needs_none_of_them():
    assert subprocess.check_output([sys.executable, "-c", WITHOUT_THEM], text=True).splitlines() == [
        "torch.nn.modules.linear",
        "this needs transformers, which is optional: pip install 'tl_blockscaled[transformers]'",
    ]
