"""Finds by backward passes how much an error at each layer would move a model's outputs.

The gradient that is sent back is noise, whose covariance is the curvature of the loss: the KL divergence for
logits, and otherwise the squared error. So squared gradients give second derivatives, and need no labels.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree

from .batches import Call
from .float_layers import for_inference

_CACHES = ("past_key_values", "cache", "cache_params", "state")
"""The outputs that transformers returns only to be given them again. No error in them is counted."""

Receiver = Callable[[torch.Tensor], object]
Watcher = Callable[[str, torch.Tensor, torch.Tensor], Receiver]
"""Is given a layer's name, inputs [T, K] and outputs [T, N], and gives what takes the gradients [T, N]."""


def send_noise_back(
    model: torch.nn.Module,
    names: Sequence[str],
    call: Call,
    seed: int,
    watch: Watcher,
    parameters: Sequence[torch.Tensor] = (),
) -> Sequence[torch.Tensor | None]:
    """Runs one call forward and back, and gives the gradients of `parameters`. No `.grad` changes."""

    def tap(name: str, _: object, args: tuple[Any, ...], kwargs: dict[str, Any], y: torch.Tensor) -> Any:
        (x,) = args or kwargs.values()
        if not (rows := _rows(call, name, x.detach())).numel():
            return None
        with torch.autocast(x.device.type, enabled=False):
            receive = watch(name, rows, _rows(call, name, y.detach()))
        return _Tap.apply(y, anchor, lambda gradient: receive(_rows(call, name, gradient).float()))

    with for_inference(model), torch.enable_grad(), ExitStack() as undo:
        anchor, wanted = torch.zeros((), device="cpu", requires_grad=True), set(map(id, parameters))
        for parameter in model.parameters():
            if parameter.is_floating_point():
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(id(parameter) in wanted)
        for name in names:
            layer = model.get_submodule(name)
            undo.enter_context(
                layer.register_forward_hook(partial(tap, name), with_kwargs=True, prepend=True)
            )
        found = _outputs_with_noise(without_cache(model, call).run(model), call, seed)
        if not (pairs := [(output, noise) for output, noise in found if output.requires_grad]):
            return [None] * len(parameters)
        outputs, noises = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, [anchor, *parameters], noises, allow_unused=True)[1:]


def balanced_rows(x: torch.Tensor, gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales each token's input and its gradient to one length, and keeps their product.

    A token then counts by what it does to the outputs. A sequence's first token often has huge inputs that
    matter little, or the reverse, and would otherwise decide everything.
    """
    ratio = (gradients.norm(dim=1, keepdim=True) / x.norm(dim=1, keepdim=True)).sqrt_()
    return x * ratio.nan_to_num(0.0, 0.0), gradients * ratio.reciprocal().nan_to_num_(0.0, 0.0)


class _Tap(torch.autograd.Function):
    """Hands a layer's gradient to a receiver.

    The anchor makes autograd go there though no parameter trains.
    """

    @staticmethod
    def forward(context: Any, y: torch.Tensor, anchor: torch.Tensor, receive: Receiver) -> torch.Tensor:
        context.receivers = [receive]
        return y.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        with torch.autocast(gradient.device.type, enabled=False):
            # Popped, so that the layer's inputs are freed as the pass goes.
            context.receivers.pop()(gradient)
        return gradient, None, None


def _rows(call: Call, name: str, values: torch.Tensor) -> torch.Tensor:
    return call.tokens_in(values, name).reshape(-1, values.shape[-1])


def without_cache(model: torch.nn.Module, call: Call) -> Call:
    """Turns the KV cache off. Some are written in place, which a backward pass cannot follow."""
    takes_it = "use_cache" in list(inspect.signature(model.forward).parameters)[len(call.args) :]
    return replace(call, kwargs={"use_cache": False} | call.kwargs) if takes_it else call


def _outputs_with_noise(result: Any, call: Call, seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Pairs every output with its noise, so that balancing rescales nothing that any of them depends on."""
    logits = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
    if isinstance(result, Mapping):
        result = [value for key, value in result.items() if key not in _CACHES]
    elif is_dataclass(result):
        result = list(vars(result).values())
    tensors = {
        id(each): each for each in (logits, *_pytree.tree_leaves(result)) if isinstance(each, torch.Tensor)
    }
    if not (outputs := [each for each in tensors.values() if each.is_floating_point() and each.ndim]):
        raise TypeError("distilling needs a model that returns tensors of floats, and not only a loss")
    for index, output in enumerate(outputs):
        rows, are_logits = call.tokens_in(output, "decoder"), output is logits and output.shape[-1] > 1
        noise = _noise(rows.detach(), are_logits, seed + (index << 24))
        if len(outputs) > 1 and not are_logits and rows.numel():
            # They have no common unit, so each counts by its relative error.
            size = rows.detach().float().square().sum(-1).mean().sqrt()
            noise = noise * size.reciprocal().nan_to_num(1.0, 1.0).to(noise.dtype)
        yield rows, noise


def _noise(outputs: torch.Tensor, are_logits: bool, seed: int) -> torch.Tensor:
    generator = torch.Generator(outputs.device).manual_seed(seed)
    signs = torch.empty_like(outputs, dtype=torch.int8).random_(0, 2, generator=generator).mul_(2).sub_(1)
    if not are_logits:
        return signs.to(outputs.dtype)
    chances = outputs.float().softmax(-1)
    noise = chances.sqrt().mul_(signs)
    return noise.addcmul_(chances, noise.sum(-1, keepdim=True), value=-1).to(outputs.dtype)
