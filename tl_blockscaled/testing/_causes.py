"""Finds a slip in a block-scaled product that gives exactly the wrong values that were seen.

Each guess changes some of the terms of a few neighbouring sums. It is named only if it predicts all of them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ..formats import unpack_codes
from ..integers import ceil_div
from ..reference.dequantize import row_scales
from ..tensor import QuantizedTensor

_PIECE = 16
"""Elements of K that no slip splits: the smallest block."""
_RUNS = (1, 2, 4, 8, 16, 32)
"""Pieces in a block, a step or a turn."""
_NEARBY_ROWS = 256


@dataclass(frozen=True)
class Factor:
    """One operand's part in some sums. It has one row, or one for each sum."""

    name: str
    source: QuantizedTensor
    rows: torch.Tensor

    def elements(self, rows: torch.Tensor | None = None) -> torch.Tensor:
        element = self.source.format.element
        codes = self.source.codes.reshape(self.source.rows, -1)[self.rows if rows is None else rows]
        return self._padded(element.decode(unpack_codes(codes, element.bits)))

    def scales(self, rows: torch.Tensor | None = None) -> torch.Tensor:
        """One for each element."""
        scales = self.source.scale_values().reshape(self.source.rows, -1)[self.rows if rows is None else rows]
        return self._padded(scales.repeat_interleave(self.block_size, 1))

    @property
    def block_size(self) -> int:
        return self.source.format.block_size or self.source.shape[-1]

    @property
    def tensor_scales(self) -> torch.Tensor | float:
        return 1.0 if self.source.tensor_scale is None else row_scales(self.source)[self.rows, None].double()

    def _padded(self, values: torch.Tensor) -> torch.Tensor:
        k = self.source.shape[-1]
        return torch.nn.functional.pad(values[:, :k].double(), (0, -k % _PIECE))


Guess = tuple[str, torch.Tensor]
"""A sentence with `{k}` in it, and the terms of each sum if it were true for all of K."""


def find_cause(own: Factor, other: Factor, predicts: Callable[[torch.Tensor], torch.Tensor]) -> str | None:
    """A slip in `own`, the single row that the sums share. `predicts` judges errors of [guesses, sums]."""
    terms = own.elements() * own.scales() * other.elements() * other.scales()
    names, masks = zip(*_parts_of_k(own.source.shape[-1]), strict=True)
    parts, factor = torch.stack(masks).double(), own.tensor_scales * other.tensor_scales
    for sentence, guessed in _guesses(own, other, terms):
        change = ((guessed - terms) * factor).unflatten(1, (-1, _PIECE)).sum(2)
        if (fits := predicts(parts @ change.T)).any():
            return sentence.format(k=names[int(fits.nonzero()[0])])
    return None


def _guesses(own: Factor, other: Factor, terms: torch.Tensor) -> Iterator[Guess]:
    name, row = own.name, int(own.rows)
    elements, scales, partner = own.elements(), own.scales(), other.elements() * other.scales()
    yield "{k} is missing from the sum", 0 * terms
    yield "{k} is added twice", 2 * terms

    candidates = torch.arange(max(0, row - _NEARBY_ROWS), min(own.source.rows, row + _NEARBY_ROWS + 1))
    for each, its_elements, its_scales in zip(
        candidates, own.elements(candidates), own.scales(candidates), strict=True
    ):
        yield f"{name}'s row {row} gets the scales of row {each}, for {{k}}", elements * its_scales * partner
        yield f"{name}'s row {row} gets the codes of row {each}, for {{k}}", its_elements * scales * partner
        yield (
            f"{name}'s row {each} is used in place of row {row}, for {{k}}",
            its_elements * its_scales * partner,
        )

    k = torch.arange(terms.shape[1])
    for move, index in _moves(k // own.block_size, "b", range(1, 33)):
        moved = _taken(scales, index * own.block_size)
        yield f"{name}'s block b gets the scale of block {move}, for {{k}}", elements * moved * partner
    for move, index in _moves(k, "k", (1, 2, 4, 8, *range(_PIECE, 1025, _PIECE))):
        hint = " (neighbours are swapped, as by the wrong order of nibbles)" if move == "k ^ 1" else ""
        moved = _taken(elements, index)
        yield f"{name}'s code for k comes from {move}{hint}, for {{k}}", moved * scales * partner
        yield (
            f"{name}'s code and scale for k come from {move}, for {{k}}",
            moved * _taken(scales, index) * partner,
        )
        yield f"both operands' values for k come from {move}, for {{k}}", _taken(terms, index)


def _moves(
    index: torch.Tensor, name: str, distances: range | tuple[int, ...]
) -> Iterator[tuple[str, torch.Tensor]]:
    for distance in distances:
        yield f"{name} ^ {distance}", index ^ distance
        yield f"{name} + {distance}", index + distance
        yield f"{name} - {distance}", index - distance


def _taken(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Zero beyond either end, as a kernel's loads give."""
    inside = (index >= 0) & (index < values.shape[1])
    return values[:, index * inside] * inside


def _parts_of_k(k: int) -> Iterator[tuple[str, torch.Tensor]]:
    """All of K, one aligned run, everything from one on, or the same run of every period."""
    piece = torch.arange(ceil_div(k, _PIECE))
    yield "all of K", piece >= 0
    for run in reversed(_RUNS):
        for first in range(0, len(piece), run):
            yield f"k = {first * _PIECE}..{min(k, (first + run) * _PIECE) - 1}", piece // run == first // run
    for first in range(1, len(piece)):
        yield f"k = {first * _PIECE}..{k - 1}", piece >= first
    for period in _RUNS:
        for run in (each for each in _RUNS if each < period < len(piece)):
            for first in range(0, period, run):
                name = f"k % {period * _PIECE} = {first * _PIECE}..{(first + run) * _PIECE - 1}"
                yield name, piece % period // run == first // run
