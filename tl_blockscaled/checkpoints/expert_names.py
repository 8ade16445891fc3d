"""The names under which a file holds a module's experts: a matrix for each projection, or two stacks."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..formats import MXFP4
from ..nn.roles import Shapes
from ..nn.wide_experts import STACKS, WideExperts
from .architecture import Architecture
from .flavors import Pair
from .schemes import COMPRESSED_TENSORS

Projections = tuple[str, str, str]
"""Gate, up and down."""

_LEAVES: tuple[Projections, ...] = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("fc1", "fc3", "fc2"),
)
_MATRIX = re.compile(r"(.+)\.\d+\.(\w+)\.weight")
_JOINING, _TURNING = {"MergeModulelist", "Concatenate"}, {"Transpose"}
"""What transformers may do to matrices and to stacks as it loads them, without changing what a row is."""


@dataclass(frozen=True)
class ExpertNames:
    """One of `matrices` and `stacks` is empty."""

    layer: str
    """The module's name in the model."""
    matrices: tuple[Projections, ...] = ()
    stacks: tuple[str, ...] = ()
    is_turned: bool = False
    """Whether the stacks are [experts, K, N]."""

    @property
    def gate_up(self) -> list[str]:
        return [*self.stacks[:1], *(name for each in self.matrices for name in each[:2])]

    @property
    def down(self) -> list[str]:
        return [*self.stacks[1:], *(each[2] for each in self.matrices)]

    @property
    def names(self) -> list[str]:
        return [*self.gate_up, *self.down]


def find_experts(shapes: Shapes, architecture: Architecture | None) -> list[ExpertNames]:
    """Finds each module that `Experts` can stand in for, and whose weights are all among these tensors."""
    if architecture is None:
        return []
    held = defaultdict(list)
    for name, shape in shapes.items():
        if len(shape) in (2, 3) and (layer := experts_holding(name, architecture)):
            held[layer].append(name)
    found = (_recognized(layer, names, shapes, architecture) for layer, names in held.items())
    return [each for each in found if each]


def experts_holding(name: str, architecture: Architecture) -> str | None:
    """Names the module of experts that a tensor belongs to, even if transformers loads only stacks."""
    if not architecture.experts:
        return None
    place = architecture.destination_of(name)
    if place is None and (matrix := _MATRIX.fullmatch(name)):
        place = architecture.destination_of(f"{matrix[1]}.{STACKS[0]}")
    is_weight = place and place.parameter.rpartition(".")[2] in STACKS
    return place.layer if place and is_weight and place.layer in architecture.experts else None


def as_matrices(layer: str, count: int, architecture: Architecture | None) -> ExpertNames:
    """Names each expert's matrices as the model's published files do, since engines know only those."""
    prefix, leaves = layer, _LEAVES[0]
    if architecture and layer in architecture.experts:
        firsts = [f"{layer}.0.{each[0]}.weight" for each in _LEAVES]
        tried = [*map(architecture.published_name, firsts), *firsts]
        schemes = {
            name: scheme
            for name in tried
            if (scheme := _scheme_of(name)) and experts_holding(name, architecture) == layer
        }
        placed = [scheme for name, scheme in schemes.items() if architecture.destination_of(name)]
        usual = [scheme for scheme in schemes.values() if scheme[1] == leaves]
        prefix, leaves = [*placed, *usual, (prefix, leaves)][0]
    return ExpertNames(layer, _matrices(prefix, leaves, count))


def has_gpt_oss_form(flavor: str, model_type: str, pairs: Iterable[Pair]) -> bool:
    """Engines read gpt-oss's experts only in its own form, which says that nothing else is quantized."""
    return (flavor, model_type) == (COMPRESSED_TENSORS, "gpt_oss") and set(pairs) == {(MXFP4, None)}


def _recognized(
    layer: str, names: list[str], shapes: Shapes, architecture: Architecture
) -> ExpertNames | None:
    wide: WideExperts = architecture.experts[layer]
    count, hidden, width = wide.sizes
    steps = {step for name in names for step in architecture.conversions_of(name)}
    if scheme := _scheme_of(names[0]):
        found = ExpertNames(layer, _matrices(*scheme, count))
        wanted = dict.fromkeys(found.gate_up, (width, hidden)) | dict.fromkeys(found.down, (hidden, width))
        is_whole = wanted == {name: tuple(shapes[name]) for name in names}
        return found if is_whole and steps <= _JOINING else None
    places = {place.parameter: name for name in names if (place := architecture.destination_of(name))}
    if len(names) != len(STACKS) or len(places) != len(STACKS) or not steps <= _TURNING:
        return None
    stacks = tuple(places[f"{layer}.{stack}"] for stack in STACKS)
    # One of the two is oblong, so the shapes tell which way round they are.
    upright = [(count, 2 * width, hidden), (count, hidden, width)]
    for is_turned, each in ((False, upright), (True, [(e, k, n) for e, n, k in upright])):
        if [tuple(shapes[name]) for name in stacks] == each:
            return ExpertNames(layer, stacks=stacks, is_turned=is_turned)
    return None


def _scheme_of(name: str) -> tuple[str, Projections] | None:
    matrix = _MATRIX.fullmatch(name)
    return next(((matrix[1], leaves) for leaves in _LEAVES if matrix and matrix[2] in leaves), None)


def _matrices(prefix: str, leaves: Projections, count: int) -> tuple[Projections, ...]:
    gate, up, down = leaves
    starts = (f"{prefix}.{expert}" for expert in range(count))
    return tuple((f"{each}.{gate}.weight", f"{each}.{up}.weight", f"{each}.{down}.weight") for each in starts)
