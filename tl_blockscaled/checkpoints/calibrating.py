"""Calibrates or distills a checkpoint's weights in its model, and gives the tensors that change."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from ..formats import FP8, NVFP4, Format, get_format
from ..nn.batches import Batch
from ..nn.calibration import borrowed_largest, input_scale_for, largest_inputs
from ..nn.distilling import distill
from ..nn.layer_quantizer import LayerQuantizer, Outcome
from ..nn.model import warn_of_idle_experts
from ..nn.placing import put_distilled, quantize_layers
from ..nn.progress import Progress
from .architecture import Architecture
from .entry import Deferred, Reader, input_scale_of
from .expert_names import find_experts
from .expert_values import Splitter
from .quantizing import Quantizing


class Calibration:
    def __init__(self, model: Any, architecture: Architecture, plain: Quantizing) -> None:
        self._model, self._plain, found = model, plain, architecture.survey
        self._architecture = architecture
        self._places = {name: at for name in plain.choice.names if (at := architecture.destination_of(name))}
        whole = {at.layer: name for name, at in self._places.items() if not at.is_converted}
        self._weights = {
            layer: whole[layer] for layer in found.layers if layer in whole and layer not in found.impossible
        }
        """The file's name for the weight of each layer that can be calibrated."""
        chosen = {name: plain.choice.entries[name].shape for name in plain.choice.names}
        self._experts = {each.layer: each for each in find_experts(chosen, architecture)}
        self.layers = [
            name for name, _ in model.named_modules() if name in self._weights or name in self._experts
        ]

    def run(
        self,
        batches: list[Batch],
        activations: Format | None,
        is_fixed: bool,
        progress: Progress,
        distills: bool = False,
        generated_tokens: int | None = None,
    ) -> Deferred:
        """Gives the weights, any fixed input scales, and what distilling rescales.

        `plain` has all the rest.
        """
        plain, chosen = self._plain, self._plain.choice.names
        largest = self._largest_outside_layers(batches) if is_fixed else {}
        rotations = {
            layer: plain.rotations[name] for layer, name in self._weights.items() if name in plain.rotations
        }
        quantizer = LayerQuantizer(self._format(), activations, plain.rule, None, plain.block_rows, rotations)
        done: dict[str, Reader] = {}
        if distills:
            outcomes, done = self._distilled(quantizer, batches, generated_tokens, progress)
        else:
            outcomes = list(self._calibrated(quantizer, batches, progress))
        splitter, reached = Splitter(), set[str]()
        for layer, most, _ in outcomes:
            module = self._model.get_submodule(layer)
            if most is not None and (names := self._experts.get(layer)):
                done |= splitter.readers(names, module)
                reached.update(names.names)
                largest |= dict.fromkeys(names.gate_up, most[0]) | dict.fromkeys(names.down, most[1])
            elif layer in self._weights and (distills or most is not None):
                name = self._weights[layer]
                done[name] = partial(getattr, module, "weight")
                if most is not None:
                    largest[name] = most
                    reached.add(name)
        warn_of_idle_experts(outcomes, plain.rule)
        if missed := [name for name in chosen if name not in reached]:
            warnings.warn(
                f"{len(missed)} weights, such as {missed[0]!r}, were quantized with the rule "
                f"{plain.rule!r} alone: no sample reached them, or transformers holds them in no layer "
                "that can be replaced",
                stacklevel=1,
            )
        for name in chosen if is_fixed else ():
            most = largest[name] if name in largest else borrowed_largest(name, largest)
            if name in plain.rotations and name not in reached:
                # What was seen was not rotated, and a rotation may gather a whole run in one place.
                most = most * plain.rotations[name] ** 0.5
            scale = input_scale_for(most) if activations == NVFP4 else most / FP8.element.max
            done[input_scale_of(name)] = scale.clone
        return Deferred(done)

    def _calibrated(
        self, quantizer: LayerQuantizer, batches: list[Batch], progress: Progress
    ) -> Iterable[Outcome]:
        scales = {layer: self._plain.shared_scale(name) for layer, name in self._weights.items()}
        shared = {layer: scale for layer, scale in scales.items() if scale is not None}
        for done, outcome in enumerate(
            quantize_layers(self._model, self.layers, quantizer, shared, batches), 1
        ):
            yield outcome
            progress(done, len(self.layers))

    def _distilled(
        self,
        quantizer: LayerQuantizer,
        batches: list[Batch],
        generated_tokens: int | None,
        progress: Progress,
    ) -> tuple[list[Outcome], dict[str, Reader]]:
        """Also gives the rescaled tensors. One that the file holds in another form stays as it is."""
        model, entries = self._model, self._plain.choice.entries
        parameters = dict(model.named_parameters(remove_duplicate=False))
        stored = defaultdict(list)
        for name in entries:
            if (
                (at := self._architecture.destination_of(name))
                and not at.is_converted
                and at.parameter in parameters
            ):
                stored[id(parameters[at.parameter])].append(name)
        fixed = {name for name, parameter in parameters.items() if id(parameter) not in stored}
        layer_of = {name: layer for layer, name in self._weights.items()}
        groups = ([layer_of[name] for name in group if name in layer_of] for group in self._plain.groups)
        shared = [group for group in groups if group]
        distilled = distill(model, self.layers, quantizer, shared, batches, generated_tokens, progress, fixed)
        rescaled: dict[str, Reader] = {
            name: partial(values.to, "cpu", entries[name].kind)
            for parameter, values in distilled.parameters.items()
            for name in stored[id(parameters[parameter])]
        }
        del parameters
        return put_distilled(model, quantizer, distilled), rescaled

    def _largest_outside_layers(self, batches: list[Batch]) -> dict[str, torch.Tensor]:
        """Finds the largest input of each weight that is in no layer. The experts of a stack share theirs."""
        others = {name: at.parameter for name, at in self._places.items() if at.layer not in self.layers}
        if not others:
            return {}
        # The other implementations multiply all experts in one call that is no plain product.
        self._model.set_experts_implementation("eager")
        seen = largest_inputs(self._model, set(others.values()), batches)
        return {name: seen[parameter] for name, parameter in others.items() if parameter in seen}

    def _format(self) -> Format:
        """Integers' scales follow the type of the file's weights, which the model may hold in another."""
        format, entries = self._plain.choice.format, self._plain.choice.entries
        is_half = all(entries[name].kind == torch.float16 for name in self._plain.choice.names)
        return get_format(format, scale_dtype=torch.float16 if is_half and format.has_variants else None)
