"""Packed experts through `save`, `load_model` and the command."""

import json
import warnings

import pytest
import torch
from compressed_tensors.utils import match_name
from safetensors.torch import load_file

import tl_blockscaled as bs
from maint.sweep_families import twin_of
from maint.tiny_models import logits_of, tiny_model
from tests.checkpoints.helpers import FIXTURES, TOKENS, contents, quantized_names, relative_error
from tests.nn.mixtures import FAMILIES, experts_of, packed
from tl_blockscaled.cli import main

pytestmark = [
    pytest.mark.filterwarnings(
        "ignore:quantize_model left", "ignore:(vLLM|transformers) ", "ignore:no calibration"
    ),
    pytest.mark.filterwarnings("error:.*are held as"),
]

CT, MODELOPT = "compressed-tensors", "modelopt"
USUAL = ("gate_proj", "up_proj", "down_proj")
PUBLISHED = {
    "gpt_oss": ("mlp", "router", USUAL),
    "qwen3_moe": ("mlp", "gate", USUAL),
    "mixtral": ("block_sparse_moe", "gate", ("w1", "w3", "w2")),
    "deepseek_v3": ("mlp", "gate", USUAL),
    "llama4_text": ("feed_forward", "router", USUAL),
}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_same(loaded, model):
    assert packed(model)
    assert contents(loaded.state_dict()) == contents(model.state_dict())
    assert torch.equal(logits_of(loaded), logits_of(model))


@pytest.mark.parametrize("flavor", [CT, MODELOPT])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_comes_back_the_same_from_the_names_that_engines_read(family, flavor, tmp_path):
    model = bs.quantize_model(tiny_model(family), share_scales=True)
    bs.save(model, tmp_path, flavor)
    assert_same(bs.load_model(tmp_path), model)
    stored, (block, router, leaves) = load_file(tmp_path / "model.safetensors"), PUBLISHED[family]
    block, suffix = f"model.layers.1.{block}", "global_scale" if flavor == CT else "scale_2"
    gate, up, down = (
        [stored[f"{block}.experts.{e}.{leaf}.weight_{suffix}"].item() for e in range(4)] for leaf in leaves
    )
    assert gate == up
    assert len({*gate, *down}) == 8
    assert f"{block}.{router}.weight" in stored
    ignored = config_in(tmp_path)["ignore"]
    assert any(match_name(f"{block}.{router}", each) for each in ignored)
    assert not any(
        match_name(f"{block}.experts.0.{leaf}", each) for each in ignored for leaf in (*leaves, *USUAL)
    )


@pytest.mark.parametrize(
    ("family", "weights", "activations", "options"),
    [
        ("mixtral", "nvfp4", "nvfp4", {"calibration": [torch.arange(3, 40)[None]], "share_scales": True}),
        ("llama4_text", "uint4", None, {"group_size": 32}),
        ("qwen3_moe", "fp8_block", "fp8_block", {"block_rows": 128}),
        ("gpt_oss", "mxfp4", "mxfp8", {"filter": "*.experts"}),
        ("gpt_oss", "mxfp4", None, {"filter": "*.0.mlp.experts"}),
        ("deepseek_v3", "fp8", "fp8", {}),
    ],
)
def test_other_formats_come_back_the_same(family, weights, activations, options, tmp_path):
    sizes = {"moe_intermediate_size": 160} if weights == "fp8_block" else {}
    tiny_model(family, **sizes).save_pretrained(tmp_path / "float")
    model = bs.load_model(tmp_path / "float", dtype=torch.bfloat16)
    bs.save(bs.quantize_model(model, weights, activations, **options), tmp_path / "out")
    assert_same(bs.load_model(tmp_path / "out"), model)
    (group,) = config_in(tmp_path / "out")["config_groups"].values()
    assert group["weights"].get("block_structure") == ([128, 128] if sizes else None)


def weights_in_transformers(kind, folder):
    theirs = kind.from_pretrained(folder, dtype=torch.bfloat16)
    logits_of(theirs)
    return {name: each for name, each in theirs.named_parameters() if ".experts." in name}


@pytest.mark.parametrize(
    ("family", "weights", "filter", "others"),
    [
        ("gpt_oss", "mxfp4", "*.experts.*", None),
        ("mixtral", "mxfp4", None, None),
        ("qwen3_moe", "int4", "*.experts.*", None),
        ("deepseek_v3", "int4", "*.experts.*", "fp8"),
    ],
)
def test_transformers_alone_loads_them(family, weights, filter, others, tmp_path):
    model = tiny_model(family).bfloat16()
    if others:
        bs.quantize_model(model, others, filter="*.self_attn.*")
    bs.quantize_model(model, weights, filter=filter, group_size=32 if weights == "int4" else None)
    with warnings.catch_warnings(record=True, action="always") as caught:
        bs.save(model, tmp_path)
    assert not [each for each in caught if "transformers 5" in str(each.message)]
    twin, theirs = twin_of(model, tiny_model(family)), weights_in_transformers(type(model), tmp_path)
    assert len(theirs) >= 2
    assert max(relative_error(each, twin.get_parameter(name)) for name, each in theirs.items()) < 0.01


def test_gpt_oss_is_written_as_it_was_published(tmp_path):
    with warnings.catch_warnings(action="error"):
        bs.save(model := bs.load_model(FIXTURES / "gpt_oss"), tmp_path)
    assert contents(load_file(tmp_path / "model.safetensors")) == contents(
        load_file(FIXTURES / "gpt_oss" / "model.safetensors")
    )
    assert config_in(tmp_path)["quant_method"] == "mxfp4"
    assert torch.equal(bs.load_model(tmp_path)(TOKENS).logits, model(TOKENS).logits)
    with pytest.warns(UserWarning, match="for gpt-oss's own form, quantize only"):
        bs.save(bs.quantize_model(model, "mxfp8"), tmp_path)


