"""What `linear` asks of its operands, and the form in which kernels take them."""

from collections.abc import Hashable
from typing import Literal

import torch

from ..formats import FORMATS, FP8, Format
from ..tensor import QuantizedTensor
from ..toolchain.targets import VECTOR_BYTES

Activations = torch.Tensor | QuantizedTensor
ActivationKind = torch.dtype | Format

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_FLOAT_NAMES = "torch.bfloat16, torch.float16 or torch.float32"
_SHORT_NAMES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def check_operands(
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    stacked: bool = False,
) -> None:
    check_weights(w, stacked)
    if isinstance(a, torch.Tensor):
        if a.dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"activations must be quantized or {_FLOAT_NAMES}, not {a.dtype}; convert them with .to(...)"
            )
        if a.layout != torch.strided or a.is_nested:
            raise TypeError("activations must be a dense tensor, not a sparse or nested one; make them dense")
    elif not isinstance(a, QuantizedTensor):
        raise TypeError(
            f"activations must be a torch.Tensor or a QuantizedTensor, not {type(a).__name__}; "
            "use torch.as_tensor"
        )
    if a.shape[-1:] != w.shape[-1:]:
        raise ValueError(
            f"K differs: activations are {tuple(a.shape)} and weights {tuple(w.shape)}; "
            "linear computes a @ w.T, so give [..., K] and [N, K]"
        )
    if a.device != w.device:
        raise ValueError(
            f"activations are on {a.device} and weights on {w.device}; move one with .to(device)"
        )
    check_bias(bias, w)
    check_float_dtype(out_dtype, "out_dtype")


def check_weights(w: QuantizedTensor, stacked: bool = False) -> None:
    if not isinstance(w, QuantizedTensor):
        raise TypeError(
            f"weights must be a QuantizedTensor, not {type(w).__name__}; use quantize(w, 'nvfp4')"
        )
    if stacked and w.ndim != 3:
        raise ValueError(f"experts must be [experts, N, K], not {tuple(w.shape)}; join them with stack")
    if not stacked and w.ndim != 2:
        raise ValueError(f"weights must be [N, K], not {tuple(w.shape)}; reshape them before quantizing")


def check_bias(bias: torch.Tensor | None, w: QuantizedTensor) -> None:
    if bias is None:
        return
    if not isinstance(bias, torch.Tensor):
        raise TypeError(f"bias must be a torch.Tensor or None, not {type(bias).__name__}")
    check_float_dtype(bias.dtype, "bias")
    if bias.shape != w.shape[:-1]:
        raise ValueError(
            f"bias must have one value per weight row, {tuple(w.shape[:-1])}, not {tuple(bias.shape)}"
        )
    if bias.device != w.device:
        raise ValueError(f"bias is on {bias.device} and weights on {w.device}; move one with .to(device)")


def check_float_dtype(dtype: torch.dtype, name: str) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be {_FLOAT_NAMES}, not {dtype!r}")


def check_rounding(round_weights: bool, kind: ActivationKind) -> None:
    if round_weights and kind != FP8:
        raise ValueError(f"round_weights is for 'fp8' activations, not {kind}; leave it out")


def activation_kind(kind: str | ActivationKind) -> ActivationKind:
    """A dtype or format, from itself or a name such as "bf16", "float16" or "nvfp4"."""
    if isinstance(kind, Format) or kind in FLOAT_DTYPES:
        return kind
    names: dict[str, ActivationKind] = {**_SHORT_NAMES, **{dtype_name(d): d for d in FLOAT_DTYPES}, **FORMATS}
    if not isinstance(kind, str) or kind.lower() not in names:
        raise ValueError(
            f"unknown kind of activations {kind!r}; choose from {', '.join([*_SHORT_NAMES, *FORMATS])}"
        )
    return names[kind.lower()]


def kind_of(a: Activations) -> ActivationKind:
    return a.format if isinstance(a, QuantizedTensor) else a.dtype


def scale_kind(x: Activations | None) -> Literal["scalar", "per_row"] | None:
    """Of its tensor scale, if it has one."""
    scale = x.tensor_scale if isinstance(x, QuantizedTensor) else None
    return None if scale is None else "per_row" if scale.ndim else "scalar"


def signature(x: Activations | None) -> Hashable:
    """All that checks and the choice of a kernel ask of an operand, in a form that is quick to hash."""
    if isinstance(x, QuantizedTensor):
        return x._signature()
    return None if x is None else (x.dtype, x.shape, x.device, x.layout, x.is_nested)


def flat(scale: torch.Tensor | None) -> torch.Tensor | None:
    return scale if scale is None or scale.ndim == 1 else scale.view(-1)


def dtype_name(dtype: torch.dtype) -> str:
    """As TileLang spells it."""
    return str(dtype).removeprefix("torch.")


def is_aligned(x: torch.Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % VECTOR_BYTES == 0


def aligned(x: torch.Tensor) -> torch.Tensor:
    """`x` if vector loads and TMA can read it in place, or else a copy that they can."""
    return x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)
