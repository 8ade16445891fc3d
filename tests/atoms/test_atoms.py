import itertools
from dataclasses import replace

import pytest
import torch

from tests.oracles import sm120
from tl_blockscaled import NVFP4
from tl_blockscaled.atoms import LaneMap, find_atom
from tl_blockscaled.layouts import Digit

ATOM = find_atom("sm_120a", NVFP4, NVFP4)


def test_the_nvfp4_atom_serves_both_architectures():
    assert find_atom("sm_121a", "nvfp4", "nvfp4") is ATOM
    assert (ATOM.m, ATOM.n, ATOM.k, ATOM.lanes) == (16, 8, 64, 32)
    assert (ATOM.a.registers, ATOM.b.registers, ATOM.c.elements) == (4, 2, 4)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120"])
def test_a_missing_atom_names_those_that_exist(arch):
    with pytest.raises(ValueError, match=f"'{arch}'.*nvfp4 x nvfp4 on sm_120a and sm_121a"):
        find_atom(arch, NVFP4, NVFP4)


@pytest.mark.parametrize(("operand", "position"), [(ATOM.a, sm120.a_position), (ATOM.b, sm120.b_position)])
def test_codes_lie_where_the_isa_puts_them(operand, position):
    for lane, register, nibble in itertools.product(range(32), range(operand.registers), range(8)):
        expected = position(lane, register, nibble)
        assert operand.codes.position(lane, 8 * register + nibble) == expected
        assert operand.codes.owner(*expected) == (lane, 8 * register + nibble)


def test_sums_lie_where_the_isa_puts_them():
    lane, register = torch.arange(32)[:, None], torch.arange(4)
    assert all(map(torch.equal, ATOM.c.position(lane, register), sm120.c_position(lane, register)))


@pytest.mark.parametrize(("operand", "source"), [(ATOM.a, sm120.a_scale_lane), (ATOM.b, sm120.b_scale_lane)])
def test_selectors_pick_the_lanes_that_hold_the_rows(operand, source):
    for first in range(0, 32, operand.rows):
        byte_id, thread_id = operand.selectors(first, 0)
        for row, block in itertools.product(range(operand.rows), range(4)):
            assert operand.scales.position(source(row, thread_id), byte_id + block) == (first + row, block)


def test_a_lane_map_must_cover_its_matrix():
    with pytest.raises(ValueError, match="overlap or leave a gap"):
        LaneMap(lane=(Digit("row", 1, 8), Digit("col", 4, 4)), element=(Digit("col", 1, 2),))


def test_an_atom_checks_that_its_maps_agree():
    with pytest.raises(ValueError, match=r"is not C \(16, 8\)"):
        replace(ATOM, b=ATOM.a)
    wave = LaneMap(lane=(Digit("row", 1, 16), Digit("col", 2, 4)), element=(Digit("col", 1, 2),))
    with pytest.raises(ValueError, match=r"\[32, 64\] lanes"):
        replace(ATOM, c=wave)
