"""What a check is, and where it runs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...runtime import Target, target_of


@dataclass(frozen=True)
class Place:
    arch: str
    device: torch.device
    emulated: bool

    @property
    def emulate(self) -> str | None:
        """As `linear` takes it."""
        return self.arch if self.emulated else None

    @property
    def target(self) -> Target:
        return target_of(self.device, self.emulate)

    def __str__(self) -> str:
        name = "the CPU" if self.device.type == "cpu" else torch.cuda.get_device_name(self.device)
        if self.emulated:
            return f"{self.arch} in emulation on {name}, which says nothing of that hardware"
        return f"{self.arch} on {name}, with {self.target.sm_count} SMs"


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Place], str]
    """Raises if something is wrong, and otherwise says what it found. Several run at once."""
    time: Callable[[Place], str] | None = None
    """Follows a `run` that passed, with the GPU to itself."""
