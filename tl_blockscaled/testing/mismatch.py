"""Compares a kernel's result with the right one, and says where a wrong value came from."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from ..formats import unpack_codes
from ..tensor import QuantizedTensor
from ..tiling import Tile
from ._causes import Factor, find_cause

_SAMPLES, _EXAMPLES, _LISTED_RUNS = 64, 3, 6
_NEIGHBOURS = 8
"""Rows or columns that one MMA covers, and that therefore share a slip."""
_CONVINCING_BITS = 22
"""How much a guess must predict before it is named."""


def assert_matches(
    actual: torch.Tensor | QuantizedTensor,
    expected: torch.Tensor | QuantizedTensor,
    *,
    tile: Tile | None = None,
    operands: Sequence[QuantizedTensor] | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> None:
    """Raises an AssertionError unless `actual` is `expected`, rounded to its dtype. NaN matches NaN.

    The message says where the wrong values are, and where they belong if they are right for another place.
    With the `tile` of a product it names warps, lanes and registers. With its two `operands` it looks for the
    wrong scale, code or part of K that gives those values. `distinct_operands` makes all of that unambiguous.

    Quantized tensors are compared by their tensor scales, scales and codes.
    """
    __tracebackhide__ = True
    if isinstance(actual, QuantizedTensor) and isinstance(expected, QuantizedTensor):
        findings = [line for each in _parts(actual.to("cpu"), expected.to("cpu")) for line in each.findings()]
    elif isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        if actual.shape != expected.shape:
            raise AssertionError(f"the shape is {tuple(actual.shape)}, not {tuple(expected.shape)}")
        comparison = _Comparison("D", _matrix(actual), _matrix(expected), rtol, atol, tile)
        findings = list(comparison.findings(_checked(operands, comparison.actual.shape)))
    else:
        kinds = f"{type(actual).__name__} and {type(expected).__name__}"
        raise TypeError(f"assert_matches takes two tensors or two QuantizedTensors, not {kinds}")
    if findings:
        raise AssertionError("\n".join(findings))


@dataclass(frozen=True)
class _Comparison:
    name: str
    actual: torch.Tensor
    expected: torch.Tensor
    rtol: float = 0.0
    atol: float = 0.0
    tile: Tile | None = None

    @cached_property
    def wrong(self) -> torch.Tensor:
        return ~self._agree(self.actual, self.expected)

    def findings(self, operands: Sequence[QuantizedTensor] = ()) -> Iterator[str]:
        if not self.wrong.any():
            return
        rows, cols = self.wrong.nonzero().T
        where = f"{_runs('row', rows)} and {_runs('column', cols)}"
        yield f"{len(rows):,} of {self.wrong.numel():,} values of {self.name} are wrong, in {where}."
        if self.tile:
            warps, lanes, registers = self._owners(rows, cols)
            where = f"{_runs('warp', warps)}, {_runs('lane', lanes)} and {_runs('register', registers)}"
            yield f"They are in {where} of their tiles."
        chosen = torch.linspace(0, len(rows) - 1, min(len(rows), _SAMPLES), dtype=torch.float64).long()
        places = list(zip(rows[chosen].tolist(), cols[chosen].tolist(), strict=True))
        move, origins = self._move(rows[chosen], cols[chosen]) or (None, self._origins(places))
        for (row, col), origin in itertools.islice(zip(places, origins, strict=True), _EXAMPLES):
            yield f"  {self._example(row, col, origin)}"
        if move:
            yield f"Where it is wrong, {self.name}[i, j] holds the value of {self.name}[{move}]."
        numbers = [place for place in places if not math.isnan(self.actual[place].item())]
        if operands and numbers and not any(origins):
            causes = (self._cause(operands, *place) for place in dict.fromkeys((numbers[0], numbers[-1])))
            yield next(filter(None, causes), "No single wrong scale, code or part of K gives these values.")
        if len(numbers) < len(places):
            yield "A NaN may come from memory or a register that nothing wrote, or from a scale's padding."

    def _agree(self, actual: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        actual, exact = torch.broadcast_tensors(actual, exact)  # torch 2.11's `isclose` may fail to.
        if not actual.is_floating_point() and not self.rtol and not self.atol:
            # PyTorch would compare with floats in their own precision, and refuses to promote uint32.
            wide = torch.float64 if exact.is_floating_point() else torch.int64
            return actual.to(wide) == exact.to(wide)
        rounded = exact.to(actual.dtype) if actual.is_floating_point() else exact
        return torch.isclose(actual.double(), rounded.double(), self.rtol, self.atol, equal_nan=True)

    def _owners(self, rows: torch.Tensor, cols: torch.Tensor) -> tuple[torch.Tensor, ...]:
        assert self.tile is not None
        threads, registers = map(
            torch.as_tensor, self.tile.accumulator_owner(rows % self.tile.m, cols % self.tile.n)
        )
        lanes = self.tile.threads // math.prod(self.tile.warps)
        return threads // lanes, threads % lanes, registers

    def _example(self, row: int, col: int, origin: Sequence[int] | None) -> str:
        own, holder = f"{self.name}[{row}, {col}]", "its place"
        if self.tile:
            warp, lane, register = map(int, self._owners(torch.tensor(row), torch.tensor(col)))
            holder = f"warp {warp} lane {lane} register {register}"
        if origin:
            other = f"{self.name}[{origin[0]}, {origin[1]}]"
            return f"{holder} holds {other}, not {own}" if self.tile else f"{own} holds the value of {other}"
        values = f"is {self.actual[row, col].item()}, not {self.expected[row, col].item()}"
        return f"{own}, in {holder}, {values}" if self.tile else f"{own} {values}"

    def _move(self, rows: torch.Tensor, cols: torch.Tensor) -> tuple[str, list[list[int]]] | None:
        """One slip in an index that explains every sample, even where single values are too common to."""
        actual = self.actual[rows, cols]
        if len(rows) * math.log2(len(actual.double().nan_to_num().unique())) < _CONVINCING_BITS:
            return None
        for distance, axis, sign in itertools.product(range(1, 257), (1, 0), "^+-"):
            places, names = [rows, cols], ["i", "j"]
            places[axis] = places[axis] ^ distance if sign == "^" else places[axis] + int(f"{sign}{distance}")
            names[axis] += f" {sign} {distance}"
            inside = (places[axis] >= 0) & (places[axis] < self.actual.shape[axis])
            # Those that would come from beyond the edge say nothing either way.
            origins = torch.stack(places, 1)[inside]
            if (
                inside[:_EXAMPLES].all()
                and inside.double().mean() > 0.75
                and self._agree(actual[inside], self.expected[*origins.T]).all()
            ):
                return ", ".join(names), torch.stack(places, 1).tolist()
        return None

    def _origins(self, places: Sequence[tuple[int, int]]) -> Sequence[Sequence[int] | None]:
        """The nearest place for which each value is right, if most have one and not by chance."""
        origins: list[Sequence[int] | None] = []
        rounded = self.expected.to(self.actual.dtype).double()
        if len(rounded.unique()) > 0.75 * rounded.numel():
            for row, col in places:
                value = self.actual[row, col]
                found = self._agree(value, self.expected).nonzero()
                distances = (found - torch.tensor([row, col])).abs().sum(1)
                telling = len(found) and abs(value.item()) > 0  # Neither zero nor NaN.
                origins.append(found[distances.argmin()].tolist() if telling else None)
        return origins if sum(map(bool, origins)) > 0.75 * len(places) else [None] * len(places)

    def _cause(self, operands: Sequence[QuantizedTensor], row: int, col: int) -> str | None:
        dtype = self.actual.dtype if self.actual.is_floating_point() else torch.float32
        bits = -math.log2(max(self.rtol, torch.finfo(dtype).eps))
        for axis, name in enumerate("AB"):
            # Wrong sums that share this row of this operand, and one MMA.
            own, across = (row, col) if axis == 0 else (col, row)
            wrong, actual, expected = (
                each.select(axis, own) for each in (self.wrong, self.actual, self.expected)
            )
            others = wrong.nonzero()[:, 0]
            others = others[others // _NEIGHBOURS == across // _NEIGHBOURS]
            if len(others) * bits < _CONVINCING_BITS:
                continue

            def predicts(
                errors: torch.Tensor,
                seen: torch.Tensor = actual[others],
                right: torch.Tensor = expected[others],
            ) -> torch.Tensor:
                return self._agree(seen, right.double() + errors).all(1)

            factors = (
                Factor(name, operands[axis], torch.tensor([own])),
                Factor("", operands[1 - axis], others),
            )
            if cause := find_cause(*factors, predicts):
                return f"{self.name}[{row}, {col}] and its wrong neighbours are what you get if {cause}."
        return None


def _matrix(tensor: torch.Tensor) -> torch.Tensor:
    return torch.atleast_2d(tensor.detach().cpu()).flatten(0, -2)


def _parts(actual: QuantizedTensor, expected: QuantizedTensor) -> Iterator[_Comparison]:
    def described(q: QuantizedTensor) -> str:
        scale = (
            "no tensor scale"
            if q.tensor_scale is None
            else f"a tensor scale of shape {tuple(q.tensor_scale.shape)}"
        )
        return f"{q.format!r} {tuple(q.shape)} with {scale}"

    if described(actual) != described(expected):
        raise AssertionError(f"it is {described(actual)}, not {described(expected)}")
    if actual.tensor_scale is not None and expected.tensor_scale is not None:
        yield _Comparison(
            "tensor_scale", actual.tensor_scale.reshape(-1, 1), expected.tensor_scale.reshape(-1, 1)
        )
    scales = _Comparison("scales", _matrix(actual.scale_bytes()), _matrix(expected.scale_bytes()))
    yield scales
    if not scales.wrong.any() and actual.layout == expected.layout:
        yield _Comparison("padded scales", _matrix(actual.scales), _matrix(expected.scales))
    got, wanted = (_matrix(unpack_codes(each.codes, each.format.element.bits)) for each in (actual, expected))
    yield _Comparison("codes", got, wanted)


def _checked(operands: Sequence[QuantizedTensor] | None, shape: Sequence[int]) -> Sequence[QuantizedTensor]:
    if operands is None:
        return ()
    if (
        not isinstance(operands, tuple | list)
        or [isinstance(each, QuantizedTensor) for each in operands] != [True] * 2
    ):
        raise TypeError(
            "operands are the two QuantizedTensors that were multiplied; leave them out for others"
        )
    a, b = operands
    if (a.rows, b.rows) != tuple(shape) or a.shape[-1] != b.shape[-1]:
        raise ValueError(
            f"operands of {tuple(a.shape)} and {tuple(b.shape)} do not give a product of {tuple(shape)}"
        )
    return a.to("cpu"), b.to("cpu")


def _runs(noun: str, numbers: torch.Tensor) -> str:
    """Such as "rows 0-3, 8"."""
    distinct = numbers.unique().tolist()
    groups = itertools.groupby(enumerate(distinct), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    if len(texts) > _LISTED_RUNS:
        texts[_LISTED_RUNS - 2 : -1] = ["..."]
    return f"{noun}{'s' * (len(distinct) > 1)} {', '.join(texts)}"
