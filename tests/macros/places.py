"""Where an author's kernel runs. Tests give CPU tensors, and find the results in them."""

from dataclasses import dataclass

import pytest

from tl_blockscaled import emulate
from tl_blockscaled.toolchain import arch_of_device, compile_kernel


@dataclass(frozen=True)
class Place:
    device: str
    emulate: str | None = None

    @property
    def arch(self):
        return self.emulate or arch_of_device(self.device)

    def run(self, func, *args):
        if self.emulate:
            return emulate.build(func, self.arch)(*args)
        moved = [each if each is None else each.to(self.device) for each in args]
        compile_kernel(func, self.arch)(*moved)
        for given, result in zip(args, moved, strict=True):
            if given is not None:
                given.copy_(result)


SM120 = pytest.param(Place("cpu", "sm_120a"), id="emulated sm120")
HOPPER = pytest.param(Place("cpu", "sm_90a"), id="emulated hopper")
GPU = pytest.param(Place("cuda"), id="gpu", marks=pytest.mark.gpu)
PLACES = [SM120, GPU]
