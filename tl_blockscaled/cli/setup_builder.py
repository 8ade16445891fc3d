"""Install the TileLang that builds kernels beside this environment's own, which stays as it is."""

import argparse
import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import torch

from ..runtime.interpreter import READY, builder_environment, builder_folder
from ..toolchain import ARCHS
from ..toolchain.nvcc import find_nvcc
from ..toolchain.tools import TILELANG, MissingTool

_NVCC = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.*"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    folder = builder_folder()
    python = str(folder / "bin" / "python")
    print(f"Setting up {folder}", file=sys.stderr)
    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    # PyTorch is gigabytes, so the builder borrows it and all else. Its own packages come first.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "borrowed.pth").write_bytes(
        b"".join(os.fsencode(each) + b"\n" for each in _package_folders())
    )
    _install(python, f"tilelang=={TILELANG}")
    if torch.version.hip is None and not _has_nvcc():
        # nvcc looks for its headers beside itself, so it can borrow none.
        _install(python, "--ignore-installed", _NVCC)
    (folder / READY).touch()
    print(f"{python} builds this environment's kernels from now on, with TileLang {TILELANG}.")


def _package_folders() -> list[str]:
    installed = {os.path.abspath(str(each.locate_file(""))) for each in importlib.metadata.distributions()}
    return [each for each in dict.fromkeys(map(os.path.abspath, sys.path)) if each in installed]


def _install(python: str, *arguments: str) -> None:
    options = "--quiet", "--disable-pip-version-check", "--no-warn-conflicts"
    command = [python, "-P", "-m", "pip", "install", *options, *arguments]
    if subprocess.run(command, env=builder_environment(python), stdout=2).returncode:
        raise RuntimeError(f"pip could not install {arguments[-1]}, and says why above; run this again after")


def _has_nvcc() -> bool:
    try:
        return bool(find_nvcc(max(ARCHS.values(), key=lambda arch: arch.first_cuda).name))
    except MissingTool:
        return False
