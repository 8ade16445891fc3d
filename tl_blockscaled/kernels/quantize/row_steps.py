"""Holds what a fused quantizer does in float32 to a thread's pieces, between loading and quantizing them."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T

from ...macros.bits import WARP_LANES, elements_of, fold, variable
from ...macros.formula import sigmoid
from ...specs.quantize import QuantizeSpec
from ...toolchain.targets import VECTOR_BYTES
from .pieces import Input, load_pieces, widen_piece
from .walk import fold_run, wide


@dataclass(frozen=True)
class Row:
    """Holds a thread's share of a row, as a float32 local for each piece, and the kernel's parameters."""

    input: Input
    index: Any
    first: Any
    pieces: tuple[Any, ...]
    X: Any
    Other: Any
    Weight: Any
    Sum: Any
    eps: Any

    def load(self, matrix: Any) -> tuple[Input, Any]:
        """Starts the loads of this share of a matrix. Rows past its end repeat the last, with no guards."""
        input = replace(self.input, dtype=str(matrix.dtype))
        held, _ = input.alloc()
        walk, (rows, k) = input.walk, matrix.shape
        row = 0 if matrix is self.Weight else T.min(self.index, rows - 1)
        load_pieces(input, matrix, row, self.first, held, int(k) % (walk.run * walk.items * walk.width) == 0)
        return input, held

    def combine(self, loaded: tuple[Input, Any], function: Any) -> None:
        """Sets each value to `function(value, the loaded one)`."""
        others = T.alloc_local((self.input.walk.width,), "float32")
        for item, values in enumerate(self.pieces):
            widen_piece(*loaded, item, others)
            for i, pair in enumerate(zip(elements_of(values), elements_of(others), strict=True)):
                T.buffer_store(values, function(*pair), [i])

    def start(self) -> None:
        self.combine(self.load(self.X), lambda _, x: x)


def _rms_norm(row: Row, spec: QuantizeSpec) -> None:
    """Any residual in `Other` is added first. That sum is rounded to the input's type, and goes to `Sum`."""
    residual = row.load(row.Other) if spec.has_other else None
    weight = row.load(row.Weight)
    row.start()
    if residual:
        row.combine(residual, operator.add)
        for item, values in enumerate(row.pieces):
            _round_and_store(row, item, values)
    squares = variable(fold(operator.add, [_sum_of_squares(values) for values in row.pieces]))
    # Ahead of the barrier, this frees the weights' registers.
    row.combine(weight, operator.mul)
    total = fold_run(row.input.walk, operator.add, squares)
    factor = variable(T.rsqrt(total * T.float32(1 / int(row.X.shape[1])) + row.eps))
    for values in row.pieces:
        for i, value in enumerate(elements_of(values)):
            T.buffer_store(values, value * factor, [i])


def _silu_mul(row: Row, spec: QuantizeSpec) -> None:
    """Multiplies silu(`X`) by `Other`."""
    up = row.load(row.Other)
    row.start()
    row.combine(up, lambda gate, up: gate * sigmoid(gate) * up)


def _hadamard(row: Row, spec: QuantizeSpec) -> None:
    row.start()
    for values in row.pieces:
        rotate(values, spec.size)


def rotate(values: Any, size: int, signs: Sequence[int] = ()) -> None:
    """Rotates each run of `size` elements in place, with the very sums of `reference.fused.hadamard`.

    Adjacent lanes hold the rest of a run that is longer than the float32 local `values`.
    """
    held, lane = elements_of(values), T.get_thread_binding() % WARP_LANES
    if signs:
        held = [x if sign > 0 else -x for x, sign in zip(held, signs, strict=True)]
    for distance in (1 << bit for bit in range(size.bit_length() - 1)):
        if distance < len(held):
            sums = [held[i ^ distance] + (-x if i & distance else x) for i, x in enumerate(held)]
        else:
            apart = distance // len(held)
            sign = variable(T.Select(lane & apart == 0, T.float32(1), T.float32(-1)))
            sums = [T.ieee_fmaf(x, sign, variable(T.shfl_xor(x, apart))) for x in held]
        held = [variable(each) for each in sums]
    for i, value in enumerate(held):
        T.buffer_store(values, T.ieee_mul(value, T.float32(size**-0.5)), [i])


STEPS: dict[str | None, Callable[[Row, QuantizeSpec], None]] = {
    "none": lambda row, spec: row.start(),
    "rms_norm": _rms_norm,
    "silu_mul": _silu_mul,
    "hadamard": _hadamard,
}


def _sum_of_squares(values: Any) -> Any:
    total = T.float32(0)
    for value in elements_of(values):
        total = T.ieee_fmaf(value, value, total)
    return total


@T.macro
def _round_and_store(row: Row, item: int, values: Any) -> None:
    walk, dtype, (rows, k) = row.input.walk, row.input.dtype, row.X.shape
    vector = VECTOR_BYTES * 8 // T.dtype(dtype).bits
    rounded = T.alloc_local((walk.width,), dtype)
    start = (row.first + item * walk.run) * walk.width
    for i in T.vectorized(walk.width):
        rounded[i] = values[i]
    for i in T.vectorized(walk.width):
        values[i] = rounded[i]
    if row.index < rows and start < k:
        if row.input.aligned:
            for part in T.unroll(walk.width // vector):
                words = T.reinterpret(rounded[T.Ramp(part * vector, 1, vector)], "uint32x4")
                T.stg128(row.Sum[wide(row.index), wide(start) + part * vector], words)
        else:
            for i in T.unroll(walk.width):
                if start + i < k:
                    row.Sum[wide(row.index), wide(start) + i] = rounded[i]
