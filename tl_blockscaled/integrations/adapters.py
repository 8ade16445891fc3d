"""Notices when PEFT's LoRA wraps a layer of ours, and gives that wrapper the class that can serve it.

PEFT's own way to add a class must be repeated for every config, and is not saved with an adapter.
"""

import sys
from typing import Any

import torch

from ..nn.float_layers import is_transposed
from ..nn.linear import Linear
from ..nn.training import TrainingLinear


def watch_for_lora() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _needs_own_lora(base: object) -> bool:
    """PEFT takes every `nn.Linear` to hold floats [N, K]. A `TrainingLinear` may hold a Conv1D's [K, N]."""
    return isinstance(base, Linear) or (isinstance(base, TrainingLinear) and is_transposed(base))


def _on_new_child(parent: Any, name: str, child: torch.nn.Module | None) -> None:
    if name != "base_layer" or "peft.tuners.lora.layer" not in sys.modules:
        return
    if _needs_own_lora(child) or _needs_own_lora(parent._modules.get(name)):
        from .lora import suit_to_base

        suit_to_base(parent, child, _needs_own_lora(child))
