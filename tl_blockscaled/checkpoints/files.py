"""From a path or a model's name to the files of a checkpoint."""

import glob
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .errors import fault, first_line, require
from .settings import Settings

Source = str | os.PathLike[str]

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
QUANTIZATION_CONFIGS = (MODELOPT_CONFIG, "quantize_config.json", "quantization_config.json")
SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5,6})\.safetensors")

_COMPANIONS = (
    *("*.json", "*.yaml", "*.txt", "*.jinja", "*.py", "*.md", "LICENSE*", "NOTICE*"),
    *("*.model", "*.model.v*", "*.tiktoken", "*.spm", "*.bpe", "*.codes", "*.vocab", "*.tokenizer"),
)
_NESTED_COMPANIONS = ("additional_chat_templates/*.jinja", "[0-9]_*/*.json", "[0-9]_*/*.safetensors")
"""The numbered folders are the modules of sentence-transformers."""
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_OTHER_CONTAINERS = {".onnx": "ONNX", ".h5": "HDF5", ".npz": "NumPy", ".msgpack": "Flax", ".tflite": "LiteRT"}
_MODEL_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/(\w[\w./-]*\.gguf))?")
_NO_PICKLES = "pickles can run code, so they are never read; convert it to safetensors"


class Stamp(NamedTuple):
    """What tells a file from another that has taken its place."""

    size: int
    written: int
    inode: int

    @staticmethod
    def of(file: Path | int) -> "Stamp":
        status = os.stat(file)
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ino)

    def is_of(self, file: Path) -> bool:
        return file.exists() and Stamp.of(file) == self

    def is_copy_of(self, other: "Stamp") -> bool:
        """Ignores the inode. `copy_file` keeps the size and the time."""
        return (self.size, self.written) == (other.size, other.written)


@dataclass(frozen=True)
class Files:
    weights: list[Path]
    folder: Path | None = None
    """Where the configs and the tokenizer are. A file on its own has none."""
    index: dict[str, Path] = field(default_factory=dict)
    """The shard that each tensor is said to be in."""


def locate(source: Source, revision: str | None = None) -> Files:
    """Finds a checkpoint's files. Only a string that names nothing on disk is downloaded."""
    path = _on_disk(source, revision, with_weights=True)
    if path.is_dir():
        return _in_folder(path)
    if path.suffix.lower() in _PICKLES:
        raise fault(path, _NO_PICKLES)
    if other := _OTHER_CONTAINERS.get(path.suffix.lower()):
        raise fault(path, f"{other} files are not supported; convert it to safetensors")
    if path.name.endswith(".safetensors.index.json"):
        return _from_index(path)
    return Files([path], path.parent if path.name == WEIGHTS else None)


def locate_config(source: Source, revision: str | None = None) -> Path:
    """The config.json of a folder or a model, or the file itself."""
    path = _on_disk(source, revision, with_weights=False)
    if not (config := find(path, CONFIG) if path.is_dir() else path):
        raise FileNotFoundError(f"{os.fspath(source)!r} has no {CONFIG}")
    return config


def find(folder: Path | None, name: str) -> Path | None:
    """The file of that name, in any letter case."""
    matches = [file for file in folder.iterdir() if file.name.lower() == name] if folder else []
    return max((file for file in matches if file.is_file()), default=None)


def companions(folder: Path | None) -> dict[str, Path]:
    """The tokenizer and whatever else goes with a model, however its weights are stored, by name."""
    if folder is None:
        return {}
    patterns = (*_COMPANIONS, *_NESTED_COMPANIONS)
    files = {str(file.relative_to(folder)): file for pattern in patterns for file in folder.glob(pattern)}
    return {
        name: file
        for name, file in sorted(files.items())
        if file.is_file()
        and name.lower() not in (CONFIG, *QUANTIZATION_CONFIGS)
        and not name.endswith(".index.json")
    }


def copy_file(file: Path, target: Path) -> None:
    """Copies a file with its time but not its mode, which in a cache may be read-only."""
    target.parent.mkdir(exist_ok=True)
    shutil.copyfile(file, target)
    os.utime(target, ns=(written := Stamp.of(file).written, written))


