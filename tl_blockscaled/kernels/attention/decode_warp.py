"""Emits one warp's attention to a paged cache, 16 keys at a time. Codes go straight to its registers.

Lane (g, q) is lane q of quad g. The scores come from the queries as A and the keys as B, which leaves the
lane with keys 4q to 4q + 3 of row g. That is just how the second product takes its B, with the values as A.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import tilelang.language as T
import torch

from ...atoms import find_atom
from ...backends.kv_cache import MMA_ROWS, STEP_KEYS
from ...formats.minifloat import FLOAT32_BIAS, FLOAT32_MANTISSA_BITS
from ...layouts.pages import KEYS, VALUES
from ...macros import LaneCodes, WarpMma, variable
from ...macros.bits import as_bits, as_float, bits_of, fold, fold_lanes
from ...specs.kv_cache import DecodeSpec
from ...specs.operands import dtype_name
from ...toolchain.targets import VECTOR_BYTES
from ..quantize.pieces import load_floats
from .merge import COLUMNS, NO_SCORE

_QUAD, _QUADS = 4, 8
_HEADROOM = 7
"""A row's largest score gets a weight of two to this power, which keeps faint keys within float16."""
_MOST_WEIGHT = 15
"""The sums are rescaled only when a weight would pass two to this power, so they seldom are."""
_QUERY_BINADE = 14
"""A row of queries is scaled to this power of two, so that float16 holds any bfloat16."""

Pairs = list[list[Any]]
"""These are a lane's pairs of 16-bit floats, for each half of a step."""


