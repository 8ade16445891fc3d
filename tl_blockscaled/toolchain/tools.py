"""The tools that every build needs, TileLang and a C++ compiler, and the way to run a tool."""

import importlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence

TILELANG = "0.1.16"
"""Kernels are traced and lowered by this release alone. Running them takes none."""

_ROOM_TO_COMPILE = 32 << 20


class MissingTool(RuntimeError):
    """This machine lacks TileLang or a compiler, or has one that will not do."""


def check_tilelang(version: str) -> None:
    if version.partition("+")[0] != TILELANG:
        raise MissingTool(
            f"building kernels needs TileLang {TILELANG}, and this is {version}; "
            "`tl-blockscaled setup-builder` sets that up beside it for the library's own kernels"
        )


def import_tilelang() -> None:
    """TileLang makes its cache folder while it is imported, and its error does not say what to change."""
    try:
        check_tilelang(importlib.import_module("tilelang").__version__)
    except OSError as error:
        if error.filename is None:
            raise
        raise type(error)(
            f"TileLang cannot make its cache folder {error.filename!r} ({error.strerror}); "
            "set TILELANG_CACHE_DIR to a folder that can be written"
        ) from None


def find_cxx() -> str:
    for name in filter(None, (os.environ.get("CXX"), "g++", "clang++", "c++")):
        if path := shutil.which(name):
            return path
    raise MissingTool("compiling a kernel needs a C++ compiler; install g++, or name one in CXX")


def run(command: Sequence[str], **environment: str) -> str:
    """Runs a tool with these variables added, and gives everything that it prints."""
    done = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | environment,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        # Compilers seldom say that it was the disk.
        is_full = shutil.disk_usage(tempfile.gettempdir()).free < _ROOM_TO_COMPILE
        hint = f", and the disk of {tempfile.gettempdir()} is full; set TMPDIR to another" if is_full else ""
        raise RuntimeError(f"{command[0]} failed with status {done.returncode}{hint}:\n{done.stdout}")
    return done.stdout
