"""Quantizes a checkpoint's weights as they are read, one at a time."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import torch

from ..formats import GROUP_SIZES, INT4, Format, GroupSize, get_format
from ..nn.model import fused_groups
from ..ops.operands import FLOAT_DTYPES
from ..ops.quantize import quantize
from ..reference.quantize import largest_magnitude, tensor_scale_for
from .checkpoint import Device, Origin
from .entry import Value, layer_of
from .errors import fault
from .flavors import fills_blocks
from .layers import is_projection

_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
"""They keep their weights as [K, N], in layers that are no nn.Linear."""


def choose_weights(origin: Origin, include: Sequence[str], exclude: Sequence[str]) -> list[str]:
    """The matrices to quantize. The patterns are for layers' names."""
    for name, entry in origin.entries.items():
        if entry.flavors:
            raise fault(entry.file, f"it is {entry.kind} already; start from the unquantized model", name)
    if origin.config and (model_type := origin.config.word("model_type")) in _TRANSPOSED_MODELS:
        raise fault(origin.config.file, f"{model_type} has Conv1D layers, and only nn.Linear is quantized")
    matrices = [
        name
        for name, entry in origin.entries.items()
        if len(entry.shape) == 2 and 0 not in entry.shape and entry.kind in FLOAT_DTYPES
    ]
    example = f"; they have names such as {layer_of(matrices[-1])!r}" if matrices else ""

    def matching(patterns: Sequence[str]) -> set[str]:
        found = {each: {name for name in matrices if fnmatchcase(layer_of(name), each)} for each in patterns}
        for pattern in (pattern for pattern, names in found.items() if not names):
            raise ValueError(f"the pattern {pattern!r} matches none of the matrices{example}")
        return set().union(*found.values())

    chosen = (matching(include) if include else set(filter(is_projection, matrices))) - matching(exclude)
    if not chosen:
        raise fault(origin.files[0], f"no floating-point matrix is chosen to be quantized{example}")
    return [name for name in matrices if name in chosen]


def fitting_format(format: Format, group_size: GroupSize, widths: set[int]) -> Format:
    """Unless told, int4 takes the largest groups that every row is a whole number of."""
    if format.name == INT4.name and group_size is None:
        sizes = [get_format(format, size) for size in GROUP_SIZES if size != "row"]
        return next((each for each in sizes if all(fills_blocks(each, k) for k in widths)), sizes[-1])
    return get_format(format, group_size)


class Quantizing(Mapping[str, Value]):
    """The tensors of `origin`, with those in `names` quantized on `device` each time they are looked up."""

    def __init__(
        self,
        origin: Origin,
        names: list[str],
        format: Format,
        rule: str | None,
        share_scales: bool,
        device: Device,
    ) -> None:
        self._entries, self._names = origin.entries, set(names)
        self._format, self._rule, self._device = format, format.resolve_rule(rule), device
        weights = {layer_of(name): name for name in names}
        groups = fused_groups(weights) if share_scales and format.has_tensor_scale else []
        self._group_of = {
            weights[layer]: tuple(map(weights.__getitem__, group)) for group in groups for layer in group
        }
        self._shared: dict[tuple[str, ...], torch.Tensor] = {}

    def __getitem__(self, name: str) -> Value:
        if name not in self._names:
            return self._entries[name].read()
        tensor_scale, weight = self._shared_scale(name), self._read(name)
        if not all(bound.isfinite() for bound in weight.aminmax()):
            raise fault(self._entries[name].file, "it holds NaN or Inf; mend it, or exclude it", name)
        return quantize(weight.to(self._device), self._format, self._rule, tensor_scale).cpu()

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _read(self, name: str) -> torch.Tensor:
        weight = self._entries[name].read()
        assert isinstance(weight, torch.Tensor)
        return weight

    def _shared_scale(self, name: str) -> torch.Tensor | None:
        if (group := self._group_of.get(name)) is None:
            return None
        if group not in self._shared:
            largest = torch.stack([largest_magnitude(self._read(member)) for member in group]).amax()
            self._shared[group] = tensor_scale_for(largest, self._format, self._rule)
        return self._shared[group]
