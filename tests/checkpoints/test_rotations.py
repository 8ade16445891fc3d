"""Rotated checkpoints, with compressed-tensors' own transforms as the judge."""

import json

import pytest
import torch
import transformers
from compressed_tensors import quantization, transform
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams

import tl_blockscaled as bs
from maint.tiny_models import logits_of, tiny_model
from tests.checkpoints.helpers import (
    FIXTURES,
    LAYER,
    TOKENS,
    contents,
    editing,
    refusal,
    relative_error,
    tiny_llama,
)
from tl_blockscaled.checkpoints.settings import Settings
from tl_blockscaled.checkpoints.transforms import rotates_inputs
from tl_blockscaled.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*(rotated inputs|transform_config|all the same)")


def in_transformers(folder):
    """As docs/checkpoints.md has it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    described = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = transform.TransformConfig.model_validate(described["transform_config"])
    for group in config.config_groups.values():
        group.apply = [step for step in group.apply if step.is_online()]
    transform.apply_transform_config(model, config)
    return model


def theirs(folder, kind="hadamard", inverse=False, unquantized=(), **options):
    """Saves a model that compressed-tensors has rotated and quantized to MXFP8, and gives its wide logits."""
    model = tiny_llama().float()
    wide, layers = model(TOKENS).logits, {"targets": "Linear", "ignore": "lm_head"}
    steps = [
        transform.TransformArgs(**layers, location="input", inverse=inverse),
        transform.TransformArgs(**layers, location="weight_input", inverse=not inverse),
    ]
    scheme = transform.TransformScheme(type=kind, apply=steps, **{"head_dim": 32} | options)
    transform.apply_transform_config(model, transform.TransformConfig(config_groups={"v": scheme}))
    formats = quantization.preset_name_to_scheme("MXFP8A16", ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"all": formats}, ignore=["lm_head", *unquantized])
    quantization.apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        ends = layer.weight.data.unflatten(1, (-1, 32)).aminmax(dim=-1)
        layer.weight_scale.data.copy_(calculate_qparams(*ends, formats.weights)[0])
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    model.float()
    return model, wide


@pytest.mark.parametrize(
    ("weights", "activations", "size"), [("mxfp4", None, 64), ("mxfp4", "mxfp4", 32), ("nvfp4", "nvfp4", 16)]
)
@torch.no_grad()
def test_transformers_gives_our_logits_once_it_rotates_the_inputs(weights, activations, size, tmp_path):
    """Both run in float32. In bfloat16 they round at different points, and 4-bit inputs amplify that."""
    model = bs.quantize_model(tiny_llama().float(), weights, activations, rotation=size, calibration=[TOKENS])
    for layer in (each for each in model.modules() if isinstance(each, bs.Linear) and weights == "nvfp4"):
        # compressed-tensors decodes weights to bfloat16, which is exact only under a power of two.
        layer.weight = bs.quantize(bs.dequantize(layer.weight), weights, tensor_scale=2.0**-12)
    with pytest.warns(UserWarning, match="transformers 5.27 does not read the transform_config"):
        bs.save(model, tmp_path)
    ours, other = model(TOKENS).logits, in_transformers(tmp_path)
    assert torch.equal(bs.load_model(tmp_path)(TOKENS).logits, ours)
    # The first call decodes the weights. transformers refuses to cast a quantized model itself.
    other(TOKENS)
    assert relative_error(torch.nn.Module.float(other)(TOKENS).logits, ours) < 1e-5
    # The warning is true.
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert relative_error(plain(TOKENS).logits, ours) > 0.8


def test_our_config_leaves_an_unquantized_model_as_it_was(tmp_path):
    bs.save(bs.quantize_model(tiny_llama(), "mxfp4", rotation=32, filter="*.mlp.*"), tmp_path)
    described = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["transform_config"]
    before = (model := tiny_llama().float())(TOKENS).logits
    transform.apply_transform_config(model, transform.TransformConfig.model_validate(described))
    assert sum(name.endswith("_input") for name, _ in model.named_modules()) == 6
    assert relative_error(model(TOKENS).logits, before) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"head_dim": None, "randomize": True},
        {"head_dim": 8, "unquantized": ["model.layers.1.mlp.down_proj"]},
        {"kind": "random-hadamard"},
        {"kind": "random-hadamard", "inverse": True, "randomize": True},
        {"kind": "random-matrix", "head_dim": 16},
    ],
    ids=str,
)
def test_we_load_theirs_and_save_it_again(options, tmp_path):
    model, wide = theirs(tmp_path / "theirs", **options)
    loaded = bs.load_model(tmp_path / "theirs", dtype=torch.float32)
    logits = loaded(TOKENS).logits
    assert isinstance(loaded.get_submodule(LAYER), bs.Linear)
    assert relative_error(logits, model(TOKENS).logits) < 1e-3
    assert options.get("kind") == "random-matrix" or relative_error(logits, wide) < 0.15
    assert main(["convert", str(tmp_path / "theirs"), str(tmp_path / "ours")]) == 0
    assert contents(bs.load(tmp_path / "ours")) == contents(bs.load(tmp_path / "theirs"))
    assert relative_error(bs.dequantize_model(loaded)(TOKENS).logits, logits) < 1e-3


def test_load_warns_that_the_weights_alone_are_wrong(tmp_path):
    bs.save(bs.quantize_model(tiny_llama(), "mxfp4", rotation=32), file := tmp_path / "one.safetensors")
    with pytest.warns(UserWarning, match="14 weights.*rotated inputs"):
        assert bs.load(file)[f"{LAYER}.input_rotation"].shape == (32, 32)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda group: group.update(type="random-hadamard"), ["needs the tensor", "rotation_0_input.weight"]),
        (lambda group: group.update(randomize=True), ["needs the tensor", "rotation_0_input.perm"]),
        (lambda group: group.update(type="givens"), ["'givens'"]),
        (lambda group: group.update(head_dim=48), ["spans 48 features", "mend"]),
        (lambda group: group.update(head_dim=1024), ["more than 512"]),
        (lambda group: group["apply"][0].update(targets=["nothing"]), ["none of the checkpoint's layers"]),
        (lambda group: group["apply"].append(group["apply"][0]), ["second one"]),
    ],
)
def test_a_rotation_that_cannot_be_followed_is_refused(change, words, tmp_path):
    bs.save(bs.quantize_model(tiny_llama(), "mxfp4", rotation=32), tmp_path)
    with editing(tmp_path / "model.safetensors") as tensors:
        for name in [name for name in tensors if "rotation_0" in name]:
            del tensors[name]
    with editing(tmp_path / "config.json") as config:
        change(config["quantization_config"]["transform_config"]["config_groups"]["rotation_0"])
    refusal(tmp_path, "config.json", "'rotation_0'", *words)


def test_a_matrix_that_no_config_explains_is_refused(tmp_path):
    bs.save(bs.quantize_model(tiny_llama(), "mxfp4", rotation=32), tmp_path)
    with editing(tmp_path / "config.json") as config:
        del config["quantization_config"]["transform_config"]
    with pytest.raises(bs.CheckpointError, match=r"rotation_0_input\.weight"):
        bs.load_model(tmp_path)


def test_a_reader_that_cannot_rotate_is_told_which_configs_ask_it_to(tmp_path):
    bs.save(bs.quantize_model(tiny_llama(), "mxfp4", rotation=32), tmp_path)
    configs = (Settings.read(folder / "config.json") for folder in (tmp_path, FIXTURES / "ct_rotated"))
    assert [rotates_inputs(each.section("quantization_config")) for each in configs] == [True, False]


def test_modelopt_cannot_hold_one(tmp_path):
    with pytest.raises(ValueError, match="modelopt cannot say that a layer's input is rotated"):
        bs.save(bs.quantize_model(tiny_llama(), rotation=16), tmp_path / "out", "modelopt")
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_the_command_and_the_config_give_what_quantize_model_does(family, tmp_path):
    (model := tiny_model(family).bfloat16()).save_pretrained(source := tmp_path / "source")
    assert main(["quantize", str(source), str(tmp_path / "out"), "--rotation", "32"]) == 0
    options = {"rule": "search", "share_scales": True, "rotation": 32}
    wanted = logits_of(bs.quantize_model(type(model).from_pretrained(source), **options))
    assert torch.equal(logits_of(bs.load_model(tmp_path / "out")), wanted)
    arrived = type(model).from_pretrained(source, quantization_config=bs.BlockScaledConfig(**options))
    assert torch.equal(logits_of(arrived), wanted)
    arrived.save_pretrained(tmp_path / "again")
    assert torch.equal(logits_of(bs.load_model(tmp_path / "again")), wanted)
