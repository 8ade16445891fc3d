"""Pictures of layouts, lane maps and selector tables. Every cell comes from asking the object itself."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..atoms import Atom, AtomOperand, LaneMap
from ..layouts import Digit, Layout
from ..tiling import Issue, OperandUse, Tile
from .picture import Cell, Grid, Picture, Section

_GRID_ROWS = 32
"""A taller array is cut into grids that stand side by side."""
_LEAST_EXTENT = 8
_LEAST_RUN = 4
_MAX_ELEMENTS = 1 << 16
_STORAGE_BANDS = 8


def draw(
    subject: Layout | LaneMap | AtomOperand | Atom | Tile | Sequence[Issue],
    shape: Sequence[int] | None = None,
    *,
    title: str | None = None,
) -> Picture:
    """A picture that prints as text and shows as SVG in a notebook.

    Of a layout: each element's offset, in an array of `shape` (by default, whole tiles of at least 8 along
    each axis). Of a lane map, an atom or one of its operands: the lane that holds each element. Of a tile, or
    of the list that `parse_issues` gives: the selector table.
    """
    if shape is not None and not isinstance(subject, Layout):
        raise TypeError(f"only a Layout is drawn for a shape; leave it out for a {type(subject).__name__}")
    match subject:
        case Layout():
            shape = _checked_shape(subject, shape)
            name, sections = f"Layout {subject.name}, {_size(shape)}", [_offsets(subject, shape)]
        case LaneMap():
            name, sections = f"Lane map, {_size(subject.shape)}", [_lanes("Each cell", subject)]
        case AtomOperand():
            name = f"{subject.name} operand, {_size(subject.codes.shape)}"
            sections = [_lanes("Codes: each cell", subject.codes)]
            sections += [_scale_lanes("Scales", subject)] if subject.scaling else []
        case Atom():
            name, sections = repr(subject), []
            for side, operand in (("A", subject.a), ("B", subject.b)):
                sections += [_lanes(f"{side}'s codes: each cell", operand.codes)]
                sections += [_scale_lanes(f"{side}'s scales", operand)] if operand.scaling else []
            sections += [_lanes("C: each cell", subject.c)]
        case Tile():
            name = (
                f"Selectors of a {_size(subject.shape)} tile on {_size(subject.warps)} warps, {subject.order}"
            )
            sections = [_selectors(subject.issues())]
        case [_, *_] if all(isinstance(issue, Issue) for issue in subject):
            name, sections = f"Selectors of {len(subject)} issues", [_selectors(subject)]
        case _:
            raise TypeError(
                "draw takes a Layout, LaneMap, AtomOperand, Atom or Tile, or a list of one Issue or more, "
                f"not this {type(subject).__name__}"
            )
    return Picture(name if title is None else str(title), sections)


def _checked_shape(layout: Layout, shape: Sequence[int] | None) -> tuple[int, ...]:
    default = layout.padded_shape([_LEAST_EXTENT] * len(layout.axes))
    if shape is None:
        return default
    if not isinstance(shape, Sequence) or not all(isinstance(n, int) and n > 0 for n in shape):
        raise ValueError(f"shape must hold a positive int for each of {layout.axes}, not {shape!r}")
    if layout.size(shape) > max(_MAX_ELEMENTS, math.prod(default)):
        raise ValueError(
            f"{layout.size(shape):,} elements are too many to draw; the pattern repeats every "
            f"{_size(layout.tile)}, so choose a shape of a few such tiles"
        )
    return tuple(shape)


def _offsets(layout: Layout, shape: tuple[int, ...]) -> Section:
    padded, size = layout.padded_shape(shape), layout.size(shape)
    # One axis runs down the page; of several, the last runs across, and the one before it down.
    down = max(len(shape) - 2, 0)
    run = _run(layout.digits[-1], layout.axes[-1]) if len(shape) > 1 else 1
    run = 1 if shape[-1] % run else run
    columns: list[tuple[int, ...]] = [()]
    labels: dict[str, Sequence[object]] = {}
    if len(shape) > 1:
        columns = [(col,) for col in range(0, padded[-1], run)]
        labels[layout.axes[-1]] = [_span(col, run) for (col,) in columns]

    def cell(*index: int) -> Cell:
        offset = layout.offset(index, shape)
        if any(position >= extent for position, extent in zip(index, shape, strict=True)):
            return Cell(f"({_span(offset, run)})", None)
        return Cell(_span(offset, run), offset * _STORAGE_BANDS // size)

    grids = []
    for outer in itertools.product(*map(range, padded[:down])):
        heading = ", ".join(f"{axis} {position}" for axis, position in zip(layout.axes, outer, strict=False))
        for rows in _row_ranges(padded[down]):
            cells = [[cell(*outer, row, *col) for col in columns] for row in rows]
            grids.append(Grid({layout.axes[down]: rows}, labels, cells, heading))
    padding = " Padding is in parentheses." if padded != shape else ""
    return Section(f"Each cell holds offsets, of {size} in all.{padding}", grids)


def _lanes(lead: str, lanes: LaneMap) -> Section:
    height, width = lanes.shape
    grids = [_lane_grid(lanes, rows, range(width)) for rows in _row_ranges(height)]
    return Section(f"{lead} is lane:elements, counted from the low bits of the lane's first register.", grids)


def _scale_lanes(lead: str, operand: AtomOperand) -> Section:
    (height, width), blocks = operand.scales.shape, operand.format.blocks(operand.k)
    grids = []
    for row, col in itertools.product(range(0, height, operand.rows), range(0, width, blocks)):
        heading = "byte id {}, thread id {}".format(*operand.selectors(row, col))
        grids.append(
            _lane_grid(operand.scales, range(row, row + operand.rows), range(col, col + blocks), heading)
        )
    return Section(f"{lead}: each cell is lane:bytes of one word. An issue reads one grid.", grids)


def _lane_grid(lanes: LaneMap, rows: range, cols: range, heading: str = "") -> Grid:
    run = math.gcd(_run(lanes.element[-1], "col"), len(cols)) if lanes.element else 1
    owners = ((lanes.owner(row, col) for col in cols[::run]) for row in rows)
    cells = [[Cell(f"{lane}:{_span(element, run)}", lane) for lane, element in row] for row in owners]
    return Grid({"row": rows}, {"col": [_span(col, run) for col in cols[::run]]}, cells, heading)


def _selectors(issues: Sequence[Issue]) -> Section:
    """One grid for all the K steps that look alike. A stray selector shows as a row or column of its own."""
    steps: dict[int, list[tuple[tuple[int, ...], tuple[int, ...], int]]] = defaultdict(list)
    for issue in issues:
        steps[issue.step].append((_selection(issue.a), _selection(issue.b), issue.accumulator))
    alike = defaultdict(list)
    for step, uses in steps.items():
        alike[tuple(uses)].append(str(step))
    grids = []
    for step_uses, names in alike.items():
        texts = defaultdict(list)
        for number, (a, b, accumulator) in enumerate(step_uses):
            texts[a, b].append(f"#{number} c{accumulator}")
        rows, cols = (sorted(set(side)) for side in zip(*texts, strict=True))
        cells = [[_issue_cell(texts[a, b], a, b) for b in cols] for a in rows]
        heading = f"K step{'s' * (len(names) > 1)} {', '.join(names)}"
        grids.append(Grid(_selection_labels("A", rows), _selection_labels("B", cols), cells, heading))
    return Section("Each cell is an MMA: its #place in the step, and its first accumulator register.", grids)


def _selection(use: OperandUse) -> tuple[int, ...]:
    return use.register, use.word, use.byte_id, use.thread_id


def _selection_labels(side: str, selections: list[tuple[int, ...]]) -> dict[str, Sequence[object]]:
    names = (f"{side} register", "word", "byte id", "thread id")
    return dict(zip(names, zip(*selections, strict=True), strict=True))


def _issue_cell(texts: list[str], a: tuple[int, ...], b: tuple[int, ...]) -> Cell:
    """Coloured by its pair of scale words."""
    return Cell(", ".join(texts), a[1] * 2 + b[1]) if texts else Cell(".", None)


def _run(lowest: Digit, across: str) -> int:
    """How many neighbours across the page lie side by side in storage too, and so share a cell."""
    size = lowest.size or 1
    return size if (lowest.axis, lowest.step) == (across, 1) and size >= _LEAST_RUN else 1


def _row_ranges(rows: int) -> Iterator[range]:
    return (range(rows)[start : start + _GRID_ROWS] for start in range(0, rows, _GRID_ROWS))


def _span(first: int, count: int) -> str:
    return str(first) if count == 1 else f"{first}-{first + count - 1}"


def _size(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
