"""What follows a product's bias, in plain PyTorch on any device."""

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


def finish(sums: torch.Tensor, formula: Formula | None, residual: torch.Tensor | None) -> torch.Tensor:
    """float32. A formula of two inputs takes the even and the odd channels."""
    if formula is not None:
        inputs = [sums[..., first :: formula.inputs] for first in range(formula.inputs)]
        result = formula.evaluate({**_PRIMITIVES, "number": partial(sums.new_full, ())}, inputs)
        sums = result.expand_as(inputs[0]).contiguous()
    return sums if residual is None else sums + residual
