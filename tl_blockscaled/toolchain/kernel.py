"""A compiled `T.prim_func`: something to inspect anywhere, and to call where its GPU is."""

import json
import platform
import shlex
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch

from . import clang
from .cache import Files, cached
from .launcher import compile_launcher, driver_library, launcher_source, load_launcher
from .lowering import FINGERPRINT, Lowered, PrimFunc, lower, name_of, pass_configs
from .nvcc import compile_cubin, compile_ptx, disassemble, find_nvcc
from .resources import Resources
from .targets import arch_of_device, get_arch


class Kernel:
    """Call it with one argument for each parameter of `func`, outputs included.

    It runs on its tensors' device and that device's current stream, and can be captured in a CUDA graph.
    Shapes, strides and dtypes are checked. Alignment is the caller's to keep, as is a grid that is not empty.
    """

    def __init__(self, files: Files) -> None:
        self._files, self._manifest = files, json.loads(files["manifest.json"])
        self.arch: str = self._manifest["arch"]
        self.name: str = self._manifest["name"]
        self.source = files["kernel.cu"].decode()
        self.binary = files["kernel.cubin"]
        self.resources = Resources(**self._manifest["resources"])

    @cached_property
    def ptx(self) -> str:
        self._check_nvidia("PTX")
        return compile_ptx(self.source, self._manifest.get("ptx_arch") or self.arch, self._manifest["flags"])

    @cached_property
    def sass(self) -> str:
        self._check_nvidia("SASS")
        return disassemble(self.binary)

    @property
    def assembly(self) -> str:
        """The machine instructions, for either vendor."""
        return self._files["kernel.s"].decode() if get_arch(self.arch).is_amd else self.sass

    def load(self) -> None:
        """Loads the host code now, which the first call would otherwise do."""
        _ = self._launch

    def __call__(self, *args: Any) -> None:
        try:
            self._launch(*args)
        except Exception:
            self._check_device(args)
            raise

    def __repr__(self) -> str:
        return f"Kernel({self.name!r}, {self.arch!r}, {self.resources})"

    @cached_property
    def _launcher(self) -> Any:
        driver = driver_library(get_arch(self.arch).is_amd)
        return load_launcher(self._files["launcher.so"], self.binary, driver)

    @cached_property
    def _launch(self) -> Callable[..., None]:
        return self._launcher.bs_launch

    @cached_property
    def _launch_joining(self) -> Callable[..., None]:
        """This one views a contiguous tensor as the vector or the matrix that the kernel takes."""
        return self._launcher.bs_launch_joining

    def _check_nvidia(self, what: str) -> None:
        if get_arch(self.arch).is_amd:
            raise ValueError(f"{what} is NVIDIA's, and {self.name} is for {self.arch}; read its `assembly`")

    def _check_device(self, args: tuple[Any, ...]) -> None:
        """Says more plainly than the host code or the driver that the tensors are in the wrong place."""
        first = next((each for each in args if isinstance(each, torch.Tensor)), None)
        if first is None:
            raise TypeError(f"{self.name} takes CUDA tensors, and got none") from None
        if not first.is_cuda:
            raise ValueError(
                f"{self.name} takes CUDA tensors, not one on '{first.device}'; move it with .cuda()"
            ) from None
        if arch_of_device(first.device) != self.arch:
            raise RuntimeError(
                f"{self.name} was compiled for {self.arch} and {first.device} is "
                f"{arch_of_device(first.device)}; compile it for that architecture"
            ) from None


def compile_kernel(func: PrimFunc, arch: str) -> Kernel:
    """Compiles `func` with the pass configs and flags that it carries, or finds it on disk. Needs no GPU.

    Finding it still takes milliseconds, so keep the result.
    """
    return Kernel(compiled_files(func, arch))


def compiled_files(func: PrimFunc, arch: str) -> Files:
    def build() -> Files:
        lowered = lower(func, arch)
        return build_files(func, lowered, lowered.source, arch)

    return cached(build_inputs(func, arch), build)


def build_inputs(func: PrimFunc, arch: str) -> list[object]:
    """Lists all that decides the files of `func`."""
    name = name_of(func)
    import tilelang

    compiler = clang.build_inputs(arch) if get_arch(arch).is_amd else find_nvcc(arch).version
    tools = tilelang.__version__, compiler, platform.machine(), FINGERPRINT
    return [name, arch, *tools, func.script(show_meta=True)]


def build_files(func: PrimFunc, lowered: Lowered, source: str, arch: str) -> Files:
    """What a `Kernel` is made from. `source` has the kernels of `lowered`, and is compiled for `arch`."""
    # Ampere's or Ada's kernel runs on a later GPU as its own PTX, assembled for that GPU.
    ptx_arch = lowered.arch if lowered.arch != arch and get_arch(lowered.arch).predates_hopper else None
    if is_amd := get_arch(arch).is_amd:
        compiler, flags = clang.find_clang(arch).version, own_flags(func)
        binary, assembly, static = clang.compile_code_object(source, arch, flags)
        listings = {"kernel.s": assembly.encode()}
    else:
        compiler, flags = find_nvcc(arch).version, nvcc_flags(func)
        (binary, static), listings = compile_cubin(source, arch, flags, ptx_arch), {}
    resources = Resources(
        registers=max(used.registers for used in static.values()),
        spill_bytes=max(used.spill_bytes for used in static.values()),
        shared_bytes=max(static[each.name].shared_bytes + each.shared_bytes for each in lowered.launches),
    )
    get_arch(ptx_arch or arch).check_shared_bytes(resources.shared_bytes, name_of(func))
    host = launcher_source(func, lowered, is_amd, compiler[0])
    manifest = {
        "name": name_of(func),
        "arch": arch,
        "ptx_arch": ptx_arch,
        "compiler": compiler,
        "flags": flags,
    }
    return {
        "manifest.json": json.dumps(manifest | {"resources": asdict(resources)}).encode(),
        "kernel.cu": source.encode(),
        "kernel.cubin": binary,
        **listings,
        "launcher.cc": host.encode(),
        "launcher.so": compile_launcher(host),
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
