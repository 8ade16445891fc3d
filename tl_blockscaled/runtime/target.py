"""A target says where a kernel is to run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from ..toolchain import arch_of_device, compile_kernel, get_arch


@dataclass(frozen=True)
class Target:
    arch: str
    sm_count: int
    emulated: bool = False
    dependent_launch: bool = True
    """This tells whether a kernel starts while the one before it on the stream drains."""

    def __str__(self) -> str:
        return f"{self.arch}:{self.sm_count}"

    @property
    def has_wgmma(self) -> bool:
        return get_arch(self.arch).has_wgmma

    def build(self, func: Any) -> Callable[..., None]:
        """Turns a `T.prim_func` into something to call."""
        if self.emulated:
            from .. import emulate

            return emulate.build(func, self.arch)
        kernel = compile_kernel(func, self.arch)
        kernel.load()
        return kernel


@cache
def target_of(device: torch.device, emulate: str | None = None) -> Target:
    """Describes the GPU `device`, or a typical one of the architecture that `device` is to emulate."""
    if emulate is not None:
        return replace(typical_target(emulate), emulated=True)
    return Target(arch_of_device(device), torch.cuda.get_device_properties(device).multi_processor_count)


def typical_target(arch: str) -> Target:
    return Target(arch, get_arch(arch).typical_sms)
