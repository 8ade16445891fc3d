"""Pictures are read back as a person would: a cell means what the labels above and beside it say."""

import itertools
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from tests.oracles import sm120
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.layouts import KMAJOR_CHUNK, Digit, Layout
from tl_blockscaled.testing import draw
from tl_blockscaled.tiling import Tile

ATOM = find_atom("sm_120a", "nvfp4", "nvfp4")


def svg_texts(picture):
    elements = ElementTree.fromstring(picture.svg).findall("{*}text")
    return [(int(element.get("x")), int(element.get("y")), element.text) for element in elements]


def numbers(span):
    first, _, last = span.strip("()").partition("-")
    return range(int(first), int(last or first) + 1)


def cells(picture):
    """(row label, column label, text) of every cell in grids whose axes are "row" and "col"."""
    texts = svg_texts(picture)
    at = {(x, y): text for x, y, text in texts}
    for left, top in [(x, y) for x, y, text in texts if text == "col"]:
        right = sorted(x for x, y in at if y == top and x > left)
        columns = list(itertools.takewhile(lambda x, top=top: at[x, top] != "col", right))
        below = sorted(y for x, y in at if x == left and y > top)[1:]
        for y in itertools.takewhile(lambda y, left=left: at[left, y].isdigit(), below):
            yield from ((int(at[left, y]), at[x, top], at[x, y]) for x in columns)


@pytest.mark.parametrize("shape", [(128, 4), (130, 8), (100, 9)])
def test_a_layout_shows_every_offset_and_marks_the_padding(shape):
    shown, blocks = {}, -(-shape[1] // 4) * 4
    for row, cols, text in cells(draw(KMAJOR_CHUNK, shape)):
        for col, offset in zip(numbers(cols), numbers(text), strict=True):
            shown[row, col] = offset, text.startswith("(")
    every = itertools.product(range(-(-shape[0] // 128) * 128), range(blocks))
    assert shown == {
        (r, c): (sm120.chunk_offset(r, c, blocks), r >= shape[0] or c >= shape[1]) for r, c in every
    }


@pytest.mark.parametrize(
    ("lane_map", "size", "position"),
    [
        (ATOM.a.codes, 16 * 64, lambda lane, element: sm120.a_position(lane, *divmod(element, 8))),
        (ATOM.b.codes, 8 * 64, lambda lane, element: sm120.b_position(lane, *divmod(element, 8))),
        (ATOM.c, 16 * 8, sm120.c_position),
    ],
)
def test_a_lane_map_shows_every_owner(lane_map, size, position):
    seen = set()
    for row, cols, text in cells(draw(lane_map)):
        lane, elements = text.split(":")
        for col, element in zip(numbers(cols), numbers(elements), strict=True):
            assert position(int(lane), element) == (row, col)
            seen.add((row, col))
    assert len(seen) == size


def test_an_operand_shows_the_lanes_that_each_thread_id_reads():
    headings, _, _, *rows = draw(ATOM.b).text.splitlines()[-11:]
    assert headings.split("   ") == [f"byte id 0, thread id {thread}" for thread in range(4)]
    for column, line in enumerate(rows):
        assert line.split()[1::2] == [f"{sm120.b_scale_lane(column, thread)}:0-3" for thread in range(4)]


def test_the_selector_table_is_the_contract():
    heading, *lines = draw(Tile(ATOM)).text.splitlines()[4:]
    assert heading == "K steps 0, 1, 2, 3"
    b = [(4 * j + 2 * half, j // 2, 0, j % 2 * 2 + half) for j in range(4) for half in range(2)]
    assert list(zip(*(map(int, line.split()[-8:]) for line in lines[:4]), strict=True)) == b
    assert len(lines) == 9
    for i, line in enumerate(lines[5:]):
        issues = " ".join(f"#{number} c{4 * number}" for number in range(8 * i, 8 * i + 8))
        assert " ".join(line.split()) == f"{4 * i} {i // 2} 0 {i % 2} {issues}"


def test_a_stray_selector_gets_a_row_of_its_own():
    issues = Tile(ATOM).issues()
    issues[33] = replace(issues[33], a=replace(issues[33].a, thread_id=1))
    lines = [" ".join(line.split()) for line in draw(issues).text.splitlines()]
    assert {"K steps 0, 2, 3", "K step 1", "0 0 0 1 . #1 c4 . . . . . ."} <= set(lines)


def test_layouts_of_one_axis_and_of_three():
    line = Layout("evens first", ("i",), (Digit("i", 1, 2), Digit("i", 2)))
    assert draw(line, (4,)).text.split()[-9:] == ["i", "0", "0", "1", "2", "2", "1", "3", "3"]
    cube = Layout("cube", ("z", "row", "col"), (Digit("row"), Digit("col"), Digit("z")))
    picture = draw(cube, (2, 1, 2))
    assert list(cells(picture)) == [(0, "0", "0"), (0, "1", "2"), (0, "0", "1"), (0, "1", "3")]
    assert picture.text.splitlines()[4].split() == ["z", "0", "z", "1"]


@pytest.mark.parametrize("subject", [KMAJOR_CHUNK, ATOM, Tile(ATOM, order="serpentine")], ids=repr)
def test_text_and_svg_say_the_same(subject):
    picture = draw(subject)
    in_reading_order = sorted(svg_texts(picture), key=lambda text: (text[1], text[0]))
    assert " ".join(text for *_, text in in_reading_order).split() == str(picture).split()
    assert picture._repr_svg_() == picture.svg


def test_names_stay_text():
    name = 'a<b> & "c"\n\x00'
    picture = draw(Layout(name, (name, "k"), (Digit(name), Digit("k"))), (1, 1))
    assert {element.tag.split("}")[1] for element in ElementTree.fromstring(picture.svg).iter()} == {
        "svg",
        "title",
        "rect",
        "text",
    }
    shown = 'a<b> & "c"\\n\\x00'
    assert {f"Layout {shown}, 1x1", shown} <= {text for *_, text in svg_texts(picture)}
    assert picture.text.count(shown) == 2


def test_the_suffix_chooses_what_is_saved(tmp_path):
    picture = draw(ATOM.c, title="Σ")
    for name, content in (("c.svg", picture.svg), ("c.txt", f"{picture}\n")):
        picture.save(tmp_path / name)
        assert (tmp_path / name).read_text(encoding="utf-8") == content
    with pytest.raises(ValueError, match=r"\.svg or \.txt"):
        picture.save(tmp_path / "c.png")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("kmajor_chunk",), TypeError, "not this str"),
        (([],), TypeError, "one Issue or more"),
        ((ATOM, (4, 4)), TypeError, "only a Layout"),
        ((KMAJOR_CHUNK, (128,)), ValueError, "has the axes"),
        ((KMAJOR_CHUNK, (0, 4)), ValueError, "positive int"),
        ((KMAJOR_CHUNK, (8192, 512)), ValueError, "repeats every 128x4"),
    ],
)
def test_what_cannot_be_drawn_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        draw(*arguments)
