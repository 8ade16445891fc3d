"""Quantizes a checkpoint's weights as they are read, one at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch

from ..formats import GROUP_SIZES, Format, GroupSize, get_format
from ..nn.roles import Why, describe, fused_groups, is_stacked
from ..ops.operands import FLOAT_DTYPES
from ..ops.quantize import quantize
from ..reference.quantize import largest_magnitude, tensor_scale_for
from .architecture import Architecture, conv1d_weights
from .checkpoint import Device, Origin
from .entry import Value, layer_of
from .errors import fault
from .flavors import fills_blocks
from .layers import left_by_default


@dataclass(frozen=True)
class Choice:
    """By the tensors' names in the file."""

    format: Format
    names: list[str]
    left: dict[str, Why]
    turned: set[str]
    """Those that the file holds as [K, N]."""


def choose_weights(
    origin: Origin,
    architecture: Architecture | None,
    format: Format,
    group_size: GroupSize,
    include: Sequence[str],
    exclude: Sequence[str],
) -> Choice:
    """The patterns are for layers' names."""
    for name, entry in origin.entries.items():
        if entry.flavors:
            raise fault(entry.file, f"it is {entry.kind} already; start from the unquantized model", name)
    shapes = {
        name: entry.shape
        for name, entry in origin.entries.items()
        if 0 not in entry.shape and entry.kind in FLOAT_DTYPES
    }
    matrices = [name for name, shape in shapes.items() if len(shape) == 2]
    stacks = {name: Why.STACKED for name, shape in shapes.items() if is_stacked(name, shape)}
    excluded = _matching(exclude, matrices, stacks, may_be_stacks=True)
    left = {} if include else left_by_default(shapes, architecture, origin.config)
    asked = (
        _matching(include, matrices, stacks) if include else {n for n in matrices if n.endswith(".weight")}
    )
    chosen = [name for name in matrices if name in asked and name not in left and name not in excluded]
    left |= {name: why for name, why in stacks.items() if name not in asked}
    if not chosen:
        reasons = "".join(f". It leaves out {line}" for line in describe(left))
        raise fault(
            origin.files[0],
            f"no floating-point matrix is chosen to be quantized{_example(matrices)}{reasons}",
        )
    turned = conv1d_weights(chosen, architecture, origin.config.word("model_type") if origin.config else "")
    widths = {name: shapes[name][0 if name in turned else 1] for name in chosen}
    format = _fitting_format(format, group_size, set(widths.values()))
    left |= {name: Why.PART_BLOCK for name, k in widths.items() if not fills_blocks(format, k)}
    if not (names := [name for name in chosen if name not in left]):
        raise ValueError(
            f"no layer's K is a whole number of {format} blocks; {chosen[0]!r} has {widths[chosen[0]]}"
        )
    return Choice(format, names, left, turned)


def _matching(
    patterns: Sequence[str], matrices: list[str], stacks: dict[str, Why], may_be_stacks: bool = False
) -> set[str]:
    matched = set()
    for pattern in patterns:
        names = [name for name in matrices if fnmatchcase(layer_of(name), pattern)]
        stacked = {name: why for name, why in stacks.items() if fnmatchcase(layer_of(name), pattern)}
        if not names and not (stacked and may_be_stacks):
            ending = f", only {describe(stacked)[0]}" if stacked else _example(matrices)
            raise ValueError(f"the pattern {pattern!r} matches none of the matrices{ending}")
        matched.update(names)
    return matched


def _example(matrices: list[str]) -> str:
    return f"; they have names such as {layer_of(matrices[-1])!r}" if matrices else ""


def _fitting_format(format: Format, group_size: GroupSize, widths: set[int]) -> Format:
    """Unless told, integers take the largest groups that every row is a whole number of."""
    if format.has_variants and group_size is None:
        sizes = [get_format(format, size) for size in GROUP_SIZES if size != "row"]
        return next((each for each in sizes if all(fills_blocks(each, k) for k in widths)), sizes[-1])
    return get_format(format, group_size)


class Quantizing(Mapping[str, Value]):
    """The tensors of `origin`, with the chosen ones quantized on `device` each time they are looked up."""

    def __init__(
        self,
        origin: Origin,
        choice: Choice,
        rule: str,
        share_scales: bool,
        device: Device,
        block_rows: int = 1,
    ) -> None:
        self.origin, self.choice, self.rule, self.block_rows = origin, choice, rule, block_rows
        self._entries, self._names, self._device = origin.entries, set(choice.names), device
        weights = {layer_of(name): name for name in choice.names}
        groups = fused_groups(weights) if share_scales and choice.format.has_tensor_scale else []
        self._group_of = {
            weights[layer]: tuple(map(weights.__getitem__, group)) for group in groups for layer in group
        }
        self._shared: dict[tuple[str, ...], torch.Tensor] = {}

    def __getitem__(self, name: str) -> Value:
        if name not in self._names:
            return self._entries[name].read()
        tensor_scale, weight = self.shared_scale(name), self._read(name)
        if not all(bound.isfinite() for bound in weight.aminmax()):
            raise fault(self._entries[name].file, "it holds NaN or Inf; mend it, or exclude it", name)
        weight, format = weight.to(self._device), self.choice.format
        return quantize(weight, format, self.rule, tensor_scale, block_rows=self.block_rows).cpu()

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def shared_scale(self, name: str) -> torch.Tensor | None:
        if (group := self._group_of.get(name)) is None:
            return None
        if group not in self._shared:
            largest = torch.stack([largest_magnitude(self._read(member)) for member in group]).amax()
            self._shared[group] = tensor_scale_for(largest, self.choice.format, self.rule)
        return self._shared[group]

    def _read(self, name: str) -> torch.Tensor:
        weight = self._entries[name].read()
        assert isinstance(weight, torch.Tensor)
        return weight.T if name in self.choice.turned else weight
