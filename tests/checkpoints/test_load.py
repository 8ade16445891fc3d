"""Checkpoints that other tools wrote, against the values that those tools give for them."""

import codecs
import json
import pickle
import re
import subprocess
import sys
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file, save_file

import tl_blockscaled as bs
from tests.checkpoints.helpers import FIXTURES, LAYER, contents, copy_of, editing, expected

# The tolerance is the tool's own rounding: it multiplies the two scales first, or it works in 16 bits.
SOURCES = {
    "modelopt_nvfp4": ("nvfp4", 2**-22),
    "modelopt_nvfp4_a16": ("nvfp4", 2**-22),
    "modelopt_mxfp4": ("mxfp4", 0),
    "modelopt_awq": ("nvfp4", 2**-22),
    "modelopt_experts": ("nvfp4", 2**-22),
    "ct_nvfp4": ("nvfp4", 2**-8),
    "ct_mxfp4": ("mxfp4", 0),
    "ct_mxfp6": ("mxfp6_e2m3", 0),
    "ct_mxfp8": ("mxfp8", 0),
    "ct_fp8": ("fp8", 2**-8),
    "ct_int4": ("int4", 2**-8),
    "ct_int4_fp8": ("int4", 2**-8),
    "ct_rotated": ("mxfp4", 0),
    "fp8_blocks": ("mxfp8", 0),
    "fp8_tensor": ("fp8", 0),
    "autoround": ("int4", 2**-11),
    "autoround_gptq": ("int4", 2**-11),
    "gpt_oss": ("mxfp4", 0),
    "ct_uint4": ("uint4", 2**-8),
    "autoround_asymmetric": ("uint4", 2**-11),
    "gptq_asymmetric": ("uint4", 0),
    "awq": ("uint4", 0),
    "block_fp8": ("fp8_block", 0),
    "block_fp8_ct": ("fp8_block", 0),
    "block_fp8_modelopt": ("fp8_block", 0),
}


@pytest.mark.parametrize("fixture", SOURCES)
def test_weights_have_the_tools_own_values(fixture):
    (format, tolerance), tensors, wanted = SOURCES[fixture], bs.load(FIXTURES / fixture), expected(fixture)
    wanted.pop("logits", None)
    assert {name for name, value in tensors.items() if isinstance(value, bs.QuantizedTensor)} == set(wanted)
    for name, rows in wanted.items():
        assert tensors[name].format.name == format
        torch.testing.assert_close(bs.dequantize(tensors[name])[..., ::9, :], rows, rtol=tolerance, atol=0)


def test_gguf_has_ggufs_own_values():
    tensors, wanted = bs.load(FIXTURES / "gguf" / "model.gguf"), expected("gguf")
    kinds = {name: str(getattr(value, "format", None) or value.dtype) for name, value in tensors.items()}
    assert kinds == {
        "mxfp4.weight": "mxfp4",
        "experts.weight": "mxfp4",
        "q4_0.weight": "int4",
        "q8_0.weight": "torch.float32",
        "f32.weight": "torch.float32",
        "f16.weight": "torch.float16",
        "bf16.weight": "torch.bfloat16",
    }
    for name, value in tensors.items():
        values = bs.dequantize(value) if isinstance(value, bs.QuantizedTensor) else value.float()
        assert torch.equal(values[..., ::9, :], wanted[name]), name


@pytest.mark.parametrize(
    "fixture", [name for name in SOURCES if name != "ct_int4_fp8" and "asymmetric" not in name]
)
def test_a_file_needs_no_config(fixture, tmp_path):
    stored = {k: v for file in (FIXTURES / fixture).glob("*.safetensors") for k, v in load_file(file).items()}
    save_file(stored, tmp_path / "alone.safetensors")
    (tmp_path / "config.json").write_text("another model's")
    assert contents(bs.load(tmp_path / "alone.safetensors")) == contents(bs.load(FIXTURES / fixture))


def test_an_input_scale_multiplies():
    assert bs.load(FIXTURES / "ct_nvfp4")[f"{LAYER}.input_scale"].item() == pytest.approx(5 / (6 * 448))


def test_plain_tensors_come_as_they_are():
    stored, tensors = load_file(FIXTURES / "ct_int4" / "model.safetensors"), bs.load(FIXTURES / "ct_int4")
    plain = {name: value for name, value in stored.items() if "_proj" not in name}
    assert contents({name: value for name, value in tensors.items() if "_proj" not in name}) == contents(
        plain
    )


def test_an_open_checkpoint_reads_on_demand(tmp_path):
    folder = copy_of("ct_mxfp4", tmp_path)
    checkpoint = bs.open_checkpoint(folder)
    with editing(folder / "model.safetensors") as stored:
        stored[f"{LAYER}.weight_packed"].fill_(0x22)
        stored[f"{LAYER}.weight_scale"].fill_(128)
    assert torch.equal(bs.dequantize(checkpoint[f"{LAYER}.weight"]), torch.full((32, 64), 2.0))


def test_what_is_loaded_goes_to_its_device_and_pickles_as_a_dict():
    assert {value.device.type for value in bs.load(FIXTURES / "ct_nvfp4", "meta").values()} == {"meta"}
    assert type(pickle.loads(pickle.dumps(bs.load(FIXTURES / "ct_nvfp4")))) is dict


