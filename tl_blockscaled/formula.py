"""Traces elementwise PyTorch functions into steps that a kernel can be generated from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F

Primitives = Mapping[str, Callable[..., Any]]
"""This maps "number", and each name that `_Symbol.step` is given, to what that step does."""


@dataclass(frozen=True)
class Formula:
    """A step is a primitive's name, then a number or the positions of its operands. Inputs come first."""

    inputs: int
    steps: tuple[str, ...]

    @staticmethod
    def trace(function: Callable[..., Any], inputs: int) -> "Formula":
        """It is quick enough to repeat on every call, so the numbers that `function` captures may change."""
        if not callable(function):
            raise TypeError(f"expected a function such as torch.relu, not {function!r}")
        if torch.compiler.is_dynamo_compiling():
            _show_every_function_to_symbols()
        steps: list[str] = []
        symbols = [_Symbol(steps, inputs, position) for position in range(inputs)]
        symbols[0].step("same", function(*symbols))
        return Formula(inputs, tuple(steps))

    @property
    def text(self) -> str:
        """Gives the steps as one string, which is how a registered op takes them."""
        return ",".join(self.steps)

    @staticmethod
    def of_text(text: str | None, inputs: int) -> "Formula | None":
        return Formula(inputs, tuple(text.split(","))) if text else None

    def evaluate(self, primitives: Primitives, inputs: Sequence[Any]) -> Any:
        values = list(inputs)
        for name, *operands in map(str.split, self.steps):
            arguments = [float(each) if name == "number" else values[int(each)] for each in operands]
            values.append(arguments[0] if name == "same" else primitives[name](*arguments))
        return values[-1]


