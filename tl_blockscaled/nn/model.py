"""`quantize_model`: which of a model's layers to quantize, and putting the new ones in their place."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import TypeVar, cast

import torch
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from ..formats import NVFP4, Format, GroupSize, get_format
from ..ops.quantize import quantize
from ..reference.quantize import largest_magnitude, tensor_scale_for
from .calibration import Batch, observe
from .feedback import best_rule, round_with_feedback
from .linear import Linear, activation_format

Model = TypeVar("Model", bound=torch.nn.Module)
Filter = Callable[[str, torch.nn.Linear], bool] | str | Iterable[str] | None


FUSED_LAYERS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
"""Siblings that serving engines join into one matrix with one tensor scale."""

_PLAIN_FORWARDS = (
    ("torch.nn.modules.linear", "Linear.forward"),
    ("transformers.models.falcon.modeling_falcon", "FalconLinear.forward"),
)
"""Those known to be `x @ weight.T + bias` and no more. By name, as transformers is optional."""


def quantize_model(
    model: Model,
    weights: str | Format = "nvfp4",
    activations: str | Format | None = None,
    rule: str | None = None,
    *,
    filter: Filter = None,
    group_size: GroupSize = None,
    share_scales: bool = False,
    calibration: Iterable[Batch] | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Model:
    """Replaces the `nn.Linear` layers of `model` with quantized ones, in place, and returns it.

    `filter` chooses them: a function of a layer's name and the layer, or patterns for names, such as
    "*.mlp.*". The default is all but the output head and layers that share their weights with an embedding.

    `share_scales` gives q, k and v one tensor scale, and gate and up another, as serving engines expect.

    `calibration` is sample batches for the model: tensors, or tuples or dicts of arguments. With them, each
    layer is rounded as `quantize_calibrated` does, and NVFP4 activations get a fixed `input_scale`.

    `progress` is called after each layer, with the number done and the number in all.
    """
    format, tokens = get_format(weights), activation_format(activations)
    if progress is not None and not callable(progress):
        raise TypeError(f"progress is a function of the layers done and the layers in all, not {progress!r}")
    if calibration is not None:
        if rule not in (None, best_rule(format)):
            raise ValueError(f"calibration chooses its own scales; leave rule={rule!r} out")
        rule = best_rule(format)
    rule = format.resolve_rule(rule)
    names = choose_layers(model, filter)
    shared = _shared_scales(model, names, rule) if share_scales and format.has_tensor_scale else {}
    samples = ((name, None) for name in names) if calibration is None else observe(model, names, calibration)
    paths, unreached = _paths(model), []
    for done, (name, seen) in enumerate(samples, 1):
        layer, input_scale = cast(torch.nn.Linear, model.get_submodule(name)), None
        try:
            if seen is None:
                weight = quantize(layer.weight, format, rule, shared.get(name), group_size=group_size)
                unreached.append(name)
            else:
                weight = round_with_feedback(layer.weight, seen.gram, format, shared.get(name), group_size)
                input_scale = tensor_scale_for(seen.largest, NVFP4, "nearest") if tokens == NVFP4 else None
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from error
        quantized = Linear(weight, layer.bias, tokens, input_scale).train(layer.training)
        for path in paths[id(layer)]:
            model.set_submodule(path, quantized)
        if progress is not None:
            progress(done, len(names))
    if unreached and calibration is not None:
        warnings.warn(
            f"no calibration batch reached {len(unreached)} layers, such as {unreached[0]!r}, so they were "
            f"quantized with rule={rule!r} alone; give more batches",
            stacklevel=2,
        )
    return model


def choose_layers(model: torch.nn.Module, filter: Filter) -> list[str]:
    """Names and not layers, so that each one's weights can be freed as soon as it is replaced."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"a model is a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.nn.Linear):
        raise TypeError("a lone layer cannot be replaced in place; use Linear.from_float(layer)")
    layers = {name: layer for name, layer in model.named_modules() if is_plain_linear(layer)}
    if not layers:
        raise ValueError(f"this {type(model).__name__} has no unquantized nn.Linear layer{_left_out(model)}")
    if filter is None:
        kept = _kept_by_default(model)
        names = [name for name, layer in layers.items() if layer not in kept]
    elif callable(filter) and not isinstance(filter, type):
        names = [name for name, layer in layers.items() if filter(name, layer)]
    else:
        patterns = _as_patterns(filter)
        names = [name for name in layers if any(fnmatchcase(name, pattern) for pattern in patterns)]
    if not names:
        raise ValueError(
            f"the filter chooses none of the {len(layers)} unquantized layers, which have names such as "
            f"{next(iter(layers))!r}; filter='*' chooses all{_left_out(model)}"
        )
    return names


def _as_patterns(filter: object) -> list[str]:
    given = list(filter) if isinstance(filter, Iterable) and not isinstance(filter, str) else [filter]
    if len(patterns := [each for each in given if isinstance(each, str)]) < len(given):
        raise TypeError(
            f"filter is a function of a name and a layer, or patterns such as '*.mlp.*', not {filter!r}"
        )
    return patterns


def _paths(model: torch.nn.Module) -> dict[int, list[str]]:
    """Every place where `model` holds each module. By id, so that a replaced one can be freed."""
    paths = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        paths[id(module)].append(name)
    return paths


def is_plain_linear(layer: torch.nn.Module) -> bool:
    forward = type(layer).forward
    name = getattr(forward, "__module__", None), getattr(forward, "__qualname__", None)
    # nn.MultiheadAttention reads the weights of its NonDynamicallyQuantizableLinear, and never calls it.
    return name in _PLAIN_FORWARDS and not isinstance(layer, NonDynamicallyQuantizableLinear)


def _left_out(model: torch.nn.Module) -> str:
    """The end of a refusal, where subclasses may be what was meant."""
    layers = (each for each in model.modules() if isinstance(each, torch.nn.Linear))
    kinds = {type(each) for each in layers if not is_plain_linear(each)} - {NonDynamicallyQuantizableLinear}
    if not kinds:
        return ""
    return (
        f". Its {' and '.join(sorted(kind.__name__ for kind in kinds))} layers are left out, as they have a "
        "forward of their own; where that is only x @ weight.T + bias, replace each with Linear.from_float"
    )


def _kept_by_default(model: torch.nn.Module) -> set[torch.nn.Module]:
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return {
        layer
        for name, layer in model.named_modules()
        if layer is head or name.endswith("lm_head") or id(getattr(layer, "weight", None)) in embeddings
    }


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        parent, _, leaf = name.rpartition(".")
        if family := next((family for family in FUSED_LAYERS if leaf in family), None):
            groups[parent, family].append(name)
    return list(groups.values())


def _shared_scales(model: torch.nn.Module, names: list[str], rule: str) -> dict[str, torch.Tensor]:
    scales = {}
    for group in fused_groups(names):
        largest = torch.stack([largest_magnitude(model.get_parameter(f"{name}.weight")) for name in group])
        scales.update(dict.fromkeys(group, tensor_scale_for(largest.amax(), NVFP4, rule)))
    return scales
