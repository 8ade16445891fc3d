"""Redraws the pictures in the docs.

maint/run python -m maint.draw_pictures
"""

from pathlib import Path

from tl_blockscaled.atoms import find_atom
from tl_blockscaled.layouts import KMAJOR_CHUNK
from tl_blockscaled.testing import Picture, draw
from tl_blockscaled.tiling import Tile

FOLDER = Path(__file__).parent.parent / "docs" / "pictures"


def pictures() -> dict[str, Picture]:
    atom = find_atom("sm_120a", "nvfp4", "nvfp4")
    return {
        "kmajor_chunk.svg": draw(KMAJOR_CHUNK, (120, 8)),
        "sm120_a.svg": draw(atom.a, title="A of NVFP4's m16n8k64"),
        "sm120_b.svg": draw(atom.b, title="B of NVFP4's m16n8k64; a row of B is a column of the product"),
        "sm120_c.svg": draw(atom.c, title="The accumulator of m16n8k64"),
        "sm120_selectors.svg": draw(Tile(atom)),
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, picture in pictures().items():
        picture.save(FOLDER / name)
        print(FOLDER / name)
