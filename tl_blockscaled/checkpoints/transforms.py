"""Rotations, as compressed-tensors' `transform_config` has them.

A step at the location `input` multiplies each run of a layer's input by a matrix. That is stored as
`LAYER.GROUP_input.weight`, perhaps with a `.perm`, and perhaps for only one of the layers that share it.
"""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..formats import Format
from ..nn.input_transform import checked_order
from ..nn.roles import Why, guess_from_name
from ..nn.rotation import ROTATION_SIZES, checked_rotation, hadamard_matrix, is_hadamard, rotate
from ..ops.operands import FLOAT_DTYPES
from .claims import is_class, matcher_of
from .entry import Entry, input_rotation_of, layer_of
from .errors import fault
from .patterns import Patterns
from .settings import Settings

TRANSFORM_CONFIG = "transform_config"

_INPUT, _FOLDED = "input", ("weight_input", "weight_output")
_HADAMARD, _ANY_MATRIX = "hadamard", "random-matrix"
_TYPES = (_HADAMARD, "random-hadamard", _ANY_MATRIX)
_FLOATS = (*FLOAT_DTYPES, torch.float64)


@dataclass(frozen=True)
class _Step:
    """A step of a `transform_config` that must be applied at run time."""

    name: str
    group: Settings
    settings: Settings

    def fault(self, problem: str) -> Exception:
        return fault(self.group.file, f"the rotation {self.name!r} of its {TRANSFORM_CONFIG} {problem}")

    def key(self, layer: str, part: str) -> str:
        return f"{layer}.{self.name}_{_INPUT}.{part}"

    def names(self, key: str) -> list[str]:
        one = self.settings.raw(key)
        return [one] if isinstance(one, str) else self.settings.names(key)


def with_rotations(entries: dict[str, Entry], configs: list[Settings]) -> dict[str, Entry]:
    """Gives each quantized weight its `input_rotation`, and folds that of any other into the weight."""
    described = next((each for config in configs if (each := config.section(TRANSFORM_CONFIG))), None)
    rotations: dict[str, Entry] = {}
    parts: set[str] = set()
    for step in _steps(described) if described else ():
        weights = _weights_of(step, entries)
        for name, rotation in _rotations_of(step, weights, entries).items():
            if rotations.setdefault(name, rotation) is not rotation:
                raise step.fault(
                    f"is a second one for the input of {layer_of(name)!r}, which is not supported"
                )
        parts |= {step.key(layer_of(name), part) for name in weights for part in ("weight", "perm")}
    result: dict[str, Entry] = {}
    for name, entry in entries.items():
        if name in rotations and isinstance(entry.kind, Format):
            result |= {name: entry, input_rotation_of(name): rotations[name]}
        elif name in rotations:
            result[name] = replace(entry, read=partial(_folded, entry, rotations[name]))
        elif name not in parts:
            result[name] = entry
    return result


def rotates_inputs(config: Settings) -> bool:
    """Says whether a quantization config asks for any layer's input to be rotated."""
    return any(_steps(config.section(TRANSFORM_CONFIG)))


def _steps(transforms: Settings) -> Iterator[_Step]:
    """Skips the steps that are folded into the weights, since those ask nothing of a reader."""
    for name, group in transforms.section("config_groups").sections():
        listed: list[Any] = group.get("apply", [])
        for values in listed or [{}]:
            step = _Step(name, group, Settings(group.file, values if isinstance(values, dict) else {}))
            if (place := step.settings.word("location")) in _FOLDED:
                continue
            if place != _INPUT:
                raise step.fault(
                    f"acts at the location {place!r}, which is not supported; only a layer's input is rotated"
                )
            if group.word("type") not in _TYPES:
                raise step.fault(f"has the type {group.word('type')!r}, which is none of {', '.join(_TYPES)}")
            yield step


def _weights_of(step: _Step, entries: Mapping[str, Entry]) -> list[str]:
    matrices = [name for name, entry in entries.items() if len(entry.shape) == 2 and name.endswith(".weight")]
    own = re.compile(r"_(input|output|q_attn|k_cache)\.weight$")
    matrices = [name for name in matrices if entries[name].flavors or not own.search(name)]
    layers, patterns = set(map(layer_of, matrices)), Patterns(step.group.file)

    def matching(key: str) -> Callable[[str], bool]:
        exact = layers.intersection(step.names(key))
        others = [_matcher(patterns, each, layers) for each in step.names(key) if each not in exact]
        return lambda layer: layer in exact or any(matches(layer) for matches in others)

    is_target, is_ignored = matching("targets"), matching("ignore")
    if not (
        found := [name for name in matrices if is_target(layer_of(name)) and not is_ignored(layer_of(name))]
    ):
        raise step.fault("is for none of the checkpoint's layers; mend the config")
    return found


