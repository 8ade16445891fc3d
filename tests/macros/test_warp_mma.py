"""One kernel, which knows of an atom only what it asks, on every atom."""

from collections import defaultdict
from functools import cache

import pytest
import tilelang.language as T
import torch

from tests.oracles import operands
from tl_blockscaled import emulate
from tl_blockscaled.atoms import ATOMS, find_atom, find_atoms
from tl_blockscaled.macros import WarpMma
from tl_blockscaled.testing import count_opcodes
from tl_blockscaled.toolchain import arch_of_device, compile_kernel

ROWS = 32
"""Of A and of B: enough for every thread id."""
WAYS = ("by position", "by ldmatrix")


def steps_of(atom):
    """Enough for every byte id."""
    return len(atom.a.byte_ids) if atom.is_scaled else 2


@T.macro
def load_by_position(atom, side, registers, lane, codes, scales, row, k, byte_id, thread_id):
    for n in T.unroll(side.elements):
        down, along = side.position(lane, n)
        registers[n] = registers.read(codes, row + down, k + along)
    if atom.is_scaled:
        for byte in T.unroll(4):
            registers.set_scale(byte, 0xFF)  # NaN, wherever the instruction should not look.
        if side.scale_thread_id(lane) == thread_id:
            for s in T.unroll(atom.scale_count):
                registers.set_scale(byte_id + s, scales[row + side.scale_row(lane), byte_id + s])


@T.macro
def stage(side, codes, first_row, k):
    shared = T.alloc_shared((ROWS, side.matrix_column(side.columns(k))), side.type.dtype)
    for row, column in T.Parallel(ROWS, side.columns(k)):
        shared[row, side.matrix_column(column)] = codes[first_row + row, column]
    return shared


