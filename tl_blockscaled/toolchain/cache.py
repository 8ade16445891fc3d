"""Build products on disk, under TileLang's cache folder and subject to its switches."""

import hashlib
import io
import json
import os
import re
import sys
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from .tools import TILELANG

Files = dict[str, bytes]

_ENTRY_VERSION = 2
"""Raise it when the same inputs start to give different files."""

_OUR_FILE = re.compile(r"[0-9a-f]{64}(\.\w+)?\.(zip|lock|part)")
_SOURCE_SUFFIXES = (".py", ".h", ".cuh", ".json")


def cached(inputs: Sequence[object], build: Callable[[], Files]) -> Files:
    """`build()`, run once for these JSON `inputs` among all threads and processes."""
    if not is_enabled():
        return build()
    key = key_of(inputs)
    if files := find_entry(key, folders()):
        return files
    folder = folders()[0]
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(folder / f"{key}.lock"))
        except OSError as error:
            _warn_unwritable(folder, error)
            return build()
        if not (files := find_entry(key, [folder])):
            files = build()
            try:
                write_entry(key, folder, files)
            except OSError as error:
                _warn_unwritable(folder, error)
        return files


def key_of(inputs: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps([_ENTRY_VERSION, TILELANG, *inputs]).encode()).hexdigest()


def source_digest(folder: Path) -> str:
    """Digests the names and contents of all the source in a folder, wherever that folder lies."""
    paths = (Path(root, name) for root, _, names in os.walk(folder) for name in names if name[0] != ".")
    sources = sorted(path for path in paths if path.suffix in _SOURCE_SUFFIXES)
    return _digest({path.relative_to(folder).as_posix(): path.read_bytes() for path in sources}).decode()


def folders() -> list[Path]:
    """Lists the folders in the order in which they are read. Only the first is written."""
    roots = os.environ.get("TILELANG_CACHE_DIR", os.path.expanduser("~/.tilelang/cache")).split(os.pathsep)
    if not all(roots):
        raise ValueError("TILELANG_CACHE_DIR names an empty path; name a folder, or unset it")
    return [Path(root, "tl_blockscaled") for root in roots]


def is_enabled() -> bool:
    if settings := sys.modules.get("tilelang.env"):
        with suppress(AttributeError):  # Another thread may still be importing it.
            return settings.is_cache_enabled()
    return os.environ.get("TILELANG_DISABLE_CACHE", "").lower() not in ("1", "true", "yes", "on")


def files_in(folder: Path) -> list[Path]:
    """Lists the entries, with their locks and whatever a killed writer has left, and no other file."""
    return [path for path in folder.glob("*") if _OUR_FILE.fullmatch(path.name)]


def find_entry(key: str, places: Iterable[Path]) -> Files:
    """Gives the files of the first whole entry with this key, or none."""
    for folder in places:
        with suppress(OSError):
            files = unpack((folder / f"{key}.zip").read_bytes())
            # An entry that states its key cannot be served under another name.
            if files and files.get("key", key.encode()) == key.encode():
                return files
    return {}


def write_entry(key: str, folder: Path, files: Files) -> None:
    unfinished = folder / f"{key}.{uuid.uuid4().hex}.part"
    try:
        unfinished.write_bytes(pack(files))
        os.replace(unfinished, folder / f"{key}.zip")
    finally:
        unfinished.unlink(missing_ok=True)


def pack(files: Files) -> bytes:
    """An entry is a zip file with a digest of its files, which shows when it has to be built again."""
    with zipfile.ZipFile(entry := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
        archive.comment = _digest(files)
    return entry.getvalue()


def unpack(entry: bytes) -> Files:
    """Gives the entry's files, or none if it is damaged."""
    try:
        with zipfile.ZipFile(io.BytesIO(entry)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
            return files if archive.comment == _digest(files) else {}
    except Exception:  # A damaged header can ask for any decompressor or a password, each with its errors.
        return {}


def _digest(files: Files) -> bytes:
    """A zip file's own checksums do not cover its list of members."""
    listing = [(name, hashlib.sha256(content).hexdigest()) for name, content in files.items()]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest().encode()


def _warn_unwritable(folder: Path, error: OSError) -> None:
    warnings.warn(
        f"cannot keep compiled kernels in {folder} ({error.strerror}), so every process will compile them "
        "again; set TILELANG_CACHE_DIR to a folder that can be written",
        stacklevel=2,
    )
