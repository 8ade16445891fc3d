"""Quantizes a checkpoint's weights as they are read, one at a time."""

from collections.abc import Mapping
from functools import partial

import torch

from ..nn.layer_quantizer import shared_scale
from ..nn.roles import fused_groups
from ..nn.rotation import hadamard_matrix, rotated
from ..ops.quantize import format_variant, quantize
from ..tensor import QuantizedTensor
from .checkpoint import Device, Origin
from .choosing import Choice
from .entry import Deferred, Reader, input_rotation_of, layer_of
from .errors import fault


class Quantizing(Deferred):
    """The tensors of `origin`, with the chosen ones quantized on `device` each time they are looked up."""

    def __init__(
        self,
        origin: Origin,
        choice: Choice,
        rule: str,
        share_scales: bool,
        device: Device,
        block_rows: int,
        rotations: Mapping[str, int],
    ) -> None:
        readers: dict[str, Reader] = {name: entry.read for name, entry in choice.entries.items()}
        readers |= {name: partial(self._quantized, name) for name in choice.names}
        readers |= {
            input_rotation_of(name): partial(hadamard_matrix, size) for name, size in rotations.items()
        }
        super().__init__(readers)
        self.origin, self.choice, self.rule, self.block_rows = origin, choice, rule, block_rows
        self.rotations, self._entries, self._device = rotations, choice.entries, device
        weights = {layer_of(name): name for name in choice.names}
        groups = fused_groups(weights) if share_scales and choice.format.has_tensor_scale else []
        self.groups = [tuple(map(weights.__getitem__, group)) for group in groups]
        """The groups of weights that share a tensor scale."""
        self._group_of = {name: group for group in self.groups for name in group}
        self._shared: dict[tuple[str, ...], torch.Tensor] = {}

    def _quantized(self, name: str) -> QuantizedTensor:
        tensor_scale, weight = self.shared_scale(name), self._read(name)
        if not all(bound.isfinite() for bound in weight.aminmax()):
            raise fault(self._entries[name].file, "it holds NaN or Inf; mend it, or exclude it", name)
        format = format_variant(self.choice.format, weight, None, None)
        weight = rotated(weight.to(self._device), self.rotations.get(name))
        return quantize(weight, format, self.rule, tensor_scale, block_rows=self.block_rows).cpu()

    def shared_scale(self, name: str) -> torch.Tensor | None:
        if (group := self._group_of.get(name)) is None:
            return None
        if group not in self._shared:
            matrices = (rotated(self._read(member), self.rotations.get(member)) for member in group)
            self._shared[group] = shared_scale(matrices, self.rule)
        return self._shared[group]

    def _read(self, name: str) -> torch.Tensor:
        weight = self._entries[name].read()
        assert isinstance(weight, torch.Tensor)
        return weight.T if name in self.choice.turned else weight
