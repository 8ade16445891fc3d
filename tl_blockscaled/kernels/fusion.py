"""What a GEMM may do beyond its `Epilogue`."""

from dataclasses import dataclass

from ..formats import Format
from ..formula import Formula
from .epilogue import FloatType


@dataclass(frozen=True)
class Fusion:
    """After the bias: `formula`, then the residual, then one rounding, to `format` if there is one."""

    arch: str
    formula: Formula | None = None
    """With two inputs it takes each pair of adjacent channels, and the output is half as wide."""
    residual: FloatType | None = None
    format: Format | None = None
    experts: int | None = None
    """The weights are this many matrices end to end, and each takes its own count of rows."""

    @property
    def arity(self) -> int:
        return self.formula.inputs if self.formula else 1

    @property
    def piece(self) -> int:
        """The outputs that one thread finishes at a time."""
        return 16 if self.format else 8

    @property
    def granule(self) -> int:
        """A tile's channels must be a multiple of this."""
        return self.arity * (self.format.block_size if self.format else self.piece)
