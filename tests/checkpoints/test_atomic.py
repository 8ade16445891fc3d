"""A save that fails or is killed leaves what was there."""

import ctypes
import itertools
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

import tl_blockscaled as bs
from tests.checkpoints.helpers import contents, files_in


def tensors(value, count):
    return {f"layers.{n}.weight": bs.quantize(torch.full((4, 32), value), "nvfp4") for n in range(count)}


def save_until_killed(step, *arguments, **options):
    """Saves in a child that is killed before its nth operation on a file. Returns whether it was."""
    if (child := os.fork()) == 0:
        steps, status = itertools.count(), 1

        def count(event, _):
            if event.startswith(("open", "os.", "shutil.", "ctypes.")) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            torch.set_num_threads(1)
            sys.addaudithook(count)
            bs.save(*arguments, **options)
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", ["folder", "one.safetensors"])
def test_killed_at_any_step_it_leaves_the_old_or_the_new(name, tmp_path):
    target, old, new, seen = tmp_path / name, tensors(1.0, 3), tensors(2.0, 2), []
    for step in itertools.count():
        bs.save(old, target, "modelopt", shard_bytes=1)
        was_killed = save_until_killed(step, new, target, shard_bytes=1)
        seen.append([contents(old), contents(new)].index(contents(bs.load(target))))
        if not was_killed:
            break
    assert seen == sorted(seen)
    assert seen.count(0) > 10
    assert seen.count(1) > 1


def test_the_next_save_clears_what_a_killed_one_left(tmp_path):
    bs.save(tensors(1.0, 1), tmp_path / "out")
    (left := tmp_path / ".tl-blockscaled-partial-x" / "new").mkdir(parents=True)
    (left / "0.piece").write_text("half")
    bs.save(tensors(1.0, 1), tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]


def test_a_save_that_is_under_way_is_not_cleared(tmp_path):
    class Interleaved(dict):
        def __getitem__(self, name):
            bs.save(tensors(1.0, 1), tmp_path / "other")
            return super().__getitem__(name)

    bs.save(Interleaved(tensors(2.0, 2)), tmp_path / "out", shard_bytes=1)
    assert contents(bs.load(tmp_path / "out")) == contents(tensors(2.0, 2))


def test_a_failed_save_changes_nothing(tmp_path):
    bs.save(tensors(1.0, 3), tmp_path / "out", shard_bytes=1)
    before = files_in(tmp_path)
    with pytest.raises(TypeError):
        bs.save(tensors(2.0, 3) | {"last": None}, tmp_path / "out", shard_bytes=1)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("can_exchange", [True, False])
def test_old_shards_go_and_other_files_stay(can_exchange, tmp_path, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(ctypes, "CDLL", lambda *args, **kwargs: None)
    (out := tmp_path / "out" / "notes").mkdir(parents=True)
    (out / "model.safetensors").write_text("mine")
    bs.save(tensors(1.0, 3), out.parent, "modelopt", shard_bytes=1)
    bs.save(tensors(2.0, 1), out.parent)
    assert sorted(map(str, files_in(tmp_path))) == [
        "out/config.json",
        "out/model.safetensors",
        "out/notes/model.safetensors",
    ]
    assert (out / "model.safetensors").read_text() == "mine"


def test_over_its_own_source(tmp_path):
    bs.save(tensors(1.0, 3), tmp_path / "out", shard_bytes=1)
    bs.save(bs.open_checkpoint(tmp_path / "out"), tmp_path / "out", "modelopt")
    assert contents(bs.load(tmp_path / "out")) == contents(tensors(1.0, 3))


def test_the_working_directory_is_filled_but_never_swapped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bs.save(tensors(1.0, 1), ".")
    with pytest.raises(FileExistsError, match="working directory"):
        bs.save(tensors(2.0, 1), ".")
    assert contents(bs.load(".")) == contents(tensors(1.0, 1))


def test_another_kind_of_file_is_not_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="is a file"):
        bs.save(tensors(1.0, 1), tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("is_empty", [True, False])
@pytest.mark.parametrize("name", ["out", "absent/out"])
def test_saves_that_overlap_leave_one_whole_checkpoint(name, is_empty, tmp_path):
    out, jobs = tmp_path / name, {"slow": tensors(1.0, 2), "quick": tensors(2.0, 3)}

    class Slow(dict):
        def __getitem__(self, name):
            bs.save(jobs["quick"], out, config={"model_type": "quick"}, shard_bytes=1)
            return super().__getitem__(name)

    (tmp_path / "out").mkdir()
    if not is_empty:
        bs.save(tensors(3.0, 4), out, shard_bytes=1)
    with suppress(FileExistsError):
        bs.save(Slow(jobs["slow"]), out, config={"model_type": "slow"})
    job = json.loads((out / "config.json").read_text())["model_type"]
    assert contents(bs.load(out)) == contents(jobs[job])
    assert len(os.listdir(out)) == {"slow": 2, "quick": 5}[job]


def test_a_reader_beside_two_writers_never_mixes_checkpoints(tmp_path):
    out, jobs = tmp_path / "out", [tensors(1.0, 3), tensors(2.0, 3)]
    bs.save(jobs[0], out, shard_bytes=1)

    def write(job):
        for _ in range(15):
            bs.save(job, out, shard_bytes=1)

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, job) for job in jobs]
        while not all(writer.done() for writer in writers):
            with suppress(bs.CheckpointError, FileNotFoundError):
                assert contents(bs.load(out)) in map(contents, jobs)
        assert [writer.result() for writer in writers] == [None, None]
    assert contents(bs.load(out)) in map(contents, jobs)


@pytest.mark.parametrize(("name", "shard_bytes"), [("out", 1), ("out", 10**6), ("one.safetensors", 1)])
def test_an_open_checkpoint_never_mixes_two(name, shard_bytes, tmp_path):
    bs.save(tensors(1.0, 2), tmp_path / name, shard_bytes=shard_bytes)
    opened = bs.open_checkpoint(tmp_path / name)
    assert bs.dequantize(opened["layers.0.weight"]).mean().item() == pytest.approx(1)
    bs.save(tensors(2.0, 2), tmp_path / name, shard_bytes=shard_bytes)
    with pytest.raises(bs.CheckpointError, match="changed or replaced"):
        opened["layers.1.weight"]


@pytest.mark.parametrize("read", [bs.load, bs.open_checkpoint])
def test_a_change_of_directory_loses_nothing(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bs.save(tensors(1.0, 2), "model")
    (tmp_path / "model" / "tokenizer.json").write_text("{}")
    loaded = read("model")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    bs.save(loaded, "out")
    assert "tokenizer.json" in os.listdir("out")
    assert contents(bs.load("out")) == contents(tensors(1.0, 2))
