"""ComfyUI's, GGUF's, MLX's and DeepSeek's ways to store our formats, and schemes that are none of ours."""

import json
import re
import time
from types import SimpleNamespace

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import tl_blockscaled as bs
from tests.checkpoints.helpers import (
    FIXTURES,
    LAYER,
    contents,
    copy_of,
    editing,
    expected,
    quantized_names,
    refusal,
    write,
)

COMFYUI = FIXTURES / "comfyui" / "dit.safetensors"


def e4m3(*shape):
    return (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)


def marker(**values):
    return torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("source", "formats"),
    [(COMFYUI, {"nvfp4", "mxfp8", "fp8"}), (FIXTURES / "mlx", {"nvfp4", "mxfp4", "mxfp8"})],
    ids=["comfyui", "mlx"],
)
def test_mixed_formats_have_the_tools_own_values(source, formats):
    tensors, wanted = bs.load(source), expected("comfyui" if source == COMFYUI else "mlx")
    wanted.pop("logits", None)
    assert set(quantized_names(tensors)) == set(wanted)
    assert {tensors[name].format.name for name in wanted} == formats
    for name, rows in wanted.items():
        torch.testing.assert_close(bs.dequantize(tensors[name])[::9], rows, rtol=2**-22, atol=0)


def test_comfyuis_markers_may_be_in_the_metadata(tmp_path):
    stored = {f"model.diffusion_model.{name}": value for name, value in load_file(COMFYUI).items()}
    layers = {
        name.split(".")[2]: json.loads(bytes(stored.pop(name).tolist()))
        for name in list(stored)
        if name.endswith("comfy_quant")
    }
    save_file(
        stored, tmp_path / "dit.safetensors", {"_quantization_metadata": json.dumps({"layers": layers})}
    )
    wanted = {f"model.diffusion_model.{name}": value for name, value in bs.load(COMFYUI).items()}
    assert contents(bs.load(tmp_path / "dit.safetensors")) == contents(wanted)


def test_comfyuis_nvfp4_is_never_silently_taken_for_modelopts(tmp_path):
    def without_marker(layer, *others):
        stored = load_file(COMFYUI)
        kept = {
            name: value for name, value in stored.items() if name.startswith((f"{layer}.weight", *others))
        }
        save_file(kept, tmp_path / "dit.safetensors")
        return tmp_path / "dit.safetensors"

    refusal(without_marker("padded_scales"), "swizzled", "comfy_quant")
    refusal(without_marker("whole", "fp8"), "ComfyUI", "'whole.weight'")
    with pytest.warns(UserWarning, match="If it is ComfyUI's"):
        bs.load(without_marker("whole"))


