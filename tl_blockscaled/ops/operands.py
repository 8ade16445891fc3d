"""Checks the operands of the ops, and names their kinds."""

import operator
from typing import Any

import torch

from ..formats import FORMATS, FP8, Format
from ..specs.operands import ActivationKind, dtype_name
from ..tensor import QuantizedTensor

Activations = torch.Tensor | QuantizedTensor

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
        check_dense(a, "activations")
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
    check_same_device("activations", a, "weights", w)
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
    check_floats(bias, "bias")
    if bias.shape != w.shape[:-1]:
        raise ValueError(
            f"bias must have one value per weight row, {tuple(w.shape[:-1])}, not {tuple(bias.shape)}"
        )
    check_same_device("bias", bias, "weights", w)


def check_float_dtype(dtype: torch.dtype, name: str) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be {_FLOAT_NAMES}, not {dtype!r}")


def check_dense(x: torch.Tensor, name: str) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one; make it dense")


def check_floats(x: torch.Tensor, name: str) -> None:
    check_dense(x, name)
    check_float_dtype(x.dtype, name)


def check_indices(x: torch.Tensor, name: str) -> None:
    check_dense(x, name)
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be torch.int32 or torch.int64, not {x.dtype}")


def check_shape(x: torch.Tensor, name: str, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} must be of shape {tuple(shape)}, not {tuple(x.shape)}")


def check_same_dtype(name: str, x: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    if x.dtype != other.dtype:
        raise TypeError(
            f"{name} must be {other.dtype} like {other_name}, not {x.dtype}; convert it with .to(...)"
        )


def check_same_device(name: str, x: Activations, other_name: str, other: Activations) -> None:
    if x.device != other.device:
        verb = "are" if name == "activations" else "is"
        raise ValueError(
            f"{name} {verb} on {x.device} and {other_name} on {other.device}; move one with .to(device)"
        )


def checked_count(name: str, value: Any) -> int:
    # To torch.compile a symbolic number is an int, which it can neither inspect nor convert.
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, not {value!r}")
        value = operator.index(value)
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return value


def check_features(x: torch.Tensor, features: int) -> None:
    if x.shape[-1:] != (features,):
        raise ValueError(f"the input is {tuple(x.shape)}, and the layer has {features} input features")


def check_rounding(round_weights: bool, kind: ActivationKind) -> None:
    if round_weights and kind != FP8:
        raise ValueError(f"round_weights is for 'fp8' activations, not {kind}; leave it out")


def activation_kind(kind: str | ActivationKind) -> ActivationKind:
    """Takes a dtype, a format or a name such as "bf16", "float16" or "nvfp4"."""
    if isinstance(kind, Format) or kind in FLOAT_DTYPES:
        return kind
    names: dict[str, ActivationKind] = {**_SHORT_NAMES, **{dtype_name(d): d for d in FLOAT_DTYPES}, **FORMATS}
    if not isinstance(kind, str) or kind.lower() not in names:
        raise ValueError(
            f"unknown kind of activations {kind!r}; choose from {', '.join([*_SHORT_NAMES, *FORMATS])}"
        )
    return names[kind.lower()]
