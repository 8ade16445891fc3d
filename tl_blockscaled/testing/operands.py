"""Inputs on which a product is exact, and on which a value shows where it belongs."""

from dataclasses import dataclass

import torch

from ..formats import Format, get_format, pack_codes
from ..tensor import QuantizedTensor
from ..tiling.checks import check_sizes

_EXACT_INTEGERS = 2**24
_SPANS = (256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
"""How many times its unit the largest element or scale may be."""
_REDRAWS = 200
_MOST_PAIRS = 2**22
"""A row's values times all values. Beyond this, a row that collides with nothing is too rare to draw."""


def distinct_operands(
    m: int, n: int, k: int, a: str | Format = "nvfp4", w: str | Format = "nvfp4", seed: int = 0
) -> tuple[QuantizedTensor, QuantizedTensor, torch.Tensor]:
    """Random [m, k] and [n, k] operands, and their float32 product, which is exact in any order of summation.

    Codes and scales vary as widely as that allows. Up to about 128 x 128, rows are drawn again until no two
    values of the product are equal. A larger product has some repeats, as float32 has too few values.
    """
    check_sizes(m=m, n=n, k=k)
    generator = torch.Generator().manual_seed(seed)
    for span in _SPANS:
        sides = [_Side(get_format(format), rows, k, span, generator) for format, rows in ((a, m), (w, n))]
        if (sides[0].units.abs() @ sides[1].units.abs().T).max() < _EXACT_INTEGERS:
            break
    else:
        raise ValueError(f"no sum of {k:,} products is sure to be exact in float32; use a smaller k")
    if m * n * min(m, n) <= _MOST_PAIRS:
        _separate(*sorted(sides, key=lambda side: len(side.units)))
    product = sides[0].units @ sides[1].units.T * (sides[0].unit * sides[1].unit)
    return sides[0].tensor(), sides[1].tensor(), product.float()


@dataclass(frozen=True)
class _Choices:
    """Codes whose values are whole multiples of one power of two."""

    codes: torch.Tensor
    multiples: torch.Tensor
    unit: float

    @classmethod
    def among(cls, codes: torch.Tensor, values: torch.Tensor, span: int) -> "_Choices":
        def of(unit: float) -> _Choices:
            multiples = values.double() / unit
            fits = (multiples == multiples.round()) & (multiples.abs() <= span)
            return cls(codes[fits], multiples[fits], unit)

        return max((of(2.0**-power) for power in range(8)), key=lambda each: len(each.codes))


class _Side:
    """One operand. Its values are `units * unit`."""

    def __init__(self, format: Format, rows: int, k: int, span: int, generator: torch.Generator) -> None:
        self._format, self._k, self._generator = format, k, generator
        codes = torch.arange(2**format.element.bits).to(torch.uint8)
        self._elements = _Choices.among(codes, format.element.decode(codes), span)
        # Bytes are codes; floats are their own.
        scales = torch.arange(1, 256)
        scales = scales.byte() if format.scale.dtype == torch.uint8 else format.scale.encode(scales / 16)
        self._scales = _Choices.among(scales, format.scale.decode(scales), span)
        self.unit = self._elements.unit * self._scales.unit
        self.parts = self.draw(rows)

    @property
    def units(self) -> torch.Tensor:
        return self.parts[2]

    def draw(self, rows: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Codes, scales and units."""
        format, k = self._format, self._k
        elements = torch.randint(len(self._elements.codes), (rows, k), generator=self._generator)
        scales = torch.randint(len(self._scales.codes), (rows, format.blocks(k)), generator=self._generator)
        spread = self._scales.multiples[scales].repeat_interleave(format.block_size or k, 1)[:, :k]
        return (
            self._elements.codes[elements],
            self._scales.codes[scales],
            self._elements.multiples[elements] * spread,
        )

    def tensor(self) -> QuantizedTensor:
        format, (codes, scales, units) = self._format, self.parts
        padded = torch.nn.functional.pad(
            codes, (0, format.padded(self._k) - self._k), value=format.element.zero_code
        )
        return QuantizedTensor.from_parts(
            pack_codes(padded, format.element.bits), scales, format, shape=units.shape
        )


def _separate(fixed: _Side, redrawn: _Side) -> None:
    seen: set[float] = set()
    magnitudes = fixed.units.abs()
    for row in range(len(redrawn.units)):
        values = (fixed.units @ redrawn.units[row]).tolist()
        for _ in range(_REDRAWS):
            if len(set(values)) == len(values) and seen.isdisjoint(values):
                break
            drawn = redrawn.draw(1)
            if (magnitudes @ drawn[2][0].abs()).max() < _EXACT_INTEGERS:
                for part, new in zip(redrawn.parts, drawn, strict=True):
                    part[row] = new[0]
                values = (fixed.units @ redrawn.units[row]).tolist()
        else:
            return  # These formats and this K give too few different sums.
        seen.update(values)
