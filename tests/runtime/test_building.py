"""Recipes' keys, their entries, and the workers that build them."""

import importlib.metadata
import io
import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import tl_blockscaled as bs
from tl_blockscaled.cli import main
from tl_blockscaled.ops.layer_spec import LayerSpec
from tl_blockscaled.runtime import Recipe, Target, entries, loading, typical_target, workers
from tl_blockscaled.runtime.recipe import PACKAGE
from tl_blockscaled.toolchain import ARCHS, cache, compile_kernel

SMALL = Recipe("repack:repack_kernel", (bs.NVFP4, 16, 64), Target("sm_90a", 3))
USUAL_CACHE = [str(each.parent) for each in cache.folders()]

WITHOUT_TOOLS = """
import os, sys
sys.modules.update(tilelang=None, tvm=None)
os.environ["PATH"] = ""
import tl_blockscaled as bs
for n in sys.argv[1:]:
    try:
        gemm = bs.compile_gemm(int(n), 64, 1, "bf16", arch="sm_90a")
    except RuntimeError as error:
        print(error)
    else:
        gemm._kernel.load()
        print("found", gemm.binary[1:4].decode())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Gives an empty cache, and a process that has found nothing yet."""
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "_ENTRIES", {})
    return tmp_path / "cache" / "tl_blockscaled"


@pytest.fixture(scope="module")
def expected():
    return compile_kernel(SMALL.trace(), "sm_90a").binary


@pytest.fixture
def binary(expected, folder, monkeypatch):
    """Gives the binary of SMALL as a new process would get it. The compiler's own entry is at hand."""
    monkeypatch.setenv("TILELANG_CACHE_DIR", os.pathsep.join((str(folder.parent), *USUAL_CACHE)))

    def binary():
        loading._ENTRIES.clear()
        return entries([SMALL])[0]["kernel.cubin"]

    return binary


def layer_recipes(arch):
    for weights in bs.NVFP4, bs.MXFP8, bs.formats.get_format("int4", 32, torch.float16):
        for tokens in None, bs.NVFP4, bs.FP8:
            layer = LayerSpec(
                384, 512, weights, None, None, torch.float16, tokens, torch.float32, torch.float16
            )
            yield from layer.recipes(typical_target(arch))


@pytest.mark.parametrize("arch", ARCHS)
def test_a_recipe_comes_back_from_its_word_and_has_its_own_key(arch):
    recipes = set(layer_recipes(arch))
    assert len({recipe.key for recipe in recipes}) == len(recipes) > 10
    for recipe in recipes:
        again = Recipe.from_word(recipe.word)
        assert (again, again.key) == (recipe, recipe.key)
        assert [*map(type, again.arguments)] == [*map(type, recipe.arguments)]


@pytest.mark.parametrize("arch", ["sm_120a", "gfx950"])
def test_a_worker_traces_what_the_caller_would(arch):
    """Its formats and atoms are equal to the caller's, but need not be the very same objects."""
    recipe = max(layer_recipes(arch), key=lambda each: len(each.text))
    assert Recipe.from_word(recipe.word).trace().script() == recipe.trace().script()


def test_a_changed_format_and_another_count_of_sms_have_other_keys():
    changed = replace(SMALL, arguments=(replace(bs.NVFP4, block_size=32), 16, 64))
    assert len({SMALL.key, changed.key, replace(SMALL, target=Target("sm_90a", 114)).key}) == 3
    assert Recipe.from_word(changed.word) == changed


def test_a_word_names_only_the_packages_own_values_and_factories():
    with pytest.raises(ValueError, match="names no kernel"):
        Recipe.from_word(SMALL.word[:-8])
    with pytest.raises(ValueError, match="is not defined in tl_blockscaled"):
        replace(SMALL, factory="repack:T").trace()
    with pytest.raises(TypeError, match="a set is not one"):
        _ = replace(SMALL, arguments=({1},)).key


def test_every_file_that_the_package_ships_is_in_the_digest(tmp_path):
    suffixes = {path.suffix for path in PACKAGE.rglob("*.*") if "__pycache__" not in path.parts} - {".typed"}
    digests = [cache.source_digest(tmp_path)]
    for suffix in suffixes:
        (file := tmp_path / "inner" / f"a{suffix}").parent.mkdir(exist_ok=True)
        for text in "1", "2":
            file.write_text(text)
            digests.append(cache.source_digest(tmp_path))
        file.rename(file.with_stem("b"))
        digests.append(cache.source_digest(tmp_path))
    assert len(set(digests)) == len(digests) > 9


