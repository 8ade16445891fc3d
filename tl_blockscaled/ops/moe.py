"""`moe` runs a whole mixture-of-experts layer."""

from typing import Any

import torch

from ..formats import Format, get_format
from ..gates import swiglu
from ..reference.routing import sort_slots, weighted_sum
from ..tensor import QuantizedTensor, TensorScale
from .arguments import Gate, GemmArguments, formula_of
from .autograd import multiply
from .fused_quantize import quantize_per_token
from .moe_arguments import MoeArguments
from .quantize import quantize


def moe(
    x: torch.Tensor,
    gate_up: QuantizedTensor,
    down: QuantizedTensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    *,
    gate: Gate = swiglu,
    activations: str | Format | None = None,
    input_scale: TensorScale = None,
    hidden_scale: TensorScale = None,
    out_dtype: torch.dtype | None = None,
    emulate: str | None = None,
) -> torch.Tensor:
    """Sends each token of `x` [T, H] through the MLPs of its `expert_ids` [T, top k], and sums with weights.

    `gate_up` is a stack [E, 2I, H] and `gate` a function, both as for `gated_linear`. `down` is [E, H, I].
    An id of -1, or any other that names no expert, adds nothing.

    `activations` names a format to quantize `x` and the hidden layer to. In NVFP4 each of their rows gets its
    own tensor scale, unless `input_scale` and `hidden_scale` fix them. Otherwise the hidden layer is rounded
    to the dtype of `x`. Each expert's output is rounded to `out_dtype`, by default that of `x`, and so is
    their weighted float32 sum.

    It reads nothing on the host, and gives the same bits on every run. Gradients flow to `x`, to
    `expert_weights` and to the biases.
    """
    if gate is None:
        raise TypeError("gate must be a function of the gate and up projections, such as swiglu, not None")
    formula: Any = formula_of(None, gate)
    format = None if activations is None else get_format(activations)
    tensors = x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias
    dtype: Any = getattr(x, "dtype", None) if out_dtype is None else out_dtype
    given = MoeArguments(*tensors, formula, format, input_scale, hidden_scale, dtype, emulate)
    given.check()
    return _in_steps(given)


def _in_steps(given: MoeArguments) -> torch.Tensor:
    """Is the layer as two grouped products with PyTorch around them, which autograd can follow."""
    x, ids = given.x, given.expert_ids
    order, places, counts = sort_slots(ids, given.gate_up.shape[0])

    def product(
        rows: torch.Tensor, w: QuantizedTensor, bias: Any, scale: TensorScale, *finish: Any
    ) -> torch.Tensor:
        dtype, formula = finish
        a = rows if given.activations is None else _quantized(rows, given.activations, scale, given.emulate)
        arguments = GemmArguments(a, w, bias, dtype, counts, formula, emulate=given.emulate)
        return multiply(tuple(arguments), None if a is rows else rows)

    # Picking from copies, and no row twice, keeps the gradient's sum in one order.
    tokens = x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1)[order]
    wide = x.dtype if given.activations is None else torch.float32
    hidden = product(tokens, given.gate_up, given.gate_up_bias, given.input_scale, wide, given.gate)
    outputs = product(hidden, given.down, given.down_bias, given.hidden_scale, given.out_dtype, None)
    return weighted_sum(outputs, places, given.expert_weights).to(given.out_dtype)


def _quantized(x: torch.Tensor, format: Format, scale: TensorScale, emulate: str | None) -> QuantizedTensor:
    if format.has_tensor_scale and scale is None:
        return quantize_per_token(x, format, emulate=emulate)
    return quantize(x, format, tensor_scale=scale, emulate=emulate)
