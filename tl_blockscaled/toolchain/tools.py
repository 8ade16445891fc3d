"""What building needs beyond PyTorch: which TileLang, and the error for when a tool is not there."""

import importlib

TILELANG = "0.1.16"
"""Kernels are traced and lowered by this release alone. Running them takes none."""


class MissingTool(RuntimeError):
    """This machine lacks TileLang or a compiler, or has one that will not do."""


def check_tilelang(version: str) -> None:
    if version.partition("+")[0] != TILELANG:
        raise MissingTool(
            f"building kernels needs TileLang {TILELANG}, and this is {version}; "
            "`tl-blockscaled setup-builder` sets that up beside it for the library's own kernels"
        )


def import_tilelang() -> None:
    """TileLang makes its cache folder while it is imported, and its error does not say what to change."""
    try:
        check_tilelang(importlib.import_module("tilelang").__version__)
    except OSError as error:
        if error.filename is None:
            raise
        raise type(error)(
            f"TileLang cannot make its cache folder {error.filename!r} ({error.strerror}); "
            "set TILELANG_CACHE_DIR to a folder that can be written"
        ) from None
