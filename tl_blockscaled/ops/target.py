"""Where a kernel is to run, and the one place that turns a `T.prim_func` into something to call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ..toolchain import arch_of_device, compile_kernel, get_arch

_TYPICAL_SM_COUNTS = {"sm_90a": 132, "sm_120a": 170, "sm_121a": 48}
"""An H100 SXM, an RTX 5090 and a GB10: what tiles are chosen for when the card is not at hand."""


@dataclass(frozen=True)
class Target:
    arch: str
    sm_count: int

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"

    def build(self, func: Any) -> Callable[..., None]:
        kernel = compile_kernel(func, self.arch)
        kernel.load()
        return kernel


@cache
def target_of(device: torch.device) -> Target:
    return Target(arch_of_device(device), torch.cuda.get_device_properties(device).multi_processor_count)


def typical_target(arch: str) -> Target:
    return Target(arch, _TYPICAL_SM_COUNTS[get_arch(arch).name])
