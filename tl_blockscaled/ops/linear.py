"""Offers `linear`, and its gated and grouped forms for an MLP and for a mixture of experts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..formats import Format, get_format
from ..gates import swiglu
from ..tensor import QuantizedTensor, TensorScale
from .arguments import Gate, counts_beside, formula_of
from .autograd import multiply
from .operands import Activations


def linear(
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    epilogue: Callable[[torch.Tensor], torch.Tensor] | None = None,
    residual: torch.Tensor | None = None,
    out_format: str | Format | None = None,
    out_tensor_scale: TensorScale = None,
    fast_accumulation: bool = False,
    emulate: str | None = None,
) -> Any:
    """Computes `a @ w.T + bias`, for activations [..., K], quantized or plain, and quantized weights [N, K].

    No operand is rounded. Sums, tensor scales and bias are float32, rounded once to `out_dtype`, and the same
    inputs give the same bits on every run. Gradients flow to plain activations and to the bias.

    Before that rounding, the same kernel applies `epilogue`, an elementwise PyTorch function such as
    `torch.nn.functional.gelu`, and then adds `residual` [..., N]. With `out_format` the result is a
    `QuantizedTensor`, as `quantize(float32 result, out_format, tensor_scale=out_tensor_scale)` would give.

    FP8 tensor cores keep about 13 bits of a sum, so theirs move to float32 every 128 products.
    `fast_accumulation` lets a kernel skip that.

    `emulate` names an architecture, whose own kernel is then emulated where the tensors are.
    """
    format, scale = None if out_format is None else get_format(out_format), out_tensor_scale
    formula = None if epilogue is None else formula_of(epilogue)
    return multiply(
        (a, w, bias, out_dtype, None, formula, residual, format, scale, fast_accumulation, emulate)
    )


def gated_linear(
    a: Activations,
    gate_up: QuantizedTensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    gate: Gate = swiglu,
    out_format: str | Format | None = None,
    out_tensor_scale: TensorScale = None,
    fast_accumulation: bool = False,
    emulate: str | None = None,
) -> Any:
    """Computes `gate(y[..., 0::2], y[..., 1::2])` of `y = a @ gate_up.T + bias`, in one kernel.

    `interleave` joins the two weights. `gate` is like `linear`'s `epilogue`, but of two arguments.
    The other arguments are as for `linear`.
    """
    format, scale = None if out_format is None else get_format(out_format), out_tensor_scale
    formula = formula_of(None, gate)
    return multiply(
        (a, gate_up, bias, out_dtype, None, formula, None, format, scale, fast_accumulation, emulate)
    )


def grouped_linear(
    a: Activations,
    experts: QuantizedTensor,
    counts: torch.Tensor | Sequence[int],
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    epilogue: Callable[[torch.Tensor], torch.Tensor] | None = None,
    gate: Gate | None = None,
    out_format: str | Format | None = None,
    out_tensor_scale: TensorScale = None,
    fast_accumulation: bool = False,
    emulate: str | None = None,
) -> Any:
    """Multiplies the next `counts[e]` rows of `a` [M, K] by expert e of `experts` [E, N, K], plus `bias[e]`.

    It reads counts that are on the GPU there, so a CUDA graph can be replayed with new ones.
    Such counts are not checked: a negative one is zero, and one beyond M is cut. Rows past the counts are 0.

    With `gate`, each expert is as for `gated_linear`. The other arguments are as for `linear`.
    """
    format, scale = None if out_format is None else get_format(out_format), out_tensor_scale
    formula, counts = formula_of(epilogue, gate), counts_beside(experts, counts, a)
    return multiply(
        (a, experts, bias, out_dtype, counts, formula, None, format, scale, fast_accumulation, emulate)
    )
