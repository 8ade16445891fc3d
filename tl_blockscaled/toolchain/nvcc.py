"""NVIDIA's command-line tools: finding them, compiling and disassembling."""

import importlib.metadata
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from .resources import Resources
from .targets import get_arch
from .tools import MissingTool, find_cxx, run


@dataclass(frozen=True)
class Nvcc:
    path: str
    version: tuple[int, ...]


@cache
def find_nvcc(arch: str) -> Nvcc:
    """The first nvcc that is new enough for `arch`."""
    needed, too_old = get_arch(arch).first_cuda, []
    for path in _candidates("nvcc"):
        match = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", run([path, "--version"]))
        version = tuple(map(int, match.groups())) if match else ()
        if version >= needed:
            return Nvcc(path, version)
        too_old.append(path)
    found = f"{too_old[0]} is older" if too_old else "there is none in CUDA_HOME or on PATH"
    raise MissingTool(
        f"compiling for {arch} needs nvcc {needed[0]}.{needed[1]} or newer, and {found}; "
        "install the CUDA toolkit, or NVIDIA's wheels: pip install 'tl_blockscaled[nvcc]'"
    )


def compile_cubin(
    source: str, arch: str, flags: Sequence[str], ptx_arch: str | None = None
) -> tuple[bytes, dict[str, Resources]]:
    """The binary, and what each kernel in it takes, counting only static shared memory.

    With `ptx_arch`, it is assembled from that older GPU's PTX, as a driver would do it.
    """
    cubin, log = _compile(source, arch, flags, "cubin", ptx_arch)
    return cubin, {name: _after_trading(used, name, source) for name, used in _parse_resources(log).items()}


def _after_trading(used: Resources, name: str, source: str) -> Resources:
    """ptxas reports the registers that a block is launched with, and not what `setmaxnreg` makes of them."""
    kernel = re.search(rf"\b{name}\([^;{{]*\{{$.*?^\}}", source, re.DOTALL | re.MULTILINE)
    given = re.findall(r"warpgroup_reg_alloc<(\d+)>", kernel[0] if kernel else "")
    return replace(used, registers=max([used.registers, *map(int, given)]))


def compile_ptx(source: str, arch: str, flags: Sequence[str]) -> str:
    return _compile(source, arch, flags, "ptx")[0].decode()


def _compile(
    source: str, arch: str, flags: Sequence[str], kind: str, ptx_arch: str | None = None
) -> tuple[bytes, str]:
    from tilelang.env import CUTLASS_INCLUDE_DIR, TILELANG_TEMPLATE_PATH

    target = f"-arch={arch}"
    if ptx_arch:
        target = f"-gencode=arch={ptx_arch.replace('sm', 'compute')},code={arch.removesuffix('a')}"
    command = [find_nvcc(arch).path, f"-ccbin={find_cxx()}", f"--{kind}", target, "-O3", "-std=c++20"]
    command += ["-lineinfo", "-Xptxas=-v", *flags, f"-I{TILELANG_TEMPLATE_PATH}", f"-I{CUTLASS_INCLUDE_DIR}"]
    with tempfile.TemporaryDirectory() as folder:
        source_file, output = Path(folder, "kernel.cu"), Path(folder, f"kernel.{kind}")
        source_file.write_text(source, encoding="utf-8")
        # An interrupted nvcc leaves its own temporary files behind.
        log = run([*command, "-o", str(output), str(source_file)], TMPDIR=folder)
        return output.read_bytes(), log


def disassemble(cubin: bytes) -> str:
    cuobjdump, nvdisasm = _find_tool("cuobjdump"), _find_tool("nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return run([cuobjdump, "--dump-sass", str(path)], NVDISASM_PATH=os.path.dirname(nvdisasm))


def _find_tool(name: str) -> str:
    for path in _candidates(name):
        return path
    raise MissingTool(
        f"reading SASS needs {name}, and there is none in CUDA_HOME or on PATH; "
        "install the CUDA toolkit, or NVIDIA's wheels: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm"
    )


def _candidates(name: str) -> Iterator[str]:
    """Every copy of a tool, the user's own choice first."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [home and os.path.join(home, "bin", name), name, _in_wheel(name), f"/usr/local/cuda/bin/{name}"]
    return (path for place in places if place and (path := shutil.which(place)))


def _in_wheel(name: str) -> str | None:
    try:
        files = importlib.metadata.files(f"nvidia-cuda-{name}") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((str(file.locate()) for file in files if file.name == name), None)


def _parse_resources(log: str) -> dict[str, Resources]:
    def count(unit: str, report: str) -> int:
        return max(map(int, re.findall(rf"(\d+) {unit}", report)), default=0)

    _, *parts = re.split(r"Compiling entry function '(\w+)'", log)
    return {
        name: Resources(
            count("registers", report), count("bytes spill stores", report), count("bytes smem", report)
        )
        for name, report in zip(parts[::2], parts[1::2], strict=True)
    }
