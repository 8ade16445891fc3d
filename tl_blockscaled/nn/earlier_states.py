"""Lets a model take a `state_dict` from when `quantize_model` chose other layers than it does now.

Pickled models name these hooks and hold their arguments, so none can move or change its signature.
"""

import warnings
from functools import partial
from typing import Any

import torch

from ..formats import Format, GroupSize, get_format
from ..ops.quantize import dequantize
from .experts import Experts
from .float_layers import shape_of
from .linear import Linear
from .replacing import paths_by_id
from .state import INPUT_SCALE, WEIGHT, is_codes_key, keys_of, read_weight
from .wide_experts import BIASES, STACKS


def allow_quantized(
    model: torch.nn.Module, name: str, is_read: bool, format: Format, size: GroupSize, tokens: Format | None
) -> None:
    """Lets a state hold the layer `name` quantized, though the model has left it as it was."""
    parent, _, leaf = name.rpartition(".")
    inputs = (tokens.name, tokens.group_size) if tokens else None
    hook = partial(_take_quantized, leaf, is_read, format.name, size or format.group_size, inputs)
    model.get_submodule(parent).register_load_state_dict_pre_hook(hook)


def allow_unquantized(model: torch.nn.Module, conv1d: type, names: list[str]) -> None:
    """Lets a state hold the layers `names` as the Conv1D layers that they were."""
    model.register_load_state_dict_pre_hook(partial(_take_unquantized, conv1d, names))


def allow_wide_experts(model: torch.nn.Module) -> None:
    """Lets a state hold the model's experts unquantized, though they are packed now."""
    for part in model.modules():
        # Only by its quantized layers can a part tell such a state from the float model's.
        if part is model or (_holds(part, Experts) and _holds(part, Linear)):
            part.register_load_state_dict_pre_hook(_take_wide_experts)


def _holds(model: torch.nn.Module, kind: type) -> bool:
    return any(isinstance(each, kind) for each in model.modules())


def _take_quantized(
    leaf: str,
    is_read: bool,
    format: str,
    size: GroupSize,
    tokens: tuple[str, GroupSize] | None,
    parent: torch.nn.Module,
    state: dict[str, Any],
    prefix: str,
    *_: object,
) -> None:
    layer: Any = parent._modules.get(leaf)
    start = f"{prefix}{leaf}."
    if (
        not isinstance(layer, torch.nn.Linear)
        or isinstance(layer, Linear)
        or f"{start}{WEIGHT}_{format}" not in state
    ):
        return
    quantized = Linear.from_float(layer, format, tokens and get_format(*tokens), group_size=size)
    if is_read:
        parts = {
            key: state.pop(start + key)
            for key in (*keys_of(WEIGHT, quantized.weight), INPUT_SCALE)
            if start + key in state
        }
        state[f"{start}weight"] = dequantize(read_weight(parts, WEIGHT, quantized.weight), layer.weight.dtype)
    else:
        setattr(parent, leaf, quantized)


def _take_unquantized(
    conv1d: type, names: list[str], model: torch.nn.Module, state: dict[str, Any], prefix: str, *_: object
) -> None:
    # A state with nothing quantized is the float model's, and loading that is a mistake.
    if not any(map(is_codes_key, state)):
        return
    for name in names:
        if f"{prefix}{name}.weight" in state and isinstance(layer := model.get_submodule(name), Linear):
            restored = conv1d(*shape_of(layer)).to(layer.bias.device, layer.bias.dtype)
            model.set_submodule(name, restored.train(layer.training))


def _take_wide_experts(model: torch.nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Puts float experts in the place of the packed ones, since rounding the state's would lose values."""
    # The float model's state is about to be refused, and must change nothing.
    if not any(map(is_codes_key, state)) and _holds(model, Linear):
        return
    paths, restored = paths_by_id(model), []
    # Freezing the model could not reach the packed stacks.
    all_train = all(each.requires_grad for each in model.parameters())
    for name, experts in list(model.named_modules()):
        if type(experts) is Experts and experts._wide and f"{prefix}{name}.{STACKS[0]}" in state:
            wide = experts._wide.refilled(experts.down.shape, experts.down.device).train(experts.training)
            biases = dict(zip(BIASES, (experts.gate_up_bias, experts.down_bias), strict=True))
            for leaf, parameter in wide.named_parameters():
                bias = biases.get(leaf)
                parameter.requires_grad_(
                    all_train and parameter.requires_grad if bias is None else bias.requires_grad
                )
            for path in paths[id(experts)]:
                model.set_submodule(path, wide)
            restored.append(name)
    if restored:
        warnings.warn(
            f"the state holds unquantized experts, such as {restored[0]!r}, so the model now does too; "
            "call quantize_model again to pack them",
            stacklevel=1,
        )
