"""Builds one GPU's source for another GPU, with software for any instructions which that one lacks."""

import re
import tempfile
from pathlib import Path

from ..toolchain import Kernel, compile_kernel, get_arch, lower
from ..toolchain.cache import Files, cached
from ..toolchain.kernel import build_files, build_inputs, nvcc_flags
from ..toolchain.lowering import PrimFunc
from ..toolchain.tools import find_cxx, run
from . import ptx
from .assembly import Asm, replace_asm
from .sources import ROOT, fingerprint, source_defines

_NEWER_HEADERS = ("instruction/mma_block_scale.h",)
"""TileLang's wrappers of instructions that may be missing. They are written out, to show their asm."""
_HIDDEN = "emu_hidden "
"""Stands in for the # of an include, so that the preprocessor leaves that line for nvcc."""


def compile_with_software(func: PrimFunc, arch: str, gpu_arch: str, edited: str | None) -> Kernel:
    if arch == gpu_arch and edited is None:
        return compile_kernel(func, arch)
    wanted, gpu = get_arch(arch), get_arch(gpu_arch)
    is_too_old = gpu.predates_hopper and gpu.capability < wanted.capability
    if arch != gpu_arch and (wanted.is_amd or gpu.is_amd or is_too_old):
        raise ValueError(f"a {gpu_arch} cannot stand in for a {arch}; emulate it with .cpu() tensors")

    def build() -> Files:
        lowered = lower(func, arch)
        source = _with_software(edited or lowered.source, arch, gpu_arch, nvcc_flags(func))
        return build_files(func, lowered, source, gpu_arch)

    inputs = ["software instructions", fingerprint(), arch, edited or "", *build_inputs(func, gpu_arch)]
    return Kernel(cached(inputs, build))


def _with_software(source: str, arch: str, gpu_arch: str, flags: list[str]) -> str:
    capability = get_arch(gpu_arch).capability
    if get_arch(arch).predates_hopper or capability[:1] == get_arch(arch).capability[:1]:
        return source
    if re.search(r"tcgen05|tl::tmem_", source):
        raise ValueError(
            f"a {gpu_arch} has no room to stand in for tensor memory; emulate {arch} with .cpu() tensors"
        )

    def replacement(asm: Asm) -> str | None:
        if any(opcode.startswith("setmaxnreg") for opcode in asm.opcodes):
            return ""
        if not any(found[0].since > capability for found in map(ptx.find, asm.opcodes) if found):
            return None
        # On a GPU the shape is a template's argument, so that its loops are compiled for it.
        return re.sub(r"emu::mma\(\{(.*?)\}, ", r"emu::mma<\1>(", asm.translate(ptx.translate))

    # Register counts are tuned for the real instruction. Asking for more than a block was given would hang.
    source = re.sub(r"tl::warpgroup_reg_(de)?alloc<\d+>\(\);", "", source)
    text = replace_asm(_expanded(source, arch, flags), replacement).replace(_HIDDEN, "#")
    return f'#include <stdint.h>\n#include "{ROOT / "models/software.cuh"}"\n{text}'


def _expanded(source: str, arch: str, flags: list[str]) -> str:
    """With its own macros and conditions resolved as for `arch`. Includes are left for nvcc."""
    from tilelang.env import TILELANG_TEMPLATE_PATH

    for name in _NEWER_HEADERS:
        path = Path(TILELANG_TEMPLATE_PATH, "tl_templates/cuda", name)
        header = path.read_text(encoding="utf-8").replace("#pragma once", "")
        header = header.replace('#include "', f'#include "{path.parent}/')
        source = source.replace(f"#include <tl_templates/cuda/{name}>", header)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cc")
        path.write_text(re.sub(r"#\s*(?=include\b)", _HIDDEN, source), encoding="utf-8")
        return run([find_cxx(), "-std=c++20", "-w", "-E", "-P", *source_defines(arch, flags), str(path)])
