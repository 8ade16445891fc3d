"""Runs sample batches through a model, and keeps what calibration needs of each layer's inputs."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..formats import NVFP4
from ..reference.quantize import tensor_scale_for
from .batches import Batch, Call, calls_of
from .feedback import gram_matrix
from .float_layers import for_inference, shape_of
from .rotation import rotated
from .wide_experts import Routes, WideExperts, routes_of_copies

_PASS_BYTES = 4 << 30
"""The most that the Gram matrices and the experts' tokens of one pass over the samples may take."""

_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm")


@dataclass
class Observed:
    gram: torch.Tensor
    largest: torch.Tensor
    """The largest magnitude among the inputs."""


def observe(
    model: torch.nn.Module, names: list[str], batches: Iterable[Batch], rotations: Mapping[str, int]
) -> Iterator[tuple[str, Observed | Routes | None]]:
    """Yields each layer's name with what it saw in all its calls, or with None if no sample reached it.

    Experts keep the tokens themselves, on the CPU, since a Gram matrix for each expert would take far more. A
    large model takes several passes, and each one runs the layers that the caller has replaced by then.
    """
    with for_inference(model):
        calls = calls_of(model, batches)
    yield from observe_calls(model, names, calls, rotations)


def observe_calls(
    model: torch.nn.Module, names: list[str], calls: list[Call], rotations: Mapping[str, int]
) -> Iterator[tuple[str, Observed | Routes | None]]:
    tokens = sum(call.positions for call in calls)
    for group in passes_for({name: _bytes_kept(model.get_submodule(name), tokens) for name in names}):
        seen = _run(model, group, calls, rotations)
        yield from ((name, seen.pop(name, None)) for name in group)


def largest_inputs(
    model: torch.nn.Module, parameters: Iterable[str], batches: Iterable[Batch]
) -> dict[str, torch.Tensor]:
    """Finds the largest magnitude that each parameter, or a slice of it, is multiplied by."""
    watch = _Products({model.get_parameter(name).untyped_storage().data_ptr(): name for name in parameters})
    with for_inference(model):
        for call in calls_of(model, batches):
            with watch:
                call.run(model)
    return watch.largest


def borrowed_largest(name: str, largest: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Guesses the largest input of a layer that no sample reached, from the layers that are most like it.

    Those are its fellow experts, or else the same layer of other blocks, or else all layers. Too large a
    scale costs NVFP4 little, since its block scales span 2^14, while too small a one clips.
    """
    own_experts, all_experts = r"\d+(?=\D*$)", r"\d+"
    for numbers in (own_experts, all_experts, r".+"):
        kind = re.sub(numbers, "", name)
        if peers := [value for other, value in largest.items() if re.sub(numbers, "", other) == kind]:
            return torch.cat([value.cpu().flatten() for value in peers]).amax()
    raise ValueError(
        f"no calibration batch reached {name!r} or any other layer, so activations have no scale"
    )


def input_scale_for(largest: torch.Tensor) -> torch.Tensor:
    """Gives the tensor scale under which NVFP4 activations just reach that magnitude."""
    return tensor_scale_for(largest, NVFP4, "nearest")


def _bytes_kept(layer: torch.nn.Module, tokens: int) -> int:
    if wide := WideExperts.of(layer):
        return wide.dtype.itemsize * tokens * wide.sizes[1]
    return torch.float32.itemsize * shape_of(layer)[1] ** 2


def passes_for(sizes: Mapping[str, int]) -> list[list[str]]:
    """Divides the layers among passes over the samples, given the bytes that are kept for each."""
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room or not groups:
            groups.append([])
            room = _PASS_BYTES
        groups[-1].append(name)
        room -= size
    return groups


def _run(
    model: torch.nn.Module, names: list[str], calls: list[Call], rotations: Mapping[str, int]
) -> dict[str, Observed | Routes]:
    seen: dict[str, Observed] = {}
    routed: dict[str, list[Routes]] = defaultdict(list)

    def note(
        call: Call, name: str, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if wide := experts[name]:
            routed[name].append(_routes(call, name, wide, args, kwargs))
            return
        (x,) = args or kwargs.values()
        x = rotated(call.tokens_in(x, name), rotations.get(name))
        if x.numel():
            gram, largest = gram_matrix(x), x.abs().amax().float()
            if name in seen:
                gram, largest = seen[name].gram.add_(gram), largest.maximum(seen[name].largest)
            seen[name] = Observed(gram, largest)

    layers = {name: model.get_submodule(name) for name in names}
    experts = {name: WideExperts.of(layer) for name, layer in layers.items()}
    with for_inference(model):
        for call in calls:
            with ExitStack() as hooks:
                for name, layer in layers.items():
                    hook = partial(note, call, name)
                    hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
                call.run(model)
    # Zeros, as an idle expert with a fixed capacity gets, say nothing of real inputs.
    found: dict[str, Observed | Routes] = {name: each for name, each in seen.items() if each.largest != 0}
    while routed:
        name, parts = routed.popitem()
        found[name] = torch.cat([tokens for tokens, _ in parts]), torch.cat([ids for _, ids in parts])
    return found


def _routes(
    call: Call, name: str, wide: WideExperts, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Routes:
    """Gives the tokens and the ids of one call of experts, without the padding."""
    x, *routing = inspect.signature(wide.module.forward).bind(*args, **kwargs).args
    if wide.takes_copies:
        count, width, _ = wide.sizes
        by_token = x.reshape(count, -1, width).transpose(0, 1).flatten(1)
        kept = call.tokens_in(by_token, name).unflatten(1, (count, width))
        x, ids = routes_of_copies(kept.transpose(0, 1).flatten(0, 1), count)
        x, ids = x[ids[:, 0] >= 0], ids[ids[:, 0] >= 0]
    else:
        x, ids = (call.tokens_in(each, name) for each in (x, routing[0]))
    return x.to("cpu", copy=True), ids.to("cpu", copy=True)


class _Products(TorchFunctionMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names = names
        self.largest: dict[str, torch.Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", None) in _PRODUCTS:
            # In each of them the input comes just before the weight.
            for x, w in pairwise(args):
                name = (
                    self._names.get(w.untyped_storage().data_ptr()) if isinstance(w, torch.Tensor) else None
                )
                if name and x.numel() and (found := x.abs().amax().float()) > self.largest.get(name, 0):
                    self.largest[name] = found
        return function(*args, **kwargs or {})
