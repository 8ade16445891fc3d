"""Joins a binary to TileLang's generated host code, as one function that PyTorch tensors go straight into."""

import platform
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .cache import Files, cached
from .nvcc import find_cxx, run


def kernel_signatures(host_module: Any, runtime_mod: Any) -> bytes:
    """The argument types and launch attributes of the kernels, as TVM serializes them.

    TVM saves a CUDA module as three fields: a format, the signatures and the code. Until it is compiled,
    the first and the last both say "ptx". Python can have those bytes only as the import of another module.
    """
    import tvm_ffi

    host_module.import_module(runtime_mod)
    packed = tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")(host_module).numpy().tobytes()
    placeholder = _field(b"ptx")
    return packed[packed.index(placeholder) + len(placeholder) : packed.rindex(placeholder)]


def load_launcher(
    name: str, host_source: str, signatures: bytes, binary: bytes, is_amd: bool
) -> Callable[..., Any]:
    """Needs no GPU: the driver gets the binary at the first launch on each device."""
    import tvm_ffi

    inputs = ["launcher", platform.machine(), platform.libc_ver(), tvm_ffi.__version__, host_source]
    library = cached(inputs, lambda: _compile_host(host_source))["launcher.so"]
    # The library remembers the first kernel that it launches, so each binary needs a copy of its own.
    with tempfile.NamedTemporaryFile(suffix=".so") as copy:
        copy.write(library)
        copy.flush()
        host = tvm_ffi.load_module(copy.name)
    runtime, format = ("hip", b"hsaco") if is_amd else ("cuda", b"cubin")
    load_module = tvm_ffi.get_global_func(f"ffi.Module.load_from_bytes.{runtime}")
    host.import_module(load_module(_field(format) + signatures + _field(binary)))
    return host.get_function(name)


def _compile_host(source: str) -> Files:
    from tilelang import tvm

    includes = [f"-I{path}" for path in tvm.libinfo.find_include_path()]
    with tempfile.TemporaryDirectory() as folder:
        source_file, library = Path(folder, "launcher.cc"), Path(folder, "launcher.so")
        source_file.write_text(source, encoding="utf-8")
        run([find_cxx(), "-shared", "-fPIC", "-O1", *includes, "-o", str(library), str(source_file)])
        return {library.name: library.read_bytes()}


def _field(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content
