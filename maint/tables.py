"""Rewrites the docs' tables of formats and instructions, and api.md, from the code.

maint/run python -m maint.tables
"""

import re
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path

from maint import api
from tl_blockscaled.atoms import ATOMS, Atom
from tl_blockscaled.formats import FORMATS, GROUP_SIZES, INT4_SCALES, Format

DOCS = Path(__file__).parent.parent / "docs"

Row = dict[str, str]
"""Cells by their headings."""


def markdown(rows: Sequence[Row]) -> str:
    lines = (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def current_pages() -> dict[Path, str]:
    """Each page, with what the code gives."""
    tables = {
        DOCS / "formats.md": [_format_row(format) for format in FORMATS.values()],
        DOCS / "instructions.md": _atom_rows(),
    }
    return {page: _with_table(page, rows) for page, rows in tables.items()} | {DOCS / "api.md": api.page()}


def _with_table(page: Path, rows: Sequence[Row]) -> str:
    start = "| {} | {} |".format(*rows[0])
    old = re.compile(rf"^{re.escape(start)}.*\n(\|.*\n)*", re.MULTILINE)
    text, found = old.subn(lambda _: markdown(rows), page.read_text(encoding="utf-8"))
    if found != 1:
        raise ValueError(f"{page} must have one table that starts with {start!r}, not {found}")
    return text


def _format_row(format: Format) -> Row:
    sizes, scales = (
        (GROUP_SIZES, INT4_SCALES) if format.has_variants else ([format.group_size], [format.scale])
    )
    scale_bits = 0 if format.per_row else 8 * format.scale.dtype.itemsize / format.block_size
    return {
        "Format": _names([format.name]),
        "Element": format.element.name,
        "Largest": f"{format.element.max:g}",
        "Block": ", ".join(map(str, sizes)),
        "Block scale": ", ".join(scale.name for scale in scales)
        + ", with a zero point" * format.has_zero_points,
        "Tensor scale": "float32" if format.has_tensor_scale else "none",
        "Bits": f"{format.element.bits + scale_bits:g}",
        "Rules": _names(format.rules),
    }


def _atom_rows() -> list[Row]:
    """Atoms that differ only in their types share a row, if they make up every mix of those."""
    families: dict[tuple[str, ...], list[Atom]] = {}
    for atom in ATOMS:
        scaled = {"A": str(bool(atom.a.scaling)), "B": str(bool(atom.b.scaling))}
        families.setdefault(tuple((_atom_row([atom]) | scaled).values()), []).append(atom)
    rows = []
    for atoms in families.values():
        pairs = {(atom.a.name, atom.b.name) for atom in atoms}
        is_every_mix = pairs == set(product(*zip(*pairs, strict=True)))
        rows += [_atom_row(atoms)] if is_every_mix else [_atom_row([atom]) for atom in atoms]
    return rows


def _atom_row(atoms: Sequence[Atom]) -> Row:
    first = atoms[0]
    maps = (first.a.codes, first.b.codes, first.c)
    return {
        "Kind": _names([first.kind]),
        "Shape": first.shape_name,
        "A": _names(atom.a.name for atom in atoms),
        "B": _names(atom.b.name for atom in atoms),
        "Sums": first.accumulator,
        "Elements": ", ".join(str(each.elements) for each in maps),
        "Vector width": ", ".join(str(each.vector_width) for each in maps),
        "Scales": f"{first.scale_count} {first.scale_type.name}" if first.scale_type else "none",
        "Architectures": ", ".join(first.archs),
    }


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


if __name__ == "__main__":
    for page, text in current_pages().items():
        page.write_text(text, encoding="utf-8")
        print(page)
