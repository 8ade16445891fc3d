"""Where a checkpoint is to go, and what may be replaced there."""

import filecmp
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from .checkpoint import Origin
from .claims import QUANTIZATION_KEYS
from .errors import CheckpointError
from .files import CONFIG, INDEX, QUANTIZATION_CONFIGS, SHARD, WEIGHTS, Source, find
from .settings import Settings

_MOST_LINKS = 40
"""As many as Linux follows."""


class Replace(Enum):
    NOTHING = auto()
    CHECKPOINT = auto()
    """A checkpoint with its config and tokenizer.

    In a folder that holds none, the files are the user's own.
    """
    ANYTHING = auto()


@dataclass(frozen=True)
class Output:
    path: Path
    """Absolute, with no links and no "..", so that every check sees the place that is written."""
    replace: Replace

    @staticmethod
    def at(path: Source, replace: Replace) -> "Output":
        if not os.fspath(path) or Path(path).suffix.lower() in (".gguf", ".bin", ".pt", ".pth"):
            raise ValueError(f"cannot save as {os.fspath(path)!r}; name a folder, or a .safetensors file")
        return Output(Path(os.path.realpath(os.path.expanduser(path))), replace)

    @property
    def is_file(self) -> bool:
        return self.path.suffix.lower() == ".safetensors" and not self.path.is_dir()

    def holds_checkpoint(self) -> bool:
        return any(map(is_replaced, os.listdir(self.path))) if self.path.is_dir() else self.path.exists()

    def check(self) -> None:
        path = self.path
        if path.exists() and not path.is_dir() and not (self.is_file and path.is_file()):
            raise FileExistsError(f"{str(path)!r} is a file; name a folder, or a .safetensors file")
        if self.replace is Replace.NOTHING and (self.holds_checkpoint() or os.path.lexists(path / CONFIG)):
            raise _taken(path)
        if path.is_dir() and self.holds_checkpoint():
            if Path.cwd().is_relative_to(path) or os.path.ismount(path):
                raise FileExistsError(
                    f"{str(path)!r} holds a checkpoint, and cannot be swapped for a new one while it is the "
                    "working directory or a mount point; name another folder"
                )
        elif self.replace is Replace.CHECKPOINT and _is_of_no_model(path / CONFIG):
            raise FileExistsError(
                f"{str(path / CONFIG)!r} describes no model, and would be replaced; name another folder"
            )

    def files_to_keep(self, files: Mapping[str, Path]) -> list[str]:
        """Names the new `files` that must not be written, since the user's own are in their place."""
        clashes = [name for name, file in files.items() if _differs(self.path / name, file)]
        # A model card is the user's own work, even beside a checkpoint.
        cards = [name for name in clashes if name.lower().endswith(".md")]
        others = [name for name in clashes if name not in (*cards, CONFIG)]
        if not others or self.replace is Replace.ANYTHING or self.holds_checkpoint():
            return cards
        if self.replace is Replace.NOTHING:
            raise _taken(self.path / others[0])
        warnings.warn(
            f"{str(self.path)!r} has its own {', '.join(others)}, which stays; the model's is different",
            stacklevel=1,
        )
        return cards + others

    def is_all_of(self, source: Origin) -> bool:
        return _same(self.path, source.folder) or all(_same(self.path, file) for file in source.files)

    def check_spares(self, source: Origin, *other_inputs: Path) -> None:
        """Refuses an output that would change `source`, however either is spelt or linked."""
        inputs = [*source.stamps, *other_inputs]
        if self.is_file:
            is_harmed = any(_same(self.path, file) for file in inputs) or (
                _same(self.path.parent, source.folder) and self._would_join(source)
            )
        else:
            written = {CONFIG, *source.companions}
            is_harmed = _same(self.path, source.folder) or any(
                _same((self.path / name).parent, step.parent) and Path(name).name == step.name
                for file in inputs
                for step in _links_from(file)
                for name in ([step.name] if is_replaced(step.name) else written)
            )
        if is_harmed:
            raise ValueError(f"the output {str(self.path)!r} is the source, or part of it; name another")

    def _would_join(self, source: Origin) -> bool:
        """Whether a reader of the source's folder would take this file for its weights."""
        return self.path.name.lower() == WEIGHTS or not (
            find(source.folder, INDEX) or find(source.folder, WEIGHTS)
        )


def is_replaced(name: str) -> bool:
    """Whether a file of this name is part of the weights that a save takes the place of."""
    shard = SHARD.fullmatch(name)
    return shard[1] == "model" if shard else name.lower() in (WEIGHTS, INDEX, *QUANTIZATION_CONFIGS)


def _taken(path: Path) -> FileExistsError:
    return FileExistsError(f"{str(path)!r} is taken; name another output, or add --overwrite")


def _is_of_no_model(config: Path) -> bool:
    if not config.exists():
        return False
    try:
        settings = Settings.read(config)
    except CheckpointError:
        return True
    return bool(settings) and not any(map(settings.raw, ("model_type", "architectures", *QUANTIZATION_KEYS)))


def _differs(there: Path, file: Path) -> bool:
    return os.path.lexists(there) and not (there.is_file() and filecmp.cmp(there, file, shallow=False))


def _same(path: Path, other: Path | None) -> bool:
    return other is not None and path.exists() and other.exists() and path.samefile(other)


def _links_from(file: Path) -> Iterator[Path]:
    """`file`, and each link on the way to its data. To replace any one of them is to change it."""
    for _ in range(_MOST_LINKS):
        yield file
        if not file.is_symlink():
            return
        file = file.parent / file.readlink()
