"""A plan lists what runs for one call. It is made once for a signature, and then bound to its kernels."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from ..runtime import Recipe, Target, load_all
from ..specs.operands import count_words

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
    """Lists the steps of one call. Each method adds one, whose arguments are `Slot`s or constants."""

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
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return self.call(_allocator, tuple(shape), strides, dtype)

    def joined(self, x: Slot, rank: int) -> Slot:
        """Gives a contiguous tensor to a kernel as a vector, or as a matrix of rows of its last axis."""
        # A launcher joins the axes itself, at no cost.
        return self.call(_joined, x, rank) if self.target.emulated else x

    def words(self, counts: Slot) -> Slot:
        """Gives int32 or int64 counts to a kernel as int32 words, so that one kernel serves both."""
        return self.call(count_words if self.target.emulated else torch.Tensor.contiguous, counts)

    def launch(self, factory: str, arguments: tuple[Hashable, ...], *operands: Any) -> None:
        self.call(Recipe(factory, arguments, self.target), *operands)

    def returning(self, *results: Any) -> "Plan":
        self._results = self._slots(results)
        return self

    @property
    def recipes(self) -> list[Recipe]:
        return [step.action for step in self.steps if isinstance(step.action, Recipe)]

    def bind(self, device: torch.device) -> Launch:
        """Loads the kernels, and gives a function that runs the steps.

        It is written out as source with a line for each step, since a loop over them would cost the host
        more.
        """
        kernels = iter(load_all(self.recipes))
        names = {f"v{slot}": value for slot, value in enumerate(self._values)}
        names[f"v{self.device}"] = device
        lines = [f"def launch({_listed(self.inputs)}):"]
        for at, (action, takes, gives) in enumerate(self.steps):
            if isinstance(action, Recipe):
                kernel: Any = next(kernels)
                action = kernel if self.target.emulated else kernel._launch_joining
            names[f"step{at}"] = _allocator(device) if action is _allocator else action
            results = (
                f"{_listed(range(gives.start, gives.stop))}," if isinstance(gives, slice) else f"v{gives}"
            )
            lines.append(f"    {results} = step{at}({_listed(takes)})")
        exec(_compiled("\n".join((*lines, f"    return {_listed(self._results)}"))), names)
        return names["launch"]

    def _slots(self, arguments: Sequence[Any]) -> tuple[Slot, ...]:
        return tuple(each if isinstance(each, Slot) else self._slot(each) for each in arguments)

    def _slot(self, constant: Any) -> Slot:
        self._values.append(constant)
        return Slot(len(self._values) - 1)


def _allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """Chooses how to allocate. Inductor's way takes a third of the time, but only on the current GPU."""
    if device.type != "cuda":
        return lambda shape, _, dtype: torch.empty(shape, dtype=dtype, device=device)
    if torch.cuda.device_count() == 1:
        return _empty_strided_cuda
    index = device.index

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if torch._C._cuda_getDevice() == index:
            return _empty_strided_cuda(shape, strides, dtype)
        return torch.empty(shape, dtype=dtype, device=device)

    return allocate


def _joined(x: torch.Tensor, rank: int) -> torch.Tensor:
    return x.view(-1) if rank == 1 else x.view(-1, x.shape[-1])


def _listed(slots: Iterable[int]) -> str:
    return ", ".join(f"v{slot}" for slot in slots)


@cache
def _compiled(source: str) -> CodeType:
    return compile(source, "<plan>", "exec")
