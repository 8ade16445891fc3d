"""Puts a new checkpoint in place all at once, so that a run that is killed leaves the earlier one whole."""

import ctypes
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from .files import INDEX, QUANTIZATION_CONFIGS, SHARD, WEIGHTS

_PREFIX = ".tl-blockscaled-partial-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def is_single_file(target: Path) -> bool:
    return target.suffix.lower() == ".safetensors" and not target.is_dir()


def holds_checkpoint(target: Path) -> bool:
    return any(map(_is_replaced, os.listdir(target))) if target.is_dir() else target.exists()


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """An empty folder whose files will go to `target`. For a single file, its model.safetensors does."""
    target = target.resolve()
    is_filled = target.is_dir() and not holds_checkpoint(target)
    if not is_filled:
        _check_replaceable(target)
    home = target if is_filled else target.parent
    home.mkdir(parents=True, exist_ok=True)
    _sweep(home)
    work = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home))
    try:
        with FileLock(work / "lock"):
            (new := work / "new").mkdir()
            yield new
            for path in (*new.iterdir(), new):
                _sync(path)
            if is_single_file(target):
                os.replace(new / WEIGHTS, target)
            elif is_filled:
                # It is no checkpoint until the weights or their index are there, so they go last.
                for file in sorted(new.iterdir(), key=lambda file: file.name in (WEIGHTS, INDEX)):
                    os.replace(file, target / file.name)
            elif target.exists():
                _keep_other_files(target, new)
                _exchange(new, target)
            else:
                new.rename(target)
            _sync(home)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _is_replaced(name: str) -> bool:
    shard = SHARD.fullmatch(name)
    return shard[1] == "model" if shard else name.lower() in (WEIGHTS, INDEX, *QUANTIZATION_CONFIGS)


def _check_replaceable(target: Path) -> None:
    if not target.is_dir():
        if target.exists() and not (is_single_file(target) and target.is_file()):
            raise FileExistsError(f"{str(target)!r} is a file; name a folder, or a .safetensors file")
    elif Path.cwd().is_relative_to(target) or os.path.ismount(target):
        raise FileExistsError(
            f"{str(target)!r} holds a checkpoint, and cannot be swapped for a new one while it is the "
            "working directory or a mount point; name another folder"
        )


def _sweep(home: Path) -> None:
    """Removes what killed runs left. A live run holds its lock from before it has a folder `new`."""
    for new in home.glob(f"{_PREFIX}*/new"):
        with suppress(OSError), FileLock(new.parent / "lock", timeout=0):
            shutil.rmtree(new.parent)


def _keep_other_files(old: Path, new: Path) -> None:
    def link(source: str, destination: str) -> None:
        try:
            os.link(source, destination)
        except OSError:
            shutil.copy2(source, destination)

    dropped = [name for name in os.listdir(old) if _is_replaced(name) or (new / name).exists()]
    shutil.copytree(
        old,
        new,
        symlinks=True,
        ignore=lambda folder, _: dropped if Path(folder) == old else [],
        copy_function=link,
        dirs_exist_ok=True,
    )


def _exchange(new: Path, target: Path) -> None:
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is not None:
        if rename(_AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(target), _RENAME_EXCHANGE) == 0:
            return
        if (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise OSError(code, os.strerror(code), str(target))
    # NFS has no exchange. Between these two renames the earlier checkpoint is whole, under another name.
    aside = target.rename(tempfile.mkdtemp(prefix=f"{target.name}.earlier-", dir=target.parent))
    try:
        new.rename(target)
    except BaseException:
        aside.rename(target)
        raise
    shutil.rmtree(aside)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
