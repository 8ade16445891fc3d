"""A command never changes its source, or a file that it was not told to replace."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import tl_blockscaled as bs
from tests.checkpoints.helpers import files_in, quantized_names
from tl_blockscaled.cli import main

UP, DOWN = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"
SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]


@pytest.fixture(autouse=True)
def _sources(tmp_path, monkeypatch):
    """ "model" and "shards", and links of each kind to them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    tensors = {UP: torch.randn(32, 64), DOWN: torch.randn(64, 32)}
    for folder in map(Path, ("model", "shards", "links", "chain", "out")):
        folder.mkdir()
    for folder in map(Path, ("model", "shards")):
        (folder / "config.json").write_text('{"model_type": "unheard"}')
        (folder / "tokenizer.json").write_text('{"of": "the model"}')
    save_file(tensors, "model/model.safetensors")
    for name, file in zip(tensors, SHARDS, strict=True):
        save_file({name: tensors[name]}, f"shards/{file}")
    index = {"weight_map": dict(zip(tensors, SHARDS, strict=True))}
    Path("shards/model.safetensors.index.json").write_text(json.dumps(index))
    for name in os.listdir("model"):
        Path("links", name).symlink_to(tmp_path / "model" / name)
        Path("chain", name).symlink_to(f"../links/{name}")
    Path("alias").symlink_to("model")
    Path("soft.safetensors").symlink_to("model/model.safetensors")
    os.link("model/model.safetensors", "hard.safetensors")


@pytest.mark.parametrize("command", ["quantize", "convert"])
@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("model", "model/"),
        ("model", "out/../model"),
        ("model", "absent/../model"),
        ("model", "~/model"),
        ("model", "alias"),
        ("alias", "model"),
        ("links", "model"),
        ("chain", "links"),
        ("chain", "model"),
        ("model", "model/model.safetensors"),
        ("model", "soft.safetensors"),
        ("soft.safetensors", "model"),
        ("hard.safetensors", "model/model.safetensors"),
        ("model/model.safetensors", "model"),
        (f"shards/{SHARDS[0]}", "shards"),
        ("shards", f"shards/{SHARDS[1]}"),
        ("shards/model.safetensors.index.json", "shards"),
    ],
)
def test_the_source_is_never_the_output(command, source, output, capsys, tmp_path):
    before = files_in(tmp_path)
    assert main([command, source, output, "--overwrite"]) == 1
    assert "is the source, or part of it" in capsys.readouterr().err
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("output", ["links", "copy", "model/quantized", "model/quantized.safetensors", "."])
def test_an_output_near_the_source_spares_it(output):
    shutil.copytree("model", "copy", copy_function=os.link)
    before = files_in(Path("model"))
    assert main(["quantize", "model", output, "--overwrite"]) == 0
    assert len(quantized_names(bs.load(output))) == 2
    assert before.items() <= files_in(Path("model")).items()
    assert quantized_names(bs.load("model")) == []


def test_a_source_inside_the_checkpoint_that_is_replaced_stays():
    shutil.copytree("model", "shards/original")
    before = files_in(Path("shards/original"))
    assert main(["quantize", "shards/original", "shards", "--overwrite"]) == 0
    assert files_in(Path("shards/original")) == before


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "config.json", "hf_quant_config.json", "model.safetensors"]
)
def test_a_file_of_the_users_is_replaced_only_with_overwrite(name, capsys):
    Path("out", name).write_text('{"of": "the user"}')
    before = files_in(Path("out"))
    assert main(["quantize", "model", "out"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert files_in(Path("out")) == before
    assert main(["quantize", "model", "out", "--overwrite"]) == 0
    assert len(quantized_names(bs.load("out"))) == 2


def test_other_files_of_the_users_stay():
    Path("model/README.md").write_text("the model's")
    mine = {Path(name): b"mine" for name in ("README.md", "notes.txt", "adapter_model.safetensors")}
    for name, data in mine.items():
        ("out" / name).write_bytes(data)
    for options in ([], ["--overwrite"]):
        assert main(["quantize", "model", "out", *options]) == 0
        assert mine.items() <= files_in(Path("out")).items()


def test_a_link_in_the_output_is_replaced_and_not_written_through():
    Path("mine.json").write_text('{"of": "the user"}')
    for name in ("tokenizer.json", "config.json"):
        Path("out", name).symlink_to("../mine.json")
    assert main(["quantize", "model", "out", "--overwrite"]) == 0
    assert Path("mine.json").read_text() == '{"of": "the user"}'


def test_save_keeps_the_users_files_in_a_folder_with_no_checkpoint():
    Path("out/tokenizer.json").write_text('{"of": "the user"}')
    with pytest.warns(UserWarning, match=r"has its own tokenizer\.json"):
        bs.save(bs.load("model"), "out")
    assert Path("out/tokenizer.json").read_text() == '{"of": "the user"}'
    Path("app").mkdir()
    Path("app/config.json").write_text('{"port": 80}')
    with pytest.raises(FileExistsError, match="describes no model"):
        bs.save(bs.load("model"), "app")
    assert os.listdir("app") == ["config.json"]


@pytest.mark.parametrize(
    ("source", "output"),
    [(f"shards/{SHARDS[0]}", "shards"), ("shards", f"shards/{SHARDS[1]}"), ("links", "model")],
)
@pytest.mark.parametrize("read", [bs.load, bs.open_checkpoint])
def test_save_does_not_replace_part_of_its_source_or_more(read, source, output, tmp_path):
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match="is the source, or part of it"):
        bs.save(read(source), output)
    assert files_in(tmp_path) == before
