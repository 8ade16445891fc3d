"""Keeps TileLang from printing a whole rewritten function ahead of one of this package's errors."""

import logging
import sys
import traceback

_PACKAGE = __name__.partition(".")[0]
_TRACER = logging.getLogger("tilelang.language.eager.builder")


def quiet_tracing_errors() -> None:
    """The traceback names the line already. `tilelang.set_log_level("DEBUG")` brings the listing back."""
    _TRACER.addFilter(_is_worth_printing)


def _is_worth_printing(record: logging.LogRecord) -> bool:
    if record.levelno < logging.CRITICAL or _TRACER.isEnabledFor(logging.DEBUG):
        return True
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(sys.exc_info()[2]))
    return all(module.partition(".")[0] != _PACKAGE for module in modules)