def write_gguf_nvfp4(path, rows, **floats):
    """Random blocks, and gguf's values for them. 0x7F is a scale of zero."""
    kind = gguf.GGMLQuantizationType.NVFP4
    blocks = torch.randint(256, (*rows, 2, 36), dtype=torch.uint8)
    blocks[..., :4] = torch.randint(0x7F, (*rows, 2, 4))
    blocks[..., 0, 0, 1] = 0x7F
    writer, data = gguf.GGUFWriter(path, "llama"), blocks.flatten(-2).numpy()
    writer.add_tensor("blk.0.ffn.weight", data, raw_dtype=kind)
    for name, value in floats.items():
        writer.add_tensor(f"blk.0.ffn.{name}", torch.tensor(value).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return torch.from_numpy(gguf.dequantize(data, kind))


@pytest.mark.parametrize(("rows", "scale"), [((8,), None), ((8,), [0.3]), ((3, 8), [0.3, 2.0, 0.01])])
def test_gguf_nvfp4_has_ggufs_values_times_its_tensor_scale(rows, scale, tmp_path):
    floats = {"scale": scale, "input_scale": [0.5]} if scale else {}
    values = write_gguf_nvfp4(tmp_path / "model.gguf", rows, **floats)
    tensors = bs.load(tmp_path / "model.gguf")
    assert set(tensors) == {"blk.0.ffn.weight", *(["blk.0.ffn.input_scale"] if scale else [])}
    assert tensors["blk.0.ffn.weight"].format == bs.NVFP4
    wanted = values * torch.tensor(scale or [1.0]).view(*rows[:-1], 1, 1)
    assert torch.equal(bs.dequantize(tensors["blk.0.ffn.weight"]), wanted)


def test_an_open_gguf_file_that_is_replaced(tmp_path):
    write_gguf_nvfp4(tmp_path / "model.gguf", (8,), input_scale=[0.5])
    opened = bs.open_checkpoint(tmp_path / "model.gguf")
    assert opened["blk.0.ffn.input_scale"] == 0.5
    write_gguf_nvfp4(tmp_path / "new.gguf", (8,), input_scale=[0.25])
    (tmp_path / "new.gguf").replace(tmp_path / "model.gguf")
    with pytest.raises(bs.CheckpointError, match="changed or replaced"):
        opened["blk.0.ffn.weight"]


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize("block", [(128, 128), (1, 32)], ids=str)
@pytest.mark.parametrize("shape", [(256, 384), (200, 160)], ids=str)
def test_fp8_in_blocks_of_powers_of_two_is_mxfp8(dtype, block, shape, tmp_path):
    whole, (n, k) = e4m3(256, 384), shape
    exponents = torch.randint(115, 130, (256 // block[0], 384 // block[1]), dtype=torch.uint8)
    scales = torch.exp2(exponents - 127.0) if dtype == torch.float32 else exponents.view(dtype)
    # transformers decodes only whole blocks.
    wanted = Fp8Dequantize(SimpleNamespace())._dequantize_one(whole, scales, torch.float32)[:n, :k]
    grid = scales[: -(-n // block[0]), : -(-k // block[1])]
    tensors = {"a.weight": whole[:n, :k].contiguous(), "a.weight_scale_inv": grid.contiguous()}
    config = {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": "ue8m0"}
    (w,) = bs.load(write(tmp_path, tensors, config)).values()
    assert w.format == bs.MXFP8
    assert torch.equal(bs.dequantize(w), wanted)


def test_fp8_with_a_static_input_scale(tmp_path):
    with editing((folder := copy_of("fp8_tensor", tmp_path)) / "model.safetensors") as stored:
        stored[f"{LAYER}.input_scale"] = torch.tensor(0.02)
    with editing(folder / "config.json") as config:
        config["quantization_config"]["activation_scheme"] = "static"
    layer = bs.load_model(folder).get_submodule(LAYER)
    assert (layer.activations, layer.input_scale) == (bs.FP8, None)


@pytest.mark.parametrize("location", ["output", "q_attn", "k_cache"])
def test_a_rotation_of_anything_but_an_input_is_refused(location, tmp_path):
    with editing((folder := copy_of("ct_rotated", tmp_path)) / "config.json") as config:
        steps = config["quantization_config"]["transform_config"]["config_groups"]["R2"]["apply"]
        steps[1]["location"] = location
    refusal(folder, "rotation 'R2'", location, "not supported")


def words(*shape, dtype=torch.int32):
    return torch.ones(shape, dtype=dtype)


FLOAT_BLOCKS = {"a.weight": e4m3(128, 128), "a.weight_scale_inv": torch.full((2, 2), 0.3)}
AWQ = {"a.qweight": words(128, 4), "a.qzeros": words(1, 4), "a.scales": torch.ones(1, 32).half()}
MLX_AFFINE = {
    "a.weight": words(8, 8, dtype=torch.uint32),
    "a.scales": torch.ones(8, 1),
    "a.biases": torch.ones(8, 1),
}
NF4 = {"a.weight": words(64, 1, dtype=torch.uint8), "a.weight.absmax": torch.ones(2)}
INT8 = {"a.weight": words(8, 32, dtype=torch.int8), "a.weight_scale": torch.ones(8, 1)}


@pytest.mark.parametrize(
    ("tensors", "config", "name"),
    [
        (FLOAT_BLOCKS, {"quant_method": "fp8", "weight_block_size": [64, 64]}, "block FP8 of 64 x 64"),
        (FLOAT_BLOCKS, None, "block FP8 of 64 x 64"),
        (AWQ, {"quant_method": "awq", "bits": 4, "version": "GEMV"}, "AWQ with the version 'gemv'"),
        (AWQ, {"quant_method": "awq", "bits": 8}, "asymmetric int8"),
        (AWQ | {"a.scales": torch.ones(1, 16).half()}, None, "AWQ with 8-bit"),
        (MLX_AFFINE, {"bits": 4, "group_size": 64}, "MLX's affine"),
        (MLX_AFFINE, None, "MLX's affine"),
        (NF4, {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (NF4, None, "bitsandbytes"),
        (INT8, {"quant_method": "modelopt", "quant_algo": "W8A8_SQ_PER_CHANNEL"}, "W8A8_SQ_PER_CHANNEL"),
        (INT8, None, "int8"),
        (INT8 | {"a.comfy_quant": marker(format="int8_tensorwise")}, None, "int8_tensorwise"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_scheme_is_refused_by_name_and_not_called_damaged(tensors, config, name, tmp_path_factory):
    message = refusal(write(tmp_path_factory.mktemp("case"), tensors, config), name, "not supported")
    assert not re.search("damage|mend|fetch|missing", message)


@pytest.mark.parametrize("pattern", ["re:(.*.*)*lm_head$", r"re:((\w|\w|\.)+)+!"])
def test_a_pattern_that_backtracks_does_not_hang(pattern, tmp_path):
    with editing((folder := copy_of("ct_mxfp4", tmp_path)) / "config.json") as config:
        config["quantization_config"]["ignore"].append(pattern)
    start = time.process_time()
    try:
        outcome = str(len(quantized_names(bs.load(folder))))
    except bs.CheckpointError as error:
        outcome = str(error)
    assert outcome == "7" or "takes too long" in outcome
    assert time.process_time() - start < 5
