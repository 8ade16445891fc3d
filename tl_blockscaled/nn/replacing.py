"""Puts a quantized layer in the place of a float one, with all that was attached to that."""

import copy
import importlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

Layer = TypeVar("Layer", bound=torch.nn.Module)

_CONV1D = ("transformers.pytorch_utils", "Conv1D.forward")
_PLAIN_FORWARDS = (
    ("torch.nn.modules.linear", "Linear.forward"),
    ("transformers.models.falcon.modeling_falcon", "FalconLinear.forward"),
    _CONV1D,
)
"""Those known to be a product, a bias and no more. By name, as transformers is optional."""

_REPARAMETRIZATIONS = (WeightNorm, SpectralNorm, BasePruningMethod)
"""Hooks that compute `weight` before each call. A quantized layer holds their result."""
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


def is_conv1d(layer: torch.nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return any((kind.__module__, f"{kind.__name__}.forward") == _CONV1D for kind in type(layer).__mro__)


def has_own_forward(layer: torch.nn.Module) -> bool:
    # accelerate wraps `forward`, and keeps the one that it found.
    forward = vars(layer).get("_old_forward", layer.forward)
    name = getattr(forward, "__module__", None), getattr(forward, "__qualname__", None)
    if name not in _PLAIN_FORWARDS or getattr(forward, "__self__", None) is not layer:
        return True
    is_stored = (
        "weight" in layer._parameters or "weight" in layer._buffers or parametrize.is_parametrized(layer)
    )
    # Otherwise a hook may set it before each call, in a way that is not known here.
    hooks = _hooks(layer)
    return bool(hooks) and not is_stored and not any(isinstance(hook, _REPARAMETRIZATIONS) for hook in hooks)


def shape_of(layer: Any) -> tuple[int, int]:
    return (layer.nf, layer.weight.shape[0]) if is_conv1d(layer) else (layer.out_features, layer.in_features)


@contextmanager
def for_inference(model: torch.nn.Module) -> Iterator[None]:
    """Turns off gradients and training, and afterwards gives each module its own mode back."""
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        yield


def matrix_of(layer: Any) -> torch.Tensor:
    """[N, K]: what the layer would multiply by now, in inference."""
    with for_inference(layer):
        for hook in _hooks(layer):
            if isinstance(hook, _REPARAMETRIZATIONS):
                hook(layer, ())
        return layer.weight.T if is_conv1d(layer) else layer.weight


def as_linear(layer: Any) -> torch.nn.Linear:
    """The layer, or for a Conv1D an nn.Linear that shares its memory."""
    if not is_conv1d(layer):
        return layer
    return linear_view(layer.weight.detach().T, layer.bias, layer.weight.requires_grad)


def linear_view(weight: torch.Tensor, bias: torch.nn.Parameter | None, trains: bool) -> torch.nn.Linear:
    view: Any = torch.nn.Linear(weight.shape[1], len(weight), device="meta")
    view.weight, view.bias = torch.nn.Parameter(weight, trains), bias
    return view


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
    computing = [key for key, hook in old._forward_pre_hooks.items() if isinstance(hook, _REPARAMETRIZATIONS)]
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


def paths_by_id(model: torch.nn.Module) -> dict[int, list[str]]:
    """Every place where `model` holds each module. By id, so that a replaced one can be freed."""
    paths = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        paths[id(module)].append(name)
    return paths


def _hooks(layer: torch.nn.Module) -> list[Any]:
    return list(layer._forward_pre_hooks.values())
