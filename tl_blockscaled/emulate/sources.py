"""What both routes give their compiler besides the kernel: the emulator's own C++, and definitions."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ..toolchain import get_arch
from ..toolchain.cache import source_digest

ROOT = Path(__file__).parent

_SM120_NAMES = ("CUTLASS_ARCH_MMA_SM120A_ENABLED", "CUTE_ARCH_MXF4NVF4_4X_UE4M3_MMA_ENABLED")
"""CUTLASS would define these, and TileLang's wrapper of the block-scaled MMA asks for them."""


@cache
def fingerprint(folder: str = ".") -> str:
    """Digests the emulator's files, or one of its folders, for the keys of what is built from them."""
    return source_digest(ROOT / folder)


def source_defines(arch: str, flags: Sequence[str]) -> list[str]:
    """Gives the definitions that a kernel's source sees on `arch`, with those among its own `flags`."""
    own = [flag for flag in flags if flag.startswith("-D")]
    if get_arch(arch).is_amd:
        return own
    major, minor = get_arch(arch).capability
    names = _SM120_NAMES if major == 12 else ()
    return [f"-D__CUDA_ARCH__={100 * major + 10 * minor}", *(f"-D{name}" for name in names), *own]
