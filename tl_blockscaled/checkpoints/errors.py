"""What goes wrong with files, and with the optional packages that read them."""

import importlib
from pathlib import Path
from typing import Any

_EXTRAS = {
    "safetensors": "checkpoints",
    "huggingface_hub": "checkpoints",
    "regex": "checkpoints",
    "gguf": "gguf",
    "transformers": "transformers",
}


class CheckpointError(ValueError):
    """A checkpoint is damaged, contradicts itself, or holds what no format here represents exactly."""


def fault(file: Path, problem: str, tensor: str | None = None) -> CheckpointError:
    return CheckpointError(f"{where(file, tensor)}: {problem}")


def changed(file: Path, tensor: str) -> CheckpointError:
    return fault(
        file, "the file was changed or replaced after the checkpoint was opened; open it again", tensor
    )


def where(file: Path, tensor: str | None) -> str:
    # `repr` keeps a name from a file on one line, and its control characters off the terminal.
    return repr(str(file)) + ("" if tensor is None else f", tensor {tensor!r}")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require(module: str) -> Any:
    """Imports a module of an optional extra."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"this needs {package}, which is optional: pip install 'tl_blockscaled[{_EXTRAS[package]}]'",
            name=package,
        ) from None
