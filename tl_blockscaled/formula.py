"""Elementwise PyTorch functions, traced into steps that a kernel can be generated from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

Primitives = Mapping[str, Callable[..., Any]]
"""What each step means: "number", and each name that `_Symbol.step` is given."""


@dataclass(frozen=True)
class Formula:
    """A step is a primitive's name, then a number or the positions of its operands. Inputs come first."""

    inputs: int
    steps: tuple[str, ...]

    @staticmethod
    def trace(function: Callable[..., Any], inputs: int) -> "Formula":
        """Quick enough to repeat on every call, so the numbers that `function` captures may change."""
        if not callable(function):
            raise TypeError(f"expected a function such as torch.relu, not {function!r}")
        steps: list[str] = []
        symbols = [_Symbol(steps, inputs, position) for position in range(inputs)]
        symbols[0].step("same", function(*symbols))
        return Formula(inputs, tuple(steps))

    def evaluate(self, primitives: Primitives, inputs: Sequence[Any]) -> Any:
        values = list(inputs)
        for name, *operands in map(str.split, self.steps):
            arguments = [float(each) if name == "number" else values[int(each)] for each in operands]
            values.append(arguments[0] if name == "same" else primitives[name](*arguments))
        return values[-1]


class _Symbol:
    """Stands for a float32 tensor. Comparisons give 1 or 0."""

    def __init__(self, steps: list[str], inputs: int, position: int) -> None:
        self._steps, self._inputs, self._position = steps, inputs, position

    def step(self, name: str, *operands: Any) -> "_Symbol":
        return self._append(" ".join([name, *(str(self._symbol(each)._position) for each in operands)]))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _function(function.__name__.strip("_"))(*args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        function = _function(name)
        return lambda *args, **kwargs: function(self, *args, **kwargs)

    def __bool__(self) -> NoReturn:
        raise TypeError("a function that runs in a kernel cannot branch on a value; use torch.where")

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


def _primitive(name: str, swapped: bool = False) -> Callable[..., _Symbol]:
    def apply(*operands: Any) -> _Symbol:
        symbol = next(each for each in operands if isinstance(each, _Symbol))
        return symbol.step(name, *(operands[::-1] if swapped else operands))

    return apply


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _power(x: Any, exponent: Any) -> Any:
    if isinstance(x, _Symbol) and isinstance(exponent, int | float) and exponent in range(1, 9):
        return math.prod([x] * int(exponent - 1), start=x)
    raise TypeError("a function that runs in a kernel can raise its values only to whole powers from 1 to 8")


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid()
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


_ARITHMETIC = ("add", "sub", "mul", "div")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _primitive(name) for name in (*_ARITHMETIC, "gt", "ge", "eq", "ne", "maximum", "minimum")},
    **{name: _primitive(name) for name in ("neg", "abs", "exp", "log", "sqrt", "tanh", "erf", "sigmoid")},
    "lt": _primitive("gt", swapped=True),
    "le": _primitive("ge", swapped=True),
    "where": _primitive("where"),
    "clamp": _clamp,
    "clip": _clamp,
    "pow": _power,
    "float": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "relu": lambda x, inplace=False: x.maximum(0),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: x.step("where", x > 0, x, x * negative_slope),
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "gelu": _gelu,
}


def _function(name: str) -> Callable[..., Any]:
    if name not in _FUNCTIONS:
        raise TypeError(
            f"{name} cannot run in a kernel; build the function from {', '.join(sorted(_FUNCTIONS))}"
        )
    return _FUNCTIONS[name]


def _add_operators() -> None:
    for name in (*_ARITHMETIC, "gt", "ge", "lt", "le", "eq", "ne", "neg", "abs", "pow"):
        operator = "truediv" if name == "div" else name
        setattr(_Symbol, f"__{operator}__", _FUNCTIONS[name])
        if name in _ARITHMETIC:
            setattr(_Symbol, f"__r{operator}__", _primitive(name, swapped=True))
    # `torch.where` takes its condition first, and the method second.
    setattr(_Symbol, "where", lambda x, condition, other: x.step("where", condition, x, other))  # noqa: B010


_add_operators()
