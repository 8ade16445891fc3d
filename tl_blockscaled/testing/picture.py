"""Labelled grids, placed once on a page of character cells and shown from there as text or as SVG."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

_PAGE_WIDTH = 120
"""Characters. Grids stand side by side while they fit."""
_GAP = 3

_CHARACTER_PIXELS, _LINE_PIXELS, _MARGIN_PIXELS = 8, 18, 12
_FILLS = ("#cfe3fa", "#d3efd0", "#fdf0bd", "#fad4d0", "#e2d7f5", "#c9eeec", "#fcdfbf", "#f6d5ec")
_UNUSED_FILL = "#f3f3f3"


@dataclass(frozen=True)
class Cell:
    text: str
    colour: int | None
    """Cells with the same number get the same fill. None is for a cell that holds nothing."""


@dataclass(frozen=True)
class Grid:
    """`rows` and `cols` each map the name of a label to its value for every row or column."""

    rows: dict[str, Sequence[object]]
    cols: dict[str, Sequence[object]]
    cells: Sequence[Sequence[Cell]]
    heading: str = ""


@dataclass(frozen=True)
class Section:
    caption: str
    grids: Sequence[Grid]


@dataclass(frozen=True)
class _Box:
    x: int
    y: int
    width: int
    text: str
    kind: Literal["title", "caption", "label", "cell"]
    colour: int | None = None


class Picture:
    """Prints as text, and shows as SVG in a notebook. `draw` makes one."""

    def __init__(self, title: str, sections: Sequence[Section]) -> None:
        self._title = _printable(title)
        self._boxes = _place_page(self._title, sections)

    @property
    def text(self) -> str:
        lines = [""] * _extent(self._boxes)[1]
        for box in sorted(self._boxes, key=lambda box: box.x):
            text = box.text if box.kind in ("title", "caption") else f"{box.text} ".rjust(box.width)
            lines[box.y] = lines[box.y].ljust(box.x) + text
        return "\n".join(line.rstrip() for line in lines)

    @property
    def svg(self) -> str:
        width, height = (str(pixels + _MARGIN_PIXELS) for pixels in _pixels(*_extent(self._boxes)))
        root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", width=width, height=height)
        font = {"font-family": "'DejaVu Sans Mono', Menlo, Consolas, monospace", "font-size": "13"}
        root.attrib |= {"viewBox": f"0 0 {width} {height}", "role": "img", "fill": "#1f2328", **font}
        ElementTree.SubElement(root, "title").text = self._title
        # A background of its own keeps it legible on a dark page.
        ElementTree.SubElement(root, "rect", width=width, height=height, fill="white")
        for box in self._boxes:
            root.extend(_svg_elements(box))
        ElementTree.indent(root, "")
        return ElementTree.tostring(root, encoding="unicode") + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes SVG to a .svg file, or text to a .txt file."""
        path = Path(path)
        if path.suffix.lower() not in (".svg", ".txt"):
            raise ValueError(f"a picture is saved as .svg or .txt, not as {path.name!r}")
        path.write_text(self.svg if path.suffix.lower() == ".svg" else self.text + "\n", encoding="utf-8")

    def __repr__(self) -> str:
        return self.text

    def _repr_svg_(self) -> str:
        return self.svg


def _place_page(title: str, sections: Sequence[Section]) -> list[_Box]:
    boxes, bottom = [_Box(0, 0, len(title), title, "title")], 1
    for section in sections:
        lines = textwrap.wrap(_printable(section.caption), _PAGE_WIDTH)
        boxes += [_Box(0, y, len(line), line, "caption") for y, line in enumerate(lines, bottom + 1)]
        left, top = 0, bottom + len(lines) + 2
        for grid in section.grids:
            placed = list(_place_grid(grid))
            width, height = _extent(placed)
            if left and left + width > _PAGE_WIDTH:
                left, top = 0, bottom + 1
            boxes += [replace(box, x=box.x + left, y=box.y + top) for box in placed]
            left, bottom = left + width + _GAP, max(bottom, top + height)
    return boxes


def _place_grid(grid: Grid) -> Iterator[_Box]:
    """Column labels on top, then the names of the row labels, then the rows."""
    rows, cols = (
        [[_printable(str(text)) for text in (name, *values)] for name, values in labels.items()]
        for labels in (grid.rows, grid.cols)
    )
    row_widths = [max(map(len, labels)) + 1 for labels in rows]
    left = max([sum(row_widths), *(len(name) + 1 for name, *_ in cols)])
    texts = [cell.text for row in grid.cells for cell in row] + [text for each in cols for text in each[1:]]
    width, top = max(map(len, texts)) + 2, 0
    if heading := _printable(grid.heading):
        yield _Box(0, top, len(heading), heading, "caption")
        top += 1
    for name, *labels in cols:
        yield _Box(0, top, left, name, "label")
        yield from (_Box(left + i * width, top, width, label, "label") for i, label in enumerate(labels))
        top += 1
    for position, labels in enumerate(rows):
        x = left - sum(row_widths[position:])
        yield from (_Box(x, y, row_widths[position], label, "label") for y, label in enumerate(labels, top))
    for y, row in enumerate(grid.cells, top + 1):
        for i, cell in enumerate(row):
            yield _Box(left + i * width, y, width, cell.text, "cell", cell.colour)


def _svg_elements(box: _Box) -> Iterator[ElementTree.Element]:
    x, y = _pixels(box.x, box.y)
    width = box.width * _CHARACTER_PIXELS
    if box.kind == "cell":
        fill = _UNUSED_FILL if box.colour is None else _FILLS[box.colour % len(_FILLS)]
        size = {"width": str(width), "height": str(_LINE_PIXELS)}
        yield ElementTree.Element("rect", size, x=str(x), y=str(y), fill=fill, stroke="white")
    text = ElementTree.Element("text", x=str(x), y=str(y + _LINE_PIXELS - 5))
    text.text = box.text
    if box.kind == "title":
        text.set("font-weight", "bold")
    elif box.kind != "caption":
        text.attrib |= {"x": str(x + width - _CHARACTER_PIXELS), "text-anchor": "end"}
        if box.colour is None:
            text.set("fill", "#59636e")
    yield text


def _extent(boxes: Sequence[_Box]) -> tuple[int, int]:
    return max(box.x + box.width for box in boxes), max(box.y + 1 for box in boxes)


def _pixels(x: int, y: int) -> tuple[int, int]:
    return _MARGIN_PIXELS + x * _CHARACTER_PIXELS, _MARGIN_PIXELS + y * _LINE_PIXELS


def _printable(text: str) -> str:
    """Control characters would steer a terminal, and XML cannot hold most of them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
