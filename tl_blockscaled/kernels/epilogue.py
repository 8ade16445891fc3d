"""What a public GEMM config asks for after the sums."""

from dataclasses import dataclass
from typing import get_args

from ..specs.epilogue import FloatType, ScaleKind

__all__ = ["Epilogue"]


@dataclass(frozen=True)
class Epilogue:
    """`(sum x w's tensor scale) x a's tensor scale + bias` in float32, then one rounding to `out_dtype`.

    A kernel has all three parameters whatever the epilogue. One that is absent (None here) is a float32
    tensor of shape [1] that the kernel never reads.
    """

    out_dtype: FloatType = "bfloat16"
    a_scale: ScaleKind | None = None
    w_scale: ScaleKind | None = None
    bias: FloatType | None = None

    def __post_init__(self) -> None:
        for name, choices in (
            ("out_dtype", get_args(FloatType)),
            ("a_scale", (None, *get_args(ScaleKind))),
            ("w_scale", (None, *get_args(ScaleKind))),
            ("bias", (None, *get_args(FloatType))),
        ):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
