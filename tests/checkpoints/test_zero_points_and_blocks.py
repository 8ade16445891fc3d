"""uint4 and fp8_block in files: the ways of storing them that no fixture has, and writing them."""

import json
import warnings

import pytest
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

import tl_blockscaled as bs
from tests.checkpoints.helpers import (
    FIXTURES,
    LAYER,
    TOKENS,
    contents,
    copy_of,
    editing,
    expected,
    refusal,
    relative_error,
    tiny_llama,
    write,
)
from tl_blockscaled.cli import main

ORDERED = "gptq_activation_order"


def words_of(nibbles):
    """Eight to a word along the last axis, the first lowest. A nibble of -1 borrows from the next."""
    return (nibbles.unflatten(-1, (-1, 8)).long() << 4 * torch.arange(8)).sum(-1).int()


@pytest.mark.parametrize(
    ("said", "stored"),
    [
        ({}, lambda zeros: (zeros - 1) % 16),
        ({"checkpoint_format": "gptq", "meta": {"quantizer": ["gptqmodel:2.2.0"]}}, lambda zeros: zeros - 1),
        ({"checkpoint_format": "gptq_v2", "meta": {"quantizer": ["gptqmodel:2.2.0"]}}, lambda zeros: zeros),
    ],
    ids=["wrapped", "borrowing", "v2"],
)
@pytest.mark.parametrize(("k", "group"), [(512, 256), (96, 64), (40, -1)])
def test_every_zero_point_of_gptq_in_any_order(said, stored, k, group, tmp_path):
    size = k if group == -1 else group
    codes, groups = torch.randint(16, (k, 32)), torch.randperm(k) // size
    scales = torch.randn(-(-k // size), 32).half()
    zeros = torch.randperm(scales.numel()).view(scales.shape) % 16
    parts = {
        "qweight": words_of(codes.T).T,
        "qzeros": words_of(stored(zeros)),
        "scales": scales,
        "g_idx": groups,
    }
    config = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": False, "desc_act": True, **said}
    with warnings.catch_warnings(action="ignore"):
        loaded = bs.load(write(tmp_path, {f"a.{key}": part for key, part in parts.items()}, config))
    layer = bs.Linear(loaded["a.weight"], input_order=loaded.get("a.input_order"))
    assert torch.equal(layer(torch.eye(k)), (codes - zeros[groups]) * scales[groups].float())


def test_weights_in_activation_order_come_sorted_with_a_warning():
    with pytest.warns(UserWarning, match="7 weights.*activation order.*input_order"):
        loaded = bs.load(FIXTURES / ORDERED)
    values, order = bs.dequantize(loaded[f"{LAYER}.weight"]), loaded[f"{LAYER}.input_order"]
    assert torch.equal(values[::9], expected(ORDERED)[f"{LAYER}.weight"][:, order])


def test_activation_order_survives_a_save_and_a_state_dict(tmp_path):
    model = bs.load_model(FIXTURES / ORDERED)
    with pytest.warns(UserWarning, match="refuses weights in activation order"):
        bs.save(model, tmp_path)
    theirs, ours = (
        load_file(FIXTURES / ORDERED / "model.safetensors"),
        load_file(tmp_path / "model.safetensors"),
    )
    assert torch.equal(ours[f"{LAYER}.weight_g_idx"], theirs[f"{LAYER}.g_idx"])
    assert torch.equal(ours[f"{LAYER}.weight_packed"], theirs[f"{LAYER}.qweight"].T)
    other = bs.load_model(FIXTURES / "gptq_asymmetric", dtype=model.dtype)
    other.load_state_dict(model.state_dict())
    for again in (bs.load_model(tmp_path), other):
        assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)


def test_asymmetric_gptq_needs_its_config_and_one_word_on_its_zero_points(tmp_path):
    folder = copy_of("gptq_asymmetric", tmp_path)
    refusal((folder / "model.safetensors").rename(tmp_path / "alone.safetensors"), "without their config")
    (tmp_path / "alone.safetensors").rename(folder / "model.safetensors")
    for name, version in (("config", "gptq"), ("quantization_config", "gptq_v2")):
        with editing(folder / f"{name}.json") as config:
            config.get("quantization_config", config)["checkpoint_format"] = version
    refusal(folder, "differ on how its zero points are stored")


def test_awq_with_the_config_of_its_first_tools(tmp_path):
    folder = copy_of("awq", tmp_path)
    (folder / "quantization_config.json").unlink()
    with editing(folder / "config.json") as config:
        config["quantization_config"] = {
            "zero_point": True,
            "q_group_size": 32,
            "w_bit": 4,
            "version": "GEMM",
        }
    assert contents(bs.load(folder)) == contents(bs.load(FIXTURES / "awq"))


def test_awqs_scales_on_an_activation_are_not_dropped(tmp_path):
    with editing((folder := copy_of("awq", tmp_path)) / "model.safetensors") as stored:
        stored["model.layers.0.mlp.act_fn.scales"] = torch.ones(96)
    with pytest.raises(bs.CheckpointError, match="scales on an activation are not supported"):
        bs.load_model(folder)


@pytest.mark.parametrize("is_packed", [False, True])
def test_zero_points_of_compressed_tensors_for_rows_that_fill_no_word(is_packed, tmp_path):
    values, zeros = (torch.randint(-8, 8, shape, dtype=torch.int8) for shape in ((13, 64), (13, 2)))
    parts = {
        "a.weight_packed": pack_to_int32(values, 4),
        "a.weight_zero_point": pack_to_int32(zeros, 4, packed_dim=0) if is_packed else zeros,
        "a.weight_scale": (scales := torch.rand(13, 2).half()),
        "a.weight_shape": torch.tensor([13, 64]),
    }
    save_file({name: part.contiguous() for name, part in parts.items()}, tmp_path / "theirs.safetensors")
    loaded = bs.load(tmp_path / "theirs.safetensors")
    wanted = (values.view(13, 2, 32) - zeros[..., None]) * scales[..., None].float()
    assert torch.equal(bs.dequantize(loaded["a.weight"]), wanted.view(13, 64))
    bs.save(loaded, tmp_path / "ours.safetensors")
    assert contents(bs.load(tmp_path / "ours.safetensors")) == contents(loaded)


@pytest.mark.parametrize("shape", [(130, 200), (2, 130, 384), (40, 72)])
def test_block_fp8_with_ragged_edges_and_experts(shape, tmp_path):
    codes = torch.randn(shape).to(torch.float8_e4m3fn)
    scales = torch.rand(*shape[:-2], *(-(-size // 128) for size in shape[-2:]))
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
    q = bs.load(write(tmp_path, {"a.weight": codes, "a.weight_scale_inv": scales}, config))["a.weight"]
    spread = scales.repeat_interleave(128, -1).repeat_interleave(128, -2)[..., : shape[-2], : shape[-1]]
    assert q.format == bs.FP8_BLOCK
    assert torch.equal(bs.dequantize(q), codes.float() * spread)


@pytest.mark.parametrize("fixture", ["block_fp8", "block_fp8_ct", "block_fp8_modelopt"])
def test_block_fp8_is_written_as_compressed_tensors_writes_it(fixture, tmp_path):
    bs.save(bs.load(FIXTURES / fixture), tmp_path)
    ours, theirs = (
        json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]["group_0"]
        for folder in (tmp_path, FIXTURES / "block_fp8_ct")
    )
    assert ours["weights"] == {key: value for key, value in theirs["weights"].items() if value is not None}
    assert ours["input_activations"] == (None if "modelopt" in fixture else theirs["input_activations"])
    assert load_file(tmp_path / "model.safetensors")["proj.weight_scale"].shape == (2, 2)
    assert contents(bs.load(tmp_path)) == contents(bs.load(FIXTURES / fixture))


@pytest.mark.parametrize("block_rows", [1, 128])
@pytest.mark.parametrize("k", [72, 128, 200])
@pytest.mark.filterwarnings("ignore:.*squares of 128")
def test_fp8_block_comes_back_even_if_its_scales_are_powers_of_two(block_rows, k, tmp_path):
    weights = {"a.weight": torch.randn(130, k), "b.weight": torch.full((4, k), 448.0)}
    tensors = {name: bs.quantize(w, "fp8_block", block_rows=block_rows) for name, w in weights.items()}
    bs.save(tensors, tmp_path)
    assert contents(bs.load(tmp_path)) == contents(tensors)


@pytest.mark.parametrize(("block_rows", "activations"), [(1, None), (128, "fp8_block")])
def test_transformers_loads_our_block_fp8(block_rows, activations, tmp_path):
    model = tiny_llama(hidden_size=256 if activations else 192, intermediate_size=256)
    bs.quantize_model(model, "fp8_block", activations, block_rows=block_rows)
    with warnings.catch_warnings(record=True, action="always") as said:
        bs.save(model, tmp_path)
    assert ["block_rows=128" in str(each.message) for each in said] == [True] * (block_rows == 1)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    theirs(TOKENS)
    x, ours = torch.randn(64, model.config.hidden_size).bfloat16(), model.get_submodule(LAYER)
    assert relative_error(theirs.get_submodule(LAYER)(x), ours(x)) < 0.02
    assert torch.equal(bs.load_model(tmp_path)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(
    ("weights", "options"), [("fp8_block", {"block_rows": 128}), ("uint4", {"group_size": 64})]
)
def test_the_command_writes_what_engines_expect(weights, options, tmp_path):
    (model := tiny_llama(intermediate_size=192)).save_pretrained(tmp_path / "wide")
    assert main(["quantize", str(tmp_path / "wide"), str(tmp_path / "narrow"), "--weights", weights]) == 0
    name = "model.layers.1.mlp.down_proj.weight"
    wanted = bs.quantize(model.get_parameter(name), weights, **options)
    assert contents({name: bs.load(tmp_path / "narrow")[name]}) == contents({name: wanted})
