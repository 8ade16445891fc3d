"""Applies what follows a product's bias, in plain PyTorch on any device."""

import operator
from collections.abc import Callable
from functools import partial

import torch

from ..formula import Formula


def _indicator(name: str) -> Callable[..., torch.Tensor]:
    return lambda a, b: getattr(operator, name)(a, b).float()


_PRIMITIVES = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "neg", "maximum", "minimum")},
    **{name: getattr(torch, name) for name in ("abs", "exp", "log", "sqrt", "tanh", "erf", "sigmoid")},
    **{name: _indicator(name) for name in ("gt", "ge", "eq", "ne")},
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}


def finish(
    sums: torch.Tensor,
    formula: Formula | None,
    residual: torch.Tensor | None,
    counts: torch.Tensor | None = None,
) -> torch.Tensor:
    """Gives float32. A formula of two inputs takes even and odd channels. Rows past the counts are zero."""
    if formula is not None:
        inputs = [sums[..., first :: formula.inputs] for first in range(formula.inputs)]
        result = formula.evaluate({**_PRIMITIVES, "number": partial(sums.new_full, ())}, inputs)
        sums = result.expand_as(inputs[0]).contiguous()
    if counts is not None:
        rows = torch.arange(sums.shape[0], device=sums.device)
        sums = sums.where(rows[:, None] < counts.clamp(0, sums.shape[0]).sum(), 0)
    return sums if residual is None else sums + residual


def with_bias(sums: torch.Tensor, bias: torch.Tensor | None, counts: torch.Tensor | None) -> torch.Tensor:
    """Adds to each row the bias of its expert, without waiting for the GPU."""
    if bias is not None and counts is not None:
        ends, rows = counts.clamp(0, len(sums)).cumsum(0), torch.arange(len(sums), device=sums.device)
        bias = bias[torch.searchsorted(ends, rows, right=True).clamp(max=len(counts) - 1)]
    return sums if bias is None else sums + bias.detach()
