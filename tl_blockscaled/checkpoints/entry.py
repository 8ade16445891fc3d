"""A tensor of a checkpoint, described but not yet read."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..formats import Format
from ..nn.state import INPUT_KEYS, INPUT_ORDER, INPUT_ROTATION, INPUT_SCALE, PRE_QUANT_SCALE
from ..tensor import QuantizedTensor

Value = torch.Tensor | QuantizedTensor
Reader = Callable[[], Value]


@dataclass(frozen=True)
class Entry:
    file: Path
    shape: tuple[int, ...]
    kind: Format | torch.dtype
    nbytes: int
    """Its size in the file, with its scales."""
    read: Reader
    flavors: tuple[str, ...] = ()
    """The tools that store a quantized tensor in this way."""
    activations: str | None = None
    input_order: Callable[[], Any] | None = None
    """For a weight whose columns are sorted as they are read, this gives the column that each one was."""


class Deferred(Mapping[str, Value]):
    """Makes each tensor when it is looked up."""

    def __init__(self, readers: Mapping[str, Reader]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> Value:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def layer_of(name: str) -> str:
    return name.removesuffix(".weight")


def input_scale_of(name: str) -> str:
    return f"{layer_of(name)}.{INPUT_SCALE}"


def pre_quant_scale_of(name: str) -> str:
    return f"{layer_of(name)}.{PRE_QUANT_SCALE}"


def input_order_of(name: str) -> str:
    return f"{layer_of(name)}.{INPUT_ORDER}"


def input_rotation_of(name: str) -> str:
    return f"{layer_of(name)}.{INPUT_ROTATION}"


def inputs_of(name: str) -> tuple[str, ...]:
    """Names all that may say how the input of that weight's layer is treated."""
    return tuple(f"{layer_of(name)}.{key}" for key in INPUT_KEYS)
