"""Describes what happens to the float32 sums of a GEMM."""

from dataclasses import dataclass
from typing import Literal

from ..formats import Format
from ..formula import Formula

FloatType = Literal["bfloat16", "float16", "float32"]
ScaleKind = Literal["scalar", "per_row"]

ROW_PADDING = 4
"""Each row of staged sums ends in this many floats, which keep a warp's stores in different banks."""

STAGED_ROWS = 32
"""A block stages this many rows of sums at a time, unless its kernel says otherwise."""

_MOST_STEPS_IN_REGISTERS = 32
_LONG_PRIMITIVES = frozenset(("div", "erf", "exp", "log", "sqrt", "tanh"))


@dataclass(frozen=True)
class EpilogueSpec:
    """Describes an epilogue whose function is already traced. `macros.Epilogue` is its public form.

    The sums are multiplied by both tensor scales, and the bias is added. Then come the formula and the
    residual. The result is rounded once, to `out_format` if there is one and otherwise to `out_dtype`.
    """

    out_dtype: FloatType = "bfloat16"
    a_scale: ScaleKind | None = None
    w_scale: ScaleKind | None = None
    bias: FloatType | None = None
    formula: Formula | None = None
    """With two inputs it takes each pair of adjacent channels, and the output is half as wide."""
    residual: FloatType | None = None
    out_format: Format | None = None
    out_scale: ScaleKind | None = None
    """This describes the output's tensor scale, if the caller gives it."""

    @property
    def arity(self) -> int:
        """Counts the sums that go into one output."""
        return self.formula.inputs if self.formula else 1

    @property
    def is_staged(self) -> bool:
        """Tells whether it needs the sums in shared memory, as does anything beyond a bias."""
        return any((self.formula, self.residual, self.out_format))

    @property
    def suits_registers(self) -> bool:
        """Tells whether a thread may finish its sums in registers, with a copy of the formula for each."""
        steps = self.formula.steps if self.formula else ()
        is_short = len(steps) <= _MOST_STEPS_IN_REGISTERS and _LONG_PRIMITIVES.isdisjoint(
            step.split()[0] for step in steps
        )
        return is_short and not (self.residual or self.out_format)

    @property
    def piece(self) -> int:
        """One thread finishes this many staged outputs at a time."""
        return 16 if self.out_format else 8

    @property
    def granule(self) -> int:
        """A tile that stages its sums needs a multiple of this many channels."""
        return self.arity * (self.out_format.block_size if self.out_format else self.piece)


def staging_bytes(rows: int, channels: int) -> int:
    return rows * (channels + ROW_PADDING) * 4
