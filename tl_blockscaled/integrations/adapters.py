"""Notices when PEFT's LoRA wraps a quantized layer, and gives that wrapper the class that can serve it.

PEFT's own way to add a class must be repeated for every config, and is not saved with an adapter.
"""

import sys
from typing import Any

import torch

from ..nn.linear import Linear


def watch_for_lora() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: Any, name: str, child: torch.nn.Module | None) -> None:
    if name != "base_layer" or "peft.tuners.lora.layer" not in sys.modules:
        return
    if isinstance(child, Linear) or isinstance(parent._modules.get(name), Linear):
        from .lora import suit_to_base

        suit_to_base(parent, child)
