"""Chooses the tensors of a file that are to be quantized, by the rule that `quantize_model` has."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch

from ..formats import GROUP_SIZES, Format, GroupSize, get_format
from ..nn.layer_quantizer import warn_of_unrotated
from ..nn.roles import (
    Shapes,
    Why,
    describe,
    guess_from_name,
    is_stacked,
    left_by_name,
    unless_all,
)
from ..nn.rotation import check_widths
from ..ops.operands import FLOAT_DTYPES
from .architecture import Architecture, conv1d_weights
from .checkpoint import Origin
from .entry import Entry, layer_of
from .errors import fault
from .expert_names import ExpertNames, as_matrices, find_experts, has_gpt_oss_form
from .expert_values import Cut, with_stacks_cut
from .flavors import fills_blocks
from .settings import Settings

_DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers")
_BLOCK_NUMBER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")


@dataclass(frozen=True)
class Choice:
    """Says which tensors are quantized and which are left, by their names in the output."""

    entries: dict[str, Entry]
    """The source's tensors, with each chosen stack of experts cut into what is written for it."""
    format: Format
    names: list[str]
    left: dict[str, Why]
    turned: set[str]
    """The chosen weights that the file holds as [K, N]."""
    is_gpt_oss: bool
    """Whether the output has gpt-oss's own form."""


def choose_weights(
    origin: Origin,
    architecture: Architecture | None,
    format: Format,
    group_size: GroupSize,
    include: Sequence[str],
    exclude: Sequence[str],
    flavor: str,
    activations: Format | None,
) -> Choice:
    """`include` and `exclude` are patterns for the names of layers."""
    for name, entry in origin.entries.items():
        if entry.flavors:
            raise fault(entry.file, f"it is {entry.kind} already; start from the unquantized model", name)
    shapes = {
        name: entry.shape
        for name, entry in origin.entries.items()
        if 0 not in entry.shape and entry.kind in FLOAT_DTYPES
    }
    experts = [each for each in find_experts(shapes, architecture) if each.stacks]
    owners = {name: each for each in experts for name in each.stacks}
    matrices = [name for name, shape in shapes.items() if len(shape) == 2 or name in owners]
    stacks = {
        name: Why.STACKED for name, shape in shapes.items() if is_stacked(name, shape) and name not in owners
    }
    excluded = _matching(exclude, matrices, stacks, owners, may_be_stacks=True)
    left = {} if include else _left_by_default(shapes, architecture, origin.config)
    if architecture and not include:
        roles = architecture.survey.left
        left |= {name: roles[each.layer] for name, each in owners.items() if each.layer in roles}
    usual = {name for name in matrices if name.endswith(".weight") or name in owners}
    asked = _matching(include, matrices, stacks, owners) if include else usual
    chosen = {name for name in asked if name not in left and name not in excluded}
    left |= {name: why for name, why in stacks.items() if name not in asked}
    left |= {
        name: Why.PART_EXPERTS
        for name, each in owners.items()
        if name in chosen and not chosen >= {*each.stacks}
    }
    if not (names := [name for name in matrices if name in chosen and name not in left]):
        reasons = "".join(f". It leaves out {line}" for line in describe(left))
        raise fault(
            origin.files[0],
            f"no floating-point matrix is chosen to be quantized{_example(matrices)}{reasons}",
        )
    model_type = origin.config.word("model_type") if origin.config else ""
    turned = conv1d_weights(names, architecture, model_type)
    by_columns = turned.union(*(each.stacks for each in experts if each.is_turned))
    widths = {name: shapes[name][-2 if name in by_columns else -1] for name in names}
    format = _fitting_format(format, group_size, set(widths.values()))
    for name in (name for name, k in widths.items() if not fills_blocks(format, k)):
        left |= dict.fromkeys(owners[name].stacks if name in owners else [name], Why.PART_BLOCK)
    if not (whole := [name for name in names if name not in left]):
        first = next(name for name, k in widths.items() if not fills_blocks(format, k))
        raise ValueError(f"no layer's K is a whole number of {format} blocks; {first!r} has {widths[first]}")
    is_gpt_oss = {*whole} == owners.keys() and has_gpt_oss_form(flavor, model_type, [(format, activations)])
    taken = [each for each in experts if each.stacks[0] in whole]
    cuts = [_cut(each, architecture, is_gpt_oss) for each in taken] if architecture else []
    entries = with_stacks_cut(origin.entries, cuts)
    written = set(whole).union(*(cut.target.names for cut in cuts))
    return Choice(entries, format, [name for name in entries if name in written], left, turned, is_gpt_oss)


