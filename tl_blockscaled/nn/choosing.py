"""Applies the filter of `quantize_model` to a model's layers and experts."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch

from .float_layers import as_linear, is_linear_layer
from .replacing import check_model
from .roles import Why, describe
from .survey import Survey, survey
from .training import TrainingLinear
from .wide_experts import STACKS, WideExperts

Filter = Callable[[str, torch.nn.Linear], bool] | str | Iterable[str] | None


def choose_layers(model: torch.nn.Module, filter: Filter) -> tuple[list[str], dict[str, Why]]:
    """Names the layers to quantize, and says why others are left that the caller may have meant."""
    check_model(model)
    if is_linear_layer(model):
        raise TypeError("a lone layer cannot be replaced in place; use Linear.from_float(layer)")
    if WideExperts.of(model):
        raise TypeError("lone experts cannot be replaced in place; use Experts.from_float(experts)")
    found = survey(model)
    if filter is None:
        asked, left = found.layers, found.left | dict.fromkeys(found.other_stacks, Why.STACKED)
        votes = {name: [True] for name in found.experts}
    elif callable(filter) and not isinstance(filter, type):
        plain = (name for name in found.layers if found.impossible.get(name) is not Why.OWN_FORWARD)
        asked = [name for name in plain if filter(name, as_linear(model.get_submodule(name)))]
        left = {name: found.impossible[name] for name in asked if name in found.impossible}
        votes = {name: _ask_of_stacks(filter, name, model.get_submodule(name)) for name in found.experts}
        left |= {name: Why.UNJUDGED for name, each in votes.items() if not each}
    else:
        patterns = as_patterns(filter)
        reasons = found.impossible | dict.fromkeys(found.other_stacks, Why.STACKED)
        asked = [name for name in (*found.layers, *found.other_stacks) if _matches(name, patterns)]
        left = {name: reasons[name] for name in asked if name in reasons}
        votes = {
            name: [_matches(name, patterns) or _matches(f"{name}.{stack}", patterns) for stack in STACKS]
            for name in found.experts
        }
    left |= {name: Why.PART_EXPERTS for name, each in votes.items() if any(each) and not all(each)}
    chosen = {*asked, *(name for name, each in votes.items() if all(each))} - left.keys()
    # In the model's order, as calibration runs the layers that it has replaced so far.
    names = [name for name, _ in model.named_modules() if name in chosen]
    # A block of routers or adapters alone is no mistake of the caller's, and the warning tells of them.
    if not names and not {Why.ROUTER, Why.DRAFT, Why.ADAPTER} & {*left.values()}:
        parts = describe({name: why for name, why in left.items() if why is Why.PART_EXPERTS})
        raise ValueError(_nothing_chosen(model, found) + "".join(f". It leaves out {line}" for line in parts))
    return names, left


def _ask_of_stacks(filter: Callable[[str, torch.nn.Linear], bool], name: str, experts: Any) -> list[bool]:
    wide: Any = WideExperts.of(experts)
    layers = wide.first_layers()
    try:
        return [filter(f"{name}.{stack}", layer) for stack, layer in layers.items()]
    except (LookupError, AttributeError):
        # A filter that was written for nn.Linear layers may look each name up among those.
        return []


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _nothing_chosen(model: torch.nn.Module, found: Survey) -> str:
    possible = [name for name in (*found.layers, *found.experts) if name not in found.impossible]
    message = f"this {type(model).__name__} has no unquantized nn.Linear layer that can be replaced"
    if possible:
        message = (
            f"the filter chooses none of the {len(possible)} unquantized layers, which have names such as "
            f"{possible[0]!r}; filter='*' chooses all"
        )
    if any(isinstance(each, TrainingLinear) for each in model.modules()):
        return f"{message}. Its TrainingLinear layers are quantized by convert_for_inference"
    own = [name for name, why in found.impossible.items() if why is Why.OWN_FORWARD]
    if kinds := sorted({type(model.get_submodule(name)).__name__ for name in own}):
        message += (
            f". Its {' and '.join(kinds)} layers are left out, as they have a forward of their own; where "
            "that is only x @ weight.T + bias, replace each with Linear.from_float"
        )
    others = {name: why for name, why in found.impossible.items() if name not in own}
    lines = describe(others | dict.fromkeys(found.other_stacks, Why.STACKED))
    return message + "".join(f". It leaves out {line}" for line in lines)


def as_patterns(filter: object) -> list[str]:
    given = list(filter) if isinstance(filter, Iterable) and not isinstance(filter, str) else [filter]
    if len(patterns := [each for each in given if isinstance(each, str)]) < len(given):
        raise TypeError(
            f"filter is a function of a name and a layer, or patterns such as '*.mlp.*', not {filter!r}"
        )
    return patterns
