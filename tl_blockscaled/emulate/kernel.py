"""A `T.prim_func` for one GPU, to be called somewhere else."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from ..toolchain import Kernel, arch_of_device, get_arch
from ..toolchain.kernel import nvcc_flags
from ..toolchain.lowering import PrimFunc, name_of
from .executable import build_executable
from .process import CpuKernel
from .program import Program, program_of
from .report import Report
from .software import compile_with_software


class EmulatedKernel:
    """Call it like a `toolchain.Kernel`: with one argument for each parameter of `func`, outputs included.

    With CPU tensors it runs on the CPU. With CUDA tensors it runs on their GPU, with software in place of the
    instructions which that GPU lacks. Each route is built by the first call that needs it.
    """

    def __init__(
        self, func: PrimFunc, arch: str, seed: int, timeout: float, edited: Program | None = None
    ) -> None:
        self.func, self.name, self.arch = func, name_of(func), get_arch(arch).name
        self.seed, self.timeout = _checked_seed(seed), timeout
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self._edited = edited
        self._on_gpus: dict[str, Kernel] = {}

    @property
    def source(self) -> str:
        """The CUDA that runs. Line numbers in faults and reports are its."""
        return self._program.source

    def __call__(self, *args: Any) -> None:
        device = self._device_of(args)
        if device.type == "cpu":
            self.run(*args)
        else:
            self.for_gpu(arch_of_device(device))(*args)

    def run(self, *args: Any, seed: int | None = None) -> Report:
        """Runs on CPU tensors, with this seed for the order of blocks, warps and copies."""
        if (device := self._device_of(args)).type != "cpu":
            raise ValueError(
                f"only a run on the CPU has a seed and a report; move the tensors from '{device}' with .cpu()"
            )
        if len(args) != len(names := self._program.parameter_names):
            raise TypeError(f"{self.name} takes {len(names)} arguments ({', '.join(names)}), not {len(args)}")
        return self._on_cpu.run(args, self.seed if seed is None else _checked_seed(seed), self.timeout)

    def for_gpu(self, arch: str) -> Kernel:
        """The build that CUDA tensors on a GPU of `arch` get. Making it needs no GPU."""
        if arch not in self._on_gpus:
            self._on_gpus[arch] = compile_with_software(
                self.func, self.arch, arch, self.source if self._edited else None
            )
        return self._on_gpus[arch]

    def edited(self, edit: Callable[[str], str]) -> "EmulatedKernel":
        """The same kernel with `edit(source)` for its source, to plant a fault or try a fix."""
        source = edit(self.source)
        if not isinstance(source, str):
            raise TypeError(f"an edit returns the new source, not {type(source).__name__}")
        if source == self.source:
            raise ValueError("the edit changed nothing; look at `source` for the text that it should match")
        program = dataclasses.replace(self._program, source=source)
        return EmulatedKernel(self.func, self.arch, self.seed, self.timeout, program)

    def __repr__(self) -> str:
        return f"EmulatedKernel({self.name!r}, {self.arch!r}, seed={self.seed})"

    @cached_property
    def _program(self) -> Program:
        return self._edited or program_of(self.func, self.arch)

    @cached_property
    def _on_cpu(self) -> CpuKernel:
        program = self._program
        return CpuKernel(
            program, build_executable(program.source, program.entries, self.arch, nvcc_flags(self.func))
        )

    def _device_of(self, args: tuple[Any, ...]) -> torch.device:
        devices = {each.device for each in args if isinstance(each, torch.Tensor)}
        if len(devices) != 1:
            found = " and ".join(sorted(f"'{each}'" for each in devices)) or "none"
            raise ValueError(f"{self.name} takes tensors on one device, and got {found}")
        return devices.pop()


def build(func: PrimFunc, arch: str, seed: int = 0, timeout: float = 600) -> EmulatedKernel:
    """`func` as TileLang generates it for `arch`, ready to run without such a GPU.

    On the CPU, `seed` orders blocks, warps and copies, and a launch may compute for `timeout` seconds.
    """
    return EmulatedKernel(func, arch, seed, timeout)


def _checked_seed(seed: int) -> int:
    if not isinstance(seed, int):
        raise TypeError(f"a seed is an int, not {seed!r}")
    return seed
