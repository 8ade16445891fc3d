"""`gated_linear` and `grouped_linear`: the products of an MLP and of a mixture of experts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..formats import Format, get_format
from ..formula import Formula
from ..gates import swiglu
from ..tensor import QuantizedTensor, TensorScale
from .operands import Activations, check_weights
from .product import Product, check_counts
from .product_ops import carry_out, formula_of

Gate = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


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
    """`gate(y[..., 0::2], y[..., 1::2])` of `y = a @ gate_up.T + bias`, in one kernel.

    `interleave` joins the two weights. `gate` is like `linear`'s `epilogue`, but of two arguments.
    The other arguments are as for `linear`.
    """
    output = None if out_format is None else get_format(out_format), out_tensor_scale
    formula = formula_of(gate, 2)
    return carry_out(
        Product(a, gate_up, bias, out_dtype, None, formula, None, *output, fast_accumulation, emulate)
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
    """The next `counts[e]` rows of `a` [M, K] times expert e of `experts` [E, N, K], plus `bias[e]`.

    It is one launch, which reads counts on the GPU there, so a CUDA graph can be replayed with new ones.
    Those are not checked: a negative count is zero, and one beyond M is cut. Rows past the counts are zero.

    With `gate`, each expert is as for `gated_linear`. The other arguments are as for `linear`.
    """
    check_weights(experts, stacked=True)
    output = None if out_format is None else get_format(out_format), out_tensor_scale
    formula, counts = formula_for(epilogue, gate), counts_beside(experts, counts, a)
    return carry_out(
        Product(a, experts, bias, out_dtype, counts, formula, None, *output, fast_accumulation, emulate)
    )


def formula_for(epilogue: Callable[..., Any] | None, gate: Gate | None) -> Formula | None:
    if epilogue is not None and gate is not None:
        raise ValueError("give a gate or an epilogue, not both; a gate can end with any function")
    return formula_of(epilogue, 1) if gate is None else formula_of(gate, 2)


def counts_beside(
    experts: QuantizedTensor, counts: torch.Tensor | Sequence[int], a: Activations
) -> torch.Tensor:
    """Counts from the host are checked, and copied to the experts' device."""
    if not isinstance(counts, torch.Tensor):
        try:
            counts = torch.tensor(counts, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"counts must be a tensor or a list of ints, one for each expert, not {counts!r:.80}"
            ) from None
    if counts.device == experts.device or not counts.is_cpu:
        return counts
    check_counts(counts, math.prod(getattr(a, "shape", ())[:-1]))
    return counts.to(experts.device)
