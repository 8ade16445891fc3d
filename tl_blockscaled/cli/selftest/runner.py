"""Runs checks in several processes, so that they compile at once and none takes the others down."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from .check import Check, Place
from .table import checks_for

_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Result:
    name: str
    passed: bool
    detail: str


def results(place: Place, names: list[str], jobs: int) -> Iterator[Result]:
    """Yields a result for each name, in any order. A single job runs in this process."""
    if jobs == 1:
        for name in names:
            yield _attempt(place, name) or Result(name, False, "not run: the GPU has faulted; try --jobs 2")
        return
    while names:
        with multiprocessing.get_context("spawn").Pool(jobs, torch.set_num_threads, (1,)) as pool:
            answers, again = pool.imap(partial(_attempt, place), names), []
            for at, name in enumerate(names):
                try:
                    result = answers.next(_PATIENCE_SECONDS)
                except multiprocessing.TimeoutError:
                    yield Result(name, False, f"it hung or crashed: no answer in {_PATIENCE_SECONDS} s")
                    again += names[at + 1 :]
                    break
                if result is None:
                    again.append(name)
                else:
                    yield result
        names = again


def timed(place: Place, check: Check, result: Result) -> Result:
    if check.time is None or not result.passed:
        return result
    timing = _outcome(place, check.name, check.time)
    return replace(timing, detail=f"{timing.detail}; {result.detail}")


_has_run = False


def _attempt(place: Place, name: str) -> Result | None:
    """Gives None if an earlier check has faulted, since a process cannot use its GPU again after that."""
    global _has_run
    if _has_run and place.device.type == "cuda":
        try:
            torch.cuda.synchronize(place.device)
        except RuntimeError:
            return None
    _has_run = True
    return _outcome(place, name, checks_for(place)[name].run)


def _outcome(place: Place, name: str, step: Callable[[Place], str]) -> Result:
    try:
        with torch.cuda.device(place.device) if place.device.type == "cuda" else contextlib.nullcontext():
            return Result(name, True, step(place))
    except AssertionError as error:
        return Result(name, False, str(error) or "an assertion failed")
    except Exception as error:
        return Result(name, False, f"{type(error).__name__}: {error}")
