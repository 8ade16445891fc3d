"""The AMD GEMM, emulated and compiled. Sums are exact, so outputs must equal the float64 product.

A seeded sample of the 25 pairs runs by default. For all of them, on both GPUs:
TL_BLOCKSCALED_TEST_ALL=1 maint/test tests/amd
"""

import itertools
import random
from collections import Counter

import pytest
import torch

import tl_blockscaled as bs
from tests.amd.assembly import assert_no_scratch, scaled_mfmas
from tests.oracles import operands
from tests.switch import RUN_ALL
from tl_blockscaled import emulate
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.kernels.amd import GemmConfig, column_major, gemm
from tl_blockscaled.kernels.epilogue import Epilogue
from tl_blockscaled.layouts import MFMA_GROUP
from tl_blockscaled.tiling import Tile
from tl_blockscaled.toolchain import compile_kernel

PAIRS = random.Random(950).sample(list(itertools.product(operands.MX, repeat=2)), 25)
CASES = [("gfx950", *pair, n % 3) for n, pair in enumerate(PAIRS if RUN_ALL else PAIRS[:3])]
CASES += [("gfx1201", *pair, n % 3) for n, pair in enumerate(PAIRS if RUN_ALL else PAIRS[3:4])]

M, N, K = 70, 75, 808
"""Each ends inside a tile, and K inside a block."""


def config_for(arch, a, w, registers=None, k=K, **options):
    tile = Tile(find_atom(arch, a, w), (64, 64, 256 if arch == "gfx950" else 64), registers=registers)
    return GemmConfig(tile, N, k, epilogue=Epilogue("float32"), **options)


def operand(config, name, rows, order, seed):
    codes, scales, values = operands.scaled(name, rows, config.k, seed)
    if order == "col_major":
        codes = column_major(bs.QuantizedTensor.from_parts(codes, scales, name, shape=values.shape))
    # What pads the scales must not be read.
    return codes, ~config.scale_layout.pack(~scales), values


def check(config, m=M, blocks=None, seed=0):
    atom = config.tile.atom
    *a, a_values = operand(config, atom.a.name, m, config.a_order, 0)
    *w, w_values = operand(config, atom.b.name, N, config.w_order, 1)
    out = torch.full((m, N), torch.nan)
    workspace = blocks and config.workspace(blocks, "cpu").fill_(torch.nan)
    emulate.build(gemm(config), atom.archs[0], seed)(*a, *w, None, None, None, out, workspace)
    assert torch.equal(out.double(), a_values @ w_values.T)


@pytest.mark.parametrize(("arch", "a", "w", "prefetch"), CASES)
def test_pairs_with_tails_at_each_prefetch_depth(arch, a, w, prefetch):
    config = config_for(arch, a, w, prefetch=prefetch)
    check(config)
    check(config, m=1, seed=1)


def test_a_split_tile_with_scales_in_the_instructions_order_and_one_turn():
    config = config_for("gfx950", "mxfp8", "mxfp6_e3m2", registers=104, k=160, scale_layout=MFMA_GROUP)
    assert config.tile.subtile == (1, 1)
    check(config)


def test_column_major_operands():
    check(config_for("gfx950", "mxfp6_e2m3", "mxfp4", m=M, a_order="col_major", w_order="col_major"))


def test_column_major_codes_are_those_of_the_transpose():
    q = bs.QuantizedTensor.from_parts(*operands.scaled("mxfp4", 3, 32, 0)[:2], "mxfp4")
    low, high = q.codes[:, 0] & 15, q.codes[:, 0] >> 4
    assert column_major(q)[:2].tolist() == [[low[0] | low[1] << 4, low[2]], [high[0] | high[1] << 4, high[2]]]


STREAM_K = config_for("gfx950", "mxfp4", "mxfp8", stream_k=True)


@pytest.mark.parametrize("blocks", [1, 3, 6, 16, 40])
def test_stream_k_for_any_number_of_blocks(blocks):
    check(STREAM_K, blocks=blocks, seed=blocks)


def test_stream_k_gives_the_same_bits_in_any_order_of_blocks():
    generator, kernel = torch.Generator().manual_seed(0), emulate.build(gemm(STREAM_K), "gfx950")
    spread = torch.logspace(-3, 3, 7).repeat(4).repeat_interleave(32)[:K]
    a = bs.quantize(torch.randn(M, K, generator=generator) * spread, "mxfp4")
    w = bs.quantize(torch.randn(N, K, generator=generator), "mxfp8")

    def run(blocks, seed):
        out, workspace = torch.empty(M, N), STREAM_K.workspace(blocks, "cpu")
        kernel.run(a.codes, a.scales, w.codes, w.scales, None, None, None, out, workspace, seed=seed)
        return out

    assert torch.equal(run(16, seed=1), run(16, seed=2))
    assert not torch.equal(run(16, seed=1), run(1, seed=1)), "the order of these sums does not matter"


def test_each_barrier_of_the_main_loop_is_needed():
    config = config_for(*CASES[1][:3], prefetch=1)
    kernel = emulate.build(gemm(config), "gfx950")
    a, w = (
        operand(config, name, rows, "row_major", 0)[:2]
        for name, rows in zip(CASES[1][1:3], (M, N), strict=True)
    )
    planted = kernel.edited(lambda source: "".join(source.rsplit("__syncthreads();", 1)))
    with pytest.raises(emulate.KernelFault, match="race"):
        planted(*a, *w, None, None, None, torch.empty(M, N), None)


def test_the_full_tile_has_each_op_sel_that_it_should_and_no_scratch():
    compiled = bs.compile_gemm(4096, 7168, a="mxfp8_e5m2", w="mxfp4", arch="gfx950")
    turn = [(1, 4, m % 2 + 2 * k, n % 2 + 2 * k) for k in range(2) for m in range(4) for n in range(4)]
    found = Counter(scaled_mfmas(compiled.assembly))
    assert found == Counter(turn * (found.total() // len(turn)))
    assert found
    assert_no_scratch(compiled)


def test_stream_k_compiles_without_scratch():
    assert_no_scratch(compile_kernel(gemm(STREAM_K), "gfx950"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prefetch": 3}, ValueError, r"prefetch must be one of \(0, 1, 2\)"),
        (
            {"tile": Tile(find_atom("gfx950", "mxfp4", "mxfp4"), stages=1)},
            ValueError,
            "needs a tile with stages=2",
        ),
        ({"tile": Tile(find_atom("sm_120a", "mxfp4", "mxfp4"))}, TypeError, "gfx950 or gfx1201 atom"),
        ({"a_order": "col_major"}, ValueError, "give m"),
        ({"w_order": "T"}, ValueError, "w_order must be one of"),
        ({"k": 0}, ValueError, "k must be a positive int"),
        ({"scale_layout": "mfma"}, TypeError, "must be a Layout"),
    ],
)
def test_a_bad_config_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        GemmConfig(**{"tile": STREAM_K.tile, "n": N, "k": K} | options)
