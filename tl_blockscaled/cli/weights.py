"""Weights as a command line names them: a safetensors file, a folder of them, or a model on the Hub."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

_MODEL_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WEIGHTS = "model.safetensors"


def find_files(source: str) -> list[Path]:
    """The safetensors files of `source`. Only a name that is not on disk is downloaded."""
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        if not (files := sorted(path.glob("*.safetensors"))):
            raise ValueError(f"the folder {source!r} holds no .safetensors file")
        return files
    if path.exists():
        return [path]
    if path.suffix == ".safetensors" or not _MODEL_NAME.fullmatch(source):
        raise FileNotFoundError(f"there is no file or folder {source!r}")
    try:
        return _download(source)
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise RuntimeError(
            f"{source!r} is no file or folder, and no safetensors weights of that name could be downloaded "
            f"from Hugging Face ({cause}); check the name, or give a local path"
        ) from error


def read_tensors(files: list[Path]) -> Iterator[torch.Tensor]:
    """One at a time, so that the model need not fit in memory."""
    for path in files:
        try:
            with safe_open(path, framework="pt") as file:
                yield from map(file.get_tensor, file.keys())
        except SafetensorError as error:
            raise ValueError(f"{str(path)!r} is not a whole safetensors file: {error}") from error


def _download(model: str) -> list[Path]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return [Path(hf_hub_download(model, _WEIGHTS))]
    except EntryNotFoundError:
        index = json.loads(Path(hf_hub_download(model, f"{_WEIGHTS}.index.json")).read_bytes())
        return [Path(hf_hub_download(model, shard)) for shard in sorted(set(index["weight_map"].values()))]
