"""Chooses the Python that builds kernels: this one, or another that has the right TileLang."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import sys
from pathlib import Path

from ..toolchain import cache
from ..toolchain.tools import TILELANG, MissingTool, check_tilelang

VARIABLE = "TL_BLOCKSCALED_BUILD_PYTHON"
READY = "ready"
"""A builder's folder has this file once it is whole."""

_SET_BY_TILELANG = (
    *("PYTHONPATH", "TVM_IMPORT_PYTHON_PATH", "TVM_LIBRARY_PATH"),
    *("TL_TEMPLATE_PATH", "TL_CUTLASS_PATH", "TL_COMPOSABLE_KERNEL_PATH"),
)
"""Importing TileLang points these at its own files, which another release must not get."""

_ONE_THREAD_AND_NO_GPU = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), ""),
}


def builder_python() -> str:
    if named := os.environ.get(VARIABLE):
        if not (found := shutil.which(os.path.expanduser(named))):
            raise MissingTool(f"{VARIABLE} is {named!r}, which is no program")
        return os.path.abspath(found)
    if (builder_folder() / READY).exists():
        return str(builder_folder() / "bin" / "python")
    try:
        version = importlib.util.find_spec("tilelang") and importlib.metadata.version("tilelang")
    except ImportError:
        version = None
    if not version:
        raise MissingTool("TileLang cannot be imported; `tl-blockscaled setup-builder` sets it up apart")
    check_tilelang(version)
    return sys.executable


def builder_environment(python: str) -> dict[str, str]:
    environment = os.environ | _ONE_THREAD_AND_NO_GPU
    if not cache.is_enabled():
        environment["TILELANG_DISABLE_CACHE"] = "1"
    if python == sys.executable:
        return environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return {name: value for name, value in environment.items() if name not in _SET_BY_TILELANG}


def builder_folder() -> Path:
    """This is where `tl-blockscaled setup-builder` puts the builder of this Python environment."""
    environment = hashlib.sha256(os.fsencode(f"{sys.prefix} {sys.version}")).hexdigest()[:12]
    return user_folder() / "builders" / f"tilelang-{TILELANG}-{environment}"


def user_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tl_blockscaled")
