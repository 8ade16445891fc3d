"""Damaged checkpoints, and ones that no format here represents: each error names the file and the tensor."""

import pickle

import gguf
import pytest
import torch

import tl_blockscaled as bs
from tests.checkpoints.helpers import FIXTURES, LAYER, copy_of, editing, refusal

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("fixture", "file", "tensor"),
    [("ct_mxfp4", WEIGHTS, "v_proj.weight_scale'"), ("gguf", "model.gguf", "'f32.weight'")],
)
def test_a_truncated_file(fixture, file, tensor, tmp_path):
    path = copy_of(fixture, tmp_path) / file
    whole = path.read_bytes()
    path.write_bytes(whole[:-40])
    refusal(path, str(path), tensor, "not a whole")
    for length in (0, 3, 50):
        path.write_bytes(whole[:length])
        refusal(path, str(path), "not a whole")


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8", "int4"])
def test_nan_block_scales_load_with_a_warning(format, tmp_path):
    weight, path = torch.ones(4, 256), tmp_path / "one.safetensors"
    weight[1, 0], weight[3, 255] = torch.nan, torch.inf
    bs.save(
        {"good.weight": bs.quantize(weight[::2], format), "bad.weight": bs.quantize(weight, format)}, path
    )
    with pytest.warns(UserWarning, match="one.safetensors', tensor 'bad.weight_scale': 2 of its") as caught:
        loaded = bs.load(path)
    assert len(caught) == 1
    assert bs.dequantize(loaded["bad.weight"]).isnan().any(1).tolist() == [False, True, False, True]


def test_a_nan_block_scale_in_gguf_loads_with_a_warning(tmp_path):
    path = copy_of("gguf", tmp_path) / "model.gguf"
    tensors = gguf.GGUFReader(path, "r+").tensors
    tensor = next(each for each in tensors if each.tensor_type.name == "MXFP4")
    tensor.data.flat[0] = 0xFF
    with pytest.warns(UserWarning, match=f"tensor '{tensor.name}': 1 of its block scales"):
        bs.load(path)


def test_a_file_that_changes_while_it_is_open(tmp_path):
    path = tmp_path / "one.safetensors"
    bs.save({"b": torch.ones(4)}, path)
    opened = bs.open_checkpoint(path)
    bs.save({"a": torch.zeros(4), "b": torch.ones(4)}, path)
    assert opened["b"].tolist() == [1] * 4
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(bs.CheckpointError, match="tensor 'b': not a whole"):
        opened["b"]


def test_a_missing_shard(tmp_path):
    folder, shard = copy_of("ct_nvfp4", tmp_path), "model-00002-of-00002.safetensors"
    (folder / shard).unlink()
    refusal(folder, shard, "tensor 'lm_head.weight'", "missing")
    (folder / INDEX).unlink()
    refusal(folder, shard, "missing")


def test_an_index_that_lists_what_no_shard_holds(tmp_path):
    with editing((folder := copy_of("ct_nvfp4", tmp_path)) / INDEX) as index:
        index["weight_map"]["ghost"] = "model-00001-of-00002.safetensors"
    refusal(folder, "model-00001-of-00002", "'ghost'")


@pytest.mark.parametrize("shard", ["../outside", "sub/../../outside", "{}/outside", "link", "up/outside"])
def test_an_index_cannot_point_outside_its_folder(shard, tmp_path):
    folder, inside = copy_of("ct_nvfp4", tmp_path), "model-00002-of-00002.safetensors"
    (folder / inside).rename(tmp_path / "outside")
    (folder / "sub").mkdir()
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "up").symlink_to(tmp_path)
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(inside, shard.format(tmp_path)))
    refusal(folder, INDEX, "tensor 'lm_head.weight'", "the folder")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.pt", WEIGHTS, "model.gguf"])
