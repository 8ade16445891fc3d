"""Turns a model's packed experts into the tensors that a file holds for them."""

import warnings
from collections.abc import Mapping
from functools import partial

import torch

from ..nn.experts import Experts
from ..nn.state import INPUT_KEYS
from ..nn.wide_experts import BIASES, STACKS, WideExperts
from .architecture import Architecture
from .entry import Reader, input_scale_of
from .expert_names import ExpertNames, as_matrices
from .expert_values import Splitter
from .flavors import fills_blocks


def in_whole_blocks(experts: Experts) -> bool:
    return all(fills_blocks(w.format, w.shape[-1]) for w in (experts.gate_up, experts.down))


class ExpertTensors:
    """Offers the tensors of packed experts, under the names that they have in a file."""

    def __init__(
        self, layers: Mapping[str, Experts], architecture: Architecture | None, as_stacks: bool
    ) -> None:
        self.readers: dict[str, Reader] = {}
        self.owners: dict[str, Experts] = {}
        """The module that each quantized tensor comes from."""
        self._architecture, splitter, widened = architecture, Splitter(), []
        for layer, experts in layers.items():
            wide = experts._wide or (architecture.experts.get(layer) if architecture else None)
            self._add_biases(layer, experts, wide)
            if wide and not in_whole_blocks(experts):
                for stack in STACKS:
                    self.readers[self.published(f"{layer}.{stack}")] = partial(
                        _dequantized, stack, experts, wide
                    )
                widened.append(layer)
                continue
            stacks = ExpertNames(layer, stacks=tuple(f"{layer}.{stack}" for stack in STACKS))
            names = stacks if as_stacks else as_matrices(layer, experts.num_experts, architecture)
            self.readers |= splitter.readers(names, experts)
            self.owners |= dict.fromkeys(names.names, experts)
            for weights, scale in ((names.gate_up, experts.input_scale), (names.down, experts.hidden_scale)):
                if scale is not None:
                    self.readers |= dict.fromkeys(map(input_scale_of, weights), scale.detach)
        if widened:
            warnings.warn(
                f"{len(widened)} layers of experts, such as {widened[0]!r}, are saved dequantized, as their "
                "sizes are no whole number of blocks and a file cannot say so; choose a format or a "
                "group_size that divides them",
                stacklevel=4,
            )

    def published(self, name: str) -> str:
        """Gives any tensor's name in the model's published files, where engines look for routers too."""
        if self._architecture is None:
            return name
        layer, _, leaf = name.rpartition(".")
        if leaf in INPUT_KEYS and not self._architecture.destination_of(name):
            return f"{self.published(f'{layer}.weight').rpartition('.')[0]}.{leaf}"
        published = self._architecture.published_name(name)
        return published if self._architecture.destination_of(published) == (name, False) else name

    def _add_biases(self, layer: str, experts: Experts, wide: WideExperts | None) -> None:
        """Biases stay stacked, as transformers holds them."""
        gate_up, down = experts.gate_up_bias, experts.down_bias
        biases = wide.in_own_order(gate_up) if wide and gate_up is not None else gate_up, down
        for name, bias in zip(BIASES, biases, strict=True):
            if bias is not None:
                self.readers[self.published(f"{layer}.{name}")] = bias.detach


def _dequantized(stack: str, experts: Experts, wide: WideExperts) -> torch.Tensor:
    return experts._float_stacks(wide, wide.dtype)[stack]
