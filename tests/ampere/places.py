"""Where the kernels of Ampere and Ada run: in the CPU's emulator, or as their own PTX on a later GPU."""

from dataclasses import dataclass

import pytest
import torch

import tl_blockscaled as bs
from tests.switch import RUN_ALL

SHARED_BYTES = {"sm_80": 166_912, "sm_86": 101_376, "sm_87": 166_912, "sm_89": 101_376}


@dataclass(frozen=True)
class Place:
    arch: str
    device: str

    def __call__(self, op, *args, **options):
        """Takes and gives CPU tensors."""

        def moved(x):
            return x.to(self.device) if isinstance(x, torch.Tensor | bs.QuantizedTensor) else x

        out = op(
            *map(moved, args), **{name: moved(each) for name, each in options.items()}, emulate=self.arch
        )
        return tuple(each.cpu() for each in out) if isinstance(out, tuple) else out.cpu()


def everywhere(names, sample, rest=(), not_on_a_gpu=()):
    """Each case starts with its architecture. By default a CPU takes the sample. A GPU adds the rest."""

    def param(device, arch, *case):
        label = "-".join(str(each).removeprefix("torch.") for each in (device, arch, *case))
        return pytest.param(
            Place(arch, device), *case, id=label, marks=[pytest.mark.gpu] * (device == "cuda")
        )

    on_a_cpu = [*sample, *rest, *not_on_a_gpu] if RUN_ALL else sample
    cases = [
        *(param("cpu", *case) for case in on_a_cpu),
        *(param("cuda", *case) for case in (*sample, *rest)),
    ]
    return pytest.mark.parametrize(("place", *names.split()), cases)
