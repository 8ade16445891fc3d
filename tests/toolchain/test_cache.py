import errno
import multiprocessing
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tl_blockscaled.toolchain.cache import cached

FILES = {"kernel.cubin": bytes(range(256)) * 64}


class Build:
    """Counts its runs in a file, so that those of other processes count too."""

    def __init__(self, log):
        self.log = log

    def __call__(self):
        with self.log.open("a") as log:
            log.write("x")
        return FILES

    @property
    def runs(self):
        return len(self.log.read_text())


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TILELANG_DISABLE_CACHE", raising=False)
    return Build(tmp_path / "log")


def test_only_new_inputs_are_built(build):
    assert [cached([key], build) for key in ("a", "a", "b", "a")] == [FILES] * 4
    assert build.runs == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_eight_processes_build_once(build):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(8)

    def slow_build():
        time.sleep(0.2)
        return build()

    def race():
        start.wait(60)
        assert cached(["a"], slow_build) == FILES

    processes = [context.Process(target=race, daemon=True) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 8
    assert build.runs == 1


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "one bit": lambda content: content[:999] + bytes([content[999] ^ 1]) + content[1000:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(build, tmp_path, damage):
    cached(["a"], build)
    (entry,) = tmp_path.rglob("*.zip")
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert cached(["a"], build) == cached(["a"], build) == FILES
    assert build.runs == 2


def test_no_flipped_bit_gives_other_files(build, tmp_path):
    files = {"kernel.cu": b"source", "kernel.cubin": b"binary"}
    cached(["a"], lambda: files)
    (entry,) = tmp_path.rglob("*.zip")
    whole = entry.read_bytes()
    for bit in range(8 * len(whole)):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        entry.write_bytes(damaged)
        assert cached(["a"], lambda: files) == files, bit


def test_a_failed_build_leaves_no_entry_and_no_lock(build):
    with pytest.raises(ZeroDivisionError):
        cached(["a"], lambda: 1 / 0)
    assert cached(["a"], build) == FILES


def test_a_folder_that_cannot_be_written_is_a_warning(build, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="set TILELANG_CACHE_DIR"):
        assert cached(["a"], build) == FILES


def test_a_full_disk_is_a_warning_and_leaves_no_part_of_an_entry(build, tmp_path, monkeypatch):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.warns(UserWarning, match="No space left on device"):
        assert cached(["a"], build) == FILES
    assert [path for path in tmp_path.glob("cache/*/*") if path.suffix != ".lock"] == []


def test_a_folder_that_tilelang_cannot_make_names_the_setting(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "file" / "cache"))
    script = "import tl_blockscaled as bs; print('imported'); bs.compile_gemm(128, 128, arch='sm_120a')"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.stdout == "imported\n"
    assert "set TILELANG_CACHE_DIR" in done.stderr.splitlines()[-1]


def test_tilelangs_switch_turns_it_off(build, tmp_path, monkeypatch):
    monkeypatch.setenv("TILELANG_DISABLE_CACHE", "1")
    assert cached(["a"], build) == cached(["a"], build) == FILES
    assert (build.runs, list(tmp_path.rglob("*.zip"))) == (2, [])
