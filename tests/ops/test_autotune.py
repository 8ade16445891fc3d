"""The autotuner and its file. Times here are the emulation's, and say nothing of a GPU."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tl_blockscaled as bs
from tests.oracles.products import exact_operand
from tl_blockscaled.backends import tuning
from tl_blockscaled.backends.choose import choose, configs_for_all_m
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.backends.plan import Plan
from tl_blockscaled.ops import autotune
from tl_blockscaled.ops.call import forget_launches
from tl_blockscaled.ops.repacked import RepackedTensor
from tl_blockscaled.runtime import Recipe, typical_target
from tl_blockscaled.specs.gemm import GemmSpec

VERSION_1 = Path(__file__).parent / "stored" / "tuning_v1.json"
N, K = 256, 1024
BACKEND = backend_for(GemmSpec(N, K, bs.NVFP4, bs.NVFP4), typical_target("sm_120a"))
(W, W_VALUES), (A, A_VALUES) = exact_operand(N, K, 1), exact_operand(3, K, 2)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    path = tmp_path / "new folder" / "tuning.json"
    monkeypatch.setenv("TL_BLOCKSCALED_TUNING", str(path))
    yield path
    forget_launches()


@pytest.fixture
def stored(file):
    file.parent.mkdir()
    return Path(shutil.copy(VERSION_1, file))


@pytest.fixture
def two_tiles(monkeypatch):
    """Today's choice, and one that the chooser would not take."""
    monkeypatch.setattr(autotune, "shortlist", lambda backend, m, _: [unlikely(backend, m)])


def unlikely(backend, m):
    others = [each for each in backend.candidates(m) if each != choose(backend, m)]
    return min(others, key=lambda each: ("split K" not in str(each), backend.cost(each, m)))


def planned(monkeypatch):
    """Collects the config of every GEMM that is bound from here on."""
    configs, bind = [], Plan.bind

    def spy(plan, device):
        recipes = (step.action for step in plan.steps if isinstance(step.action, Recipe))
        configs.extend(str(each.arguments[1]) for each in recipes if each.factory.startswith("gemm"))
        return bind(plan, device)

    monkeypatch.setattr(Plan, "bind", spy)
    return configs


def told(m, arch="sm_120a"):
    return bs.explain(bs.quantize(torch.ones(m, K), "nvfp4"), W, arch=arch)


def test_a_version_1_file_decides_for_its_own_gpu_and_sizes(stored):
    assert [told(m).tile for m in (1, 8, 193, 256)] == ["128x8x256"] * 2 + ["128x64x128"] * 2
    assert "split K" in told(8).kernel
    assert "full-tile" in told(200).kernel
    assert "autotune measured" in told(8)
    assert not any("autotune" in each for each in (told(9), told(192), told(257), told(8, "sm_121a")))
    assert {"128x8x256", "128x64x128"} <= {config.geometry for config in configs_for_all_m(BACKEND)}


def test_a_winner_serves_fused_calls_too_but_not_experts(stored):
    a = bs.quantize(torch.ones(5, K), "nvfp4")
    gated = bs.explain(a, W, arch="sm_120a", gate=bs.swiglu, out_format="mxfp8")
    assert (gated.tile, "split K" in gated.kernel, "autotune" in gated) == ("128x8x256", True, True)
    assert "autotune" not in bs.explain(a, bs.stack([W, W]), arch="sm_120a", counts=[2, 3])


@pytest.mark.usefixtures("two_tiles")
@pytest.mark.parametrize(
    ("device", "arch", "a", "w"),
    [
        ("cpu", "sm_120a", A, W),
        ("cpu", "sm_120a", A_VALUES.bfloat16(), W),
        ("cpu", "sm_90a", A_VALUES.bfloat16(), RepackedTensor(W, torch.bfloat16)),
        ("cpu", "gfx1201", A, W),
        pytest.param("cuda", "sm_120a", A, W, marks=pytest.mark.gpu),
        pytest.param("cuda", None, A_VALUES.bfloat16(), W, marks=pytest.mark.gpu),
    ],
    ids=["block-scaled", "decoded", "repacked", "amd", "emulated on a GPU", "native"],
)
def test_linear_takes_the_winner_from_then_on(file, device, arch, a, w, monkeypatch):
    a, w = a.to(device), w if device == "cpu" else bs.prepare(w.to(device)) if arch is None else w.to(device)
    times = bs.autotune(a, w, out_dtype=torch.float32, emulate=arch)
    assert len(times) == 2
    assert 0 < min(times.values()) == next(iter(times.values()))
    (entry,) = json.loads(file.read_text())["entries"]
    assert (entry["m"], entry["n"], entry["k"], entry["emulated"]) == (3, N, K, arch is not None)

    configs = planned(monkeypatch)
    out = bs.linear(a, w, out_dtype=torch.float32, emulate=arch)
    assert configs == [next(iter(times))]
    assert torch.equal(out.cpu().double(), A_VALUES @ W_VALUES.T)
    assert ("autotune" in bs.explain(a, w, arch=arch)) == (arch is None)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a", "gfx950", "gfx1201"])