def test_a_bundle_serves_with_no_tools_until_the_source_is_edited(tmp_path, monkeypatch, capsys):
    copy, bundle = tmp_path / "copy" / PACKAGE.name, tmp_path / "my bundle"
    shutil.copytree(PACKAGE, copy)
    bundle.mkdir()

    def without_tools(*sizes):
        changed = {"TL_BLOCKSCALED_KERNELS": str(bundle), "TILELANG_CACHE_DIR": str(tmp_path / "none")}
        command, environment = [sys.executable, "-c", WITHOUT_TOOLS, *sizes], os.environ | changed
        return subprocess.check_output(command, cwd=copy.parent, env=environment, text=True)

    with monkeypatch.context() as blocked:
        blocked.setitem(sys.modules, "tilelang", None)
        blocked.setenv("TL_BLOCKSCALED_KERNELS", str(bundle))
        blocked.setenv("XDG_CACHE_HOME", str(tmp_path))
        with pytest.raises(RuntimeError, match=r"the kernel \w+_gemm of \(n=16, k=64") as miss:
            bs.compile_gemm(16, 64, 1, "bf16", arch="sm_90a")
    (command,) = (shlex.split(line) for line in str(miss.value).splitlines() if line.startswith("    "))
    assert (command[0], main(command[1:])) == ("tl-blockscaled", 0), capsys.readouterr().err

    found, missed, *_ = without_tools("16", "32").splitlines()
    assert (found, missed[:10]) == ("found ELF", "the kernel")
    with (copy / "macros" / "strips.py").open("a") as source:
        source.write("\n")
    assert "was built from another release or edit" in without_tools("16")


def test_an_edit_under_a_running_process_builds_nothing(monkeypatch, folder):
    monkeypatch.setattr(workers, "SOURCE", "as it was imported")
    with pytest.raises(RuntimeError, match="has changed since this process imported it"):
        entries([SMALL])
    assert not list(folder.glob("*.zip"))


def test_a_damaged_or_misplaced_entry_is_rebuilt(binary, expected, folder):
    assert binary() == expected
    entry = folder / f"{SMALL.key}.zip"
    whole = entry.read_bytes()
    misplaced = cache.pack(cache.unpack(whole) | {"key": b"another", "kernel.cubin": b"another's"})
    for damaged in b"", whole[:-100], whole.replace(b"\x7fELF", b"\x7fELG"), misplaced:
        entry.write_bytes(damaged)
        assert binary() == expected
        assert cache.unpack(entry.read_bytes()) == cache.unpack(whole)


def test_workers_that_build_one_kernel_at_once_agree(binary, expected, folder):
    futures = [workers.submit(SMALL) for _ in range(4)]
    assert [future.result()["kernel.cubin"] for future in futures] == [expected] * 4
    assert [path.name for path in folder.iterdir() if path.suffix != ".lock"] == [f"{SMALL.key}.zip"]


def test_a_cache_that_cannot_be_written_is_a_warning_in_the_caller(binary, expected, folder):
    folder.parent.mkdir()
    folder.touch()
    with pytest.warns(UserWarning, match="cannot keep compiled kernels"):
        assert binary() == expected


def test_a_killed_worker_is_an_error_and_the_next_call_builds(binary, expected, tmp_path, monkeypatch):
    (nvcc := tmp_path / "bin" / "nvcc").parent.mkdir()
    nvcc.write_text("#!/bin/sh\nkill -9 $PPID\n")
    nvcc.chmod(0o755)
    with monkeypatch.context() as deadly:
        deadly.setenv("CUDA_HOME", str(tmp_path))
        with pytest.raises(RuntimeError, match=r"building repack_kernel .* was killed"):
            entries([SMALL])
    assert entries([SMALL])[0]["kernel.cubin"] == expected


def test_a_workers_error_keeps_its_type():
    with pytest.raises(TypeError, match="missing 2 required positional arguments"):
        entries([replace(SMALL, arguments=(bs.NVFP4,))])


def test_another_python_gets_none_of_this_tilelang_and_its_failure_is_named(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "it saw [$TL_TEMPLATE_PATH$TVM_LIBRARY_PATH$PYTHONPATH]"; exit 1\n')
    python.chmod(0o755)
    monkeypatch.setenv("TL_TEMPLATE_PATH", "/old/templates")
    monkeypatch.setenv("TL_BLOCKSCALED_BUILD_PYTHON", str(python))
    with pytest.raises(RuntimeError, match=r"(?s)--kernel .*could not start: it saw \[\]"):
        entries([SMALL])


def test_an_old_tilelang_names_the_command_that_sets_up_a_builder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.1.12")
    with pytest.raises(RuntimeError, match=r"this is 0\.1\.12; `tl-blockscaled setup-builder`"):
        entries([SMALL])


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("TL_BLOCKSCALED_KERNELS", "no/such/folder", "which is no folder"),
        ("TL_BLOCKSCALED_BUILD_PYTHON", "no/such/python", "which is no program"),
        ("TL_BLOCKSCALED_BUILD_JOBS", "0", "number of kernels to build at once"),
    ],
)
def test_a_wrong_setting_is_named(variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises((OSError, RuntimeError, ValueError), match=f"{variable} .*{message}"):
        entries([SMALL])


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_a_bar_and_only_while_building(binary, is_terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    binary()
    shown = screen.getvalue()
    binary()
    assert ("Building kernels" in shown, screen.getvalue()) == (is_terminal, shown)


def test_the_cache_command_counts_and_clears_only_entries(binary, folder, capsys):
    binary()
    size = (folder / f"{SMALL.key}.zip").stat().st_size
    (folder / "notes.zip").write_text("the user's")
    for arguments, counts in ([], (1, size)), (["--clear"], (1, size)), ([], (0, 0)):
        assert main(["cache", "--json", *arguments]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["entries"], report["bytes"]) == counts
    assert [path.name for path in folder.iterdir()] == ["notes.zip"]
