"""Fits a model's scales and codes to its own unquantized outputs, and changes nothing while it does.

It minimises the divergence from those outputs to second order, which takes backward passes and no training.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

import torch

from ..ops.quantize import dequantize, quantize
from ..tensor import QuantizedTensor
from .balancing import Balance, find_balance
from .batches import Batch, Call, calls_of
from .calibration import observe_calls, passes_for
from .float_layers import for_inference, matrix_of, shape_of
from .layer_quantizer import LayerQuantizer, Outcome, Weights, shared_scale
from .own_text import OwnText
from .progress import Progress, Ticker
from .replacing import naming
from .rotation import rotated
from .sensitivity import Receiver, balanced_rows, send_noise_back
from .two_sided import round_two_sided
from .wide_experts import WideExperts

_BALANCING_TOKENS = 4096
"""About this many tokens decide the balance, which is only one number for each feature."""
_MOST_OUTPUTS = 1 << 15
"""A wider layer, such as an output head, is given no Gram matrix of its gradients."""
_HEADROOM = 1.5
"""An input scale reaches this far above the largest input that was seen.

Balancing enlarges some features, and other text may use those more than the samples did.
"""
_PANEL = 256
"""A Gram matrix is summed in bands of this many rows, each from the diagonal on, to halve the work."""


@dataclass
class Distilled:
    weights: dict[str, Weights] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    parameters: dict[str, torch.Tensor] = field(default_factory=dict)
    """New values for norms and biases, without which the weights are wrong."""


@dataclass
class _Seen:
    inputs: torch.Tensor
    gradients: torch.Tensor | None
    """This and `inputs` are Gram matrices, of which only the upper triangle is filled."""
    largest: torch.Tensor
    tokens: int = 0


@torch.inference_mode(False)
@torch.no_grad()
def distill(
    model: torch.nn.Module,
    names: list[str],
    quantizer: LayerQuantizer,
    shared: list[list[str]],
    batches: Iterable[Batch],
    generated_tokens: int | None,
    progress: Progress,
    fixed: Container[str] = (),
) -> Distilled:
    """Each group in `shared` gets one tensor scale. The parameters in `fixed` keep their values."""
    _check_differentiable(model)
    layers = [name for name in names if not WideExperts.of(model.get_submodule(name))]
    with for_inference(model):
        calls = calls_of(model, batches)
        own = OwnText(model, calls, generated_tokens)
        count, tokens = len(calls) + own.count, sum(call.positions for call in calls) + own.positions
        few = range(0, count, max(1, tokens // _BALANCING_TOKENS))
        passes = passes_for({name: _gram_bytes(model.get_submodule(name)) for name in layers})
        tick = Ticker(progress, own.count + 2 * len(few) + count * len(passes) + len(names))
        calls += own.write(tick)
    balance = find_balance(model, layers, [calls[index] for index in few], fixed, tick)
    fitter, result = _Fitter(model, quantizer, balance, shared), Distilled(parameters=balance.parameters)
    for group in passes:
        seen = fitter.observe(group, calls, tick)
        for name in group:
            with naming(name):
                result.weights[name] = (fitter.round(name, found := seen.pop(name, None)),)
            result.outcomes.append(Outcome(name, _HEADROOM * found.largest if found else None, []))
            tick()
    if layers and not fitter.has_gradients:
        raise ValueError(
            "no gradient came back from the model's outputs to any layer, so it cannot be distilled; leave "
            "method out"
        )
    for name, routes in observe_calls(model, [name for name in names if name not in layers], calls, {}):
        result.weights[name], outcome = quantizer.round(name, model.get_submodule(name), seen=routes)
        result.outcomes.append(outcome)
        tick()
    return result


class _Fitter:
    def __init__(
        self, model: torch.nn.Module, quantizer: LayerQuantizer, balance: Balance, shared: list[list[str]]
    ) -> None:
        self._model, self._quantizer, self._balance = model, quantizer, balance
        self._tensor_scales: dict[str, torch.Tensor] = {}
        for group in shared:
            self._tensor_scales |= dict.fromkeys(
                group, shared_scale(map(self._matrix, group), quantizer.rule)
            )
        self.has_gradients = False

    def observe(self, names: list[str], calls: list[Call], tick: Callable[[], object]) -> dict[str, _Seen]:
        seen: dict[str, _Seen] = {}

        def watch(name: str, x: torch.Tensor, y: torch.Tensor) -> Receiver:
            served, largest = self._as_served(name, x)
            if name not in seen:
                (k, n), zeros = (x.shape[1], y.shape[1]), largest.new_zeros
                seen[name] = _Seen(zeros(k, k), zeros(n, n) if n <= _MOST_OUTPUTS else None, largest)
            own = seen[name]
            own.largest = own.largest.maximum(largest)

            def receive(gradients: torch.Tensor) -> None:
                rows = self._balance.rows.get(name)
                inputs, gradients = balanced_rows(
                    served.float(), gradients if rows is None else gradients * rows
                )
                _add_gram(own.inputs, inputs)
                if own.gradients is not None:
                    _add_gram(own.gradients, gradients)
                own.tokens += int(inputs.any(1).sum())
                self.has_gradients = True

            return receive

        for seed, call in enumerate(calls):
            send_noise_back(self._model, names, call, seed, watch)
            tick()
        return {name: each for name, each in seen.items() if each.largest != 0}

    def round(self, name: str, seen: _Seen | None) -> QuantizedTensor:
        quantizer, matrix, scale = self._quantizer, self._matrix(name), self._tensor_scales.get(name)
        format = quantizer.format_for(self._model.get_submodule(name))
        scale = scale if scale is None else scale.to(matrix.device)
        plain = quantize(matrix, format, quantizer.rule, scale, block_rows=quantizer.block_rows)
        if seen is None or not seen.tokens:
            return plain
        inputs = _mirrored(seen.inputs)
        gradients = None if seen.gradients is None else _mirrored(seen.gradients)
        return round_two_sided(matrix, inputs, gradients, seen.tokens, plain, quantizer.block_rows)

    def _matrix(self, name: str) -> torch.Tensor:
        balanced = self._balance.applied(name, matrix_of(self._model.get_submodule(name)))
        return rotated(balanced, self._quantizer.rotations.get(name))

    def _as_served(self, name: str, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives the inputs as the quantized layer will multiply them, and their largest magnitude."""
        values = rotated(x / self._balance.columns.get(name, 1.0), self._quantizer.rotations.get(name))
        largest = values.abs().amax().float()
        if self._quantizer.activations is not None:
            values = dequantize(quantize(values, self._quantizer.activations))
        return values.to(x.dtype), largest


def _check_differentiable(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta or parameter.is_inference():
            state = "is on the meta device" if parameter.is_meta else "was made under torch.inference_mode()"
            raise ValueError(f"distilling runs the model backward, which it cannot, as {name!r} {state}")


def _gram_bytes(layer: torch.nn.Module) -> int:
    n, k = shape_of(layer)
    return torch.float32.itemsize * (k**2 + n**2 * (n <= _MOST_OUTPUTS))


def _add_gram(gram: torch.Tensor, rows: torch.Tensor) -> None:
    for first in range(0, len(gram), _PANEL):
        gram[first : first + _PANEL, first:].addmm_(rows[:, first : first + _PANEL].T, rows[:, first:])


def _mirrored(gram: torch.Tensor) -> torch.Tensor:
    return gram.triu_().add_(gram.triu(1).T)
