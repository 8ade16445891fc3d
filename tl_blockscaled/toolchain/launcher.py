"""Links TileLang's generated host code with launch.h, as a library that PyTorch tensors go straight into."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from .lowering import Lowered, PrimFunc, host_module, name_of
from .tools import find_cxx, run

_SIZES = (
    *(f"{name}{axis}" for name in ("blockIdx.", "threadIdx.", "tir.cluster_dim_") for axis in "xyz"),
    "tirx.use_dyn_shared_memory",
)
"""launch.h knows each of TVM's launch parameters by its place here."""

_FLAGS = (
    *("-std=c++17", "-shared", "-fPIC", "-O1", "-fno-exceptions"),
    # The host code must reach launch.h, though TileLang may have loaded functions of the same names.
    "-Wl,-Bsymbolic",
    # Symbols then have no versions, so the library loads with an older C library than it was built with.
    "-nostdlib",
)


def launcher_source(func: PrimFunc, lowered: Lowered, is_amd: bool, compiler_major: int) -> str:
    definitions = {
        "NAME": json.dumps(name_of(func)),
        "HOST_CODE": f"__tvm_ffi_{name_of(func)}",
        "FORMS": json.dumps("".join(_form_of(func.buffer_map.get(each)) for each in func.params)),
        "KERNELS": ", ".join(map(_describe, lowered.device_mod.functions.values())),
        "IS_AMD": int(is_amd),
        "COMPILER": compiler_major,
    }
    lines = (f"#define BS_{name} {value}" for name, value in definitions.items())
    return "\n".join((host_module(func, lowered).inspect_source(), *lines, '#include "launch.h"\n'))


def compile_launcher(source: str) -> bytes:
    from tilelang import tvm

    includes = [f"-I{path}" for path in (Path(__file__).parent, *tvm.libinfo.find_include_path())]
    with tempfile.TemporaryDirectory() as folder:
        source_file, library = Path(folder, "launcher.cc"), Path(folder, "launcher.so")
        source_file.write_text(source, encoding="utf-8")
        run([find_cxx(), *_FLAGS, *includes, "-o", str(library), str(source_file), "-lgcc"])
        return library.read_bytes()


def load_launcher(library: bytes, binary: bytes, driver: str) -> Any:
    """Gives a tvm-ffi module. It needs no GPU, since `driver` is opened by the first launch."""
    import tvm_ffi

    with tempfile.NamedTemporaryFile(suffix=".so") as copy:
        copy.write(library)
        copy.flush()
        module = tvm_ffi.load_module(copy.name)
    module.bs_open(os.fsencode(driver), binary)
    return module


def driver_library(is_amd: bool) -> str:
    """PyTorch may bring its own copy of HIP, which is found through the library that depends on it."""
    return str(Path(torch.__file__).with_name("lib") / "libtorch_hip.so") if is_amd else "libcuda.so.1"


def _describe(kernel: PrimFunc) -> str:
    """Writes one of launch.h's `Kernel`s."""
    attributes = kernel.attrs
    fields = (
        str(attributes["global_symbol"]),
        "".join(map(_letter_of, kernel.params)),
        "".join(str(_SIZES.index(each)) for each in attributes["tirx.kernel_launch_params"]),
        # Only a kernel that waits for the one before it may start early.
        bool(attributes.get("has_cuda_pdl_sync", False)),
        bool(attributes.get("use_cooperative_groups", False)),
    )
    return "{" + ", ".join(map(json.dumps, fields)) + "}"


def _form_of(buffer: Any) -> str:
    """Gives a parameter's letter in BS_FORMS, which launch.h explains."""
    rank = 0 if buffer is None else len(buffer.shape)
    return "w" if rank == 1 and str(buffer.dtype) == "int32" else {1: "v", 2: "m"}.get(rank, "-")


def _letter_of(parameter: Any) -> str:
    """Gives a parameter's letter in `Kernel::parameters`, which launch.h explains."""
    dtype = str(parameter.dtype)
    if getattr(parameter.type_annotation, "storage_scope", None) == "grid_constant":
        return "m"
    is_plain = dtype in ("handle", "bool", "float64") or dtype.lstrip("u").removeprefix("int").isdecimal()
    return "f" if dtype == "float32" else "v" if is_plain else "?"
