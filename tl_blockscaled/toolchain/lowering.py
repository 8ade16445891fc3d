"""A `T.prim_func` to CUDA or HIP source and the TIR on either side of the launch."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from . import ampere, fences, hip
from .cache import source_digest
from .logs import dropping_from_stderr
from .targets import MAX_GRID, get_arch
from .tools import import_tilelang

PrimFunc = Any
Extent = Any
"""An int, or a TIR expression of the function's dynamic sizes."""

ATOM_NOTE = "// This uses {}, which is for {}.\n"
"""The source that a macro imports for an atom starts with this."""

FINGERPRINT = source_digest(Path(__file__).parent)
"""This stands for the toolchain in the key of whatever it builds. It is of the source as it was imported."""

# TileLang's passes share state between threads.
_LOCK = threading.RLock()


@dataclass(frozen=True)
class Launch:
    """How one `T.Kernel` is launched. Sizes are (x, y, z)."""

    name: str
    grid: tuple[Extent, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...]
    shared_bytes: int
    """Dynamic shared memory."""


@dataclass(frozen=True, eq=False)
class Lowered:
    arch: str
    source: str = field(repr=False)
    launches: tuple[Launch, ...]
    device_mod: Any = field(repr=False)
    host_mod: Any = field(repr=False)

    @property
    def shared_bytes(self) -> int:
        """Dynamic shared memory, of the kernel that takes most."""
        return max(launch.shared_bytes for launch in self.launches)


def lower(func: PrimFunc, arch: str) -> Lowered:
    """Lowers `func` with the pass configs that it carries. Refuses what `arch` could not launch."""
    _check_atoms(func, arch)
    from tilelang.engine.lower import device_codegen_without_compile, lower_to_host_device_ir

    is_old = get_arch(arch).predates_hopper
    func = ampere.mended(func, name_of(func), arch) if is_old else func
    with _backend(func, arch) as context:
        host_mod, device_mod, *_ = lower_to_host_device_ir(func, context)
        launches = tuple(_launch_of(kernel) for kernel in device_mod.functions.values())
        if not launches:
            raise ValueError(f"{name_of(func)} launches nothing; put its body in `with T.Kernel(...)`")
        for launch in launches:
            _check_limits(launch, arch)
        printable = (hip if get_arch(arch).is_amd else fences).mended(device_mod)
        source = device_codegen_without_compile(printable, context).inspect_source()
    source = ampere.with_stand_ins(source, arch) if is_old else source
    return Lowered(arch, source, launches, device_mod, host_mod)


def host_module(func: PrimFunc, lowered: Lowered) -> Any:
    """TVM's C module that checks arguments, encodes TMA descriptors and launches."""
    from tilelang.engine.lower import host_codegen

    with _backend(func, lowered.arch) as context:
        return host_codegen(lowered.host_mod, context)


def name_of(func: PrimFunc) -> str:
    check_prim_func(func)
    return str(func.attrs["global_symbol"])


def pass_configs(func: PrimFunc) -> dict[str, Any]:
    return {str(key): value for key, value in func.attrs.get("tilelang_pass_configs", {}).items()}


def check_prim_func(func: PrimFunc) -> None:
    import_tilelang()
    from tilelang import tvm

    if not isinstance(func, tvm.tirx.PrimFunc):
        raise TypeError(
            f"expected a T.prim_func, not {type(func).__name__}; "
            "a @tilelang.jit function gives one through .get_tir(...)"
        )


@contextmanager
def _backend(func: PrimFunc, arch: str) -> Iterator[Any]:
    from tilelang import tvm

    check_prim_func(func)
    with _LOCK:
        target, context = _target_and_context(arch)
        with tvm.transform.PassContext(opt_level=3, config=pass_configs(func)), target:
            yield context


@cache
def _target_and_context(arch: str) -> tuple[Any, Any]:
    from tilelang import tvm
    from tilelang.backend.module import create_backend_context

    if get_arch(arch).is_amd:
        # TVM asks a card for its version each time that it makes a HIP target. Compiling needs no card.
        with dropping_from_stderr("Unable to detect ROCm version"):
            target = hip.hip_target(arch)
            return target, create_backend_context(target, None, "tvm_ffi")
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    return target, create_backend_context(target, None, "tvm_ffi")


def _launch_of(kernel: PrimFunc) -> Launch:
    from tilelang import tvm

    def sizes(index: str) -> tuple[Extent, ...]:
        extents = (kernel.attrs["thread_extent"].get(f"{index}.{axis}", 1) for axis in "xyz")
        return tuple(int(extent) if isinstance(extent, tvm.tirx.IntImm) else extent for extent in extents)

    return Launch(
        name=str(kernel.attrs["global_symbol"]),
        grid=sizes("blockIdx"),
        block=sizes("threadIdx"),
        cluster=tuple(int(size) for size in kernel.attrs.get("cluster_dims", (1, 1, 1))),
        shared_bytes=int(kernel.attrs.get("dyn_shared_memory_buf", 0)),
    )


def _check_atoms(func: PrimFunc, arch: str) -> None:
    """On another GPU, an atom's instruction would fail to assemble or would become a trap."""
    from tilelang import tvm

    def check(node: Any) -> None:
        is_import = getattr(node, "attr_key", None) == "pragma_import_c"
        note = is_import and re.match(ATOM_NOTE.format("(.*)", "(.*)"), node.value.value)
        if note and get_arch(arch).name not in note[2].split():
            raise ValueError(
                f"{name_of(func)} uses {note[1]}, which is for {note[2]} and not for {arch}; "
                f"build it for such a GPU, or make it of find_atom({arch!r}, ...)"
            )

    check_prim_func(func)
    tvm.tirx.stmt_functor.post_order_visit(func.body, check)


def _check_limits(launch: Launch, arch: str) -> None:
    get_arch(arch).check_shared_bytes(launch.shared_bytes, launch.name)
    for axis, extent, limit in zip("xyz", launch.grid, MAX_GRID, strict=True):
        if isinstance(extent, int) and extent > limit:
            raise ValueError(
                f"{launch.name} has {extent:,} blocks along grid.{axis}, where CUDA allows {limit:,}; "
                "put the long axis first in T.Kernel"
            )
