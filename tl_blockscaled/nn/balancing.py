"""Moves a scale for each input feature between layers and whatever makes their input, at no cost in serving.

A feature with large values coarsens its block of inputs, and one with large weights suffers most from that.
So each is divided by a scale that evens the two out, and its column of weights is multiplied by the same. The
division goes into a norm's parameters, or into the rows of an earlier layer.

No architecture is known here. Such a move changes nothing exactly if the outputs respond alike to scaling a
feature where it is made and where it is taken, and one backward pass gives both responses. Those are blind to
a clamp that no sample reaches, so each move is then tried.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from .batches import Call
from .float_layers import for_inference, matrix_of, shape_of
from .replacing import set_parameters
from .sensitivity import Receiver, balanced_rows, send_noise_back, without_cache

_POWER = 0.2
"""A scale is this power of a feature's mean square over that of its gradient.

A quarter would even the two out exactly, but trusts the samples too much.
"""
_FLOOR = 0.05
"""This share of the median is added to each mean square, so that a rare feature gets no extreme scale."""
_MOST_SCALE = 8.0
_TRIAL_REACH = 2.0
"""A move is tried with features this much larger than it makes them, as other inputs may be larger."""
_LEAST_TOLERANCE = 4e-3
"""Two responses count as equal within this. They are rounded, and float32 may be multiplied as TF32."""


@dataclass
class Balance:
    columns: dict[str, torch.Tensor] = field(default_factory=dict)
    """By each layer's name, the scales that divide its inputs and multiply its columns."""
    rows: dict[str, torch.Tensor] = field(default_factory=dict)
    """By each layer's name, the scales that divide its rows, and so its outputs."""
    parameters: dict[str, torch.Tensor] = field(default_factory=dict)
    """The new values of norms' parameters and of biases, by their names."""

    def applied(self, name: str, matrix: torch.Tensor) -> torch.Tensor:
        matrix = matrix.detach().float()
        matrix = matrix * self.columns[name] if name in self.columns else matrix
        return matrix / self.rows[name][:, None] if name in self.rows else matrix


class _Maker(NamedTuple):
    """A norm or a layer whose outputs could be divided by the scales of the layers that follow it."""

    name: str
    response: torch.Tensor
    offset: float | None
    """What a norm adds to its weight, as Gemma's add one. None for a layer."""


class _Move(NamedTuple):
    maker: _Maker
    takers: list[str]
    scales: torch.Tensor


def find_balance(
    model: torch.nn.Module,
    names: list[str],
    calls: list[Call],
    fixed: Container[str],
    tick: Callable[[], object],
) -> Balance:
    """Works out the scales and applies none. No parameter that is named in `fixed` gets a new value."""
    responses = _Responses(model, names)
    for seed, call in enumerate(calls):
        responses.add(call, seed)
        tick()
    moves = list(_moves(model, responses, fixed))
    for call in calls:
        moves = _harmless(model, moves, without_cache(model, call), responses.tolerance)
        tick()
    balance = Balance()
    for maker, takers, scales in moves:
        balance.columns |= dict.fromkeys(takers, scales.to(responses.taken[takers[0]].device))
        if maker.offset is None:
            balance.rows[maker.name] = scales.to(responses.made[maker.name].device)
        balance.parameters |= _divided(model, maker, scales)
    return balance


def _moves(model: torch.nn.Module, responses: "_Responses", fixed: Container[str]) -> Iterator[_Move]:
    """Pairs each group of layers with the maker to which the outputs respond alike."""
    makers = defaultdict(list)
    for each in responses.makers():
        if not any(name in fixed for name in _own_parameters(model, each)):
            makers[len(each.response)].append(each)
    for group in responses.groups():
        response, inputs, gradients = torch.stack([responses.taken[name].cpu() for name in group]).sum(0)
        bound = responses.tolerance * response.norm()
        alike = (each for each in makers[len(response)] if (each.response - response).norm() < bound)
        if (maker := next(alike, None)) is None:
            continue
        makers[len(response)] = [each for each in makers[len(response)] if each.name != maker.name]
        scales = _scales(inputs, gradients)
        if maker.offset is not None:
            scales = _storable(scales, model.get_parameter(f"{maker.name}.weight"), maker.offset)
        yield _Move(maker, group, scales)


