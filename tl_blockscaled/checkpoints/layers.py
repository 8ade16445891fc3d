"""Applies the rule of `quantize_model` to the tensors of a file."""

import re

import torch

from ..nn.roles import Shapes, Why, guess_from_name, left_by_name, unless_all
from .architecture import Architecture
from .entry import layer_of
from .settings import Settings

_DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers")
_BLOCK_NUMBER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")


def left_by_default(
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
