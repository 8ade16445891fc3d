"""A compiled `T.prim_func`: something to inspect anywhere, and to call where its GPU is."""

import json
import shlex
from collections.abc import Callable
from dataclasses import astuple
from functools import cached_property
from typing import Any

import torch

from . import clang
from .cache import Files, cached
from .launcher import kernel_signatures, load_launcher
from .lowering import Lowered, PrimFunc, fingerprint, host_module, lower, name_of, pass_configs
from .nvcc import Resources, compile_cubin, compile_ptx, disassemble, find_nvcc
from .targets import arch_of_device, get_arch


class Kernel:
    """Call it with one argument for each parameter of `func`, outputs included.

    It runs on its tensors' device and that device's current stream, and can be captured in a CUDA graph.
    Shapes, strides and dtypes are checked. Alignment is the caller's to keep, as is a grid that is not empty.
    """

    def __init__(self, func: PrimFunc, arch: str, files: Files) -> None:
        self.func = func
        self.arch = arch
        self.name = name_of(func)
        self.source = files["kernel.cu"].decode()
        self.binary = files["kernel.cubin"]
        self.resources = Resources(*json.loads(files["resources.json"]))
        self._files = files
        self._launch: Callable[..., Any] = self._first_launch

    @cached_property
    def ptx(self) -> str:
        self._check_nvidia("PTX")
        return compile_ptx(self.source, self.arch, nvcc_flags(self.func))

    @cached_property
    def sass(self) -> str:
        self._check_nvidia("SASS")
        return disassemble(self.binary)

    @property
    def assembly(self) -> str:
        """The machine instructions, for either vendor."""
        return self._files["kernel.s"].decode() if get_arch(self.arch).is_amd else self.sass

    def load(self) -> None:
        """Builds and loads the host code now, which the first call would otherwise do."""
        _ = self._launcher

    def __call__(self, *args: Any) -> None:
        self._launch(*args)

    def __repr__(self) -> str:
        return f"Kernel({self.name!r}, {self.arch!r}, {self.resources})"

    def _check_nvidia(self, what: str) -> None:
        if get_arch(self.arch).is_amd:
            raise ValueError(f"{what} is NVIDIA's, and {self.name} is for {self.arch}; read its `assembly`")

    @cached_property
    def _launcher(self) -> Callable[..., Any]:
        host_source = self._files["launcher.cc"].decode()
        is_amd = get_arch(self.arch).is_amd
        return load_launcher(self.name, host_source, self._files["signatures"], self.binary, is_amd)

    def _first_launch(self, *args: Any) -> None:
        self._launch_on_own_device(*args)
        # With one GPU, every later call is for the device that has just been checked.
        self._launch = self._launcher if torch.cuda.device_count() == 1 else self._launch_on_own_device

    def _launch_on_own_device(self, *args: Any) -> None:
        for arg in args:
            if isinstance(arg, torch.Tensor):
                index = arg.get_device()
                break
        else:
            raise TypeError(f"{self.name} takes CUDA tensors, and got none")
        if not arg.is_cuda:
            raise ValueError(
                f"{self.name} takes CUDA tensors, not one on '{arg.device}'; move it with .cuda()"
            )
        if arch_of_device(index) != self.arch:
            raise RuntimeError(
                f"{self.name} was compiled for {self.arch} and cuda:{index} is {arch_of_device(index)}; "
                "compile it for that architecture"
            )
        if index == torch.cuda.current_device():
            self._launcher(*args)
        else:
            # TileLang's host code makes the tensors' device current and leaves it so.
            with torch.cuda.device(index):
                self._launcher(*args)


def compile_kernel(func: PrimFunc, arch: str) -> Kernel:
    """Compiles `func` with the pass configs and flags that it carries, or finds it on disk. Needs no GPU.

    Finding it still takes milliseconds, so keep the result.
    """
    name = name_of(func)
    compiler = clang.build_inputs(arch) if get_arch(arch).is_amd else find_nvcc(arch).version
    inputs = [name, arch, compiler, fingerprint(), func.script(show_meta=True)]
    return Kernel(func, arch, cached(inputs, lambda: _build(func, arch)))


def _build(func: PrimFunc, arch: str) -> Files:
    lowered = lower(func, arch)
    return build_files(func, lowered, lowered.source, arch)


def build_files(func: PrimFunc, lowered: Lowered, source: str, arch: str) -> Files:
    """What a `Kernel` is made from. `source` has the kernels of `lowered`, and is compiled for `arch`."""
    if get_arch(arch).is_amd:
        binary, assembly, static = clang.compile_code_object(source, arch, own_flags(func))
        listings = {"kernel.s": assembly.encode()}
    else:
        (binary, static), listings = compile_cubin(source, arch, nvcc_flags(func)), {}
    resources = Resources(
        registers=max(used.registers for used in static.values()),
        spill_bytes=max(used.spill_bytes for used in static.values()),
        shared_bytes=max(static[each.name].shared_bytes + each.shared_bytes for each in lowered.launches),
    )
    get_arch(arch).check_shared_bytes(resources.shared_bytes, name_of(func))
    host = host_module(func, lowered)
    return {
        "kernel.cu": source.encode(),
        "kernel.cubin": binary,
        **listings,
        "resources.json": json.dumps(astuple(resources)).encode(),
        "launcher.cc": host.inspect_source().encode(),
        "signatures": kernel_signatures(host, lowered.runtime_mod),
    }


def own_flags(func: PrimFunc) -> list[str]:
    """The compiler flags that the function carries."""
    configs, flags = pass_configs(func), []
    for given in (configs.get("tl.device_compile_flags", ()), func.attrs.get("tilelang_compile_flags", ())):
        for line in [given] if isinstance(given, str) else given:
            flags += shlex.split(line)
    return flags


def nvcc_flags(func: PrimFunc) -> list[str]:
    """The function's own flags, and those that its pass configs stand for."""
    configs, flags = pass_configs(func), own_flags(func)
    if configs.get("tl.enable_fast_math"):
        flags.append("--use_fast_math")
    if (level := configs.get("tl.ptxas_register_usage_level")) is not None:
        flags.append(f"-Xptxas=--register-usage-level={int(level)}")
    return flags
