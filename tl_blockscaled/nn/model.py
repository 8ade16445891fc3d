"""`quantize_model`: which of a model's layers to quantize, and putting the new ones in their place."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from ..formats import Format, GroupSize
from .linear import Linear

Model = TypeVar("Model", bound=torch.nn.Module)
Filter = Callable[[str, torch.nn.Linear], bool] | str | Iterable[str] | None


def quantize_model(
    model: Model,
    weights: str | Format = "nvfp4",
    activations: str | Format | None = None,
    rule: str | None = None,
    *,
    filter: Filter = None,
    group_size: GroupSize = None,
) -> Model:
    """Replaces the `nn.Linear` layers of `model` with quantized ones, in place, and returns it.

    `filter` chooses them: a function of a layer's name and the layer, or patterns for names, such as
    "*.mlp.*". The default is all but the output head and layers that share their weights with an embedding.
    """
    for name in choose_layers(model, filter):
        layer = model.get_submodule(name)
        assert isinstance(layer, torch.nn.Linear)
        replace_layer(
            model, layer, Linear.from_float(layer, weights, activations, rule, group_size=group_size)
        )
    return model


def choose_layers(model: torch.nn.Module, filter: Filter) -> list[str]:
    """Names and not layers, so that each one's weights can be freed as soon as it is replaced."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"a model is a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.nn.Linear):
        raise TypeError("a lone layer cannot be replaced in place; use Linear.from_float(layer)")
    layers = {name: layer for name, layer in model.named_modules() if _is_plain_linear(layer)}
    if not layers:
        raise ValueError(f"this {type(model).__name__} has no unquantized nn.Linear layer")
    if filter is None:
        kept = _kept_by_default(model)
        names = [name for name, layer in layers.items() if layer not in kept]
    elif callable(filter):
        names = [name for name, layer in layers.items() if filter(name, layer)]
    else:
        patterns = [filter] if isinstance(filter, str) else list(filter)
        names = [name for name in layers if any(fnmatchcase(name, pattern) for pattern in patterns)]
    if not names:
        raise ValueError(
            f"the filter chooses none of the {len(layers)} unquantized layers, which have names such as "
            f"{next(iter(layers))!r}; filter='*' chooses all"
        )
    return names


def replace_layer(model: torch.nn.Module, old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Wherever `model` holds it, which may be in several places."""
    for name in [name for name, layer in model.named_modules(remove_duplicate=False) if layer is old]:
        model.set_submodule(name, new)


def _is_plain_linear(layer: torch.nn.Module) -> bool:
    # nn.MultiheadAttention reads the weights of its NonDynamicallyQuantizableLinear, and never calls it.
    return type(layer).forward is torch.nn.Linear.forward and not isinstance(
        layer, NonDynamicallyQuantizableLinear
    )


def _kept_by_default(model: torch.nn.Module) -> set[torch.nn.Module]:
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return {
        layer
        for name, layer in model.named_modules()
        if layer is head or name.endswith("lm_head") or id(getattr(layer, "weight", None)) in embeddings
    }
