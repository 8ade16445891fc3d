"""Describes what a public GEMM config asks for after the sums."""

from dataclasses import dataclass
from typing import get_args

from ..specs.epilogue import FloatType, ScaleKind
from ..tiling.checks import check_choice

__all__ = ["Epilogue"]


@dataclass(frozen=True)
class Epilogue:
    """Asks for `(sum x w's tensor scale) x a's tensor scale + bias` in float32, rounded once to `out_dtype`.

    A kernel has all three parameters whatever the epilogue. One that is absent (None here) is a float32
    tensor of shape [1] that the kernel never reads.
    """

    out_dtype: FloatType = "bfloat16"
    a_scale: ScaleKind | None = None
    w_scale: ScaleKind | None = None
    bias: FloatType | None = None

    def __post_init__(self) -> None:
        check_choice("out_dtype", self.out_dtype, get_args(FloatType))
        check_choice("a_scale", self.a_scale, (None, *get_args(ScaleKind)))
        check_choice("w_scale", self.w_scale, (None, *get_args(ScaleKind)))
        check_choice("bias", self.bias, (None, *get_args(FloatType)))
