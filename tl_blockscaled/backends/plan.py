"""A plan lists what runs for one call. It is made once for a signature, and then bound to its kernels."""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from ..runtime import Recipe, Target, load

Launch = Callable[..., Any]
"""A bound plan takes the plan's inputs, and gives its results."""


class Slot(int):
    """Stands for a value that exists only while the plan runs."""


class Step(NamedTuple):
    action: Recipe | Callable[..., Any]
    takes: tuple[Slot, ...]
    gives: Any
    """This is a `Slot`, or a slice of them."""


class Plan:
    """Each method adds a step. An argument of a step is either a `Slot` or a constant."""

    def __init__(self, target: Target, inputs: int) -> None:
        self.target = target
        self.steps: list[Step] = []
        self.notes: list[str] = []
        """These tell a user of work that other operands would not need."""
        self._values: list[Any] = []
        self.inputs = [self._slot(None) for _ in range(inputs)]
        self.device = self._slot(None)
        self._results: tuple[Slot, ...] = ()

    def call(self, action: Recipe | Callable[..., Any], *arguments: Any) -> Slot:
        self.steps.append(Step(action, self._slots(arguments), result := self._slot(None)))
        return result

    def unpack(self, count: int, function: Callable[..., Sequence[Any]], *arguments: Any) -> list[Slot]:
        """Calls a function that gives `count` values."""
        results = [self._slot(None) for _ in range(count)]
        self.steps.append(Step(function, self._slots(arguments), slice(results[0], results[-1] + 1)))
        return results

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Slot:
        """Allocates on every call, so that streams and CUDA graphs share nothing."""
        return self.call(_empty, tuple(shape), dtype, self.device)

    def launch(self, factory: str, arguments: tuple[Hashable, ...], *operands: Any) -> None:
        self.call(Recipe(factory, arguments, self.target), *operands)

    def returning(self, *results: Any) -> "Plan":
        self._results = self._slots(results)
        return self

    def bind(self, device: torch.device) -> Launch:
        """Loads the kernels, and gives the function that takes the steps."""
        steps = [
            (load(action) if isinstance(action, Recipe) else action, _picker(takes), gives)
            for action, takes, gives in self.steps
        ]
        rest, results = [device, *self._values[self.device + 1 :]], itemgetter(*self._results)

        def launch(*inputs: Any) -> Any:
            values = [*inputs, *rest]
            for function, pick, gives in steps:
                values[gives] = function(*pick(values))
            return results(values)

        return launch

    def _slots(self, arguments: Sequence[Any]) -> tuple[Slot, ...]:
        return tuple(each if isinstance(each, Slot) else self._slot(each) for each in arguments)

    def _slot(self, constant: Any) -> Slot:
        self._values.append(constant)
        return Slot(len(self._values) - 1)


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _picker(slots: tuple[Slot, ...]) -> Callable[[list[Any]], Sequence[Any]]:
    return itemgetter(*map(int, slots)) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))