class _Symbol:
    """Stands for a float32 tensor, or for a comparison's mask, which holds 1 or 0."""

    def __init__(self, steps: list[str], inputs: int, position: int) -> None:
        self._steps, self._inputs, self._position = steps, inputs, position
        self.is_mask = False

    def step(self, name: str, *operands: Any) -> "_Symbol":
        return self._append(" ".join([name, *[str(self._symbol(each)._position) for each in operands]]))

    def become(self, result: "_Symbol", in_place: bool = True) -> "_Symbol":
        """After a step that works in place, every name for this tensor sees the result."""
        if not in_place:
            return result
        self._position = result._position
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _apply(_name_of(function), *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        _function(name.removesuffix("_"))
        return lambda *args, **kwargs: _apply(name, self, *args, **kwargs)

    def __bool__(self) -> NoReturn:
        raise TypeError("a function that runs in a kernel cannot branch on a value; use torch.where")

    def __setitem__(self, *_: object) -> NoReturn:
        raise TypeError("a function that runs in a kernel cannot assign to elements or data; use torch.where")

    data = property(fset=__setitem__)

    def _append(self, step: str) -> "_Symbol":
        self._steps.append(step)
        return _Symbol(self._steps, self._inputs, self._inputs + len(self._steps) - 1)

    def _symbol(self, operand: Any) -> "_Symbol":
        if isinstance(operand, _Symbol):
            return operand
        if isinstance(operand, int | float):
            return self._append(f"number {float(operand)!r}")
        raise TypeError(
            f"a function that runs in a kernel works on its arguments and on numbers, not on a "
            f"{type(operand).__name__}; pass tensors as bias or residual"
        )


def _at_trace_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile traces this module, and so guards the numbers that a function captures.

    It calls a function with this mark instead. torch.compiler.assume_constant_result sets the same mark, but
    would import all of Dynamo.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_at_trace_time
def _name_of(function: Any) -> str:
    return function.__name__


@_at_trace_time
def _show_every_function_to_symbols() -> None:
    """Dynamo asks `__torch_function__` only about the functions on its list, which lacks these."""
    from torch._dynamo.variables.torch import get_overridable_functions

    get_overridable_functions().update((F.sigmoid, F.tanh, F.leaky_relu_, torch.relu_))


def _apply(name: str, *args: Any, **kwargs: Any) -> Any:
    """Calls a function or a method. A last underscore in its name says that it works in place."""
    function = _function(name.strip("_"))
    if unknown := [keyword for keyword in kwargs if keyword not in _KEYWORDS]:
        raise TypeError(f"{name} cannot run in a kernel with the keyword {unknown[0]!r}; write it without")
    result = function(*args, **kwargs)
    return args[0].become(result) if name.endswith("_") and not name.endswith("__") else result


def _primitive(name: str, swapped: bool = False) -> Callable[..., _Symbol]:
    def apply(*operands: Any) -> _Symbol:
        symbol = next(each for each in operands if isinstance(each, _Symbol))
        result = symbol.step(name, *(operands[::-1] if swapped else operands))
        of_masks = all(isinstance(each, _Symbol) and each.is_mask for each in operands)
        result.is_mask = name in _COMPARISONS or (of_masks and name in ("mul", "maximum", "minimum"))
        # In PyTorch, a sum of masks is their "or".
        return result.ne(0) if of_masks and name == "add" else result

    return apply


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """As in PyTorch, the whole gradient passes at a bound, where `maximum` would halve it."""
    for bound, beyond in ((min, "lt"), (max, "gt")):
        if isinstance(bound, _Symbol):
            x = x.step("where", bound != bound, bound, x)  # A bound that is NaN gives NaN.
        if bound is not None:
            x = x.step("where", _FUNCTIONS[beyond](x, bound), bound, x)
    return x


def _power(x: Any, exponent: Any) -> Any:
    is_whole = isinstance(exponent, int | float) and exponent % 1 == 0
    if isinstance(x, _Symbol) and is_whole and 1 <= exponent <= 8:
        return x.step("same", x) if exponent == 1 else x * _power(x, exponent - 1)
    raise TypeError("a function that runs in a kernel can raise its values only to whole powers from 1 to 8")


def _leaky_relu(x: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    return x.become(x.step("where", x > 0, x, x * negative_slope), inplace)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid()
    if approximate != "none":
        raise ValueError(f"gelu's approximate is 'none' or 'tanh', not {approximate!r}")
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


_ARITHMETIC, _COMPARISONS = ("add", "sub", "mul", "div"), ("gt", "ge", "eq", "ne")
_KEYWORDS = ("approximate", "exponent", "inplace", "max", "min", "negative_slope")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _primitive(name) for name in (*_ARITHMETIC, *_COMPARISONS, "maximum", "minimum")},
    **{name: _primitive(name) for name in ("neg", "abs", "exp", "log", "sqrt", "tanh", "erf", "sigmoid")},
    "lt": _primitive("gt", swapped=True),
    "le": _primitive("ge", swapped=True),
    "where": _primitive("where"),
    "clamp": _clamp,
    "clip": _clamp,
    "pow": _power,
    "float": lambda x: x.step("same", x) if x.is_mask else x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "relu": lambda x, inplace=False: x.become(x.step("where", x <= 0, 0, x), inplace),
    "leaky_relu": _leaky_relu,
    "silu": lambda x, inplace=False: x.become(x * x.sigmoid(), inplace),
    "gelu": _gelu,
}


def _function(name: str) -> Callable[..., Any]:
    if name not in _FUNCTIONS:
        raise TypeError(
            f"{name} cannot run in a kernel; build the function from {', '.join(sorted(_FUNCTIONS))}"
        )
    return _FUNCTIONS[name]


def _in_place(name: str) -> Callable[..., _Symbol]:
    return lambda x, other: x.become(_FUNCTIONS[name](x, other))


def _add_operators() -> None:
    for name in (*_ARITHMETIC, *_COMPARISONS, "lt", "le", "neg", "abs", "pow"):
        operator = "truediv" if name == "div" else name
        setattr(_Symbol, f"__{operator}__", _FUNCTIONS[name])
        if name in _ARITHMETIC:
            setattr(_Symbol, f"__r{operator}__", _primitive(name, swapped=True))
        if name in (*_ARITHMETIC, "pow"):
            setattr(_Symbol, f"__i{operator}__", _in_place(name))
    # `torch.where` takes its condition first, and the method second.
    setattr(_Symbol, "where", lambda x, condition, other: x.step("where", condition, x, other))  # noqa: B010


_add_operators()