@pytest.mark.parametrize("format", [bs.MXFP4, bs.MXFP8], ids=str)
def test_a_remembered_tile_overrules_the_cost_on_every_backend(arch, format):
    a, w = torch.ones(100, K).bfloat16(), bs.quantize(torch.ones(N, K), format)
    backend = backend_for(GemmSpec(N, K, a.dtype, format), typical_target(arch))
    before, winner = bs.explain(a[:5], w, arch=arch), unlikely(backend, 100)
    tuning.remember(backend, 100, winner, {})
    assert choose(backend, 100) == choose(backend, 128) == winner
    assert "autotune measured" in bs.explain(a, w, arch=arch)
    after = bs.explain(a[:5], w, arch=arch)
    assert (after.kernel, after.tile) == (before.kernel, before.tile)


@pytest.mark.usefixtures("two_tiles")
def test_a_tile_that_disagrees_is_an_error_and_is_not_remembered(file, monkeypatch):
    run = autotune.run_gemm
    monkeypatch.setattr(
        autotune, "run_gemm", lambda given, pin: run(given, pin).roll(int("split" in str(pin.config)), 1)
    )
    with pytest.raises(RuntimeError, match=r"x8x256, swapped, split K and .* give different products"):
        bs.autotune(A, W, out_dtype=torch.float32, emulate="sm_120a")
    assert not file.exists()


def test_another_process_finds_what_was_remembered():
    tuning.remember(BACKEND, 100, next(each for each in BACKEND.candidates(100) if each.tile.k == 128), {})
    code = (
        "import torch, tl_blockscaled as bs\n"
        f"a, w = (bs.quantize(torch.ones(rows, {K}), 'nvfp4') for rows in (128, {N}))\n"
        "print(bs.explain(a, w, arch='sm_120a').tile)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "128x128x128"


def test_writers_keep_each_others_entries_and_what_they_do_not_know(stored):
    content = json.loads(stored.read_text())
    unknown = {"arch": "sm_999a", "tile": "of a later release"}
    stored.write_text(json.dumps(content | {"note": "kept", "entries": [*content["entries"], unknown]}))
    sizes = [2, *range(320, 1280, 64)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: tuning.remember(BACKEND, m, choose(BACKEND, m), {}), sizes))
    after = json.loads(stored.read_text())
    assert (after["version"], after["note"]) == (1, "kept")
    assert unknown in after["entries"]
    assert sorted(entry["m"] for entry in after["entries"] if entry != unknown) == sorted([200, *sizes])
    assert tuning.remembered(BACKEND)[8] == choose(BACKEND, 2)


def test_a_failed_write_leaves_the_old_file(stored, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        tuning.remember(BACKEND, 1, choose(BACKEND, 1), {})
    assert stored.read_bytes() == VERSION_1.read_bytes()
    assert not list(stored.parent.glob("*.part"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"version": 2}', "has version 2, and this release reads 1; upgrade"),
        (b'{"version": 1, "entr', "is not JSON"),
        (b"\xff\xfe\xff", "is not JSON"),
        (b"[]", "is not a tuning file"),
        (b'{"version": 1, "entries": [3]}', "is not a tuning file"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_left_alone(stored, text, message):
    stored.write_bytes(text)
    with pytest.warns(UserWarning, match=f"without tuning.*{message}"):
        assert "autotune" not in told(1)
    with pytest.raises(ValueError, match=f"tuning.json.*{message}.*TL_BLOCKSCALED_TUNING"):
        bs.autotune(A, W, emulate="sm_120a")
    assert stored.read_bytes() == text


def test_an_unusable_tile_costs_only_its_own_entry(stored):
    stored.write_text(stored.read_text().replace('"stages": 3', '"stages": 30'))
    with pytest.warns(UserWarning, match="M = 5, N = 256, K = 1024 .* cannot be used.*run autotune again"):
        assert "autotune" not in told(5)
    assert told(200).tile == "128x64x128"


@pytest.mark.parametrize(
    ("a", "emulate", "message"),
    [
        (A, None, r"move the tensors there with \.cuda\(\)"),
        (torch.ones(0, K), "sm_120a", "nothing to time"),
    ],
)
def test_autotune_refuses_by_name(a, emulate, message):
    with pytest.raises(ValueError, match=message):
        bs.autotune(a, W, emulate=emulate)
