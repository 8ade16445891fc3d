import itertools
from dataclasses import replace

import pytest
import torch

from tests.oracles import sm120
from tl_blockscaled import NVFP4
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.tiling import Tile

ATOM = find_atom("sm_120a", NVFP4, NVFP4)
FULL = Tile(ATOM, shape=(128, 128, 256), warps=(2, 2))


def test_the_full_tile_has_the_published_contract():
    expected = [
        (
            step,
            32 * i + 8 * j + 4 * half,
            (4 * i, i // 2, 0, i % 2),
            (4 * j + 2 * half, j // 2, 0, j % 2 * 2 + half),
        )
        for step, i, j, half in itertools.product(range(4), range(4), range(4), range(2))
    ]
    found = [
        (x.step, x.accumulator, *((use.register, use.word, use.byte_id, use.thread_id) for use in (x.a, x.b)))
        for x in FULL.issues()
    ]
    assert found == expected
    assert (len(found), FULL.threads, FULL.shared_bytes) == (128, 128, 73_728)


def test_serpentine_reverses_m_on_odd_columns():
    issues = replace(FULL, order="serpentine").issues()
    assert [issue.a.register // 4 for issue in issues] == [0, 1, 2, 3, 3, 2, 1, 0] * 16
    assert [issue.b.register // 2 for issue in issues] == [j for j in range(8) for _ in range(4)] * 4
    assert set(issues) == set(FULL.issues())


@pytest.mark.parametrize(
    "tile",
    [
        FULL,
        replace(FULL, order="serpentine"),
        Tile(ATOM, (256, 128, 64), (4, 2)),
        Tile(ATOM, (64, 32, 128), (2, 2)),
        Tile(ATOM, (64, 64, 512), (1, 4)),
        Tile(ATOM, (384, 16, 192), (8, 1)),
        Tile(ATOM, (128, 8, 256), (4, 1)),
    ],
    ids=lambda tile: f"{tile.shape}-{tile.warps}-{tile.order}",
)
def test_every_lane_gets_its_row_and_column(tile):
    held = sm120.check_issues(tile.issues(), tile.shape)
    owners = tile.accumulator_owner(*torch.tensor(list(held.values())).T)
    assert torch.equal(torch.stack(owners, dim=1), torch.tensor(list(held)))
    assert torch.stack(tile.grid.c_position(*owners), dim=1).tolist() == list(map(list, held.values()))


@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda use: replace(use, thread_id=use.thread_id ^ 1), "wrong scale"),
        (lambda use: replace(use, byte_id=1), "wrong scale"),
        (lambda use: replace(use, scale_offsets=tuple(x ^ 4 for x in use.scale_offsets)), "wrong scale"),
        (lambda use: replace(use, code_offsets=use.code_offsets[::-1]), "wrong codes"),
    ],
)
def test_the_oracle_finds_one_fault_in_the_contract(side, fault, message):
    issues = FULL.issues()
    issues[13] = replace(issues[13], **{side: fault(getattr(issues[13], side))})
    with pytest.raises(sm120.WrongOperand, match=f"{side.upper()}: .*{message}"):
        sm120.check_issues(issues, FULL.shape)


def test_the_oracle_finds_a_lost_issue():
    with pytest.raises(sm120.WrongOperand, match="twice or never"):
        sm120.check_issues(FULL.issues()[:-1], FULL.shape)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stages": 3}, "110,592 bytes.*101,376.*stages=2"),
        ({"shape": (128, 128, 1024)}, "101,376; use a smaller tile"),
        ({"shape": (120, 128, 256)}, "nearest legal M is 128"),
        ({"shape": (128, 80, 256)}, "nearest legal N is 64"),
        ({"shape": (16, 128, 256)}, "nearest legal M is 32"),
        ({"warps": (3, 2)}, "nearest legal M is 384"),
        ({"shape": (128, 128, 200)}, "nearest legal K is 192"),
        ({"shape": (128, 128, 16)}, "nearest legal K is 64"),
        ({"warps": (1, 2)}, "registers in each thread, which has 255"),
        ({"shape": (256, 256, 64), "warps": (4, 4)}, "registers in each thread, which has 128"),
        ({"warps": (8, 8)}, "2048 threads.*28 warps"),
        ({"shape": (128, 128)}, "3 positive ints"),
        ({"warps": (0, 2)}, "2 positive ints"),
        ({"stages": 0}, "positive int"),
        ({"order": "zigzag"}, "serpentine"),
    ],
)
def test_a_tile_refuses_what_does_not_divide_or_fit(change, message):
    with pytest.raises(ValueError, match=message):
        replace(FULL, **change)
