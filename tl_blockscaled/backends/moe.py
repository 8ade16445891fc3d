"""Writes the plan of a mixture-of-experts layer: a sort, two grouped GEMMs and a weighted sum."""

from typing import Any

import torch

from ..runtime import Target
from ..specs.moe import MoeSpec
from ..specs.operands import dtype_name
from ..specs.quantize import QuantizeSpec
from ..tensor import QuantizedTensor
from .backend import Config
from .gemm import GemmInputs, add_gemm
from .operands import add_matrix
from .plan import Plan, Slot
from .quantize import add_quantize

_FEW_THREADS, _MANY_THREADS = 128, 1024
MOST_SLOTS_FOR_FEW = 1024
"""The sort takes so many slots with the smaller of those blocks."""


def plan_moe(
    target: Target, spec: MoeSpec, tokens: int, configs: tuple[Config | None, Config | None] = (None, None)
) -> Plan:
    """The inputs are the tensors of `moe` in its order, and then the two tensor scales."""
    plan, experts, slots = Plan(target, inputs=9), spec.down.experts, tokens * spec.top_k
    x, gate_up, down, ids, weights, gate_up_bias, down_bias, input_scale, hidden_scale = plan.inputs
    assert experts is not None
    # Any copy comes first, so that each kernel can start while the one before it drains.
    ids, weights = add_matrix(plan, ids), add_matrix(plan, weights)
    x = _quantized(plan, spec.tokens, x, (tokens, spec.gate_up.k), input_scale)

    counts, order, places = (
        plan.empty(shape, torch.int32) for shape in ((experts,), (slots,), (tokens, spec.top_k))
    )
    threads = _FEW_THREADS if slots <= MOST_SLOTS_FOR_FEW else _MANY_THREADS
    sorter = experts, spec.top_k, dtype_name(spec.id_type), threads, target
    plan.launch("routing:sort_kernel", sorter, plan.joined(ids, 1), counts, order, plan.joined(places, 1))

    first = GemmInputs(x, gate_up, gate_up_bias, counts, None, hidden_scale, order, tokens)
    hidden = add_gemm(plan, spec.gate_up, (slots,), first, configs[0])
    hidden = _quantized(plan, spec.hidden, hidden, (slots, spec.down.k), hidden_scale)
    outputs = add_gemm(plan, spec.down, (slots,), GemmInputs(hidden, down, down_bias, counts), configs[1])

    dtype = spec.down.epilogue.out_dtype
    out = plan.empty((tokens, spec.down.n), getattr(torch, dtype))
    summer = spec.down.n, spec.top_k, dtype, dtype_name(spec.weight_type), target
    plan.launch("routing:sum_kernel", summer, outputs, places, weights, out)
    return plan.returning(out)


def _quantized(plan: Plan, spec: QuantizeSpec | None, x: Slot, shape: tuple[int, int], scale: Any) -> Slot:
    if spec is None:
        return x
    codes, scales, used, _ = add_quantize(plan, spec, shape, add_matrix(plan, x), scale)
    return plan.call(QuantizedTensor, codes, scales, spec.format, shape, used)
