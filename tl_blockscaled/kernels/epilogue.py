"""What every GEMM does to its float32 sums, and the parameters that takes."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import tilelang.language as T

from ..layouts import Index
from ..macros.bits import variable

__all__ = ["Epilogue"]

FloatType = Literal["bfloat16", "float16", "float32"]
ScaleKind = Literal["scalar", "per_row"]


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

    @property
    def bias_dtype(self) -> FloatType:
        return self.bias or "float32"

    def a_scale_param(self, m: Index) -> Any:
        return T.Tensor((m if self.a_scale == "per_row" else 1,), "float32")

    def w_scale_param(self, n: Index) -> Any:
        return T.Tensor((n if self.w_scale == "per_row" else 1,), "float32")

    def bias_param(self, n: Index) -> Any:
        return T.Tensor((n if self.bias else 1,), self.bias_dtype)

    def out_param(self, m: Index, n: Index) -> Any:
        return T.Tensor((m, n), self.out_dtype)

    def apply(self, total: Any, row: Index, col: Index, a_scale: Any, w_scale: Any, bias: Any) -> Any:
        """Output element [row, col], still in float32, from its sum and the three parameters."""
        if self.w_scale:
            total = total * w_scale[col if self.w_scale == "per_row" else 0]
        if self.a_scale:
            total = total * a_scale[row if self.a_scale == "per_row" else 0]
        if self.bias:
            total = total + T.cast(bias[col], "float32")
        return total

    @T.inline
    def apply_to_tile(self, sums: Any, origin: Any, shape: tuple[Index, Index], *parameters: Any) -> None:
        """In place, to a fragment that starts at the first two items of `origin` in an output of `shape`."""
        for i, j in T.Parallel(*sums.shape):
            # Unlike guarded loads, clamped ones are shared along a row or column, and so spill nothing.
            row, col = T.min(origin[0] + i, shape[0] - 1), T.min(origin[1] + j, shape[1] - 1)
            # The variable keeps TileLang from trying those loads as vectors, and warning that it cannot.
            sums[i, j] = variable(self.apply(sums[i, j], row, col, *parameters))
