"""How a model's layers are to be quantized, whoever brings their weights."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..formats import NVFP4, Format, GroupSize
from ..ops.quantize import format_variant, quantize
from ..reference.quantize import largest_magnitude, tensor_scale_for
from ..tensor import QuantizedTensor
from .feedback import round_with_feedback
from .linear import Linear
from .replacing import matrix_of, shape_of, take_over
from .rotation import check_size, check_widths, rotated
from .wide_experts import WideExperts


class Step(NamedTuple):
    """A layer that has been quantized."""

    name: str
    largest: torch.Tensor | None
    """The largest input that calibration saw it take. For experts, that of each of their two products."""
    idle: list[int]
    """Those of its experts that calibration did not reach."""


@dataclass(frozen=True)
class Recipe:
    format: Format
    tokens: Format | None
    rule: str
    group_size: GroupSize = None
    block_rows: int = 1
    rotations: dict[str, int] = field(default_factory=dict)
    """The size of each rotated layer's, by its name."""

    def shared_scale(self, layers: Iterable[tuple[str, Any]]) -> torch.Tensor:
        """One tensor scale that serves all these layers."""
        return self.scale_for(self.matrix(name, layer) for name, layer in layers)

    def scale_for(self, matrices: Iterable[torch.Tensor]) -> torch.Tensor:
        largest = [largest_magnitude(matrix) for matrix in matrices]
        most = torch.stack([each.to(largest[0].device) for each in largest]).amax()
        return tensor_scale_for(most, NVFP4, self.rule)

    def matrix(self, name: str, layer: Any) -> torch.Tensor:
        """[N, K]: what is to be rounded."""
        return rotated(matrix_of(layer), self.rotations.get(name))

    def round(
        self, name: str, layer: Any, tensor_scale: torch.Tensor | None, gram: torch.Tensor | None = None
    ) -> QuantizedTensor:
        """`gram` is that of the layer's inputs, once they are rotated."""
        own = matrix_of(layer)
        format, matrix = format_variant(self.format, own, self.group_size, None), self.matrix(name, layer)
        scale = tensor_scale if tensor_scale is None else tensor_scale.to(own.device)
        if gram is None:
            return quantize(matrix, format, self.rule, scale, block_rows=self.block_rows)
        return round_with_feedback(matrix, gram, format, scale, None, self.block_rows)

    def in_place_of(self, name: str, layer: Any, weight: QuantizedTensor) -> Linear:
        new = Linear(weight, layer.bias, self.tokens, input_rotation=self.rotations.get(name))
        return take_over(new, layer)


@contextmanager
def naming(layer: str) -> Iterator[None]:
    """Says which layer an error is of."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"{layer}: {error}") from error


def rotations_for(model: torch.nn.Module, names: list[str], size: int | None) -> dict[str, int]:
    """Stacked experts have none, as their kernels quantize the hidden values themselves."""
    check_size(size)
    if size is None:
        return {}
    layers = {name: model.get_submodule(name) for name in names}
    widths = {name: shape_of(layer)[1] for name, layer in layers.items() if not WideExperts.of(layer)}
    check_widths(size, widths)
    warn_of_unrotated([name for name in names if name not in widths])
    return dict.fromkeys(widths, size)


def warn_of_unrotated(experts: list[str]) -> None:
    if experts:
        warnings.warn(
            f"experts take their inputs as they come, so {len(experts)} such as {experts[0]!r} are quantized "
            "without the rotation",
            stacklevel=4,
        )
