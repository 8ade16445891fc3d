"""The builder is a process that imports TileLang once, and forks a worker for each kernel that it is sent.

It has one thread and sees no GPU, so forking it is safe. Each message on its standard input is a factory's
name with a socket. The worker reads a request from that socket, and answers with an entry.
"""

import gc
import json
import os
import signal
import socket
import sys
import traceback
import warnings
from contextlib import suppress
from typing import Any

from ..toolchain.cache import Files, cached, pack, source_digest
from ..toolchain.kernel import compiled_files
from ..toolchain.tools import MissingTool, import_tilelang
from .recipe import PACKAGE, SOURCE, Recipe, find_factory

ERRORS = (MissingTool, AssertionError, ImportError, MemoryError, OSError, TypeError, ValueError, RuntimeError)
"""A worker's error is raised in the caller as the first of these that it is, or else as the last."""


def serve() -> None:
    import_tilelang()
    # The system then collects the workers that have ended.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=sys.stdin.fileno())
    while (message := socket.recv_fds(control, 1024, 1))[1]:
        with socket.socket(fileno=message[1][0]) as job:
            with suppress(Exception):  # The worker will meet the same error, and report it.
                find_factory(message[0].decode())
            # Otherwise each worker's collector would walk, and so copy, all that has been imported.
            gc.freeze()
            if os.fork() == 0:
                _work(job)
    # The caller has gone, or needs no more. Its workers and their compilers stop too.
    os.killpg(0, signal.SIGTERM)


def _work(job: socket.socket) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # Unwinding removes the compilers' temporary folders.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
        job.sendall(pack(_answer(json.loads(job.makefile("rb").read()))))
    finally:
        os._exit(0)


def _answer(request: dict[str, Any]) -> Files:
    os.environ.clear()
    os.environ.update(request["environment"])
    report: dict[str, Any] = {}
    with warnings.catch_warnings(record=True) as caught:
        try:
            os.chdir(request["folder"])
            files = _build(request["recipe"], request["source"])
        except Exception as error:
            kind = next((each for each in ERRORS if isinstance(error, each)), None)
            message = str(error) if kind else f"{type(error).__name__}: {error}"
            files, report["error"] = {}, [ERRORS.index(kind or ERRORS[-1]), message, traceback.format_exc()]
    report["warnings"] = sorted({str(each.message) for each in caught if each.category is UserWarning})
    return files | {"report": json.dumps(report).encode()}


def _build(word: str, callers_source: str) -> Files:
    def build() -> Files:
        files = compiled_files(recipe.trace(), recipe.target.arch)
        # Modules and headers are read as they are needed, so an edit may have come at any time until now.
        _check_source(source_digest(PACKAGE), callers_source)
        return files | {"recipe.json": recipe.text.encode(), "key": recipe.key.encode()}

    _check_source(SOURCE, callers_source)
    recipe = Recipe.from_word(word)
    return cached(recipe.inputs, build)


def _check_source(source: str, callers_source: str) -> None:
    if source != callers_source:
        raise RuntimeError(
            f"the source in {PACKAGE} has changed since this process imported it, so a new kernel might not "
            "suit the code that calls it; start the process again"
        )
