"""Show the size of the cache of compiled kernels, or clear it."""

import argparse
from contextlib import suppress

from ..toolchain import cache
from ._shared import add_json, show, size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove its entries, and no other file")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    folder, count, nbytes = cache.folders()[0], 0, 0
    for path in cache.files_in(folder):
        with suppress(FileNotFoundError):  # Another process may be building, or clearing too.
            nbytes += path.stat().st_size
            count += path.suffix == ".zip"
            if arguments.clear:
                path.unlink()
    amount = f"{count} {'entry' if count == 1 else 'entries'}, {size_text(nbytes)}"
    line = f"Removed {amount}, from {folder}" if arguments.clear else f"{folder} has {amount}"
    show(
        {"folder": str(folder), "entries": count, "bytes": nbytes, "cleared": arguments.clear},
        [line],
        arguments,
    )
