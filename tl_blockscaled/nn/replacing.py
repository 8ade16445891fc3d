"""What it takes to swap one of a model's modules for another, and keep all that was attached to it."""

import copy
import importlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch

from .float_layers import REPARAMETRIZATIONS

Layer = TypeVar("Layer", bound=torch.nn.Module)
Model = TypeVar("Model", bound=torch.nn.Module)

_THEIR_TENSORS = ("weight", "bias")
_CALL_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_is_full_backward_hook",
)
OF_THE_OLD_LAYER = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl")


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"a model is a torch.nn.Module, not {type(model).__name__}")


@contextmanager
def naming(layer: str) -> Iterator[None]:
    """Puts the layer's name before the message of any error about it."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"{layer}: {error}") from error


def check_not_offloaded(model: torch.nn.Module, names: list[str]) -> None:
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        for name in names:
            if any(each.is_meta for each in model.get_submodule(name).parameters()):
                raise ValueError(
                    f"accelerate has offloaded {name!r}, so its weights are not in the model; quantize "
                    "before offloading, or write a checkpoint with `tl-blockscaled quantize`"
                )


def take_over(new: Layer, old: torch.nn.Module, is_old_kept: bool = False) -> Layer:
    """Gives `new` the mode, hooks and attributes of `old`.

    Unless the old layer stays in use, it is the same dicts of hooks, so that their handles still remove them.
    """
    for name in _CALL_HOOKS:
        vars(new)[name] = copy.copy(vars(old)[name]) if is_old_kept else vars(old)[name]
    computing = [key for key, hook in old._forward_pre_hooks.items() if isinstance(hook, REPARAMETRIZATIONS)]
    for key in computing:
        del new._forward_pre_hooks[key]

    def is_carried(name: str) -> bool:
        is_computed_from = computing and name.startswith(_THEIR_TENSORS)
        return not (hasattr(new, name) or is_computed_from or name in (*OF_THE_OLD_LAYER, "parametrizations"))

    for store in ("__dict__", "_parameters", "_buffers", "_modules"):
        getattr(new, store).update({k: v for k, v in getattr(old, store).items() if is_carried(k)})
    new._non_persistent_buffers_set |= old._non_persistent_buffers_set
    new.training = old.training
    if hook := vars(old).get("_hf_hook"):
        # It moves the inputs to this layer's GPU.
        importlib.import_module("accelerate.hooks").add_hook_to_module(new, hook)
    return new


def set_parameters(model: torch.nn.Module, values: dict[str, torch.Tensor], undo: ExitStack) -> None:
    """Gives parameters new values, by their names, until `undo` closes."""
    for name, value in values.items():
        parameter = model.get_parameter(name)
        undo.callback(setattr, parameter, "data", parameter.data)
        parameter.data = value


def paths_by_id(model: torch.nn.Module) -> dict[int, list[str]]:
    """Lists every place where `model` holds each module. The keys are ids, so that a module can be freed."""
    paths = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        paths[id(module)].append(name)
    return paths
