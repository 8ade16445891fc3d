"""Runs a kernel wherever it can: on its own GPU, or else in the emulator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..toolchain import arch_of_device, compile_kernel, get_arch


@dataclass(frozen=True)
class Place:
    """The architecture that a kernel is built for, and the device that its tensors are on."""

    arch: str = "sm_120a"
    device: str = "cpu"

    @staticmethod
    def here() -> "Place":
        """This machine's GPU if it has one, and otherwise SM120 on the CPU."""
        return Place(arch_of_device("cuda"), "cuda") if torch.cuda.is_available() else Place()

    @property
    def emulated(self) -> bool:
        return torch.device(self.device).type == "cpu" or arch_of_device(self.device) != self.arch

    @property
    def sm_count(self) -> int:
        """The SMs of its GPU, or in emulation those of a typical one."""
        if self.emulated:
            return get_arch(self.arch).typical_sms
        return torch.cuda.get_device_properties(self.device).multi_processor_count

    def build(self, func: Any) -> Callable[..., None]:
        """Call the result with one argument for each parameter of `func`, outputs included."""
        from .. import emulate

        return (emulate.build if self.emulated else compile_kernel)(func, self.arch)

    def __str__(self) -> str:
        return f"{self.arch}, emulated on {self.device}" if self.emulated else self.arch
