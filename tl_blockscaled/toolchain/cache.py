"""Build products on disk, under TileLang's cache folder and subject to its switches."""

import hashlib
import importlib
import json
import os
import warnings
import zipfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

Files = dict[str, bytes]

_ENTRY_VERSION = 2
"""Raise it when the same inputs start to give different files."""

_WAY_OUT = "set TILELANG_CACHE_DIR to a folder that can be written"


def cached(inputs: Sequence[object], build: Callable[[], Files]) -> Files:
    """`build()`, run once for these JSON `inputs` among all threads and processes.

    An entry is a zip file with a digest of its files, which shows when it has to be built again.
    """
    import tilelang

    if not tilelang.env.is_cache_enabled():
        return build()
    key = hashlib.sha256(json.dumps([_ENTRY_VERSION, tilelang.__version__, *inputs]).encode()).hexdigest()
    entries = [Path(root, "tl_blockscaled", f"{key}.zip") for root in tilelang.env.get_cache_read_dirs()]
    for entry in entries:
        if files := _read(entry):
            return files
    entry = entries[0]
    with ExitStack() as held:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(entry.with_suffix(".lock")))
        except OSError as error:
            _warn_unwritable(entry, error)
            return build()
        if not (files := _read(entry)):
            files = build()
            _write(entry, files)
        return files


def _read(entry: Path) -> Files:
    """The entry's files, or none if it is missing or damaged."""
    try:
        with zipfile.ZipFile(entry) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
            return files if archive.comment == _digest(files) else {}
    except Exception:  # A damaged header can ask for any decompressor or a password, each with its errors.
        return {}


def _digest(files: Files) -> bytes:
    """A zip file's own checksums do not cover its list of members."""
    listing = [(name, hashlib.sha256(content).hexdigest()) for name, content in files.items()]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest().encode()


def _write(entry: Path, files: Files) -> None:
    unfinished = entry.with_suffix(".part")
    try:
        with zipfile.ZipFile(unfinished, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
            archive.comment = _digest(files)
        os.replace(unfinished, entry)
    except OSError as error:
        _warn_unwritable(entry, error)


def _warn_unwritable(entry: Path, error: OSError) -> None:
    warnings.warn(
        f"cannot keep compiled kernels in {entry.parent} ({error.strerror}), so every process will compile "
        f"them again; {_WAY_OUT}",
        stacklevel=2,
    )


def import_tilelang() -> None:
    """TileLang makes its cache folder while it is imported, and its error does not say what to change."""
    try:
        importlib.import_module("tilelang")
    except OSError as error:
        if error.filename is None:
            raise
        problem = f"TileLang cannot make its cache folder {error.filename!r} ({error.strerror}); {_WAY_OUT}"
        raise type(error)(problem) from None
