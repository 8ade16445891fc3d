"""AMD's atoms, layouts and tiles, against the manuals. Nothing is compiled."""

import itertools

import pytest
import torch

from tests.oracles import amd
from tl_blockscaled.atoms import find_atom, find_atoms
from tl_blockscaled.formats import get_format
from tl_blockscaled.layouts import MFMA_GROUP
from tl_blockscaled.tiling import Tile

MXFP8 = find_atom("gfx950", "mxfp8", "mxfp8")


def test_the_table_has_every_instruction_and_no_other():
    found = {
        arch: {(a.instruction, a.a.name, a.b.name) for a in find_atoms(arch)}
        for arch in ("gfx950", "gfx1201")
    }
    narrow, fp8 = [*amd.MFMA_NUMBERS, "e4m3", "e5m2"], {"e4m3": "fp8", "e5m2": "bf8"}
    assert found["gfx950"] == {
        *(("v_mfma_scale_f32_16x16x128_f8f6f4", a, b) for a in narrow for b in narrow),
        *((f"v_mfma_f32_16x16x32_{name}", name, name) for name in ("f16", "bf16")),
    }
    assert found["gfx1201"] == {
        *((f"v_wmma_f32_16x16x16_{fp8[a]}_{fp8[b]}", a, b) for a in fp8 for b in fp8),
        *((f"v_wmma_f32_16x16x16_{name}", name, name) for name in ("f16", "bf16")),
    }


@pytest.mark.parametrize(("arch", "lanes"), [("gfx950", 64), ("gfx1201", 32)])
def test_elements_lie_where_the_manuals_put_them(arch, lanes):
    lane = torch.arange(lanes)[:, None]
    for atom in find_atoms(arch):
        for side in (atom.a, atom.b):
            e = torch.arange(16 * atom.k // lanes)
            assert side.registers == len(e) * side.type.bits // 32
            expected = amd.operand_position(atom.k, side.type.bits, lane, e)
            assert all((x == y).all() for x, y in zip(side.position(lane, e), expected, strict=True))
        register = torch.arange(256 // lanes)
        expected = amd.sum_position(lanes, lane, register)
        assert all((x == y).all() for x, y in zip(atom.c.position(lane, register), expected, strict=True))


def test_one_word_of_the_layout_is_a_lanes_scale_register():
    lane, byte = torch.arange(64)[:, None], torch.arange(4)
    row, block = amd.scale_position(lane, byte)
    assert all(map(torch.equal, MXFP8.a.scales.position(lane, byte), (row, block)))
    assert torch.equal(MFMA_GROUP.offset((row + 32, block + 16), (64, 24)), 256 * 5 + 4 * lane + byte)
    assert (list(MXFP8.a.byte_ids), list(MXFP8.a.thread_ids)) == ([0, 1, 2, 3], [0])


def test_a_scale_register_serves_two_tiles_for_two_steps():
    issues = Tile(MXFP8, (128, 64, 512), stages=1).issues()
    expected = itertools.product(range(4), range(4), range(2))
    for issue, (k, m, n) in zip(issues, expected, strict=True):
        assert (issue.step, issue.accumulator) == (k, 4 * (2 * m + n))
        assert (issue.a.word, issue.a.byte_id, issue.b.byte_id) == (
            m // 2,
            m % 2 + 2 * (k % 2),
            n + 2 * (k % 2),
        )
        first = issue.a.scale_offsets[0]
        assert issue.a.scale_offsets[:64] == tuple(range(first, first + 256, 4))


def test_a_register_budget_splits_the_waves_tile_and_keeps_every_issue():
    whole, split = Tile(MXFP8), Tile(MXFP8, registers=210)
    assert (whole.subtile, split.subtile) == ((4, 4), (2, 2))
    assert split.issues() != whole.issues()
    assert sorted(split.issues(), key=lambda issue: (issue.step, issue.accumulator)) == whole.issues()
    assert Tile(find_atom("gfx950", "mxfp4", "mxfp4"), (256, 256, 256), warps=(2, 4)).subtile == (4, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"shape": (120, 128, 256)},
            "M must be a multiple of 32, .*2 waves, not 120; the nearest legal M is 128",
        ),
        ({"shape": (128, 128, 160)}, "K must be a multiple of 128, .*the nearest legal K is 128"),
        ({"stages": 3}, "a block has 163,840; use stages=2"),
        ({"registers": 128}, r"takes \d+ registers in each thread, which has 128; use more warps"),
        ({"registers": 0}, "registers must be a positive int"),
        ({"shape": (256, 256, 128), "warps": (4, 8)}, "2048 threads, and a tile has at most 1024"),
    ],
)
def test_a_tile_says_what_is_wrong(options, message):
    with pytest.raises(ValueError, match=message):
        Tile(MXFP8, **options)


@pytest.mark.parametrize(
    ("arch", "a", "b", "type", "scales"),
    [
        ("gfx950", "mxfp8", "int4", "e4m3", ("instruction", "sums")),
        ("gfx950", "mxfp8", get_format("int4", 32), "bf16", ("elements", "sums")),
        ("gfx950", "nvfp4", "nvfp4", "bf16", ("elements", "elements")),
        ("gfx1201", "mxfp4", "mxfp6_e3m2", "e4m3", ("sums", "sums")),
        ("gfx1201", torch.float16, "nvfp4", "f16", (None, "elements")),
        ("gfx1201", torch.float16, "mxfp4", "f16", (None, "sums")),
    ],
)
def test_formats_with_no_instruction_get_a_type_that_holds_them(arch, a, b, type, scales):
    tile = Tile(find_atom(arch, a, b))
    assert (tile.atom.b.type.name, tile.a.scales_on, tile.b.scales_on) == (type, *scales)


def test_no_tile_pretends_to_apply_the_scales_of_whole_rows():
    tile = Tile(find_atom("gfx950", "fp8", "fp8"))
    assert (tile.a.scales_on, tile.b.scales_on) == (None, None)
