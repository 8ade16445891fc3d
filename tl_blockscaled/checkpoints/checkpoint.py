"""`load` and `open_checkpoint`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from ..formats import FORMATS
from .claims import QUANTIZATION_KEYS, read_claims
from .contents import list_entries
from .entry import Entry, Value
from .errors import fault
from .files import CONFIG, Source, find, locate
from .gguf_file import is_gguf, list_gguf_entries
from .settings import Settings
from .stored import list_tensors

Device = torch.device | str | int


@dataclass(frozen=True)
class Origin:
    """What is known of a checkpoint apart from its values."""

    files: list[Path]
    folder: Path | None
    config: Settings | None
    entries: dict[str, Entry]

    def activations_of(self, name: str) -> str | None:
        entry = self.entries.get(name)
        if entry and entry.activations not in (None, *FORMATS):
            problem = f"its activations are {entry.activations}, which is not supported; name others, or none"
            raise fault(entry.file, problem, name)
        return entry.activations if entry else None


class Checkpoint(Mapping[str, Value]):
    """Reads a tensor each time that it is asked for one, and keeps none."""

    def __init__(self, origin: Origin, device: Device) -> None:
        self._origin, self._device = origin, device

    def __getitem__(self, name: str) -> Value:
        return self._origin.entries[name].read().to(self._device)

    def __contains__(self, name: object) -> bool:
        return name in self._origin.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._origin.entries)

    def __len__(self) -> int:
        return len(self._origin.entries)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors in {str(self._origin.folder or self._origin.files[0])!r}>"


class Loaded(dict[str, Value]):
    """A dict that lets `save` find the config and the tokenizer that it came with."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._origin = checkpoint._origin

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


def origin_of(tensors: object) -> Origin | None:
    return tensors._origin if isinstance(tensors, Checkpoint | Loaded) else None


def load(source: Source, device: Device = "cpu", *, revision: str | None = None) -> dict[str, Value]:
    """Every tensor of a safetensors or GGUF file, a folder, or a model on Hugging Face, by name.

    The codes and scales of a quantized weight become one `QuantizedTensor` [..., N, K], named as the
    unquantized weight would be. A layer's `input_scale` multiplies, whichever way its file has it.
    Each tensor goes to `device` before the next is read.
    """
    return Loaded(Checkpoint(read_origin(source, revision), device))


def open_checkpoint(
    source: Source, device: Device = "cpu", *, revision: str | None = None
) -> Mapping[str, Value]:
    """As `load`, but each tensor is read when it is looked up, so the whole need not fit in memory."""
    return Checkpoint(read_origin(source, revision), device)


def read_origin(source: Source, revision: str | None = None) -> Origin:
    files = locate(source, revision)
    first = files.weights[0]
    if files.folder is None and is_gguf(first):
        return Origin(files.weights, None, None, list_gguf_entries(first))
    stored, metadata = list_tensors(files)
    embedded = metadata.get(QUANTIZATION_KEYS[0])
    claims = read_claims(files.folder, None if embedded is None else Settings.read(first, embedded), stored)
    config = find(files.folder, CONFIG)
    entries = list_entries(stored, metadata, claims)
    return Origin(files.weights, files.folder, Settings.read(config) if config else None, entries)
