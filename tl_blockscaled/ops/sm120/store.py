"""The file in which `autotune` remembers its winners. Every later release must open version 1."""

import json
import os
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...kernels.sm120 import GemmConfig, PersistentTile
from ...tiling import Tile
from ...tiling.warps import is_count
from ..target import Target
from .choice import Shape, size_class

_VERSION = 1
_VARIABLE = "TL_BLOCKSCALED_TUNING"

Entry = dict[str, Any]


def tuning_file() -> Path:
    if named := os.environ.get(_VARIABLE):
        return Path(named).expanduser()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "tl_blockscaled", "tuning.json")


@dataclass(frozen=True)
class Tuning:
    """What the file says of one shape on one kind of GPU."""

    target: Target
    shape: Shape

    def winners(self) -> dict[int, Tile]:
        """By size class. A process reads the file once, and again after it has written to it."""
        return _winners(self, tuning_file())

    def remember(self, m: int, tile: Tile, notes: Entry) -> None:
        """Keeps every other entry as it is, whether or not this release can use it."""
        path = tuning_file().resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            content = read(path)
            others = [entry for entry in content["entries"] if self._class_of(entry) != size_class(m)]
            entry = {**self._key, "m": m, "tile": _record(tile), **notes}
            _replace(path, json.dumps(content | {"entries": [*others, entry]}, indent=1) + "\n")
        _winners.cache_clear()
        _entries.cache_clear()

    @property
    def _key(self) -> Entry:
        target, shape = self.target, self.shape
        gpu = {"arch": target.arch, "sms": target.sm_count, "emulated": target.emulated}
        return gpu | {"a": shape.a.name, "w": shape.w.name, "n": shape.n, "k": shape.k}

    def _class_of(self, entry: Entry) -> int | None:
        is_own = all(entry.get(name) == value for name, value in self._key.items())
        return size_class(entry["m"]) if is_own and is_count(entry.get("m")) else None


def read(path: Path) -> dict[str, Any]:
    way_out = f"move it away, or name another file in {_VARIABLE}"
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {"version": _VERSION, "entries": []}
    except ValueError as error:
        raise ValueError(f"the tuning file {path} is not JSON ({error}); {way_out}") from None
    version, entries = map((content if isinstance(content, dict) else {}).get, ("version", "entries"))
    if isinstance(version, int) and version > _VERSION:
        raise ValueError(
            f"the tuning file {path} has version {version}, and this release reads {_VERSION}; "
            f"upgrade tl_blockscaled, {way_out}"
        )
    if version != _VERSION or not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
        raise ValueError(f"{path} is not a tuning file, which has a version and a list of entries; {way_out}")
    return content


@cache
def _entries(path: Path) -> list[Entry]:
    try:
        return read(path)["entries"]
    except (OSError, ValueError) as error:
        warnings.warn(f"tiles are chosen without tuning: {error}", stacklevel=2)
        return []


@cache
def _winners(tuning: Tuning, path: Path) -> dict[int, Tile]:
    winners = {}
    for entry in _entries(path):
        if size := tuning._class_of(entry):
            try:
                winners[size] = _tile(entry["tile"], tuning.shape)
            except (KeyError, TypeError, ValueError) as error:
                shape = f"M = {entry['m']}, N = {entry['n']}, K = {entry['k']}"
                warnings.warn(
                    f"the tile for {shape} in {path} cannot be used ({error!r}); run autotune again",
                    stacklevel=2,
                )
    return winners


def _record(tile: Tile) -> Entry:
    record = {"schedule": "full_tile", "shape": tile.shape, "warps": tile.warps, "stages": tile.stages}
    if isinstance(tile, PersistentTile):
        record |= {"schedule": "persistent", "swapped": tile.swapped, "split_k": tile.split_k}
    return record


def _tile(record: Entry, shape: Shape) -> Tile:
    geometry = tuple(record["shape"]), tuple(record["warps"]), record["stages"]
    if record["schedule"] == "full_tile":
        return Tile(shape.atom(swapped=False), *geometry)
    if record["schedule"] != "persistent":
        raise ValueError(f"there is no schedule {record['schedule']!r}")
    swapped, split_k = bool(record["swapped"]), bool(record["split_k"])
    atom = shape.atom(swapped)
    tile = PersistentTile(atom, *geometry, blocks=shape.sm_count, swapped=swapped, split_k=split_k)
    return GemmConfig(shape.n, shape.k, tile=tile).chosen_tile


def _replace(path: Path, text: str) -> None:
    """Whatever happens on the way, a reader finds the whole of the old text or of the new."""
    unfinished = path.with_name(f"{path.name}.part")
    try:
        with unfinished.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)
