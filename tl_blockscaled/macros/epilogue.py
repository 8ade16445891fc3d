"""Describes what an author's kernel, or a public GEMM config, asks for after the sums."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, get_args

from ..formats import Format, Quantizer
from ..formula import Formula
from ..specs.epilogue import EpilogueSpec, FloatType, ScaleKind
from ..tiling.checks import check_choice


@dataclass(frozen=True)
class Epilogue:
    """Says what happens to a GEMM's float32 sums on their way to the output.

    In order, they are multiplied by `w_scale` and by `a_scale`, and `bias` is added. Then comes an
    elementwise PyTorch `function`, or a `gate` of each two adjacent columns, which halves the width.
    `residual` is added last. The result is rounded once, to `out_dtype`, or is quantized to `out_format`.

    Each step is left out where it is None. A scale is "scalar" or "per_row", and stands for what no tile
    applies, such as NVFP4's tensor scale. `bias` and `residual` name their dtypes. A kernel has parameters
    for both scales and the bias even if they are left out. Such a one is a float32 tensor of shape [1] that
    the kernel never reads.
    """

    out_dtype: FloatType = "bfloat16"
    a_scale: ScaleKind | None = None
    w_scale: ScaleKind | None = None
    bias: FloatType | None = None
    function: Callable[[Any], Any] | None = field(default=None, kw_only=True)
    gate: Callable[[Any, Any], Any] | None = field(default=None, kw_only=True)
    residual: FloatType | None = field(default=None, kw_only=True)
    out_format: str | Format | Quantizer | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_choice("out_dtype", self.out_dtype, get_args(FloatType))
        check_choice("a_scale", self.a_scale, (None, *get_args(ScaleKind)))
        check_choice("w_scale", self.w_scale, (None, *get_args(ScaleKind)))
        check_choice("bias", self.bias, (None, *get_args(FloatType)))
        check_choice("residual", self.residual, (None, *get_args(FloatType)))
        if self.function and self.gate:
            raise ValueError("give a function or a gate, not both; a gate may apply any function itself")
        self.traced()

    @property
    def quantizer(self) -> Quantizer | None:
        return None if self.out_format is None else Quantizer.of(self.out_format)

    def for_library(self) -> EpilogueSpec:
        """Gives it for one of the library's GEMMs, whose specs hold a format and no quantizer."""
        if self.quantizer and self.quantizer != Quantizer(self.quantizer.format):
            raise ValueError("this GEMM quantizes by a format's default rule; for a Quantizer, use an Output")
        return self.traced()

    def traced(self) -> EpilogueSpec:
        function, format = self.function or self.gate, self.quantizer.format if self.quantizer else None
        formula = Formula.trace(function, 2 if self.gate else 1) if function else None
        kinds = self.out_dtype, self.a_scale, self.w_scale, self.bias
        return EpilogueSpec(*kinds, formula, self.residual, format)
