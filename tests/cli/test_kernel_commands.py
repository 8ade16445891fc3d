"""`lower` and `bench`."""

import json

import pytest

from tl_blockscaled.cli import bench, main

SHAPE = ["--n", "256", "--k", "256"]


@pytest.mark.parametrize(
    ("emit", "text"), [("source", "__global__"), ("ptx", ".target sm_120a"), ("sass", "OMMA.SF")]
)
def test_lower_prints_each_stage(emit, text, capsys):
    assert main(["lower", *SHAPE, "--arch", "sm_120a", "--emit", emit, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert text in report[emit]
    assert 0 < report["resources"]["shared_bytes"] <= 101_376


def test_lower_names_the_architectures(capsys):
    assert main(["lower", *SHAPE, "--arch", "sm_75"]) == 1
    assert "choose from sm_90a" in capsys.readouterr().err


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bench_times_every_shape(device, capsys):
    command = ["bench", "--device", device, "--shapes", "256x256", "--m", "1", "20"]
    assert main([*command, "--json"]) == 0
    gemms = json.loads(capsys.readouterr().out)["gemms"]
    assert [(each["m"], each["n"], each["k"]) for each in gemms] == [(1, 256, 256), (20, 256, 256)]
    for each in gemms:
        assert min(each["microseconds"], each["bf16_microseconds"]) > 0
        # That of rounding to bfloat16.
        assert each["error"] == pytest.approx(1.7e-3, rel=0.3)
    assert main(command) == 0
    assert capsys.readouterr().out.count("256 x 256") == 2


def test_bench_gives_no_time_for_a_wrong_result(monkeypatch, capsys):
    linear = bench.linear
    monkeypatch.setattr(bench, "linear", lambda a, w: linear(a, w) * 1.02)
    assert main(["bench", "--device", "cpu", "--shapes", "32x32", "--m", "1"]) == 1
    assert "is wrong" in capsys.readouterr().err


def test_an_unforeseen_error_has_no_traceback_unless_asked(monkeypatch, capsys):
    monkeypatch.setattr(bench, "run", lambda _: {}["key"])
    assert main(["bench"]) == 1
    assert capsys.readouterr().err == "tl-blockscaled bench: KeyError('key'); --traceback shows where\n"
    with pytest.raises(KeyError):
        main(["--traceback", "bench"])