@pytest.mark.parametrize(
    ("family", "weights", "filter"),
    [*((family, "nvfp4", None) for family in FAMILIES), ("gpt_oss", "mxfp4", "*.experts")],
)
def test_the_command_writes_what_save_does(family, weights, filter, tmp_path):
    # Mixtral's source has a matrix for each expert, and the others' have stacks.
    (model := tiny_model(family)).save_pretrained(
        tmp_path / "float", save_original_format=family == "mixtral"
    )
    options = ["--weights", weights, *(["--include", filter] if filter else [])]
    assert main(["quantize", str(tmp_path / "float"), str(tmp_path / "command"), *options]) == 0
    bs.save(
        bs.quantize_model(model, weights, rule="search", filter=filter, share_scales=True), tmp_path / "saved"
    )
    assert contents(bs.load(tmp_path / "command")) == contents(bs.load(tmp_path / "saved"))
    assert_same(bs.load_model(tmp_path / "command"), model)


def test_the_command_says_which_experts_it_leaves(tmp_path, capsys):
    tiny_model("gpt_oss", intermediate_size=48).save_pretrained(tmp_path / "float")
    for options, reason in (
        (["--weights", "mxfp4"], "no whole number"),
        (["--exclude", "*.down_proj"], "only some"),
    ):
        assert (
            main(["quantize", str(tmp_path / "float"), str(tmp_path / "out"), "--overwrite", *options]) == 0
        )
        assert any(reason in line and "gate_up_proj" in line for line in capsys.readouterr().out.splitlines())
        assert not packed(bs.load_model(tmp_path / "out"))


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral"])
def test_experts_that_fill_no_whole_blocks_are_saved_dequantized(family, tmp_path):
    model = bs.quantize_model(tiny_model(family, intermediate_size=24), share_scales=True)
    with pytest.warns(UserWarning, match="are saved dequantized"):
        bs.save(model, tmp_path)
    assert relative_error(logits_of(bs.load_model(tmp_path)), logits_of(model)) < 1e-5


def test_a_file_with_scales_for_each_matrix_keeps_the_weights_and_takes_the_largest_inputs(tmp_path):
    tiny_model("mixtral", num_hidden_layers=1).save_pretrained(tmp_path / "float")
    tensors = bs.load(tmp_path / "float")
    for number, name in enumerate([name for name in tensors if ".experts." in name], 1):
        tensors[name] = bs.quantize(tensors[name] * number, "nvfp4")
        tensors[name.replace(".weight", ".input_scale")] = torch.tensor(number / 64)
    with pytest.warns(UserWarning, match="different tensor scales"):
        bs.save(tensors, tmp_path / "out", activations="nvfp4")
    (experts,) = packed(bs.load_model(tmp_path / "out")).values()
    assert (experts.input_scale, experts.hidden_scale) == (12 / 64, 11 / 64)
    for leaf, values in (
        ("w1", experts.gate_up[2, 0::2]),
        ("w3", experts.gate_up[2, 1::2]),
        ("w2", experts.down[2]),
    ):
        wanted = tensors[f"model.layers.0.block_sparse_moe.experts.2.{leaf}.weight"]
        assert torch.equal(bs.dequantize(values), bs.dequantize(wanted))


@pytest.mark.parametrize("family", ["llama4_text", "gpt_oss"])
def test_experts_of_several_formats_are_dequantized(family, tmp_path):
    bs.save(model := bs.quantize_model(tiny_model(family), "mxfp4"), tmp_path)
    tensors = bs.load(tmp_path)
    name = next(name for name in quantized_names(tensors) if "experts.1.up_proj" in name)
    tensors[name] = bs.quantize(bs.dequantize(tensors[name]), "mxfp8", "ceil")
    bs.save(tensors, tmp_path)
    with pytest.warns(UserWarning, match="12 quantized tensors"):
        loaded = bs.load_model(tmp_path)
    assert len(packed(loaded)) == 1
    assert relative_error(logits_of(loaded), logits_of(model)) < 1e-5


def test_a_loaded_model_takes_a_state_with_wide_experts():
    model = bs.load_model(FIXTURES / "gpt_oss", dtype=torch.float32)
    earlier = twin_of(model, type(model)(model.config).eval())
    with pytest.warns(UserWarning, match="holds unquantized experts"):
        model.load_state_dict(earlier.state_dict())
    assert contents(model.state_dict()) == contents(earlier.state_dict())


def test_experts_in_a_model_of_ones_own(tmp_path):
    bs.save(model := torch.nn.ModuleDict({"experts": experts_of(0, "mxfp4")}), tmp_path)
    tensors = bs.load(tmp_path)
    assert torch.equal(
        bs.dequantize(tensors["experts.3.up_proj.weight"]), bs.dequantize(model.experts.gate_up)[3, 1::2]
    )
    assert torch.equal(tensors["experts.down_proj_bias"], model.experts.down_bias)
    with pytest.raises(ValueError, match="pass the model itself"):
        bs.save(model.state_dict(), tmp_path)


def test_layers_with_biases_load_to_the_meta_device(tmp_path):
    bs.save(bs.quantize_model(tiny_model("gpt_oss"), "mxfp4"), tmp_path)
    model = bs.load_model(tmp_path, "meta")
    assert [each.down.device.type for each in packed(model).values()] == ["meta", "meta"]
    assert all(each.is_meta for each in model.parameters())
