"""Where the emulator's C++ lies."""

import hashlib
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent


@cache
def fingerprint(*folders: str) -> str:
    """Of the emulator's own files, or of some of its folders, for the keys of what is built from them."""
    paths = (path for folder in folders or (".",) for path in sorted((ROOT / folder).rglob("*")))
    return hashlib.sha256(
        b"".join(each.read_bytes() for each in paths if each.suffix in (".py", ".h", ".cuh"))
    ).hexdigest()