class HeldRows:
    """Holds this lane's share of some rows of a step: the keys, or the values."""

    def __init__(self, spec: DecodeSpec, half: int, keys: list[int], first_key: Any, share: Any) -> None:
        """The lane has the keys `first_key + keys[n]`. Of each row it takes part number `share`."""
        self._spec, self._half, self._keys, self._first_key, self._share = spec, half, keys, first_key, share
        self._lanes = _QUAD if half == KEYS else _QUADS
        self.length = min(spec.head_dim // self._lanes, VECTOR_BYTES * 8 // spec.format.element.bits)
        self.runs = spec.head_dim // self._lanes // self.length
        self.codes = [[LaneCodes(spec.format, self.length) for _ in range(self.runs)] for _ in keys]

    def column(self, run: int) -> Any:
        """Gives a run's first column. The lanes' runs alternate, so that each load reads adjacent bytes."""
        return (run * self._lanes + self._share) * self.length

    def load(self, Data: Any, head: Any, step: Any, page: Any) -> None:
        """Starts a step's loads. Lane n holds the `page` of its key n."""
        layout, starts = self._spec.layout, None
        for key, held in zip(self._keys, self.codes, strict=True):
            if layout.tokens % STEP_KEYS:
                own = variable(T.shfl_sync(page, self._first_key + key))
                token = T.truncmod(step * STEP_KEYS + self._first_key + key, layout.tokens)
                self._load_row(Data, held, self._starts(own, token, head), 0)
            else:
                token = T.truncmod(step, layout.tokens // STEP_KEYS) * STEP_KEYS + self._first_key
                starts = starts or self._starts(page, token, head)
                self._load_row(Data, held, starts, key)

    def _starts(self, page: Any, token: Any, head: Any) -> tuple[Any, Any]:
        """Gives the first byte of the lane's codes, and of its scales."""
        layout, format, half = self._spec.layout, self._spec.format, self._half
        token, column = variable(token), self.column(0)
        code = layout.code(half, token, head, column * format.element.bits // 8)
        scale = layout.scale(half, token, head, column // format.block_size)
        code, scale = (variable(T.int64(page) * layout.nbytes + variable(each)) for each in (code, scale))
        return code, scale

    def _load_row(self, Data: Any, held: list[LaneCodes], starts: tuple[Any, Any], key: int) -> None:
        """Loads a row that lies `key` rows past `starts`. Both are in one step, so their offsets just add."""
        layout, format, half = self._spec.layout, self._spec.format, self._half
        for run, codes in enumerate(held):
            column = run * self._lanes * self.length
            code = layout.code(half, key, 0, column * format.element.bits // 8) - layout.code(half, 0, 0, 0)
            scales = [
                layout.scale(half, key, 0, block) - layout.scale(half, 0, 0, 0)
                for block in range(column // format.block_size, layout.blocks)
            ]
            codes.load(Data[starts[0] + code], [Data[starts[1] + each] for each in scales].__getitem__)


class WarpAttention:
    """Holds a warp's queries, its running softmax, and the codes of its next step."""

    def __init__(self, spec: DecodeSpec, rows: int, arch: str) -> None:
        self._spec, self._groups = spec, range(rows // MMA_ROWS)
        self.g, self.q = T.get_thread_binding() // _QUAD % _QUADS, T.get_thread_binding() % _QUAD
        self.keys = HeldRows(spec, KEYS, [0, 2], self.g // 2 * 4 + self.g % 2, self.q)
        self.values = HeldRows(spec, VALUES, [0, 1, 2, 3], 4 * self.q, self.g)
        self._unit, self._dtype = self.keys.codes[0][0].unit, self.keys.codes[0][0].dtype
        self._mma = mma = WarpMma(find_atom(arch, self._dtype, self._dtype, shape=(16, 8, 16)))
        # A query with more bits than an operand is the sum of two.
        parts = range(1 if torch.finfo(spec.dtype).eps >= torch.finfo(self._dtype).eps else 2)
        self._queries = [
            [[mma.alloc_a() for _ in range(spec.head_dim // 32)] for _ in parts] for _ in self._groups
        ]
        self._sums = [[mma.alloc_accumulator() for _ in range(spec.head_dim // 16)] for _ in self._groups]
        self._totals = [mma.alloc_accumulator() for _ in self._groups]
        self._tops, self._factors = (T.alloc_local((len(self._groups),), "float32") for _ in range(2))
        self._scores = T.alloc_local((len(self._groups), 4), "float32")

    def fetch(self, Q: Any, line: Any, head: Any) -> list[Any]:
        """Starts to load this lane's share of one query, and gives it in the order of the keys' pairs."""
        keys, ordered = self.keys, []
        for run in range(keys.runs):
            values = load_floats(Q, line, head * self._spec.head_dim + keys.column(run), keys.length)
            ordered += [values[i] for i in keys.codes[0][run].order]
        return ordered

    def reset(self) -> None:
        for group in self._groups:
            for sums in (*self._sums[group], self._totals[group]):
                T.evaluate(T.clear(sums))
            T.buffer_store(self._tops, T.float32(NO_SCORE), [group])

    def take_queries(self, queries: list[list[Any]], scale: Any) -> None:
        """Takes what `fetch` gave for each group of rows, and what multiplies the scores."""
        for group, query in enumerate(queries):
            largest = fold_lanes(T.max, fold(T.max, [T.abs(value) for value in query]), _QUAD)
            binade = T.cast(as_bits(largest) >> FLOAT32_MANTISSA_BITS, "int32") - _QUERY_BINADE
            shrink = variable(as_float(T.max(binade, 1) << FLOAT32_MANTISSA_BITS))
            T.buffer_store(self._factors, scale * (self._unit / math.log(2)) * shrink, [group])
            grow = variable(as_float(T.uint32(2 * FLOAT32_BIAS << FLOAT32_MANTISSA_BITS) - as_bits(shrink)))
            rest = [value * grow for value in query]
            for operands in self._queries[group]:
                rounded = [variable(T.cast(value, dtype_name(self._dtype))) for value in rest]
                pairs = list(map(_pair, rounded[::2], rounded[1::2]))
                # Only eight of A's rows would be used, so the other eight hold the next 16 elements.
                for n, operand in enumerate(operands):
                    _fill(operand, [pairs[4 * n + i] for i in (0, 2, 1, 3)])
                rest = [value - T.cast(each, "float32") for value, each in zip(rest, rounded, strict=True)]

    def drop_values(self, absent: Any) -> None:
        """Zeroes the values whose bit is set in `absent`. A zero weight would not hide a stale NaN."""
        for n, held in enumerate(self.values.codes):
            with T.If(T.bind(variable(_bit(absent, 4 * self.q + n))) != 0), T.Then():
                for codes in held:
                    codes.clear()

    def decode(self) -> tuple[Pairs, Pairs]:
        """Gives the keys and the values that are held, after which the next may be loaded."""
        first, second, third, fourth = self.values.codes
        keys = [[pair for codes in held for pair in codes.pairs()] for held in self.keys.codes]
        return keys, [
            [pair for one, other in zip(*rows, strict=True) for pair in one.pairs_with(other)]
            for rows in ((first, second), (third, fourth))
        ]

    def score(self, keys: Pairs) -> None:
        mma, b = self._mma, self._mma.alloc_b()
        for half, pairs in enumerate(keys):
            sums = [[mma.alloc_accumulator() for _ in range(2)] for _ in self._groups]
            for n in range(len(pairs) // 2):
                _fill(b, pairs[2 * n : 2 * n + 2])
                for group in self._groups:
                    for part in self._queries[group]:
                        mma(part[n // 2], b, sums[group][n % 2])
            for (group, (even, odd)), i in product(enumerate(sums), range(2)):
                T.buffer_store(
                    self._scores, (even[i] + odd[2 + i]) * self._factors[group], [group, 2 * half + i]
                )

    def mask(self, absent: Any, first: Any, sees: Callable[[Any, Any], Any], tokens: list[Any]) -> None:
        """Hides each key whose bit is set in `absent`, and any other unless `sees(token, first + key)`."""
        for n, group in product(range(4), self._groups):
            key = 4 * self.q + n
            is_seen = T.And(_bit(absent, key) == 0, sees(tokens[group], variable(first + key)))
            score = T.Select(is_seen, self._scores[group, n], -T.infinity("float32"))
            T.buffer_store(self._scores, score, [group, n])

    def accumulate(self, values: Pairs) -> None:
        """Adds the values, weighted by the scores."""
        mma, a, weights = self._mma, self._mma.alloc_a(), []
        for group in self._groups:
            scores = [self._scores[group, n] for n in range(4)]
            self._raise_top(group, variable(fold(T.max, scores)), [*self._sums[group], self._totals[group]])
            weights.append(b := mma.alloc_b())
            for n, score in enumerate(scores):
                b[n] = T.exp2(score - self._tops[group])
        low, high = values
        for n in range(len(low) // 2):
            _fill(a, [*low[2 * n : 2 * n + 2], *high[2 * n : 2 * n + 2]])
            for group in self._groups:
                mma(a, weights[group], self._sums[group][n])
        # Totalled by a product with ones, the weights count as they were rounded.
        a.gather(lambda *_: T.float32(1))
        for group in self._groups:
            mma(a, weights[group], self._totals[group])

    def store(self, partials: Any, warp: Any, rows: Any) -> None:
        """Writes the partial results of the first `rows` to `partials[warp]`."""
        values, head_dim = self.values, self._spec.head_dim
        for group, odd in product(self._groups, range(2)):
            row = MMA_ROWS * group + 2 * self.q + odd
            own = [sums[2 * half + odd] for sums in self._sums[group] for half in range(2)]
            with T.If(row < rows), T.Then():
                for first in range(0, len(own), COLUMNS):
                    column = values.column(first // values.length) + first % values.length
                    _store_columns(partials, (warp, row), column, own[first : first + COLUMNS])
                with T.If(self.g == 0), T.Then():
                    T.buffer_store(partials, self._totals[group][odd], [warp, row, head_dim + 1])
        with T.If(self.q == 0), T.Then():
            for group in self._groups:
                T.buffer_store(partials, self._tops[group], [warp, MMA_ROWS * group + self.g, head_dim])

    @T.inline
    def _raise_top(self, group: int, largest: Any, accumulators: list[Any]) -> None:
        if T.any_sync(largest - self._tops[group] > _MOST_WEIGHT) != 0:
            top = variable(T.max(fold_lanes(T.max, largest, _QUAD) - _HEADROOM, self._tops[group]))
            fade = T.exp2(self._tops[group] - top)
            self._tops[group] = top
            _scale_rows(accumulators, [variable(T.shfl_sync(fade, _QUAD * (2 * self.q + i))) for i in (0, 1)])


def _scale_rows(accumulators: list[Any], factors: list[Any]) -> None:
    for sums, n in product(accumulators, range(4)):
        T.buffer_store(sums, sums[n] * factors[n % 2], [n])


def _fill(operand: Any, words: list[Any]) -> None:
    for register, word in enumerate(words):
        T.buffer_store(operand.registers, word, [register])


def _bit(word: Any, place: Any) -> Any:
    return word >> T.cast(place, "uint32") & 1


def _pair(low: Any, high: Any) -> Any:
    return bits_of(low) | bits_of(high) << 16


def _store_columns(rows: Any, index: tuple[Any, ...], column: Any, values: list[Any]) -> None:
    held = T.alloc_local((COLUMNS,), "float32")
    for i, value in enumerate(values):
        T.buffer_store(held, value, [i])
    with T.vectorized(COLUMNS) as i:
        T.buffer_store(rows, held[i], [*index, column + i])
