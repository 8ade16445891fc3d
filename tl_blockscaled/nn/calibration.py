"""Runs sample batches through a model, and keeps what calibration needs of each layer's inputs."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch

from .feedback import gram_matrix

Batch = torch.Tensor | Mapping[str, Any] | tuple[Any, ...] | list[Any]

_PASS_BYTES = 4 << 30
"""The most that the Gram matrices of one pass over the samples may take."""


@dataclass
class Observed:
    gram: torch.Tensor
    largest: torch.Tensor
    """The largest magnitude."""


def observe(
    model: torch.nn.Module, names: list[str], batches: Iterable[Batch]
) -> Iterator[tuple[str, Observed | None]]:
    """Each layer's name and what it saw, or None if no sample reached it.

    A large model takes several passes, and each one runs the layers that the caller has replaced by then.
    """
    if isinstance(batches, str | Mapping) or not (batches := _as_list(batches)):
        raise ValueError(
            "calibration is a list of at least one batch that the model takes, such as token ids"
        )
    for group in _passes(model, names):
        seen = _run(model, group, batches)
        yield from ((name, seen.pop(name, None)) for name in group)


def _as_list(batches: Iterable[Batch]) -> list[Batch]:
    # Iterating over a tensor would drop the axis that makes it a batch.
    return [batches] if isinstance(batches, torch.Tensor) else list(batches)


def _passes(model: torch.nn.Module, names: list[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    room = 0
    for name in names:
        size = torch.float32.itemsize * cast(torch.nn.Linear, model.get_submodule(name)).in_features ** 2
        if size > room:
            groups.append([])
            room = _PASS_BYTES
        groups[-1].append(name)
        room -= size
    return groups


def _run(model: torch.nn.Module, names: list[str], batches: list[Batch]) -> dict[str, Observed]:
    seen: dict[str, Observed] = {}
    waiting: set[str] = set()

    def note(name: str, _: torch.nn.Module, args: tuple[torch.Tensor, ...], kwargs: dict[str, Any]) -> None:
        (x,) = args or kwargs.values()
        if x.numel():
            gram, largest = gram_matrix(x), x.abs().amax().float()
            if name in seen:
                gram, largest = seen[name].gram.add_(gram), largest.maximum(seen[name].largest)
            seen[name] = Observed(gram, largest)
        waiting.discard(name)
        if not waiting:
            raise _SeenAll

    device = next(model.parameters()).device
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for name in names:
            layer = model.get_submodule(name)
            undo.enter_context(layer.register_forward_pre_hook(partial(note, name), with_kwargs=True))
        for batch in batches:
            waiting.update(names)
            with suppress(_SeenAll):
                _call(model, batch, device)
    return seen


def _call(model: torch.nn.Module, batch: Batch, device: torch.device) -> None:
    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, torch.Tensor) else value

    if isinstance(batch, Mapping):
        model(**{key: moved(value) for key, value in batch.items()})
    elif isinstance(batch, tuple | list):
        model(*map(moved, batch))
    elif isinstance(batch, torch.Tensor):
        model(moved(batch))
    else:
        raise TypeError(
            f"a calibration batch is a tensor, or a tuple or dict of arguments, not {type(batch).__name__}; "
            "tokenize text first"
        )


class _SeenAll(Exception):
    """Ends a forward pass that has nothing more to show."""