def test_nothing_is_unpickled(name, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    (tmp_path / name).write_bytes(pickle.dumps(Marker()))
    for source in (tmp_path, tmp_path / name):
        refusal(source, name)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("fixture", "part", "change", "words"),
    [
        ("modelopt_nvfp4", "weight_scale", lambda t: t[:, :-1], "must be [32, 4]"),
        ("modelopt_nvfp4", "weight_scale", lambda t: t.flatten(), "must be [32, 4]"),
        ("modelopt_nvfp4", "weight_scale", lambda t: t.float(), "torch.float32"),
        ("modelopt_nvfp4", "weight_scale", lambda t: (-t.float()).to(t.dtype), "sign bit"),
        ("modelopt_nvfp4", "weight_scale", None, "missing"),
        ("modelopt_nvfp4", "weight_scale_2", None, "missing"),
        ("modelopt_nvfp4", "weight_scale_2", lambda t: t * 0, "positive"),
        ("modelopt_nvfp4", "weight_scale_2", lambda t: -t, "positive"),
        ("modelopt_nvfp4", "weight_scale_2", lambda t: t / 0, "finite"),
        ("modelopt_nvfp4", "weight_scale_2", lambda t: t.expand(3), "must be []"),
        ("modelopt_nvfp4", "input_scale", lambda t: t * torch.nan, "finite"),
        ("modelopt_nvfp4", "pre_quant_scale", lambda _: torch.ones(63), "must be [64]"),
        ("modelopt_nvfp4", "input_quantizer._pre_quant_scale", lambda _: torch.ones(64).int(), "its type"),
        ("modelopt_nvfp4", "weight", lambda t: t[:, :-1], "whole nvfp4 blocks"),
        ("ct_mxfp4", "weight_scale", lambda t: t.T, "must be [32, 2]"),
        ("ct_mxfp4", "weight_zero_point", lambda _: torch.ones(32, 2), "no use for it"),
        ("ct_fp8", "weight_scale", lambda t: t.expand(32, 2), "must be [32, 1]"),
        ("ct_fp8", "weight_scale_inv", lambda _: torch.ones(1, 1), "not supported"),
        ("ct_int4", "weight_shape", lambda t: t * 2, "must be [64, 16]"),
        ("ct_int4", "weight_scale", lambda t: t.float() / 3, "exactly"),
        ("ct_int4", "weight_zero_point", lambda _: torch.ones(4, 2).int(), "asymmetric"),
        ("ct_int4", "weight_g_idx", lambda _: torch.arange(64) % 3, "give each group 32 columns"),
        ("ct_int4_fp8", "weight", lambda t: t + 1, "outside -8 to 7"),
        ("autoround", "scales", lambda t: t.T, "must be [2, 32]"),
        ("autoround", "qzeros", lambda t: t + torch.eye(2, 4).int(), "asymmetric"),
        ("autoround_gptq", "g_idx", lambda t: t + 1, "give each group 32 columns"),
        ("ct_uint4", "weight_zero_point", lambda t: t.T, "must be [4, 2]"),
        ("awq", "qzeros", None, "is missing"),
        ("awq", "qzeros", lambda t: t[:1], "must be [2, 4]"),
    ],
)
def test_a_bad_part(fixture, part, change, words, tmp_path):
    folder, name = copy_of(fixture, tmp_path), f"{LAYER}.{part}"
    with editing(folder / WEIGHTS) as stored:
        old = stored.pop(name, None)
        if change:
            stored[name] = change(old).contiguous()
    refusal(folder, str(folder / WEIGHTS), f"{name}'", words)


def test_scales_without_codes(tmp_path):
    with editing((folder := copy_of("ct_mxfp4", tmp_path)) / WEIGHTS) as stored:
        del stored[f"{LAYER}.weight_packed"]
    refusal(folder, WEIGHTS, f"{LAYER}.weight_scale", "missing")


GROUP = "quantization_config config_groups group_0"


