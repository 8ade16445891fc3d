"""Single instructions. The host deals the scaled MFMA's registers out as the manual says."""

import itertools

import numpy as np
import pytest
import tilelang.language as T
import torch

from tests.amd.assembly import scaled_mfmas
from tests.oracles import amd, operands
from tl_blockscaled import emulate
from tl_blockscaled.atoms import find_atom, find_atoms
from tl_blockscaled.macros import CooperativeMma, WarpMma
from tl_blockscaled.toolchain import compile_kernel

NAMES = list(amd.MFMA_NUMBERS)
# Each pair of formats, with a pair of scale bytes. Between them they have all 16 of those.
ISSUES = [(a, b, n % 4, n // 4 % 4) for n, (a, b) in enumerate(itertools.product(NAMES, repeat=2))]


@T.prim_func
def every_pair(Registers: T.Tensor((25, 2, 64, 12), "uint32"), C: T.Tensor((25, 64, 4), "float32")):
    with T.Kernel(1, threads=64):
        lane = T.get_thread_binding()
        for n, (a_name, b_name, a_byte, b_byte) in tuple(enumerate(ISSUES)):
            mma = WarpMma(find_atom("gfx950", a_name, b_name))
            a, b, c = mma.alloc_a(), mma.alloc_b(), mma.alloc_accumulator()
            for side, operand in ((0, a), (1, b)):
                for r in T.unroll(operand.operand.registers):
                    operand.registers[r] = Registers[n, side, lane, r]
                for byte in T.unroll(4):
                    operand.set_scale(byte, Registers[n, side, lane, 8 + byte])
            mma(a, b, c, (a_byte, 0), (b_byte, 0))
            for r in T.unroll(4):
                C[n, lane, r] = c[r]


def dealt(name, byte, seed):
    """Each lane's registers and scale bytes, of which only `byte` is right, and the operand's values."""
    codes, scales, values = (part.numpy() for part in operands.scaled(name, 16, 128, seed))
    bits, lane = amd.BITS[name], np.arange(64)[:, None]
    elements = np.unpackbits(codes, axis=1, bitorder="little").reshape(16, 128, bits)
    held = elements[amd.operand_position(128, bits, lane, np.arange(32))].reshape(64, -1)
    registers = np.full((64, 12), 0xFF, np.uint32)
    registers[:, :bits] = np.packbits(held, axis=1, bitorder="little").view(np.uint32)
    registers[:, 8 + byte] = scales[lane % 16, lane // 16][:, 0]
    return registers, values


def test_every_pair_multiplies_with_the_chosen_scale_bytes():
    sides = [(dealt(a, i, 2 * n), dealt(b, j, 2 * n + 1)) for n, (a, b, i, j) in enumerate(ISSUES)]
    c = torch.empty(25, 64, 4)
    emulate.build(every_pair, "gfx950")(torch.from_numpy(np.array([[a[0], b[0]] for a, b in sides])), c)
    place = amd.sum_position(64, np.arange(64)[:, None], np.arange(4))
    assert (c.numpy() == np.array([(a[1] @ b[1].T)[place] for a, b in sides])).all()


def test_every_pair_is_assembled_with_its_formats_and_op_sel():
    expected = [(amd.MFMA_NUMBERS[a], amd.MFMA_NUMBERS[b], i, j) for a, b, i, j in ISSUES]
    assert sorted(scaled_mfmas(compile_kernel(every_pair, "gfx950").assembly)) == sorted(expected)


def one_side_scaled(constant=True):
    mma = WarpMma(find_atom("gfx950", "e5m2", "mxfp6_e3m2"))

    @T.prim_func
    def kernel(
        A: T.Tensor((16, 128), "float8_e5m2"),
        B: T.Tensor((32, 96), "uint8"),
        SFB: T.Tensor((32, 4), "uint8"),
        C: T.Tensor((16, 16), "float32"),
        rows: T.int32,
    ):
        with T.Kernel(1, threads=64):
            a, b, c = mma.alloc_a(), mma.alloc_b(), mma.alloc_accumulator()
            a.load(A)
            b.load(B, 16)
            b.load_scales(SFB)
            mma(a, b, c, b_selectors=(1 if constant else rows, 0))
            if mma.lane() // 16 * 4 < rows:
                mma.store(c, C)

    return kernel


def test_an_operand_without_scales_is_multiplied_by_one():
    (a, a_values), (*b, b_values) = (
        operands.plain("e5m2", 16, 128, 0),
        operands.scaled("mxfp6_e3m2", 32, 128, 1),
    )
    c = torch.empty(16, 16)
    emulate.build(one_side_scaled(), "gfx950")(a, *b, c, 16)
    assert torch.equal(c.double(), a_values @ b_values[16:].T)


def test_the_mfma_has_its_constant_scale_in_a_vector_register_and_runs_in_all_lanes():
    before, _, after = compile_kernel(one_side_scaled(), "gfx950").assembly.partition("\tv_mfma_scale")
    a_scale = after.split(", ")[4]
    assert f"v_mov_b32_e32 {a_scale}, 0x7f7f7f7f" in before
    assert ("saveexec" in before, "saveexec" in after) == (False, True)


def test_an_op_sel_that_is_no_constant_is_refused():
    with pytest.raises(TypeError, match="op_sel is part of the instruction"):
        one_side_scaled(constant=False)


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
def test_every_plain_atom_multiplies_fragments_and_is_assembled(arch):
    atoms = [atom for atom in find_atoms(arch) if not atom.is_scaled]
    lanes, k = atoms[0].lanes, max(atom.k for atom in atoms)

    @T.prim_func
    def kernel(
        A: T.Tensor((16, k), "float32"), B: T.Tensor((k, 16), "float32"), C: T.Tensor((6, 256), "float32")
    ):
        with T.Kernel(1, threads=lanes):
            for n, atom in tuple(enumerate(atoms)):
                mma = CooperativeMma(atom)
                a, b, c = mma.alloc_a(), mma.alloc_b(), mma.alloc_c()
                mma.load(a, A)
                mma.load(b, B)
                mma(a, b, c)
                mma.store(c, C, 256 * n, 16)

    (a, _), (b, _), c = (
        operands.plain("tf32", 16, k, 0),
        operands.plain("tf32", k, 16, 1),
        torch.empty(6, 256),
    )
    emulate.build(kernel, arch)(a, b, c)
    assert torch.equal(c, torch.stack([(a[:, : atom.k] @ b[: atom.k]).flatten() for atom in atoms]))
    assembly = compile_kernel(kernel, arch).assembly
    assert [atom for atom in atoms if f"\t{atom.instruction} " not in assembly] == []
