"""`quantize`, `convert` and `inspect`, and the example that uses their output."""

import json
import re
import runpy
import sys
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import tl_blockscaled as bs
from maint.capture_layers import MODEL
from tests.checkpoints.helpers import (
    FIXTURES,
    LAYER,
    TOKENS,
    bytes_of,
    contents,
    files_in,
    relative_error,
    tiny_llama,
)
from tl_blockscaled.checkpoints.stored import Stored
from tl_blockscaled.cli import main

WORDS = "abcdefghijklmnop"


@pytest.fixture
def model(hub):
    """A small model in the folder "model", and by the name "some/model"."""
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    for folder in (Path("model"), hub.folder / "some" / "model"):
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        tiny_llama().save_pretrained(folder)
    return load_file("model/model.safetensors")


@pytest.fixture
def report(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(("source", "flavor"), [("model", "compressed-tensors"), ("some/model", "ModelOpt")])
def test_fused_layers_are_quantized_as_one_matrix(model, report, source, flavor):
    assert report("quantize", source, "out", "--flavor", flavor)["quantized"] == {"nvfp4": 14}
    tensors = bs.load("out")
    for layers in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"], ["mlp.down"]):
        names = [f"model.layers.1.{layer}_proj.weight" for layer in layers]
        fused = bs.quantize(torch.cat([model[name] for name in names]), "nvfp4", "search")
        assert torch.equal(torch.cat([bs.dequantize(tensors[name]) for name in names]), bs.dequantize(fused))
    assert all(torch.equal(tensors[name], model[name]) for name in model if "_proj" not in name)
    assert Path("out/tokenizer.json").read_bytes() == Path("model/tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ("--separate-scales --rule nearest", {"format": "nvfp4"}),
        ("--weights mxfp4 --rule floor --activations mxfp8", {"format": "mxfp4", "rule": "floor"}),
        ("--weights int4", {"format": "int4", "group_size": 64}),
        ("--weights int4 --group-size row", {"format": "int4", "group_size": "row"}),
    ],
)
def test_options_reach_the_quantizer(model, report, options, arguments):
    report("quantize", "model/model.safetensors", "out.safetensors", *options.split())
    name = f"{LAYER}.weight"
    assert bytes_of(bs.load("out.safetensors")[name]) == bytes_of(bs.quantize(model[name], **arguments))
    activations = report("inspect", "out.safetensors")["tensors"][name]["activations"]
    assert activations == ("mxfp8" if "--activations" in options else None)


def test_layers_are_chosen_by_pattern_and_must_fill_their_blocks(model, report):
    patterns = "--include", "*.mlp.*", "--include", "lm_head", "--exclude", "*.0.*"
    done = report("quantize", "model", "out", "--weights", "int4", "--group-size", 128, *patterns)
    assert done["quantized"] == {"int4/128": 1}
    assert done["left_unquantized"] == [
        "lm_head.weight",
        *(f"model.layers.1.mlp.{n}_proj.weight" for n in ("gate", "up")),
    ]


def test_calibration_lowers_the_error_on_such_text(model, report):
    ids = torch.randint(16, (1, 512), generator=torch.Generator().manual_seed(0))
    Path("text").write_text(" ".join(WORDS[index] for index in ids[0, :384]))
    report("quantize", "model", "plain")
    options = "--calibrate", "text", "--samples", 3, "--sample-tokens", 128, "--activations", "nvfp4"
    assert report("quantize", "model", "calibrated", *options)["rule"] == "calibrated"
    exact, plain, calibrated = (
        bs.load_model(folder, dtype=torch.float32, activations=None)(ids[:, 384:]).logits
        for folder in ("model", "plain", "calibrated")
    )
    assert relative_error(calibrated, exact) < 0.7 * relative_error(plain, exact)
    tensors = bs.load("calibrated")
    assert tensors[f"{LAYER}.input_scale"] > 0
    assert all(bytes_of(tensors[name]) == bytes_of(model[name]) for name in model if "_proj" not in name)


@pytest.mark.gpu
def test_a_gpu_writes_the_same_files_and_runs_them(model, report):
    for device in ("cpu", "cuda"):
        report("quantize", "model", device, "--rule", "nearest", "--include", "*.up_proj", "--device", device)
    assert contents(bs.load("cuda")) == contents(bs.load("cpu"))
    on_cpu, on_gpu = (bs.load_model("cpu", each)(TOKENS.to(each)).logits.cpu() for each in ("cpu", "cuda"))
    assert relative_error(on_gpu, on_cpu) < 0.03


