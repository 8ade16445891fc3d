"""A transposed B, formats and layouts of an author's own, and sums as the next product's operand."""

from dataclasses import replace

import numpy as np
import pytest
import tilelang.language as T
import torch

import tl_blockscaled as bs
from tests.macros.places import GPU, SM120, place_of, run
from tests.macros.sources import PLAIN, exact
from tests.oracles.products import ELEMENTS
from tests.oracles.quantizer import quantized_values
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.formats import E2M1, UE8M0, Format, Quantizer
from tl_blockscaled.layouts import Digit, Layout
from tl_blockscaled.macros import BlockMma, Storage
from tl_blockscaled.testing import lower, parse_issues
from tl_blockscaled.tiling import Tile

M, N, K = 40, 96, 208
BY_COLUMN = Layout("by column", ("row", "col"), (Digit("col"), Digit("row")))


def product(place, mma, x, w):
    tile, is_transposed = mma.tile, mma.tile.atom.b.transposed

    @T.prim_func
    def kernel(
        A: mma.a.codes(M, K),
        SFA: mma.a.scales(M, K),
        B: mma.b.codes(*w.shape),
        SFB: mma.b.scales(*w.shape),
        Y: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(M, tile.m), T.ceildiv(N, tile.n), threads=tile.threads) as (bm, bn):
            a, b, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            for step in T.Pipelined(T.ceildiv(K, tile.k), num_stages=2):
                a.load(A, SFA, bm, step)
                b.load(B, SFB, *((step, bn) if is_transposed else (bn, step)))
                mma(a, b, acc)
            T.copy(acc, Y[bm * tile.m, bn * tile.n])

    run(place, kernel, *mma.a.arguments(x), *mma.b.arguments(w), y := torch.empty(M, N))
    return y.double()


@pytest.mark.parametrize(
    ("emulate", "a", "b"),
    [
        ("sm_120a", "bf16", "nvfp4"),
        ("gfx950", "mxfp4", "mxfp8"),
        pytest.param(None, "nvfp4", "mxfp4", marks=GPU.marks),
    ],
)
def test_a_transposed_b_has_its_blocks_along_n(emulate, a, b):
    place, (x, x_values), (w, w_values) = place_of(emulate), exact(a, (M,), K, 0), exact(b, (K,), N, 1)
    mma = BlockMma(Tile(find_atom(place.arch, a, b, transpose_b=True), (32, 64, 64)))
    assert torch.equal(product(place, mma, x, w), x_values @ w_values)


@pytest.mark.parametrize("emulate", [SM120, GPU])
def test_scales_may_lie_in_any_layout_and_codes_by_column(emulate):
    place, (x, x_values), (w, w_values) = (
        place_of(emulate),
        exact("nvfp4", (M,), K, 0),
        exact("nvfp4", (N,), K, 1),
    )
    tile = Tile(find_atom(place.arch, "nvfp4", "nvfp4"), (32, 64, 64))
    mma = BlockMma(tile, a=Storage(BY_COLUMN), b=Storage(order="col_major"))
    assert torch.equal(mma.a.arguments(x)[1], x.scale_bytes().T.flatten())
    assert torch.equal(product(place, mma, x, w), x_values @ w_values.T)


