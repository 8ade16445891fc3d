"""Where a kernel is to run, and the one place that turns a `T.prim_func` into something to call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from ..toolchain import arch_of_device, compile_kernel, get_arch

_TYPICAL_SM_COUNTS = {"sm_90a": 132, "sm_120a": 170, "sm_121a": 48, "gfx950": 256, "gfx1201": 32}
"""An H100 SXM, an RTX 5090, a GB10, an MI355X and an RX 9070 XT: what tiles are chosen for with no card."""

_MAX_EXTENT = 2**31 - 2**16
"""Kernels count rows and columns in 32 bits, and round them up to tiles. Offsets have 64."""


@dataclass(frozen=True)
class Target:
    arch: str
    sm_count: int
    emulated: bool = False
    dependent_launch: bool = True

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"

    def build(self, func: Any) -> Callable[..., None]:
        if self.emulated:
            from .. import emulate

            return emulate.build(func, self.arch)
        kernel = compile_kernel(func, self.arch)
        kernel.load()
        return kernel


def check_extents(**extents: int) -> None:
    for name, extent in extents.items():
        if extent > _MAX_EXTENT:
            raise ValueError(
                f"{name} is at most {_MAX_EXTENT:,}, not {extent:,}; reshape or split the tensor"
            )


def check_rows(shape: Sequence[int]) -> None:
    """For PyTorch's twins of the kernels, so that what runs on a CPU runs on a GPU too."""
    check_extents(rows=math.prod(shape[:-1]), K=shape[-1])


@cache
def target_of(device: torch.device, emulate: str | None = None) -> Target:
    """The GPU `device`, or a typical one of the architecture that `device` is to emulate."""
    if emulate is not None:
        return replace(typical_target(emulate), emulated=True)
    return Target(arch_of_device(device), torch.cuda.get_device_properties(device).multi_processor_count)


def typical_target(arch: str) -> Target:
    return Target(arch, _TYPICAL_SM_COUNTS[get_arch(arch).name])
