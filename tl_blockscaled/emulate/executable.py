"""Builds generated CUDA into a program for this CPU."""

import platform
import re
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path

from ..toolchain import get_arch
from ..toolchain.cache import Files, cached
from ..toolchain.tools import find_cxx, run
from .errors import NoModel
from .program import Entry
from .rewriting import after_preprocessing, before_preprocessing
from .sources import ROOT, fingerprint, source_defines

_FLAGS = (
    "-std=c++20",
    "-w",
    "-Wno-psabi",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-U_FORTIFY_SOURCE",
)
# Unoptimised, every access in the source is made, at its own width; and the build is quickest.
_KERNEL_FLAGS = ("-O0", "-fwrapv", "-fsanitize=thread,bounds,integer-divide-by-zero")

_UNKNOWN = re.compile(
    r"no model: ([^\n\"']+)|error: '([\w:]+)' (?:was not declared|is not a member|has not been|does not name)"
    r"|(?:undeclared identifier|no member named) '(\w+)'"
)
"""How g++ and clang name an instruction with no model, or a function that shim/ lacks."""


def build_executable(source: str, entries: Sequence[Entry], arch: str, flags: Sequence[str]) -> bytes:
    """`flags` are the function's own for nvcc, of which definitions count."""
    shim = "shim/hip.h" if get_arch(arch).is_amd else "shim/tilelang.h"
    defines = [*_compilers_defines(arch), *source_defines(arch, flags)]
    inputs = ["emulated on a CPU", fingerprint(), _compiler(), defines, source, list(map(asdict, entries))]
    return cached(inputs, lambda: _build(before_preprocessing(source, entries), shim, defines))["kernel"]


def _compilers_defines(arch: str) -> list[str]:
    """Gives the rest of what clang or nvcc would define, which TileLang's headers ask about."""
    if get_arch(arch).is_amd:
        return ["-D__HIP__", f"-D__{arch}__", f"-DEMU_LANES={get_arch(arch).lanes}"]
    names = ("LIST", "SPECIFIC") if arch.endswith("a") else ("LIST",)
    return [*(f"-D__CUDA_ARCH_{name}__=__CUDA_ARCH__" for name in names), "-D__CUDACC_VER_MAJOR__=13"]


@cache
def _compiler() -> list[object]:
    return [run([find_cxx(), "--version"]), platform.machine(), platform.libc_ver(), _FLAGS]


def _runtime() -> bytes:
    """Gives the object file of runtime/, which every kernel links."""

    def build() -> Files:
        with tempfile.TemporaryDirectory() as folder:
            main, built = ROOT / "runtime/main.h", Path(folder, "runtime.o")
            run([find_cxx(), *_FLAGS, "-O2", "-c", "-x", "c++", str(main), "-o", str(built)])
            return {built.name: built.read_bytes()}

    inputs = ["emulator's runtime", *map(fingerprint, ("runtime", "models", "shim")), _compiler()]
    return cached(inputs, build)["runtime.o"]


def _build(text: str, shim: str, defines: Sequence[str]) -> Files:
    cxx = find_cxx()
    with tempfile.TemporaryDirectory() as folder:
        source, translated, kernel = (Path(folder, name) for name in ("kernel.cc", "kernel.ii", "kernel"))
        source.write_text(text, encoding="utf-8")
        expanded = run([cxx, *_FLAGS, *defines, "-E", "-include", str(ROOT / shim), str(source)])
        translated.write_text(after_preprocessing(expanded), encoding="utf-8")
        try:
            run([cxx, *_FLAGS, *_KERNEL_FLAGS, "-c", str(translated), "-o", f"{kernel}.o"], LC_ALL="C")
        except RuntimeError as error:
            if names := dict.fromkeys("".join(found) for found in _UNKNOWN.findall(str(error))):
                raise NoModel.of(*names) from error
            raise
        Path(folder, "runtime.o").write_bytes(_runtime())
        run([cxx, "-s", f"{kernel}.o", str(Path(folder, "runtime.o")), "-o", str(kernel)])
        return {kernel.name: kernel.read_bytes()}
