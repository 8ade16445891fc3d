"""`load` and `open_checkpoint`."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from ..formats import FORMATS
from .claims import QUANTIZATION_KEYS, read_claims, read_configs
from .contents import list_entries
from .entry import Entry, Value, input_order_of, input_rotation_of
from .errors import fault
from .files import CONFIG, INDEX, QUANTIZATION_CONFIGS, Source, Stamp, companions, find, locate
from .gguf_file import is_gguf, list_gguf_entries
from .kv_cache import KvCache, read_kv_cache
from .settings import Settings
from .stored import list_tensors
from .transforms import with_rotations

Device = torch.device | str | int


@dataclass(frozen=True)
class Origin:
    """What is known of a checkpoint apart from its values."""

    files: list[Path]
    folder: Path | None
    config: Settings | None
    entries: dict[str, Entry]
    companions: dict[str, Path]
    stamps: dict[Path, Stamp]
    """The stamp that each of its files had when it was opened."""
    kv_cache: KvCache | None = None

    @property
    def is_current(self) -> bool:
        return all(self.stamps[file].is_of(file) for file in self.files)

    def own_companions(self) -> dict[str, Path]:
        """Gives its tokenizer and the like.

        If the weights have been replaced, it leaves out files that came later.
        """
        if self.is_current:
            return companions(self.folder)
        own = {
            name: file
            for name, file in self.companions.items()
            if file.exists() and Stamp.of(file).is_copy_of(self.stamps[file])
        }
        if lost := [name for name in self.companions if name not in own]:
            warnings.warn(
                f"{str(self.folder)!r} was replaced or removed after these tensors were read, so its "
                f"{', '.join(lost)} cannot be copied; name a folder that has them in `config`",
                stacklevel=1,
            )
        return own

    def activations_of(self, name: str) -> str | None:
        entry = self.entries.get(name)
        if entry and entry.activations not in (None, *FORMATS):
            problem = f"its activations are {entry.activations}, which is not supported; name others, or none"
            raise fault(entry.file, problem, name)
        return entry.activations if entry else None


class Checkpoint(Mapping[str, Value]):
    """Reads a tensor each time that it is asked for one, and keeps none."""

    def __init__(self, origin: Origin, device: Device, source: Path | None = None) -> None:
        """With a `source`, it reads whichever checkpoint is there when it is first used."""
        self._opened, self._device, self._source = origin, device, source

    @cached_property
    def _origin(self) -> Origin:
        return self._opened if self._source is None or self._opened.is_current else read_origin(self._source)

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

    A weight in GPTQ's activation order has its columns sorted by group, and multiplies `x[..., input_order]`.
    One with an `input_rotation` multiplies `x` only once each run of that has been multiplied by the matrix.
    """
    return Loaded(Checkpoint(_warning_of_inputs(read_origin(source, revision)), device))


def open_checkpoint(
    source: Source, device: Device = "cpu", *, revision: str | None = None
) -> Mapping[str, Value]:
    """As `load`, but each tensor is read when it is looked up, so the whole need not fit in memory.

    Once it has been used, a tensor whose file has been changed or replaced is a `CheckpointError`.
    """
    origin = _warning_of_inputs(read_origin(source, revision))
    return Checkpoint(origin, device, origin.folder or origin.files[0])


def _warning_of_inputs(origin: Origin) -> Origin:
    """Warns of weights that expect a reordered or rotated input, since any other is silently wrong."""
    if names := [name for name, entry in origin.entries.items() if entry.input_order]:
        warnings.warn(
            f"{len(names)} weights, such as {names[0]!r}, are in activation order: their columns are sorted, "
            f"so give Linear {input_order_of(names[0])!r} as its input_order, as load_model does",
            stacklevel=3,
        )
    if names := [name for name in origin.entries if input_rotation_of(name) in origin.entries]:
        warnings.warn(
            f"{len(names)} weights, such as {names[0]!r}, are for rotated inputs, so give Linear "
            f"{input_rotation_of(names[0])!r} as its input_rotation, as load_model does",
            stacklevel=3,
        )
    return origin


def read_origin(source: Source, revision: str | None = None) -> Origin:
    files = locate(source, revision)
    first, folder, others = files.weights[0], files.folder, companions(files.folder)
    configs = [file for name in (CONFIG, INDEX, *QUANTIZATION_CONFIGS) if (file := find(folder, name))]
    stamps = {file: Stamp.of(file) for file in (*files.weights, *configs, *others.values())}
    if folder is None and is_gguf(first):
        return Origin(files.weights, None, None, list_gguf_entries(first, stamps[first]), others, stamps)
    stored, metadata = list_tensors(files)
    embedded = metadata.get(QUANTIZATION_KEYS[0])
    described = read_configs(folder, None if embedded is None else Settings.read(first, embedded))
    config = Settings.read(file) if (file := find(folder, CONFIG)) else None
    entries = with_rotations(list_entries(stored, metadata, read_claims(described, stored)), described)
    origin = Origin(files.weights, folder, config, entries, others, stamps, read_kv_cache(described))
    if not origin.is_current:
        raise fault(folder or first, "it was changed or replaced while it was being opened; open it again")
    return origin