@pytest.mark.parametrize(
    ("fixture", "file", "keys", "value", "words"),
    [
        ("modelopt_nvfp4", "hf_quant_config", "quantization group_size", 32, "groups of 32"),
        ("modelopt_nvfp4", "hf_quant_config", "quantization quant_algo", "FP8", "says modelopt fp8"),
        ("modelopt_nvfp4", "hf_quant_config", "quantization quant_algo", "W4A16_AWQ", "W4A16_AWQ"),
        ("modelopt_nvfp4", "hf_quant_config", "quantization exclude_modules", ["*mlp*"], "that it is not"),
        ("modelopt_nvfp4", "hf_quant_config", "quantization exclude_modules", [], "'lm_head.weight'"),
        ("modelopt_nvfp4", "config", "quantization_config quant_algo", "MXFP4", "says modelopt mxfp4"),
        ("ct_nvfp4", "config", f"{GROUP} weights group_size", 32, "mxfp4"),
        ("ct_nvfp4", "config", f"{GROUP} weights num_bits", 8, "8-bit"),
        ("ct_nvfp4", "config", f"{GROUP} format", "pack-quantized", "'pack-quantized'"),
        ("ct_nvfp4", "config", f"{GROUP} targets", ["re:.*self_attn.*"], "that it is not"),
        (
            "ct_nvfp4",
            "config",
            "quantization_config format",
            "mxfp4-pack-quantized",
            "'mxfp4-pack-quantized'",
        ),
        ("ct_nvfp4", "config", "quantization_config ignore", ["lm_head", LAYER], LAYER),
        ("ct_nvfp4", "config", "quantization_config", {"quant_algo": "NVFP4"}, "says modelopt"),
        ("ct_int4", "config", f"{GROUP} weights symmetric", False, "asymmetric"),
        ("ct_int4", "config", f"{GROUP} weights group_size", 64, "groups of 64"),
        ("autoround", "config", "quantization_config bits", 8, "int8"),
        ("autoround", "quantization_config", "group_size", 64, "groups of 64"),
        ("autoround", "config", "quantization_config sym", False, "uint4"),
        ("ct_uint4", "config", f"{GROUP} weights symmetric", True, "zero points are asymmetric"),
        ("gpt_oss", "config", "quantization_config modules_to_not_convert", ["mlp"], "that it is not"),
    ],
)
def test_a_config_that_contradicts_its_tensors(fixture, file, keys, value, words, tmp_path):
    folder, (*parents, key) = copy_of(fixture, tmp_path), keys.split()
    with editing(folder / f"{file}.json") as config:
        for parent in parents:
            config = config[parent]
        config[key] = value
    refusal(folder, ".safetensors', tensor '", f"{file}.json", words)


def test_a_config_of_quantized_weights_beside_plain_ones(tmp_path):
    with editing((folder := copy_of("ct_mxfp4", tmp_path)) / WEIGHTS) as stored:
        del stored[f"{LAYER}.weight_packed"], stored[f"{LAYER}.weight_scale"]
        stored[f"{LAYER}.weight"] = torch.ones(32, 64)
    refusal(folder, WEIGHTS, f"{LAYER}.weight'", "config.json says mxfp4")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("quant_method", "bitsandbytes", "'bitsandbytes' is not supported"),
        ("transform_config", {"config_groups": {"u": {"type": "hadamard"}}}, "transform_config"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity_config"),
        ("ignore", "lm_head", "must be a list"),
        ("ignore", ["re:("], "no regular expression"),
    ],
)
def test_a_config_that_cannot_be_followed(key, value, words, tmp_path):
    with editing((folder := copy_of("ct_mxfp4", tmp_path)) / "config.json") as config:
        config["quantization_config"][key] = value
    refusal(folder, "config.json", words)


@pytest.mark.parametrize("source", ["", "absent.safetensors", "./absent", "no/model", FIXTURES / "absent"])
def test_nothing_there(source, hub):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        bs.load(source)