def _on_disk(source: Source, revision: str | None, with_weights: bool) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a checkpoint is a path or a model's name, not {type(source).__name__}")
    # Absolute, as its files may be read after a change of directory.
    path = Path(os.path.expanduser(source)).absolute()
    if source and (path.is_dir() or path.is_file()):
        if revision is not None:
            raise ValueError(f"{str(path)!r} is on disk, and has no revisions; leave the revision out")
        return path
    name = _MODEL_NAME.fullmatch(source) if isinstance(source, str) else None
    if not name or name[1].lower().endswith((".safetensors", ".gguf", ".json", *_PICKLES)):
        raise FileNotFoundError(f"there is no file or folder {os.fspath(source)!r}")
    if name[2]:
        return _download(name[1], revision, [name[2]]) / name[2]
    folder = _download(name[1], revision, list(_COMPANIONS), leave_out="*/*")
    # The client warns if no pattern matches, and most models have only the config.
    _download(name[1], revision, [CONFIG, *_NESTED_COMPANIONS])
    if with_weights:
        # Many models hold a second copy of their weights under other names.
        if index := find(folder, INDEX):
            _download(name[1], revision, [glob.escape(shard) for shard in set(_shard_names(index).values())])
        elif not find(_download(name[1], revision, [WEIGHTS]), WEIGHTS):
            _download(name[1], revision, ["*.safetensors"], leave_out="*/*")
    return folder


def _download(model: str, revision: str | None, patterns: list[str], leave_out: str | None = None) -> Path:
    download = require("huggingface_hub").snapshot_download
    try:
        return Path(download(model, revision=revision, allow_patterns=patterns, ignore_patterns=leave_out))
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        raise FileNotFoundError(
            f"{model!r} is no file or folder, and no model of that name could be downloaded from "
            f"Hugging Face ({first_line(error)}); check the name, or give a local path"
        ) from error


def _in_folder(folder: Path) -> Files:
    if index := find(folder, INDEX):
        return _from_index(index)
    if weights := find(folder, WEIGHTS):
        return Files([weights], folder)
    if files := sorted(file for file in folder.glob("*.safetensors") if not file.name.startswith(".")):
        _check_numbering(files)
        return Files(files, folder)
    if len(files := sorted(folder.glob("*.gguf"))) == 1:
        return Files(files)
    if files:
        raise fault(folder, f"holds {len(files)} GGUF files; name one, such as {files[0].name!r}")
    pickles = sorted(file.name for file in folder.iterdir() if file.suffix.lower() in _PICKLES)
    hint = f", only {pickles[0]!r}; {_NO_PICKLES}" if pickles else ""
    raise fault(folder, f"holds no .safetensors file{hint}")


def _check_numbering(files: list[Path]) -> None:
    for file in files:
        if shard := SHARD.fullmatch(file.name):
            count = int(shard[3])
            for number in range(1, count + 1):
                if not (
                    sibling := file.with_name(f"{shard[1]}-{number:05}-of-{shard[3]}.safetensors")
                ).exists():
                    raise fault(sibling, f"this shard of {count} is missing; fetch it again")


def _from_index(index: Path) -> Files:
    folder, names = index.parent, _shard_names(index)
    # The Hub's cache is made of links that lead out of each snapshot.
    in_cache = folder.resolve().parent.name == "snapshots"
    for shard, tensor in {shard: tensor for tensor, shard in names.items()}.items():
        if not os.path.isfile(folder / shard):
            raise fault(folder / shard, f"{index.name} lists this shard, which is missing; fetch it", tensor)
        if not in_cache and not (folder / shard).resolve().is_relative_to(folder.resolve()):
            raise fault(index, f"its shard {shard!r} is a link out of the folder; copy it in", tensor)
    shards = {tensor: folder / shard for tensor, shard in names.items()}
    return Files(sorted(set(shards.values())), folder, shards)


def _shard_names(index: Path) -> dict[str, str]:
    names = Settings.read(index).section("weight_map").values
    if not names:
        raise fault(index, "its 'weight_map' lists no tensor")
    for tensor, shard in names.items():
        if not isinstance(shard, str) or not shard.isprintable() or not shard:
            raise fault(index, f"its shard must be a file's name, not {shard!r:.60}", tensor)
        if shard.startswith("/") or "\\" in shard or ".." in shard.split("/"):
            raise fault(index, f"its shard {shard!r} is outside the folder, and is not read", tensor)
        if shard.lower().endswith(_PICKLES):
            raise fault(index, f"its shard is {shard!r}; {_NO_PICKLES}", tensor)
    return names