def _matcher(patterns: Patterns, target: str, layers: Container[str]) -> Callable[[str], object]:
    """Matches a class by guessing from names, since a file does not record a module's class."""
    if not is_class(target, layers):
        return matcher_of(patterns, target, layers)
    return lambda layer: target.endswith("Linear") and guess_from_name(layer) is not Why.NO_LINEAR


def _rotations_of(step: _Step, weights: list[str], entries: Mapping[str, Entry]) -> dict[str, Entry]:
    sizes = {name: step.group.get("head_dim", 0) or entries[name].shape[1] for name in weights}
    shared = {
        (sizes[name], part): key
        for name in reversed(weights)
        for part in ("weight", "perm")
        if (key := step.key(layer_of(name), part)) in entries
    }

    def stored(name: str, part: str, shape: tuple[int, ...], is_needed: bool) -> Entry | None:
        own = step.key(layer_of(name), part)
        if (key := own if own in entries else shared.get((shape[0], part))) is None:
            if is_needed:
                raise step.fault(f"needs the tensor {own!r}, which is missing")
            return None
        if (entry := entries[key]).shape != shape or (entry.kind in _FLOATS) != (part == "weight"):
            raise fault(
                entry.file, f"it is {entry.kind} {list(entry.shape)}, and no rotation of {shape[0]}", key
            )
        return entry

    rotations = {}
    for name, size in sizes.items():
        if not 0 < size <= ROTATION_SIZES[-1]:
            raise step.fault(f"spans {size} features, and more than {ROTATION_SIZES[-1]} are not supported")
        if entries[name].shape[1] % size:
            raise step.fault(
                f"spans {size} features, and {name!r} has {entries[name].shape[1]}; mend the config"
            )
        kind = step.group.word("type")
        matrix = stored(name, "weight", (size, size), kind != _HADAMARD or size.bit_count() > 1)
        is_shuffled = kind != _ANY_MATRIX and step.group.get("randomize", False)
        order = stored(name, "perm", (size,), True) if is_shuffled else None
        read = partial(_read_matrix, step, size, matrix, order)
        rotations[name] = Entry((matrix or entries[name]).file, (size, size), torch.float32, 0, read)
    return rotations


def _read_matrix(step: _Step, size: int, stored: Any, order: Any) -> torch.Tensor:
    try:
        matrix = checked_rotation(stored.read(), size) if stored else hadamard_matrix(size).sign()
        places = checked_order(order.read(), size) if order else torch.arange(size, device="cpu")
    except (TypeError, ValueError) as error:
        raise step.fault(f"has a damaged matrix or permutation ({error})") from None
    # Such a matrix is stored as it is applied, even where it is an inverse.
    if step.group.word("type") == _ANY_MATRIX:
        return matrix
    matrix = matrix[places][:, places] * size**-0.5
    return matrix.T.contiguous() if step.settings.get("inverse", False) else matrix


def _folded(weight: Any, rotation: Any) -> torch.Tensor:
    return rotate(weight.read(), rotation.read().T)


class WrittenRotations:
    """Collects the rotations of a checkpoint that is being saved. Layers with one matrix make a group."""

    def __init__(self) -> None:
        self._groups: dict[str, tuple[torch.Tensor, list[str]]] = {}

    @property
    def weights(self) -> list[str]:
        return [name for _, names in self._groups.values() for name in names]

    def add(self, name: str, matrix: torch.Tensor) -> dict[str, torch.Tensor]:
        """Gives the tensor to store beside that weight."""
        alike = (group for group, (other, _) in self._groups.items() if torch.equal(matrix, other))
        group = next(alike, f"rotation_{len(self._groups)}")
        self._groups.setdefault(group, (matrix, []))[1].append(name)
        stored = matrix.sign() if is_hadamard(matrix) else matrix.clone(memory_format=torch.contiguous_format)
        return {f"{layer_of(name)}.{group}_{_INPUT}.weight": stored}

    def config(self, layers_of: Callable[[list[str]], list[str]]) -> dict[str, Any]:
        groups = {
            group: {
                "type": _HADAMARD if is_hadamard(matrix) else _ANY_MATRIX,
                "head_dim": len(matrix),
                "randomize": False,
                "requires_grad": False,
                "precision": "torch.float32",
                "apply": [
                    {"targets": layers_of(names), "location": place, "inverse": place != _INPUT, "ignore": []}
                    for place in (_INPUT, _FOLDED[0])
                ],
            }
            for group, (matrix, names) in self._groups.items()
        }
        return {TRANSFORM_CONFIG: {"config_groups": groups}} if groups else {}
