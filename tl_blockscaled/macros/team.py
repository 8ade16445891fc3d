"""Says which threads are at work where a macro is traced: the whole block, or a pipeline's consumers."""

import math
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import tilelang.language as T

from ..specs.epilogue import STAGED_ROWS
from ..tiling import Tile
from .instructions import barrier_sync


@dataclass(frozen=True)
class Team:
    """A team is the threads that hold one tile. A block has `count` teams, and this one is number `index`."""

    threads: int
    count: int = 1
    index: Any = 0
    barrier: Any = None
    """The team meets at this named barrier, unless TileLang can tell who comes."""
    staged_rows: int = STAGED_ROWS // 2
    """It takes this many rows of its sums through shared memory at a time."""

    @property
    def thread(self) -> Any:
        return T.get_thread_binding() % self.threads

    def sync(self) -> None:
        T.evaluate(T.sync_threads() if self.barrier is None else barrier_sync(self.barrier, self.threads))


@dataclass(frozen=True)
class Role:
    """Says which team, and which tile, a pipeline is tracing an author's macro for."""

    team: Team
    tile: Tile
    swapped: bool
    has_experts: bool
    outputs: list[Any] = field(default_factory=list)
    """The macros have stored to these. What no tile covers of them is cleared after the last job."""


_ROLE: ContextVar[Role | None] = ContextVar("role", default=None)


def call_in(role: Role, function: Any, *args: Any) -> Any:
    token = _ROLE.set(role)
    try:
        return function(*args)
    finally:
        _ROLE.reset(token)


def current_role() -> Role | None:
    return _ROLE.get()


def current_team() -> Team:
    role = current_role()
    return role.team if role else Team(int(math.prod(T.get_thread_extents())))
