"""What TileLang prints that tells this package's users nothing."""

import logging
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_STDERR = 2
_PACKAGE = __name__.partition(".")[0]
_TRACER = logging.getLogger("tilelang.language.eager.builder")


def quiet_tracing_errors() -> None:
    """Drops the listing of a whole rewritten function that would precede one of this package's errors.

    The traceback names the line already. `tilelang.set_log_level("DEBUG")` brings the listing back.
    """
    _TRACER.addFilter(_is_worth_printing)


def _is_worth_printing(record: logging.LogRecord) -> bool:
    if record.levelno < logging.CRITICAL or _TRACER.isEnabledFor(logging.DEBUG):
        return True
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(sys.exc_info()[2]))
    return all(module.partition(".")[0] != _PACKAGE for module in modules)


@contextmanager
def dropping_from_stderr(text: str) -> Iterator[None]:
    """For TVM's C++ warnings, which have no switch. Every other line is passed on afterwards."""
    with tempfile.TemporaryFile() as held, open(os.dup(_STDERR), "wb") as stderr:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR)
            held.seek(0)
            stderr.writelines(line for line in held if text.encode() not in line)