@pytest.mark.parametrize(("emulate", "block"), [("sm_90a", 16), ("gfx1201", 64)])
def test_a_format_of_ones_own_is_multiplied(emulate, block):
    own = Format("mine", E2M1, UE8M0, block, ("even",))
    codes, exponents = torch.randint(16, (N, own.padded(K))), torch.randint(-2, 3, (N, own.blocks(K)))
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).byte()
    w = bs.QuantizedTensor.from_parts(packed, (127 + exponents).byte(), own, shape=(N, K))
    values = (ELEMENTS[codes] * (2.0**exponents).repeat_interleave(block, 1))[:, :K]
    x, x_values = exact("bf16", (M,), K, 0)
    mma = BlockMma(Tile(find_atom(emulate, "bf16", own), (32, 64, 64)))
    assert torch.equal(product(place_of(emulate), mma, x, w), x_values @ values.T)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: find_atom("gfx950", "f16", replace(bs.MXFP4, block_size=16)), "sums of 32 products as f16"),
        (
            lambda: find_atom("gfx950", "bf16", replace(bs.MXFP4, element=bs.INT4.element)),
            "need a float scale",
        ),
        (lambda: find_atom("sm_90a", "bf16", "int4", transpose_b=True), "differ along K"),
        (lambda: Storage(Layout("flat", ("i",), (Digit("i"),))), "a row and a block"),
    ],
)
def test_what_no_kernel_could_take_is_refused_with_the_reason(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse()


def chained(first, second, scaled):
    """The second product's B is the identity, so that it gives the values of its A."""
    m, n, k = first.tile.shape

    @T.prim_func
    def kernel(
        A: first.a.codes(m, k),
        SFA: first.a.scales(m, k),
        B: first.b.codes(n, k),
        SFB: first.b.scales(n, k),
        One: second.b.codes(n, n),
        SFOne: second.b.scales(n, n),
        Scales: T.Tensor((m,), "float32"),
        Y: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(1, threads=first.tile.threads):
            a, b, one = first.a.alloc_shared(), first.b.alloc_shared(), second.b.alloc_shared()
            p, y, scales = (
                first.alloc_accumulator(),
                second.alloc_accumulator(),
                T.alloc_fragment(m, "float32"),
            )
            a.load(A, SFA, 0, 0)
            b.load(B, SFB, 0, 0)
            one.load(One, SFOne, 0, 0)
            first(a, b, p)
            T.copy(Scales, scales)
            second(second.a.from_fragment(p, scales if scaled else None), one, y)
            T.copy(y, Y)

    return kernel


def chain_of(arch, kind, rows, warps, first_warps=None):
    first = BlockMma(
        Tile(find_atom(arch, "mxfp4", "mxfp4"), (rows, 128, 128), first_warps or warps, stages=1)
    )
    atom = find_atom(arch, kind, "nvfp4" if kind == "nvfp4" else "mxfp4")
    return first, BlockMma(Tile(atom, (rows, 128, 128), warps, stages=1))


@pytest.mark.parametrize(
    ("emulate", "kind", "rows", "warps", "first_warps", "stays_in_registers"),
    [
        ("sm_120a", "nvfp4", 128, (4, 1), None, True),
        ("sm_120a", "mxfp4", 32, (2, 1), None, True),
        ("sm_120a", "mxfp6_e2m3", 64, (2, 1), None, True),
        ("sm_120a", "bf16", 32, (2, 1), None, True),
        ("sm_120a", "nvfp4", 64, (4, 1), (2, 2), False),
        ("sm_90a", "mxfp8", 32, (4, 1), None, False),
    ],
)
def test_sums_become_the_next_operand_as_quantize_would_make_them(
    emulate, kind, rows, warps, first_warps, stays_in_registers
):
    first, second = chain_of(emulate, kind, rows, warps, first_warps)
    (x, x_values), (w, w_values) = exact("mxfp4", (rows,), 128, 0), exact("mxfp4", (128,), 128, 1)
    one = bs.quantize(
        6 * torch.eye(128), second.b.tile.format, **({"tensor_scale": 1.0} if kind == "nvfp4" else {})
    )
    scales, y = 1.5 * 2.0 ** torch.randint(-2, 3, (rows,)), torch.empty(rows, 128)
    kernel = chained(first, second, scaled=True)
    given, scales[3] = scales.index_fill(0, torch.tensor(3), 0), 1
    parts = *first.a.arguments(x), *first.b.arguments(w), one.codes, one.scales
    run(place_of(emulate), kernel, *parts, given, y)
    p = (x_values @ w_values.T).float()
    if kind == "nvfp4":
        expected = bs.quantize(p, kind, tensor_scale=scales)
        expected = bs.dequantize(bs.QuantizedTensor(expected.codes, expected.scales, bs.NVFP4, p.shape, None))
    elif kind in PLAIN:
        expected = (p / scales[:, None]).to(PLAIN[kind]).float()
    else:
        expected = quantized_values(p / scales[:, None], Quantizer(kind))
    np.testing.assert_array_equal(y / 6, expected)
    assert ("pieces_shared" not in lower(kernel, emulate).source) == stays_in_registers


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a", "gfx950"])
def test_decoding_atoms_lay_out_their_sums_alike_whatever_they_multiply(arch):
    atoms = (
        find_atom(arch, "mxfp4", "mxfp4", kind="decoding"),
        find_atom(arch, "bf16", "nvfp4", transpose_b=True),
    )
    assert atoms[0].c == atoms[1].c


def test_the_contract_is_read_from_each_of_two_products():
    first, second = chain_of("sm_120a", "nvfp4", 64, (4, 1))
    source = lower(chained(first, second, scaled=False), "sm_120a").source
    assert parse_issues(source) == first.tile.issues() + second.tile.issues(a_in_registers=True)
    assert parse_issues(source, product=1) != second.tile.issues()
    with pytest.raises(ValueError, match="has 2 products"):
        parse_issues(source, product=2)
