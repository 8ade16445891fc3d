"""Puts a new checkpoint in place all at once, so that a run that is killed leaves the earlier one whole."""

import ctypes
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from .files import INDEX, WEIGHTS
from .output import Output, is_replaced

_PREFIX = ".tl-blockscaled-partial-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def staged(output: Output) -> Iterator[Path]:
    """Gives an empty folder whose files go to `output` on success. A single file is its model.safetensors."""
    target = output.path
    output.check()
    home = target if target.is_dir() and not output.holds_checkpoint() else target.parent
    home.mkdir(parents=True, exist_ok=True)
    _sweep(home)
    work = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home))
    try:
        with FileLock(work / "lock"):
            (new := work / "new").mkdir()
            yield new
            for path in (*new.rglob("*"), new):
                _sync(path)
            with _turn(target):
                _put_in_place(new, output)
            _sync(home)
    except OSError:
        # It was inside the folder that the other save has swapped out.
        if home == target and not work.exists() and output.holds_checkpoint():
            raise _overtaken(target) from None
        raise
    finally:
        shutil.rmtree(work, ignore_errors=True)


@contextmanager
def _turn(target: Path) -> Iterator[None]:
    """Saves that overlap take turns here. The locks are on folders, so that they leave no file behind."""
    with ExitStack() as held:
        for folder in (target.parent, target):
            if folder.is_dir() and os.access(folder, os.R_OK):
                held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                except OSError as error:
                    # Some network file systems lock only what is open for writing, as a folder never is.
                    if error.errno not in (errno.EBADF, errno.ENOLCK, errno.EOPNOTSUPP):
                        raise
        yield


def _put_in_place(new: Path, output: Output) -> None:
    """It looks at the output afresh, as another save may have finished since this one began."""
    target = output.path
    files = {str(file.relative_to(new)): file for file in new.rglob("*") if file.is_file()}
    output.check()
    if output.is_file:
        os.replace(new / WEIGHTS, target)
        return
    for name in output.files_to_keep(files):
        files.pop(name).unlink()
    if not target.exists():
        new.rename(target)
    elif not output.holds_checkpoint():
        # It is no checkpoint until the weights or their index are there, so they go last.
        for name in sorted(files, key=lambda name: name in (WEIGHTS, INDEX)):
            (target / name).parent.mkdir(exist_ok=True)
            os.replace(files[name], target / name)
    elif new.is_relative_to(target):
        raise _overtaken(target)
    else:
        _keep_other_files(target, new)
        _exchange(new, target)


def _overtaken(target: Path) -> FileExistsError:
    return FileExistsError(f"another save put a checkpoint in {str(target)!r} while this one was writing")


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

    def is_dropped(path: Path) -> bool:
        name = str(path.relative_to(old))
        if path.is_dir() and not path.is_symlink():
            return name.startswith(_PREFIX)
        return is_replaced(name) or (new / name).exists()

    shutil.copytree(
        old,
        new,
        symlinks=True,
        ignore=lambda folder, names: [name for name in names if is_dropped(Path(folder, name))],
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
