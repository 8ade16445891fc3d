"""Releases the pages of a checkpoint's files, which transformers maps and would keep in memory."""

import ctypes
import os
from collections.abc import Iterable
from pathlib import Path

_MAPS = Path("/proc/self/maps")
_MADV_PAGEOUT = 21
"""Unlike MADV_DONTNEED it loses nothing: a page that is needed again is read again."""


def release_pages(files: Iterable[str]) -> None:
    """Asks Linux to take back the mapped pages of `files`.

    It is only advice, and other systems are not asked.
    """
    paths = {os.fsencode(os.path.realpath(file)) for file in files}
    if not paths or not _MAPS.exists():
        return
    advise = ctypes.CDLL(None).madvise
    for span, *others in (line.split(maxsplit=5) for line in _MAPS.read_bytes().splitlines()):
        if others[-1] in paths:
            start, end = (int(address, 16) for address in span.split(b"-"))
            advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_PAGEOUT)
