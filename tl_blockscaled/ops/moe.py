"""`moe` runs a whole mixture-of-experts layer."""

from typing import Any

import torch
from torch.autograd import forward_ad

from ..backends.moe import plan_moe
from ..formats import Format, Quantizer, get_format
from ..formats.format import format_key, format_of_key
from ..formula import Formula
from ..gates import swiglu
from ..reference.routing import sort_slots, weighted_sum
from ..runtime import target_of
from ..tensor import QuantizedTensor, TensorScale
from .arguments import Gate, GemmArguments, formula_of
from .autograd import multiply
from .call import keep_signature, known_launch, remember, signature
from .fused_quantize import quantize_per_token
from .library import Op, joined_scale, needs_op, tensor_or_number
from .moe_arguments import MoeArguments, scales_each_token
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

    T x top k is at most 2^29, and E x 2I and E x H are at most 2^31 - 2^16. Where each token gets its own
    tensor scale, H and I are at most 65,536.
    """
    if gate is None:
        raise TypeError("gate must be a function of the gate and up projections, such as swiglu, not None")
    formula: Any = formula_of(None, gate)
    format = None if activations is None else get_format(activations)
    tensors = x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias
    dtype: Any = getattr(x, "dtype", None) if out_dtype is None else out_dtype
    given = MoeArguments(*tensors, formula, format, input_scale, hidden_scale, dtype, emulate)
    if forward_ad._current_level >= 0 or (
        torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors)
    ):
        given.check()
        return _in_steps(given)
    if not needs_op(x, emulate):
        return run_moe(given)
    given.check()
    scales = *tensor_or_number(input_scale), *tensor_or_number(hidden_scale)
    return MOE(*tensors, formula.text, format and format_key(format), *scales, dtype, emulate)


def run_moe(given: MoeArguments) -> torch.Tensor:
    """Runs the layer without gradients."""
    x, gate_up, down, ids, weights, gate_up_bias, down_bias, *options = given
    gate, format, input_scale, hidden_scale, out_dtype, emulate = options
    others = x, ids, weights, gate_up_bias, down_bias, input_scale, hidden_scale
    try:
        stacks = (w._known_signature or keep_signature(w) for w in (gate_up, down))
        key = moe, *stacks, *map(signature, others), gate, format, out_dtype, emulate
        launch = known_launch(key)
    except (AttributeError, TypeError, RuntimeError):
        # The checks say what is wrong with such an argument.
        given.check()
        raise
    if launch is None:
        given.check()
        if x.is_meta:
            return torch.empty(x.shape, dtype=given.out_dtype, device="meta")
        if given.is_empty or (x.is_cpu and emulate is None):
            with torch.no_grad():
                return _in_steps(given)
        launch = remember(key, plan_moe(target_of(x.device, given.emulate), given.spec(), len(x)), x.device)
    return launch(x, gate_up, down, ids, weights, gate_up_bias, down_bias, input_scale, hidden_scale)


def _in_steps(given: MoeArguments) -> torch.Tensor:
    """Runs the layer as two grouped products with PyTorch around them, which autograd can follow."""
    x, ids = given.x, given.expert_ids
    order, places, counts = sort_slots(ids, given.gate_up.shape[0])

    def product(
        rows: torch.Tensor,
        w: QuantizedTensor,
        bias: Any,
        scale: TensorScale,
        dtype: torch.dtype,
        formula: Formula | None,
    ) -> torch.Tensor:
        a = rows if given.activations is None else _quantized(rows, given.activations, scale, given.emulate)
        arguments = GemmArguments(a, w, bias, dtype, counts, formula, emulate=given.emulate)
        return multiply(tuple(arguments), None if a is rows else rows)

    # Each slot picks from its own copy of its token, so the gradient is always summed in one order.
    tokens = x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1)[order]
    wide = x.dtype if given.activations is None else torch.float32
    hidden = product(tokens, given.gate_up, given.gate_up_bias, given.input_scale, wide, given.gate)
    outputs = product(hidden, given.down, given.down_bias, given.hidden_scale, given.out_dtype, None)
    return weighted_sum(outputs, places, given.expert_weights).to(given.out_dtype)


def _quantized(x: torch.Tensor, format: Format, scale: TensorScale, emulate: str | None) -> QuantizedTensor:
    if scales_each_token(format, scale):
        return quantize_per_token(x, format, emulate=emulate)
    return quantize(x, Quantizer(format), tensor_scale=scale, emulate=emulate)


def _moe(
    x: torch.Tensor,
    gate_up: QuantizedTensor,
    down: QuantizedTensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    gate_up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    steps: str,
    activations: str | None,
    input_scale: torch.Tensor | None,
    input_number: float | None,
    hidden_scale: torch.Tensor | None,
    hidden_number: float | None,
    out_dtype: torch.dtype,
    emulate: str | None,
) -> torch.Tensor:
    tensors = x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias
    gate: Any = Formula.of_text(steps, 2)
    format = format_of_key(activations) if activations else None
    scales = joined_scale(input_scale, input_number), joined_scale(hidden_scale, hidden_number)
    return run_moe(MoeArguments(*tensors, gate, format, *scales, out_dtype, emulate))


def _empty_result(x: torch.Tensor, out_dtype: torch.dtype, **_: object) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=out_dtype)


MOE = Op("moe", _moe, fake=_empty_result)
