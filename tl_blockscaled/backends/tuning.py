"""Stores all measured winners. Every later release must open version 1 of its files.

`autotune` writes to the user's file, and `maint.tune` to the table that ships with the package. Both are a
list of entries, each with a backend's `tuning_key`, an "m" and the record of a config under "tile".
"""

import json
import os
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..integers import round_up
from ..runtime import bundle
from ..runtime.interpreter import user_folder
from ..tiling.checks import is_count
from .backend import Backend, Config

NARROW_TOKENS = (8, 16, 32, 64)
WIDE_TOKENS = 64

SHIPPED = Path(__file__).with_name("tuned.json")
_SHIPPED_OMITS = ("emulated", "a", "w")
"""The shipped table leaves these out of its keys, so that its entries serve more than they were timed on."""

_VERSION = 1
_VARIABLE = "TL_BLOCKSCALED_TUNING"

Entry = dict[str, Any]


def tuning_file() -> Path:
    if named := os.environ.get(_VARIABLE):
        return Path(named).expanduser()
    return user_folder() / "tuning.json"


def size_class(m: int) -> int:
    """Rounds M up to the width of a narrow tile, or else to a multiple of the widest of them."""
    return next((width for width in NARROW_TOKENS if m <= width), round_up(m, WIDE_TOKENS))


def remembered(backend: Backend) -> dict[int, Config]:
    """Gives the user's winners by size class, or else those of a bundle.

    A process reads each file once, and again after writing it.
    """
    paths = (*(folder / bundle.TUNING for folder in reversed(bundle.bundles())), tuning_file())
    return {size_class(m): config for path in paths for m, config in _winners(backend, path).items()}


def shipped(backend: Backend) -> dict[int, Config]:
    """Gives the shipped winners by M."""
    return _winners(backend, SHIPPED)


def remember(backend: Backend, m: int, config: Config, notes: Entry, path: Path | None = None) -> None:
    """Keeps every other entry as it is, whether or not this release can use it."""
    path = path or tuning_file()
    key, target = _key(backend, path), path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        content = read(target)
        old = [each for each in _matching(content["entries"], key) if size_class(each["m"]) == size_class(m)]
        entries = [each for each in content["entries"] if each not in old]
        entries.append({**key, "m": m, "tile": backend.record(config), **notes})
        _replace(target, _text(content | {"entries": entries}))
    _winners.cache_clear()
    _entries.cache_clear()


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
def _winners(backend: Backend, path: Path) -> dict[int, Config]:
    """Reads a file's winners by M. They were timed without experts, so a spec with experts gets none."""
    winners = {}
    for entry in () if backend.spec.experts else _matching(_entries(path), _key(backend, path)):
        try:
            if config := backend.config_of(entry["tile"], entry["m"]):
                winners[entry["m"]] = config
        except (KeyError, TypeError, ValueError) as error:
            shape = f"M = {entry['m']}, N = {entry['n']}, K = {entry['k']}"
            warnings.warn(
                f"the tile for {shape} in {path} cannot be used ({error!r}); run autotune again", stacklevel=2
            )
    return winners


def _key(backend: Backend, path: Path) -> Entry:
    return {
        name: value
        for name, value in backend.tuning_key.items()
        if path != SHIPPED or name not in _SHIPPED_OMITS
    }


def _matching(entries: list[Entry], key: Entry) -> Iterator[Entry]:
    return (each for each in entries if key.items() <= each.items() and is_count(each.get("m")))


def _text(content: dict[str, Any]) -> str:
    """Writes JSON with each entry on a line of its own."""
    others = json.dumps({name: value for name, value in content.items() if name != "entries"})
    return others[:-1] + ', "entries": [\n' + ",\n".join(map(json.dumps, content["entries"])) + "\n]}\n"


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