def test_tensors_are_read_one_at_a_time(hub, report, monkeypatch):
    save_file(
        {f"{n}.{part}_proj.weight": torch.randn(4, 32) for n in range(5) for part in "qkv"}, "in.safetensors"
    )
    read, references, alive = Stored.read, [], []

    def counted(self):
        alive.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(tensor := read(self)))
        return tensor

    monkeypatch.setattr(Stored, "read", counted)
    report("quantize", "in.safetensors", "out")
    assert alive == [0] * 30


def test_convert_keeps_every_bit_there_and_back(hub, report):
    report("convert", FIXTURES / "modelopt_nvfp4", "there")
    assert report("inspect", "there")["flavors"] == ["compressed-tensors"]
    report("convert", "there", "back", "--flavor", "modelopt")
    original = load_file(FIXTURES / "modelopt_nvfp4" / "model.safetensors")
    assert contents(load_file("back/model.safetensors")) == contents(original)


@pytest.mark.parametrize("fixture", ["autoround", "gguf", "gpt_oss"])
def test_convert_from_other_tools(hub, capsys, fixture):
    assert main(["convert", str(FIXTURES / fixture), "out"]) == 0
    assert ("convert: warning: " in capsys.readouterr().err) == (fixture == "gpt_oss")
    assert contents(bs.load("out")) == contents(bs.load(FIXTURES / fixture))


def test_inspect(report, capsys):
    found = report("inspect", FIXTURES / "modelopt_nvfp4")
    assert found["tensors"][f"{LAYER}.weight"] == {
        "format": "nvfp4",
        "group_size": 16,
        "activations": "nvfp4",
        "shape": [32, 64],
        "bytes": 32 * 32 + 32 * 4 + 4,
        "file": "model.safetensors",
    }
    assert main(["inspect", str(FIXTURES / "autoround")]) == 0
    assert re.search(
        r"model\.layers\.\*\.mlp\.down_proj\.weight +int4/32 +64 x 96 +1 ", capsys.readouterr().out
    )


def test_a_name_in_a_file_stays_text(hub, capsys):
    save_file({"a\x1b[2J\nb": torch.ones(1)}, "odd.safetensors")
    assert main(["inspect", "odd.safetensors"]) == 0
    assert r"a\x1b[2J\nb" in capsys.readouterr().out


def test_a_terminal_gets_a_progress_bar(model, capsys, monkeypatch):
    capsys.readouterr()
    assert main(["quantize", "model", "quiet"]) == 0
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["quantize", "model", "out"]) == 0
    assert "/21" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize model done", "add --overwrite"),
        ("quantize model ./model --overwrite", "is the source"),
        ("quantize model model/model.safetensors --overwrite", "is the source"),
        ("quantize done out", "nvfp4 already"),
        ("quantize model out --exclude typo", "'typo' matches none"),
        ("quantize model out --activations nvfp4", "add --calibrate"),
        ("quantize model out --rule even", "no scale rule 'even'"),
        ("quantize model out --weights int4 --flavor modelopt", "modelopt has no name"),
        ("quantize model out --device cuda:99", "no GPU"),
        ("quantize model out --calibrate absent", "absent"),
        ("quantize model out --calibrate nan.safetensors", "not UTF-8"),
        ("quantize nan.safetensors done --overwrite", "'z.weight': it holds NaN"),
        ("convert done out --activations nvfp4", "input_scale"),
        ("inspect no/model", "404"),
        ("inspect model/tokenizer.json", "not a whole safetensors file"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(model, report, capsys, command, message):
    report("quantize", "model", "done", "--rule", "nearest")
    save_file({"a.weight": torch.ones(2, 16), "z.weight": torch.full((2, 16), torch.nan)}, "nan.safetensors")
    before = files_in(Path())
    assert main([*command.split(), "--json"]) == 1
    out, err = capsys.readouterr()
    assert err == f"tl-blockscaled {command.split()[0]}: {json.loads(out)['error']}\n"
    assert message in err
    assert files_in(Path()) == before


def test_a_real_model_answers_after_one_command(tmp_path, report, capsys, monkeypatch):
    assert report("quantize", MODEL, tmp_path, "--rule", "nearest")["quantized"] == {"nvfp4": 210}
    example = Path(__file__).parents[2] / "examples" / "generate.py"
    monkeypatch.setattr(sys, "argv", ["generate.py", str(tmp_path), "--tokens", "7"])
    runpy.run_path(str(example), run_name="__main__")
    assert "Paris" in capsys.readouterr().out