def choose_rotations(choice: Choice, architecture: Architecture | None, size: int | None) -> dict[str, int]:
    """Gives the size of each weight's rotation. Experts get none, or they could not stay packed."""
    if size is None:
        return {}
    shapes = {name: choice.entries[name].shape for name in choice.names}
    experts = {name for each in find_experts(shapes, architecture) for name in each.names}
    names = [name for name, shape in shapes.items() if len(shape) == 2 and name not in experts]
    check_widths(size, {layer_of(name): shapes[name][name not in choice.turned] for name in names})
    rotations = dict.fromkeys(names, size)
    warn_of_unrotated([layer_of(name) for name in shapes if name not in rotations])
    return rotations


def _cut(source: ExpertNames, architecture: Architecture, keeps_stacks: bool) -> Cut:
    wide = architecture.experts[source.layer]
    return Cut(
        source, source if keeps_stacks else as_matrices(source.layer, wide.sizes[0], architecture), wide
    )


def _matching(
    patterns: Sequence[str],
    matrices: list[str],
    stacks: dict[str, Why],
    owners: Mapping[str, ExpertNames],
    may_be_stacks: bool = False,
) -> set[str]:
    """Gives the matrices that any pattern matches. Stacks of experts also go by their module's name."""
    matched = set()
    for pattern in patterns:
        names = [name for name in matrices if fnmatchcase(layer_of(name), pattern)]
        names += [name for name, each in owners.items() if fnmatchcase(each.layer, pattern)]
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


def _left_by_default(
    tensors: Shapes, architecture: Architecture | None, config: Settings | None
) -> dict[str, Why]:
    """A layer that transformers has is judged as a layer in memory is, and any other by its name."""
    matrices = {
        name: shape for name, shape in tensors.items() if len(shape) == 2 and name.endswith(".weight")
    }
    by_name = left_by_name({layer_of(name): shape for name, shape in matrices.items()}, tensors)
    linear = set(architecture.survey.layers) if architecture else set()
    first_draft, is_whole = _first_draft_block(config), architecture and architecture.is_filled_by(matrices)

    def reason(name: str) -> Why | None:
        role, block = by_name.get(layer_of(name)), _BLOCK_NUMBER.search(name)
        if architecture and (place := architecture.destination_of(name)):
            if place.layer in linear:
                return architecture.survey.left.get(place.layer)
            if isinstance(architecture.model.get_submodule(place.layer), torch.nn.Embedding):
                return Why.HEAD
            # Experts that the file holds one by one are linear layers to an engine.
            return role or (
                None
                if place.is_converted and place.parameter in architecture.survey.stacks
                else Why.NO_LINEAR
            )
        is_draft = first_draft is not None and block is not None and int(block[1]) >= first_draft
        guess = role or (Why.DRAFT if is_draft else guess_from_name(layer_of(name)))
        # Such as the pooler in the file of a BERT that fills masks.
        return guess or (Why.UNUSED if is_whole else None)

    return unless_all({name: why for name in matrices if (why := reason(name))}, matrices)


def _first_draft_block(config: Settings | None) -> int | None:
    """DeepSeek and GLM number their draft blocks on from the last of the model's."""
    for part in (config, config.section("text_config")) if config else ():
        if any(map(part.raw, _DRAFT_COUNTS)) and isinstance(count := part.raw("num_hidden_layers"), int):
            return count
    return None
