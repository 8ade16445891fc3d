import itertools
from dataclasses import replace

import pytest
import torch

from tests.oracles import operands, sm120
from tl_blockscaled import NVFP4
from tl_blockscaled.atoms import ATOMS, LaneMap, find_atom, find_atoms
from tl_blockscaled.layouts import Digit

ATOM = find_atom("sm_120a", NVFP4, NVFP4)


def test_the_nvfp4_atom_serves_both_architectures():
    assert find_atom("sm_121a", "nvfp4", "nvfp4") is ATOM
    assert (ATOM.m, ATOM.n, ATOM.k, ATOM.lanes) == (16, 8, 64, 32)
    assert (ATOM.a.registers, ATOM.b.registers, ATOM.c.elements) == (4, 2, 4)


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
def test_a_missing_atom_names_those_that_exist(arch):
    with pytest.raises(ValueError, match=f"'{arch}'.*nvfp4 x nvfp4 on sm_120a, .* and sm_110a"):
        find_atom(arch, NVFP4, NVFP4)


def test_the_table_has_every_instruction_and_no_other():
    plain = ["m16n8k8.row.col.f32.tf32.tf32.f32"]
    plain += [f"m16n8k16.row.col.f32.{name}.{name}.f32" for name in ("f16", "bf16")]
    for c, types in (("f32", ("e4m3", "e5m2")), ("s32", ("s8", "u8"))):
        plain += [f"m16n8k32.row.col.{c}.{a}.{b}.{c}" for a in types for b in types]
    rows = [(64, "mxf4nvf4", 4, "e2m1", "e2m1", "ue4m3")]
    rows += [(64, kind, 2, "e2m1", "e2m1", "ue8m0") for kind in ("mxf4", "mxf4nvf4")]
    rows += [(32, "mxf8f6f4", 1, a, b, "ue8m0") for a in sm120.BITS for b in sm120.BITS]
    scaled = [
        "m16n8k{}.row.col.kind::{}.block_scale.scale_vec::{}X.f32.{}.{}.f32.{}".format(*row) for row in rows
    ]
    for arch, expected in (("sm_90a", plain), ("sm_120a", plain + scaled), ("sm_121a", plain + scaled)):
        found = [atom.instruction.removeprefix("mma.sync.aligned.") for atom in find_atoms(arch)]
        assert sorted(found) == sorted(expected)
    assert len({atom.name for atom in ATOMS}) == len(ATOMS)


@pytest.mark.parametrize("name", ["f16", "fp16", "FP16", "float16", torch.float16], ids=str)
def test_float16_goes_by_each_name_that_the_ops_take(name):
    assert find_atom("sm_90a", name, name).instruction.endswith("m16n8k16.row.col.f32.f16.f16.f32")


def test_atoms_are_found_by_types_shape_and_kind():
    assert find_atom("sm_90a", torch.float8_e4m3fn, "E5M2").name == "plain_m16n8k32_e4m3_e5m2"
    assert find_atom("sm_90a", "int8", torch.uint8).accumulator == "int32"
    assert [atom.kind for atom in find_atoms("sm_120a", "mxfp4", "mxfp4")] == ["mxf4", "mxf4nvf4", "mxf8f6f4"]
    assert find_atom("sm_120a", "mxfp4", "mxfp4").kind == "mxf4"
    assert find_atom("sm_120a", "mxfp4", "mxfp4", shape=(16, 8, 32)).kind == "mxf8f6f4"
    assert find_atom("sm_120a", "mxfp4", "mxfp4", kind="mxf4nvf4").scale_count == 2
    assert find_atoms("sm_90a", "mxfp8") == find_atoms(a="int4") == ()


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (("sm_90a", "f16", "f16"), {"shape": (16, 16, 16)}, ValueError, r"at shape=\(16, 8, 16\)"),
        (("sm_90a", "e4m3", "f16"), {}, ValueError, "e4m3 goes with e4m3 or e5m2"),
        (("sm_90a", "int4", "f16"), {}, ValueError, "its atoms take tf32, f16, .* or u8"),
        (("sm_90a", torch.float32, "tf32"), {}, ValueError, "unknown operand type torch.float32.*tf32"),
        (("sm_90a", 16, "f16"), {}, TypeError, "a name such as 'f16', not 16"),
    ],
)
def test_a_failed_query_names_what_is_near(arguments, options, error, message):
    with pytest.raises(error, match=message):
        find_atom(*arguments, **options)


@pytest.mark.parametrize("atom", find_atoms("sm_120a"), ids=lambda atom: atom.name)
def test_elements_lie_where_the_isa_puts_them(atom):
    lane, width = torch.arange(32)[:, None], atom.k // 8
    for operand, registers, position in ((atom.a, 4, sm120.a_position), (atom.b, 2, sm120.b_position)):
        assert (operand.registers, operand.elements, operand.vector_width) == (
            registers,
            registers * width,
            width,
        )
        n = torch.arange(operand.elements)
        expected = position(lane, n // width, n % width, width)
        for found, wanted in zip(
            (*operand.position(lane, n), *operand.codes.owner(*expected)), (*expected, lane, n), strict=True
        ):
            assert (found == wanted).all()
    register = torch.arange(4)
    assert all(map(torch.equal, atom.c.position(lane, register), sm120.c_position(lane, register)))
    assert (atom.c.elements, atom.c.vector_width) == (4, 2)


@pytest.mark.parametrize(
    ("name", "scale", "byte_ids"),
    [("nvfp4", "ue4m3", [0]), ("mxfp4", "ue8m0", [0, 2]), ("mxfp8", "ue8m0", [0, 1, 2, 3])],
)
def test_selectors_pick_the_lanes_and_bytes_that_hold_the_scales(name, scale, byte_ids):
    atom = find_atom("sm_120a", name, name)
    assert (atom.scale_type.name, atom.scale_count) == (scale, atom.k // operands.FORMATS[name][2])
    for operand, threads, source in ((atom.a, 2, sm120.a_scale_lane), (atom.b, 4, sm120.b_scale_lane)):
        assert (list(operand.byte_ids), list(operand.thread_ids)) == (byte_ids, list(range(threads)))
        for byte_id, thread_id, row in itertools.product(byte_ids, range(threads), range(operand.rows)):
            lane, first = source(row, thread_id), thread_id * operand.rows
            assert operand.selectors(first, byte_id) == (byte_id, thread_id)
            assert (operand.scale_row(lane), operand.scale_thread_id(lane)) == (row, thread_id)
            assert operand.scales.position(lane, byte_id) == (first + row, byte_id)


def test_a_plain_atom_has_no_scales():
    atom = find_atom("sm_90a", "e4m3", "e4m3")
    assert (atom.is_scaled, atom.scale_count, atom.scale_type) == (False, 0, None)
    with pytest.raises(ValueError, match="a plain e4m3 operand has no scales"):
        atom.a.scale_row(0)


def test_a_lane_map_must_cover_its_matrix():
    with pytest.raises(ValueError, match="overlap or leave a gap"):
        LaneMap(lane=(Digit("row", 1, 8), Digit("col", 4, 4)), element=(Digit("col", 1, 2),))


def test_an_atom_checks_that_its_maps_agree():
    with pytest.raises(ValueError, match=r"is not C \(16, 8\)"):
        replace(ATOM, b=ATOM.a)
    wave = LaneMap(lane=(Digit("row", 1, 16), Digit("col", 2, 4)), element=(Digit("col", 1, 2),))
    with pytest.raises(ValueError, match=r"\[32, 64\] lanes"):
        replace(ATOM, c=wave)
