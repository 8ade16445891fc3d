"""Builds recipes in the builder's workers, in parallel, so that the caller imports no TileLang."""

import json
import os
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import cache

from ..toolchain.cache import Files, unpack
from ..toolchain.tools import MissingTool
from .builder import ERRORS
from .interpreter import builder_environment, builder_python
from .recipe import PACKAGE, SOURCE, Recipe

JOBS = "TL_BLOCKSCALED_BUILD_JOBS"

_MOST_JOBS = 32
_IDLE_SECONDS = 120

# Another interpreter gets this very folder, and none of the packages that lie beside it.
_START = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("tl_blockscaled", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module("tl_blockscaled.runtime.builder").serve()
"""


class _Builder:
    """This is the caller's end of a builder, which stops when it has been idle or the caller has ended."""

    def __init__(self, python: str, environment: dict[str, str]) -> None:
        self.jobs, self.timer = 0, threading.Timer(0, self.close)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [python, "-P", "-c", _START, PACKAGE / "__init__.py"],
                stdin=theirs.fileno(),
                stdout=self._log,
                stderr=self._log,
                env=environment,
                start_new_session=True,
            )

    def build(self, recipe: Recipe, environment: dict[str, str]) -> Files:
        request = {"recipe": recipe.word, "source": SOURCE, "environment": environment, "folder": os.getcwd()}
        ours, theirs = socket.socketpair()
        with ours, theirs, suppress(ConnectionError):
            socket.send_fds(self._control, [recipe.factory.encode()], [theirs.fileno()])
            theirs.close()
            ours.sendall(json.dumps(request).encode())
            ours.shutdown(socket.SHUT_WR)
            with ours.makefile("rb") as answer:
                if files := unpack(answer.read()):
                    return files
        raise self._silence(recipe)

    def close(self) -> None:
        self._control.close()
        self._log.close()

    def _silence(self, recipe: Recipe) -> Exception:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        log = self._log.fileno()
        said = os.pread(log, 2000, max(os.fstat(log).st_size - 2000, 0)).decode(errors="replace").strip()
        if (self.process.returncode or 0) > 0:
            last = said.rpartition("\n")[2]
            return MissingTool(f"the builder, {self.process.args[0]!r}, could not start: {last}")  # type: ignore[index]
        return RuntimeError(
            f"the worker that was building {recipe} crashed or was killed; if memory ran out, set {JOBS} to "
            f"fewer workers{said and '. The builder printed: '}{said}"
        )


_LOCK = threading.Lock()
_BUILDERS: dict[str, _Builder] = {}


def submit(recipe: Recipe) -> Future[Files]:
    """Starts a build. Its files come with a "report" of the worker's warnings."""
    future: Future[Files] = Future()
    python, slots = builder_python(), _slots(_most_jobs())
    environment = builder_environment(python)

    def run() -> None:
        try:
            with slots:
                future.set_result(_build(recipe, python, environment))
        except Exception as error:
            future.set_exception(error)

    # An executor's threads would keep the process from ending until every build had.
    threading.Thread(target=run, daemon=True).start()
    return future


def _build(recipe: Recipe, python: str, environment: dict[str, str]) -> Files:
    with _LOCK:
        builder = _BUILDERS.get(python)
        if builder is None or builder.process.poll() is not None:
            builder = _BUILDERS[python] = _Builder(python, environment)
        builder.timer.cancel()
        builder.jobs += 1
    try:
        files = builder.build(recipe, environment)
    finally:
        with _LOCK:
            builder.jobs -= 1
            if not builder.jobs:
                builder.timer = threading.Timer(_IDLE_SECONDS, _retire, (python, builder))
                builder.timer.daemon = True
                builder.timer.start()
    if error := json.loads(files["report"]).get("error"):
        kind, message, traceback = error
        raise ERRORS[kind](message) from RuntimeError(f"in the worker that built {recipe}:\n{traceback}")
    return files


def _retire(python: str, builder: _Builder) -> None:
    with _LOCK:
        if builder.jobs:
            return
        if _BUILDERS.get(python) is builder:
            del _BUILDERS[python]
    builder.close()
    builder.process.wait()


def _most_jobs() -> int:
    text = os.environ.get(JOBS) or str(min(len(os.sched_getaffinity(0)), _MOST_JOBS))
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{JOBS} is the number of kernels to build at once, not {text!r}")
    return int(text)


@cache
def _slots(count: int) -> threading.Semaphore:
    return threading.Semaphore(count)


def _forget_builders() -> None:
    """A forked process has none of the threads, and must not keep its parent's builder alive."""
    global _LOCK
    _LOCK = threading.Lock()
    while _BUILDERS:
        _BUILDERS.popitem()[1].close()
    _slots.cache_clear()


os.register_at_fork(after_in_child=_forget_builders)
