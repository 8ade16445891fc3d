"""Applies a `Formula` to one thread's float32 values."""

import operator
from collections.abc import Callable
from typing import Any

import tilelang.language as T

from ..formula import Formula
from .bits import variable


def sigmoid(x: Any) -> Any:
    """Gives the sigmoid of a float32 in four instructions. It is faster than `T.sigmoid`, and less exact."""
    return T.fast_rcp(1 + T.__exp(-x))


def _indicator(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: T.Select(compare(a, b), T.float32(1), T.float32(0))


_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "number": T.float32,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    **{name: _indicator(getattr(operator, name)) for name in ("gt", "ge", "eq", "ne")},
    **{name: getattr(T, name) for name in ("abs", "exp", "log", "sqrt", "tanh", "erf")},
    "sigmoid": sigmoid,
    # TileLang's own would drop a NaN.
    "maximum": lambda a, b: T.Select(T.Or(a > b, T.isnan(a)), a, b),
    "minimum": lambda a, b: T.Select(T.Or(a < b, T.isnan(a)), a, b),
    "where": lambda condition, a, b: T.Select(condition != 0, a, b),
}


def _held(primitive: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: variable(primitive(*operands))


def apply_formula(formula: Formula, *inputs: Any) -> Any:
    return formula.evaluate({name: _held(primitive) for name, primitive in _PRIMITIVES.items()}, inputs)
