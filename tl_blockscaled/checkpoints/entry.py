"""A tensor of a checkpoint, described but not yet read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..formats import Format
from ..nn.state import INPUT_KEYS, INPUT_ORDER, INPUT_ROTATION, INPUT_SCALE, PRE_QUANT_SCALE
from ..tensor import QuantizedTensor

Value = torch.Tensor | QuantizedTensor


@dataclass(frozen=True)
class Entry:
    file: Path
    shape: tuple[int, ...]
    kind: Format | torch.dtype
    nbytes: int
    """In the file, with its scales."""
    read: Callable[[], Value]
    flavors: tuple[str, ...] = ()
    """The tools that store a quantized tensor in this way."""
    activations: str | None = None
    input_order: Callable[[], Any] | None = None
    """For a weight whose columns are sorted as they are read, this gives the column that each one was."""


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
