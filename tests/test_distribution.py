"""What the source distribution and its wheel hold. `maint/check_install` installs and runs them."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LINKS = {"layouts", "macros"}


def is_generated(name):
    return name in ("PKG-INFO", "setup.cfg") or name.startswith("tl_blockscaled.egg-info/")


def build(kind, source, output):
    program = f"import sys, setuptools.build_meta as backend; backend.build_{kind}(sys.argv[1])"
    subprocess.run([sys.executable, "-I", "-c", program, output], cwd=source, check=True)
    (built,) = output.iterdir()
    return built


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    command = ["git", "ls-files", "-z"]
    if not (ROOT / ".git").exists():
        # An unpacked archive has no index, so its files are those that .gitignore does not name.
        subprocess.run(
            ["git", "init", "--quiet", "--bare", empty := tmp_path_factory.mktemp("git")], check=True
        )
        command = ["git", "--git-dir", empty, "--work-tree=.", *command[1:], "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")[:-1]
    return {name for name in names if name not in LINKS and not is_generated(name)}


@pytest.fixture(scope="module")
def sdist(tracked, tmp_path_factory):
    """It is built from a copy, since a checkout's egg-info folder remembers earlier lists of files."""
    source = tmp_path_factory.mktemp("source")
    for name in tracked:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    for name in LINKS:
        (source / name).symlink_to(f"tl_blockscaled/{name}")
    return build("sdist", source, tmp_path_factory.mktemp("sdist"))


def test_the_source_distribution_holds_the_tracked_files_and_their_executable_bits(sdist, tracked):
    with tarfile.open(sdist) as archive:
        modes = {each.name.partition("/")[2]: each.mode for each in archive if not each.isdir()}
    assert {name for name in modes if not is_generated(name)} == tracked
    executable = {name for name, mode in modes.items() if mode & 0o100}
    assert executable == {name for name in tracked if os.stat(ROOT / name).st_mode & 0o100}
    assert {".ci/run", "maint/demo", "maint/run", "maint/test"} <= executable


def test_its_wheel_holds_the_package_and_the_licence(sdist, tracked, tmp_path):
    subprocess.run(["tar", "-xf", sdist, "--strip-components=1"], cwd=tmp_path, check=True)
    with zipfile.ZipFile(build("wheel", tmp_path, tmp_path / "dist")) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}
    about = {name.partition("/")[2]: files.pop(name) for name in list(files) if ".dist-info/" in name}
    assert set(files) == {name for name in tracked if name.startswith("tl_blockscaled/")}
    assert b"Copyright (c) 2026 The tl_blockscaled authors" in about["licenses/LICENSE"]
    assert b"License-Expression: MIT" in about["METADATA"]