def _harmless(model: torch.nn.Module, moves: list[_Move], call: Call, tolerance: float) -> list[_Move]:
    """Keeps the moves whose takers' inputs grow in proportion when their maker's outputs do.

    In the trial each taker goes on from its usual input, so that one bad move spoils no other.
    """
    divisors = {name: move.scales / _TRIAL_REACH for move in moves for name in move.takers}
    usual, harmed = defaultdict(list), set()

    def keep(name: str, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        (x,) = args or kwargs.values()
        usual[name].append(x.clone())

    def compare(name: str, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        (x,), wanted = args or kwargs.values(), usual[name].pop(0)
        error = call.tokens_in(x * divisors[name].to(x.device) - wanted, name).norm()
        if not error <= tolerance * call.tokens_in(wanted, name).float().norm():
            harmed.add(name)
        return (wanted,), {}

    def divide(by: torch.Tensor, _: object, args: object, y: torch.Tensor) -> torch.Tensor:
        return (y / by.to(y.device)).to(y.dtype)

    def run(hook: Callable[..., Any]) -> None:
        with ExitStack() as undo:
            for name in divisors:
                layer = model.get_submodule(name)
                undo.enter_context(layer.register_forward_pre_hook(partial(hook, name), with_kwargs=True))
            call.run(model)

    with for_inference(model), ExitStack() as undo:
        # That path would nest the tensors, which then could not be divided.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        run(keep)
        for maker, takers, _ in moves:
            if maker.offset is None:
                layer, hook = model.get_submodule(maker.name), partial(divide, divisors[takers[0]])
                undo.enter_context(layer.register_forward_hook(hook, prepend=True))
            else:
                set_parameters(model, _divided(model, maker, divisors[takers[0]]), undo)
        run(compare)
    return [move for move in moves if harmed.isdisjoint(move.takers)]


class _Responses:
    """Sums, over the samples, how the outputs respond to scaling each feature of each layer and norm."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        self._model, self._names = model, names
        self._norms = _possible_norms(model, {shape_of(model.get_submodule(name))[1] for name in names})
        self._parameters = [each for own in self._norms.values() for each in own]
        self._gradients: dict[int, torch.Tensor] = {}
        self._fingerprints: dict[str, int] = defaultdict(int)
        """A hash of each layer's inputs so far, which is equal for layers that take the same input."""
        self.taken: dict[str, torch.Tensor] = {}
        """[3, K]: the response to scaling each input feature, and sums of its squares and its gradient's."""
        self.made: dict[str, torch.Tensor] = {}
        """[N]: the response to scaling each output feature."""
        self.tolerance = _LEAST_TOLERANCE

    def add(self, call: Call, seed: int) -> None:
        found = send_noise_back(self._model, self._names, call, seed, self._watch, self._parameters)
        for parameter, gradient in zip(self._parameters, found, strict=True):
            if gradient is not None:
                self._gradients[id(parameter)] = self._gradients.get(id(parameter), 0) + gradient.float()

    def groups(self) -> list[list[str]]:
        """Groups the layers that take one input.

        A group is left out unless gradients have reached all of it.
        """
        groups = defaultdict(list)
        for name, seen in self._fingerprints.items():
            groups[seen].append(name)
        return [group for group in groups.values() if all(name in self.taken for name in group)]

    def makers(self) -> Iterator[_Maker]:
        for name, own in self._norms.items():
            if all(id(each) in self._gradients for each in own):
                gradients = [self._gradients[id(each)] for each in own]
                response = torch.stack(
                    [each.detach() * by for each, by in zip(own, gradients, strict=True)]
                ).sum(0)
                yield from (_Maker(name, (response + add * gradients[0]).cpu(), add) for add in (0.0, 1.0))
        for name, response in self.made.items():
            layer = self._model.get_submodule(name)
            # A bias that is computed has no value to divide.
            if layer.bias is layer._parameters.get("bias"):
                yield _Maker(name, response.cpu(), None)

    def _watch(self, name: str, x: torch.Tensor, y: torch.Tensor) -> Receiver:
        self.tolerance = max(self.tolerance, 4 * torch.finfo(y.dtype).eps)
        x, y = x.clone(), y.clone()
        self._fingerprints[name] = hash((self._fingerprints[name], *x.float().square().sum(0).tolist()))

        def receive(gradients: torch.Tensor) -> None:
            of_inputs = gradients @ matrix_of(self._model.get_submodule(name)).float()
            squares = (each.square().sum(0) for each in balanced_rows(x.float(), of_inputs))
            self.taken[name] = self.taken.get(name, 0) + torch.stack([(x * of_inputs).sum(0), *squares])
            self.made[name] = self.made.get(name, 0) + (y * gradients).sum(0)

        return receive


def _possible_norms(model: torch.nn.Module, widths: set[int]) -> dict[str, list[torch.Tensor]]:
    """Finds the modules whose only parameters are a vector `weight` and perhaps a `bias`, and gives those."""
    norms = {}
    for name, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        if "weight" in own and own.keys() <= {"weight", "bias"}:
            vectors: list[Any] = [own[key] for key in ("weight", "bias") if key in own]
            if all(each.ndim == 1 and len(each) in widths and each.is_floating_point() for each in vectors):
                norms[name] = vectors
    return norms


def _own_parameters(model: torch.nn.Module, maker: _Maker) -> dict[str, float]:
    """Names the parameters that the division changes, each with what its module adds to it before use."""
    has_bias = model.get_submodule(maker.name)._parameters.get("bias") is not None
    offsets = ({} if maker.offset is None else {"weight": maker.offset}) | ({"bias": 0.0} if has_bias else {})
    return {f"{maker.name}.{key}": offset for key, offset in offsets.items()}


def _divided(model: torch.nn.Module, maker: _Maker, scales: torch.Tensor) -> dict[str, torch.Tensor]:
    values = {}
    for name, offset in _own_parameters(model, maker).items():
        old = model.get_parameter(name).detach()
        values[name] = ((old.float() + offset) / scales.to(old.device) - offset).to(old.dtype)
    return values


def _storable(scales: torch.Tensor, weight: torch.Tensor, offset: float) -> torch.Tensor:
    """Moves the scales slightly, so that the norm's new weight is a bfloat16 and no checkpoint rounds it."""
    gains = weight.detach().cpu().float() + offset
    return (
        (gains / ((gains / scales - offset).bfloat16().float() + offset))
        .nan_to_num_(1.0, 1.0, 1.0)
        .where(gains != 0, 1.0)
    )


def _scales(inputs: torch.Tensor, gradients: torch.Tensor) -> torch.Tensor:
    inputs, gradients = (each + _FLOOR * each[each > 0].median() for each in (inputs, gradients))
    logs = _POWER * (inputs.log() - gradients.log())
    return (logs - logs.mean()).exp().clamp_(1 / _MOST_SCALE, _MOST_SCALE).nan_to_num_(1.0)
