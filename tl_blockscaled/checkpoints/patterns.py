"""Regular expressions from a config, which may backtrack for longer than anyone would wait."""

import time
from collections.abc import Callable
from pathlib import Path

from .errors import fault, require

_SECONDS = 1.0
_SECONDS_FOR_EACH_NAME = 0.001
"""A sound pattern takes microseconds, so no number of layers uses up the allowance."""


class Patterns:
    """Compiles the patterns of one file, which share one allowance of time for matching."""

    def __init__(self, file: Path) -> None:
        self._file, self._seconds_left = file, _SECONDS

    def matcher(self, pattern: str) -> Callable[[str], object]:
        # Unlike `re`, this library can give up.
        regex = require("regex")
        try:
            compiled = regex.compile(pattern)
        except (regex.error, OverflowError, RecursionError) as error:
            raise fault(self._file, f"{pattern!r} is no regular expression ({error})") from None

        def match(name: str) -> object:
            start = time.thread_time()
            try:
                found = compiled.match(name, timeout=max(self._seconds_left, _SECONDS_FOR_EACH_NAME))
            except TimeoutError:
                raise fault(
                    self._file, f"the pattern {pattern!r} takes too long to match; simplify it"
                ) from None
            spent = time.thread_time() - start
            self._seconds_left = min(_SECONDS, self._seconds_left + _SECONDS_FOR_EACH_NAME - spent)
            return found

        return match
