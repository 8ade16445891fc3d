"""Says how a layer that trains quantizes the operands of its three products."""

from typing import NamedTuple

from ..formats import MXFP8, NVFP4, Format, Quantizer
from ..integers import round_up
from ..tiling.walk import TILE_ROWS

QAT = "qat"


class TrainingRecipe(NamedTuple):
    name: str
    weights: Quantizer
    activations: Format | None
    backward: Quantizer | None = None
    """This takes the output's gradient, and the input for the weight's gradient. None keeps both wide."""
    rotates: bool = False
    """This tells whether the operands of the weight's gradient are rotated along the tokens."""

    @property
    def is_stochastic(self) -> bool:
        return self.backward is not None and self.backward.is_stochastic


RECIPES = {
    each.name: each
    for each in (
        TrainingRecipe(
            "nvfp4", Quantizer(NVFP4, block_rows=16), NVFP4, Quantizer(NVFP4, rounding="stochastic"), True
        ),
        TrainingRecipe("mxfp8", Quantizer(MXFP8), MXFP8, Quantizer(MXFP8)),
    )
}


def padded_tokens(tokens: int) -> int:
    """Gives the K of the weight's gradient. Each K needs a kernel, so there are four to each doubling."""
    return round_up(tokens, max(TILE_ROWS, 1 << max(tokens.bit_length() - 3, 0)))
