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
from tl_blockscaled.ops import launch
from tl_blockscaled.ops.linear import forget_launches
from tl_blockscaled.ops.sm120 import choice, store
from tl_blockscaled.ops.target import typical_target

VERSION_1 = Path(__file__).parent / "stored" / "tuning_v1.json"
N, K = 256, 1024
SHAPE = choice.Shape(N, K, bs.NVFP4, bs.NVFP4, 170)
TUNING = store.Tuning(typical_target("sm_120a"), SHAPE)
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
    """The full tile, and one that the chooser would not take."""
    tile = next(tile for tile in choice.candidates(SHAPE, 3) if str(tile) == "128x8x256, swapped, split K")
    monkeypatch.setattr(choice, "candidates", lambda shape, m: (tile,))


def told(m, arch="sm_120a"):
    return bs.explain(bs.quantize(torch.ones(m, K), "nvfp4"), W, arch=arch)


def test_a_version_1_file_decides_for_its_own_gpu_and_sizes(stored):
    assert [told(m).tile for m in (1, 8, 193, 256)] == ["128x8x256"] * 2 + ["128x64x128"] * 2
    assert "split K" in told(8).kernel
    assert "full-tile" in told(200).kernel
    assert "autotune measured" in told(8)
    assert not any("autotune" in each for each in (told(9), told(192), told(257), told(8, "sm_121a")))
    prepared = launch.Call.of(TUNING.target, A, W, None, torch.bfloat16).problem.tiles()
    assert {(128, 8, 256), (128, 64, 128)} <= {tile.shape for tile in prepared}


@pytest.mark.usefixtures("two_tiles")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_linear_takes_the_winner_from_then_on(file, device, monkeypatch):
    a, w = A.to(device), W.to(device)
    times = bs.autotune(a, w, out_dtype=torch.float32, emulate="sm_120a")
    assert set(times) == {"128x128x256, not persistent", "128x8x256, swapped, split K"}
    assert 0 < min(times.values()) == next(iter(times.values()))
    (entry,) = json.loads(file.read_text())["entries"]
    assert next(iter(times)).startswith("x".join(map(str, entry["tile"]["shape"])))
    assert (entry["m"], entry["n"], entry["k"], entry["emulated"]) == (3, N, K, True)

    built, build = [], launch.build
    monkeypatch.setattr(launch, "build", lambda *args: built.append(list(args[1].shape)) or build(*args))
    out = bs.linear(a, w, out_dtype=torch.float32, emulate="sm_120a")
    assert built == [entry["tile"]["shape"]]
    assert torch.equal(out.cpu().double(), A_VALUES @ W_VALUES.T)
    assert "autotune" not in told(3)


@pytest.mark.usefixtures("two_tiles")
def test_a_tile_that_disagrees_is_an_error_and_is_not_remembered(file, monkeypatch):
    multiply = launch.multiply
    monkeypatch.setattr(launch, "multiply", lambda *args: multiply(*args).roll(int(args[-1].n == 8), 1))
    with pytest.raises(RuntimeError, match=r"128x8x256, swapped, split K and .* give different products"):
        bs.autotune(A, W, out_dtype=torch.float32, emulate="sm_120a")
    assert not file.exists()


def test_another_process_finds_what_was_remembered():
    TUNING.remember(100, next(tile for tile in choice.candidates(SHAPE, 100) if tile.k == 128), {})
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
        list(pool.map(lambda m: TUNING.remember(m, choice.choose(SHAPE, m), {}), sizes))
    after = json.loads(stored.read_text())
    assert (after["version"], after["note"]) == (1, "kept")
    assert unknown in after["entries"]
    assert sorted(entry["m"] for entry in after["entries"] if entry != unknown) == sorted([200, *sizes])
    assert TUNING.winners()[8] == choice.choose(SHAPE, 2)


def test_a_failed_write_leaves_the_old_file(stored, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        TUNING.remember(1, choice.choose(SHAPE, 1), {})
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
        (A, "sm_90a", "sm_90a has none for nvfp4 x nvfp4"),
        (torch.ones(3, K), "sm_120a", "sm_120a has none for torch.float32 x nvfp4"),
        (torch.ones(0, K), "sm_120a", "nothing to time"),
    ],
)
def test_autotune_refuses_by_name(a, emulate, message):
    with pytest.raises(ValueError, match=message):
        bs.autotune(a, W, emulate=emulate)
