"""From a `T.prim_func` to source, a binary and a launch. Only the launch needs a GPU.

TileLang is imported by the first call that needs it, not by importing this package.
"""

from .kernel import Kernel, compile_kernel
from .lowering import Launch, Lowered, lower
from .resources import Resources
from .targets import ARCHS, Arch, arch_of_capability, arch_of_device, get_arch

__all__ = [
    "Kernel",
    "Launch",
    "Lowered",
    "Resources",
    "arch_of_device",
    "compile_kernel",
    "lower",
]
