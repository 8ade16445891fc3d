"""Shows how far a long job has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

Progress = Callable[[int, int], object]
"""Is called with the number of steps that are done, and the number in all."""


def progress_bar(description: str, unit: str, total: int | None = None) -> tqdm:
    """Draws on standard error, if that is a terminal."""
    return tqdm(desc=description, unit=unit, total=total, leave=False, disable=None, file=sys.stderr)


@contextmanager
def drawn_progress(description: str, unit: str) -> Iterator[Progress]:
    with progress_bar(description, unit) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance


class Ticker:
    """Adds up parts of steps, and reports each whole one."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self._total, self._done, self._reported = progress, total, 0.0, 0

    def __call__(self, steps: float = 1.0) -> None:
        self._done += steps
        while self._reported < round(self._done):
            self._reported += 1
            self._progress(self._reported, self._total)