@pytest.mark.parametrize(
    ("k", "group", "ours"), [(512, 256, 128), (96, 64, 64), (40, 128, "row"), (96, -1, "row")]
)
@pytest.mark.parametrize("zeros", [0x77777777, 0x88888888 - 2**32])
def test_gptq_groups_of_any_size(tmp_path, k, group, ours, zeros):
    generator, size = torch.Generator().manual_seed(0), k if group == -1 else group
    codes = torch.randint(16, (k, 8), generator=generator)
    scales = torch.randn(-(-k // size), 8, generator=generator).half()
    words = sum(codes[nibble::8] << 4 * nibble for nibble in range(8)).int()
    qzeros = torch.full((len(scales), 1), zeros, dtype=torch.int32)
    save_file({"a.qweight": words, "a.scales": scales, "a.qzeros": qzeros}, tmp_path / "model.safetensors")
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": group}))
    w = bs.load(tmp_path)["a.weight"]
    assert w.format.group_size == ours
    assert torch.equal(bs.dequantize(w), ((codes - 8) * scales.float()[torch.arange(k) // size]).T)


def test_fp8_with_one_scale(tmp_path):
    codes = torch.arange(32.0).view(2, 16).to(torch.float8_e4m3fn)
    save_file({"a.weight": codes, "a.weight_scale": torch.tensor(0.3)}, tmp_path / "model.safetensors")
    assert torch.equal(bs.dequantize(bs.load(tmp_path)["a.weight"]), codes.float() * 0.3)


def swap_case(text):
    """Of every key and word, but not of layers' names, files' names or JSON's own."""
    kept = r'"(?:Linear|lm_head|model[.-][^"]*)"'
    return re.sub(rf'({kept})|"[^"]*"', lambda match: match[1] or match[0].swapcase(), text)


@pytest.mark.parametrize("fixture", ["modelopt_nvfp4", "ct_nvfp4", "ct_mxfp6", "autoround", "gpt_oss"])
@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: swap_case(text).replace("LM_HEAD.WEIGHT", "lm_head.weight").encode(),
    ],
    ids=["BOM and CRLF", "UTF-16", "case"],
)
def test_an_untidy_config_loads_like_a_clean_one(fixture, encode, tmp_path):
    folder = copy_of(fixture, tmp_path)
    for file in folder.glob("*.json"):
        file.write_bytes(encode(file.read_text()))
    untidy, clean = bs.load(folder), bs.load(FIXTURES / fixture)
    assert contents(untidy) == contents(clean)
    assert [e.activations for e in untidy._origin.entries.values()] == [
        e.activations for e in clean._origin.entries.values()
    ]


def test_a_class_of_layers_in_lower_case(tmp_path):
    file = copy_of("ct_nvfp4", tmp_path) / "config.json"
    text = file.read_text()
    assert '"Linear"' in text
    file.write_text(text.lower())
    assert contents(bs.load(file.parent)) == contents(bs.load(FIXTURES / "ct_nvfp4"))


def test_a_model_by_name(hub):
    copy_of("ct_nvfp4", hub.folder / "some")
    (hub.folder / "some" / "ct_nvfp4" / "consolidated.safetensors").write_text("a second copy")
    assert contents(bs.load("some/ct_nvfp4")) == contents(bs.load(FIXTURES / "ct_nvfp4"))
    assert "consolidated.safetensors" not in hub.downloaded


def test_a_gguf_file_by_name(hub):
    copy_of("gguf", hub.folder / "some")
    assert contents(bs.load("some/gguf/model.gguf")) == contents(bs.load(FIXTURES / "gguf"))


def test_the_extras_are_optional():
    script = """
import sys
sys.modules.update(dict.fromkeys(["safetensors", "huggingface_hub", "gguf", "transformers", "tilelang"]))
import tl_blockscaled as bs, tl_blockscaled.cli
for load, source in zip([bs.load] * 3 + [bs.load_model], ["ct_fp8", "gguf", "some/model", "ct_fp8"]):
    try:
        load(source)
    except ImportError as error:
        print(error)
"""
    environment = {"PYTHONPATH": str(FIXTURES.parents[2])}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=FIXTURES, env=environment, capture_output=True, text=True
    )
    extras = re.findall(r"pip install 'tl_blockscaled\[(\w+)\]'", done.stdout)
    assert extras == ["checkpoints", "gguf", "checkpoints", "transformers"], done.stderr


def test_one_shard_alone():
    assert "lm_head.weight" in bs.load(FIXTURES / "ct_nvfp4" / "model-00002-of-00002.safetensors")


def test_embeddings_may_have_a_scheme_of_their_own(tmp_path):
    formats = {"a.weight": "mxfp4", "embed_tokens.weight": "mxfp8"}
    bs.save({name: bs.quantize(torch.ones(2, 32), format) for name, format in formats.items()}, tmp_path)
    with editing(tmp_path / "config.json") as config:
        linear, embedding = config["quantization_config"]["config_groups"].values()
        linear["targets"], embedding["targets"] = ["Linear"], ["Embedding"]
    assert {name: value.format.name for name, value in bs.load(tmp_path).items()} == formats


def test_auto_round_names_its_activations(tmp_path):
    with editing((folder := copy_of("ct_mxfp4", tmp_path)) / "config.json") as config:
        config["quantization_config"] = {"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}
        config["quantization_config"] |= {"act_bits": 8, "act_data_type": "mx_fp_rceil"}
    assert bs.load_model(folder).get_submodule(LAYER).activations == bs.MXFP8


def test_a_header_is_parsed_once_however_many_tensors_it_lists(tmp_path, monkeypatch):
    dtypes, shapes = (torch.bool, torch.bfloat16, torch.float8_e5m2, torch.int64), ((), (0, 3), (5,), (3, 7))
    tensors = {f"{shape} {dtype}": (9 * torch.rand(shape)).to(dtype) for shape in shapes for dtype in dtypes}
    safetensors.torch.save_file(tensors, tmp_path / "many.safetensors")
    monkeypatch.setattr(safetensors, "safe_open", Mock(wraps=safetensors.safe_open))
    assert contents(bs.load(tmp_path / "many.safetensors")) == contents(tensors)
    assert safetensors.safe_open.call_count == 1
