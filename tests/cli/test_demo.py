import json
import re

import pytest
import torch
from safetensors.torch import save_file

from tl_blockscaled.cli import demo, main


@pytest.fixture
def checked_shapes(monkeypatch):
    shapes = []
    monkeypatch.setattr(demo, "_check_kernel", lambda *shape: shapes.append(shape))
    return shapes


def test_the_demo_runs_the_main_job(hub, capsys):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    rows = re.findall(r"([\d.]+) dB +([\d.]+)% +(\S+)", out)
    assert len(rows) == 3
    for decibels, percent, arithmetic in rows:
        # Each Gaussian operand is 9.5% off, and the two errors add in quadrature.
        assert float(decibels) == pytest.approx(20.4, abs=0.2)
        assert float(percent) == pytest.approx(13.4, abs=0.4)
        assert 0 < float(arithmetic) < 1e-6
    assert "all 128 MMAs of its main loop follow the selector contract" in out
    assert "128 OMMA.SF" in out


@pytest.mark.parametrize("source", ["hub/some/model", "some/model"])
def test_a_sharded_model_from_a_folder_or_by_name(hub, checked_shapes, capsys, source):
    (folder := hub.folder / "some" / "model").mkdir(parents=True)
    save_file({"a": torch.randn(8, 40), "norm": torch.ones(8)}, folder / "one.safetensors")
    save_file({"b": torch.randn(8, 40).half(), "c": torch.zeros(3, 64)}, folder / "two.safetensors")
    shards = {"a": "one.safetensors", "b": "two.safetensors", "c": "two.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert main(["demo", source]) == 0
    out = capsys.readouterr().out
    assert re.findall(r"^ +(\d+ x \d+) +(\d+)", out, re.MULTILINE) == [("8 x 40", "2"), ("3 x 64", "1")]
    assert "matrices: 1" in out
    assert checked_shapes == [(8, 40)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.safetensors", "there is no file or folder"),
        ("./missing", "there is no file or folder"),
        ("no/model", "404 for no/model"),
        ("empty", "holds no .safetensors file"),
        ("cut.safetensors", "not a whole safetensors file"),
        ("no matrix.safetensors", "holds no finite"),
    ],
)
def test_an_error_is_one_line(hub, tmp_path, capsys, source, message):
    (tmp_path / "empty").mkdir()
    save_file({"ints": torch.eye(2).int(), "nan": torch.eye(2) * torch.nan}, "no matrix.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "no matrix.safetensors").read_bytes()[:-3])
    assert main(["demo", source]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert source in line
    assert message in line


def test_a_wrong_product_fails_the_demo(checked_shapes, monkeypatch, capsys):
    linear = demo.linear
    monkeypatch.setattr(demo, "linear", lambda *args, **kwargs: linear(*args, **kwargs) * 1.001)
    assert main(["demo"]) == 1
    assert "from float64" in capsys.readouterr().err


def test_a_broken_contract_fails_the_demo(monkeypatch, capsys):
    parse_issues = demo.parse_issues
    monkeypatch.setattr(demo, "parse_issues", lambda lowered: parse_issues(lowered)[::-1])
    assert main(["demo"]) == 1
    assert "does not follow the selector contract" in capsys.readouterr().err
