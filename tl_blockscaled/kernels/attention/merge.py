# mypy: disable-error-code="valid-type"
"""Merges partial results of attention, always in the same order.

A partial result is a row of sums, the score that their weights are relative to, and the weights' total.
Scores count powers of two. The warps of a block merge theirs, and a second kernel those of the blocks that
share a sequence.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tilelang.language as T

from ...backends.kv_cache import PARTIAL_EXTRA
from ...macros import variable
from ...macros.instructions import wait_for_inputs
from ...macros.passes import OWN_SYNCHRONISATION
from ...runtime import Target
from ...specs.kv_cache import DecodeSpec
from ...specs.operands import dtype_name
from ...tiling.decoding import Decoding

NO_SCORE = -3e38
"""This is the top score of no keys. Minus infinity would make NaN of a difference."""

COLUMNS = 4
"""A thread merges this many adjacent sums."""

PASS_CONFIGS = {**OWN_SYNCHRONISATION, "tl.enable_fast_math": True}
"""A weight then takes one instruction, and one below 2^-126 is zero."""

_THREADS, _AT_ONCE = 128, 8


class Unit(NamedTuple):
    """Stands for the `rows` rows of queries that a block takes at once. All read one head of one sequence."""

    spec: DecodeSpec
    rows: int
    tokens: Any
    sequence: Any
    kv_head: Any
    first_row: Any
    own_rows: Any

    @staticmethod
    def tiles(spec: DecodeSpec, rows: int, tokens: Any) -> Any:
        """Counts the units that share a head."""
        return variable(T.truncdiv(tokens * spec.group + rows - 1, rows))

    @staticmethod
    def numbered(spec: DecodeSpec, rows: int, tokens: Any, number: Any) -> "Unit":
        tiles, heads = Unit.tiles(spec, rows, tokens), spec.layout.heads
        head = variable(T.truncdiv(number, tiles))
        first_row = variable((number - head * tiles) * rows)
        fields = T.truncdiv(head, heads), T.truncmod(head, heads), first_row
        own_rows = T.min(tokens * spec.group - first_row, rows)
        return Unit(spec, rows, tokens, *(T.bind(variable(each)) for each in (*fields, own_rows)))

    def place(self, row: Any) -> tuple[Any, Any]:
        """Gives the token and the head of a row. Past `own_rows`, it gives those of the last."""
        row, group = variable(self.first_row + T.min(row, self.own_rows - 1)), self.spec.group
        return variable(T.truncdiv(row, group)), variable(self.kv_head * group + T.truncmod(row, group))


class Partial:
    """Holds `COLUMNS` sums of one row from `column` on. It starts as the result of no keys."""

    def __init__(self, head_dim: int, column: Any) -> None:
        self._head_dim, self._column = head_dim, column
        self._sums, self._weights = (T.alloc_local((n,), "float32") for n in (COLUMNS, 2))
        T.evaluate(T.clear(self._sums))
        T.buffer_store(self._weights, T.float32(NO_SCORE), [0])
        T.buffer_store(self._weights, T.float32(0), [1])

    @T.inline
    def add(self, rows: Any, count: int, index: Callable[[Any], tuple[Any, ...]], wanted: Any = None) -> None:
        """Takes in `rows[*index(n)]` for each n below `count`, or only for the first `wanted`."""
        sums, weights = T.alloc_local((count, COLUMNS), "float32"), T.alloc_local((count, 2), "float32")
        top = T.alloc_var("float32")
        for n in T.unroll(count):
            at = index(n if wanted is None else variable(T.min(n, wanted - 1)))
            for i in T.vectorized(COLUMNS):
                sums[n, i] = rows[*at, self._column + i]
            for i in T.vectorized(2):
                weights[n, i] = rows[*at, self._head_dim + i]
        top = self._weights[0]
        for n in T.unroll(count):
            top = T.max(top, weights[n, 0])
        fade = T.exp2(self._weights[0] - top)
        self._weights[0] = top
        self._weights[1] *= fade
        for i in T.unroll(COLUMNS):
            self._sums[i] *= fade
        for n in T.unroll(count):
            if wanted is None or n < wanted:
                weight = T.exp2(weights[n, 0] - top)
                self._weights[1] += weight * weights[n, 1]
                for i in T.unroll(COLUMNS):
                    self._sums[i] += weight * sums[n, i]

    @T.inline
    def store(self, rows: Any, *index: Any) -> None:
        for i in T.vectorized(COLUMNS):
            rows[*index, self._column + i] = self._sums[i]
        if self._column == 0:
            for i in T.vectorized(2):
                rows[*index, self._head_dim + i] = self._weights[i]

    @T.inline
    def finish(self, Out: Any, unit: Unit, row: Any, factor: Any) -> None:
        """Stores the weighted mean, times `factor`. A row that saw no key gives zeros."""
        token, head = unit.place(row)
        heads, rounded = unit.spec.layout.heads * unit.spec.group, T.alloc_local((COLUMNS,), Out.dtype)
        share = variable(T.Select(self._weights[1] == 0, T.float32(0), T.fast_rcp(self._weights[1])))
        line = variable((T.int64(unit.sequence) * unit.tokens + token) * heads + head)
        for i in T.unroll(COLUMNS):
            rounded[i] = self._sums[i] * share * Decoding(unit.spec.format).unit * factor
        for i in T.vectorized(COLUMNS):
            Out[line, self._column + i] = rounded[i]


def result_types(spec: DecodeSpec, rows: int) -> tuple[Any, Any]:
    """Gives the types of the output and of the blocks' partial results.

    A block owns a unit that it began and others finish. In `Owned` it notes that unit and how many blocks
    share it, or else zeros. Block n's partial result is number 2n + 1 for that unit, and 2n for any other.
    """
    return (
        T.Tensor((T.dynamic("lines"), spec.head_dim), dtype_name(spec.dtype)),
        T.Tensor((T.dynamic("partials"), rows, spec.head_dim + PARTIAL_EXTRA), "float32"),
    )


def merge_kernel(spec: DecodeSpec, rows: int, target: Target) -> Any:
    """Merges the units that several blocks shared. A block takes one row of one such unit."""
    across = spec.head_dim // COLUMNS
    teams = _THREADS // across
    out_type, partials_type = result_types(spec, rows)

    @T.prim_func
    def merge_attention(
        Out: out_type,
        Partials: partials_type,
        Owned: T.Tensor((T.dynamic("blocks"), 2), "int32"),
        tokens: T.int32,
        factor: T.float32,
    ) -> None:
        T.annotate_pass_configs(PASS_CONFIGS)
        with T.Kernel(Owned.shape[0], T.min(tokens * spec.group, rows), threads=_THREADS) as (owner, row):
            of_teams = T.alloc_shared((teams, spec.head_dim + PARTIAL_EXTRA), "float32")
            team, column = T.get_thread_binding() // across, T.get_thread_binding() % across * COLUMNS
            wait_for_inputs(target.dependent_launch)
            number, count = variable(Owned[owner, 0]), variable(Owned[owner, 1])
            unit = Unit.numbered(spec, rows, tokens, number)
            if count > 0 and row < unit.own_rows:
                own, share = Partial(spec.head_dim, column), variable(T.truncdiv(count + teams - 1, teams))
                first, end = T.alloc_var("int32"), variable(T.min((team + 1) * share, count))
                first = team * share
                while first < end:
                    own.add(Partials, _AT_ONCE, _pieces(owner, first, row), end - first)
                    first += _AT_ONCE
                own.store(of_teams, team)
                T.sync_threads()
                if team == 0:
                    whole = Partial(spec.head_dim, column)
                    whole.add(of_teams, teams, lambda n: (n,))
                    whole.finish(Out, unit, row, factor)

    return merge_attention


def _pieces(owner: Any, first: Any, row: Any) -> Callable[[Any], tuple[Any, Any]]:
    return lambda n: (2 * (owner + first + n) + T.cast(first + n == 0, "int32"), row)