@T.macro
def product(atom, way, A, SFA, B, SFB, C, first):
    """Rows from `first` of A, times as many of B."""
    mma, steps = WarpMma(atom), steps_of(atom)
    lane, a, b = mma.lane(), mma.alloc_a(), mma.alloc_b()
    if way == "by ldmatrix":
        a_shared, b_shared = stage(atom.a, A, first, steps * atom.k), stage(atom.b, B, first, steps * atom.k)
        if atom.is_scaled:
            a.load_scales(SFA, first)
            b.load_scales(SFB, first)
    for i, j in T.grid(ROWS // atom.m, ROWS // atom.n):
        c = mma.alloc_accumulator()
        for step in T.serial(steps):
            row, col, k, byte_id = i * atom.m, j * atom.n, step * atom.k, step * atom.scale_count
            if way == "by ldmatrix":
                a.load_matrix(a_shared, row, k)
                b.load_matrix(b_shared, col, k)
            else:
                load_by_position(atom, atom.a, a, lane, A, SFA, first + row, k, byte_id, i)
                load_by_position(atom, atom.b, b, lane, B, SFB, first + col, k, byte_id, j)
            if atom.is_scaled:
                mma(a, b, c, (byte_id, i), (byte_id, j))
            else:
                mma(a, b, c)
        for n in T.unroll(atom.c.elements):
            down, across = atom.c.position(lane, n)
            C[WAYS.index(way), first + i * atom.m + down, j * atom.n + across] = c[n]


def products(atoms):
    """Atoms whose buffers have the same dtypes share a kernel, which saves compiling."""
    rows, first = ROWS * len(atoms), atoms[0]

    def all_of(*buffers):
        for number, atom in enumerate(atoms):
            for way in WAYS:
                product(atom, way, *buffers, number * ROWS)

    @T.prim_func
    def main(
        A: T.Tensor((rows, 128), first.a.type.dtype),
        SFA: T.Tensor((rows, 4), "uint8"),
        B: T.Tensor((rows, 128), first.b.type.dtype),
        SFB: T.Tensor((rows, 4), "uint8"),
        C: T.Tensor((len(WAYS), rows, ROWS), first.accumulator),
    ):
        with T.Kernel(1, threads=first.lanes):
            all_of(A, SFA, B, SFB, C)

    return main


def operand(atom, side, seed):
    k = steps_of(atom) * atom.k
    if atom.is_scaled:
        codes, scales, values = operands.scaled(side.name, ROWS, k, seed)
    else:
        (codes, values), scales = operands.plain(side.name, ROWS, k, seed), torch.zeros(ROWS, 4).byte()
    padded = torch.zeros(ROWS, 128, dtype=codes.dtype)
    padded[:, : codes.shape[1]] = codes
    return padded, scales, values


def check(atoms, kernel, device="cpu"):
    a, b = (
        [operand(atom, getattr(atom, side), seed + ATOMS.index(atom)) for atom in atoms]
        for side, seed in (("a", 0), ("b", 1000))
    )
    inputs = [torch.cat([each[part] for each in side]).to(device) for side in (a, b) for part in (0, 1)]
    dtype = getattr(torch, atoms[0].accumulator)
    out = torch.full((len(WAYS), ROWS * len(atoms), ROWS), -1, dtype=dtype, device=device)
    kernel(*inputs, out)
    wrong = [
        f"{atom} {way}"
        for way, results in zip(WAYS, out.cpu().double(), strict=True)
        for atom, result, x, y in zip(atoms, results.split(ROWS), a, b, strict=True)
        if not torch.equal(result, x[2] @ y[2].T)
    ]
    assert not wrong


def groups():
    found = defaultdict(list)
    for atom in find_atoms("sm_120a"):
        found[f"{atom.kind}-{atom.a.name}" if atom.kind == "mxf8f6f4" else atom.name].append(atom)
    return found


GROUPS = groups()
SCALED = [atom for atom in find_atoms("sm_120a") if atom.is_scaled]


@cache
def func(name):
    return products(GROUPS[name])


@pytest.mark.parametrize("name", GROUPS)
def test_every_atom_multiplies_in_the_emulator(name):
    check(GROUPS[name], emulate.build(func(name), "sm_120a"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in GROUPS if name.startswith("plain")])
def test_every_plain_atom_multiplies_on_the_gpu(name):
    check(GROUPS[name], compile_kernel(func(name), arch_of_device("cuda")), "cuda")


@pytest.mark.parametrize(
    ("name", "opcode"),
    [("plain_m16n8k32_i8_u8", "IMMA.16832.S8.U8"), ("plain_m16n8k8_tf32_tf32", "HMMA.1688.F32.TF32")],
)
def test_plain_atoms_assemble_for_hopper(name, opcode):
    assert opcode in count_opcodes(compile_kernel(func(name), "sm_90a").sass, modifiers=True)


def one_mma(atom, body, threads=32, dtype=None):
    """`body(mma, a, b, c, X, S)` fills the operands from X, or from its copy S in shared memory."""
    dtype = dtype or atom.a.type.dtype

    @T.prim_func
    def main(X: T.Tensor((32, 64), dtype), C: T.Tensor((32, 16), atom.accumulator)):
        with T.Kernel(1, threads=threads):
            mma, S = WarpMma(atom), T.alloc_shared((32, 64), dtype)
            a, b, c = mma.alloc_a(), mma.alloc_b(), mma.alloc_accumulator()
            T.copy(X, S)
            body(mma, a, b, c, X, S)
            mma.store(c, C, 16 * (T.get_thread_binding() // 32), 8)

    return main


def both_loads_and_a_multiply(mma, a, b, c, X, S):
    a.load_matrix(S)
    b.load_matrix(S)
    if mma.atom.is_scaled:
        a.load_scales(X)
        b.load_scales(X)
    mma(a, b, c)


def test_every_scaled_atom_assembles_to_its_own_instruction():
    def body(_, a, b, c, X, S):
        for mma in map(WarpMma, SCALED):
            sums = mma.alloc_accumulator()
            both_loads_and_a_multiply(mma, mma.alloc_a(), mma.alloc_b(), sums, X, S)
            for n in range(4):
                T.buffer_store(c, c[n] + sums[n], [n])

    counts = count_opcodes(compile_kernel(one_mma(SCALED[0], body), "sm_120a").sass, modifiers=True)
    types = ("E4M3", "E5M2", "E3M2", "E2M3", "E2M1")
    expected = {f"QMMA.SF.16832.F32.{a}.{b}.E8" for a in types for b in types}
    expected |= {"OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X", "OMMA.SF.16864.F32.E2M1.E2M1.E8"}
    assert {opcode for opcode in counts if "MMA" in opcode} == expected
    assert {"LDSM.U4x16P64TO8.M816.4", "LDSM.U6x16P32TO8.M816.2"} <= set(counts)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_warps_load_transposed_and_from_an_offset(device):
    def body(mma, a, b, c, X, S):
        a.load_matrix(S, row=16 * (T.get_thread_binding() // 32), k=8, transposed=True)
        b.load(X, row=3, k=5)
        mma(a, b, c)
        a.gather(lambda row, k: -S[row, k])
        b.load_matrix(S, row=24, k=1, transposed=True)
        mma(a, b, c)

    (x, values), out = operands.plain("bf16", 32, 64, seed=0), torch.zeros(32, 16, device=device)
    main = one_mma(find_atom("sm_90a", "bf16", "bf16"), body, threads=64)
    kernel = (
        emulate.build(main, "sm_90a") if device == "cpu" else compile_kernel(main, arch_of_device(device))
    )
    kernel(x.to(device), out)
    expected = values[8:24, :32].T @ values[3:11, 5:21].T - (values[:16, :16] @ values[1:17, 24:32]).repeat(
        2, 1
    )
    assert torch.equal(out.cpu().double(), torch.cat([torch.zeros(32, 8), expected], 1))


def selecting(*selectors):
    def body(mma, a, b, c, X, S):
        both_loads_and_a_multiply(mma, a, b, c, X, S)
        mma(a, b, c, *selectors)

    return body


@pytest.mark.parametrize(
    ("name", "misuse", "error", "message"),
    [
        ("f16", {"threads": 48}, ValueError, "a multiple of 32, not 48"),
        ("f16", {"dtype": "bfloat16"}, TypeError, "S must be a matrix of float16, not bfloat16"),
        ("f16", {"body": lambda mma, a, b, c, X, S: a.load_matrix(X)}, TypeError, "X is global; use `load`"),
        ("f16", {"body": lambda mma, a, b, c, X, S: a.load_matrix(S, k=4)}, ValueError, "multiple of 8"),
        ("f16", {"body": lambda mma, a, b, c, X, S: a.load(X[0, 0])}, TypeError, "a whole buffer"),
        ("f16", {"body": lambda mma, a, b, c, X, S: mma(b, a, c)}, TypeError, r"mma.alloc_a\(\)"),
        ("f16", {"body": lambda mma, a, b, c, X, S: mma(a, b, S)}, TypeError, "alloc_accumulator"),
        ("f16", {"body": selecting((0, 1))}, ValueError, "has no scales to select"),
        ("u8", {"body": lambda mma, a, b, c, X, S: a.load_scales(X)}, ValueError, "u8 operand has no scales"),
        ("u8", {"body": lambda mma, a, b, c, X, S: a.load_matrix(S, 0, 0, True)}, ValueError, "only 16-bit"),
        ("mxfp4", {"body": lambda mma, a, b, c, X, S: mma(a, b, c)}, ValueError, "before its `load_scales`"),
        ("mxfp4", {"body": selecting((1, 0))}, ValueError, r"a's byte id must be one of \[0, 2\], not 1"),
        ("mxfp8", {"body": selecting((3, 2))}, ValueError, r"a's thread id must be one of \[0, 1\], not 2"),
    ],
)
def test_misuse_fails_while_tracing(name, misuse, error, message):
    with pytest.raises(error, match=message):
        one_mma(find_atom("sm_120a", name, name), **{"body": both_loads_and_a_multiply, **misuse})
