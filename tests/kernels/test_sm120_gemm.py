import itertools
import re
from functools import cache

import numpy as np
import pytest
import torch

from tests.oracles import sm120
from tests.oracles.products import exact_operand
from tl_blockscaled import NVFP4, emulate
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.kernels.epilogue import Epilogue
from tl_blockscaled.kernels.sm120 import GemmConfig, gemm
from tl_blockscaled.testing import count_opcodes, lower, main_loop, parse_issues
from tl_blockscaled.testing._trace import trace
from tl_blockscaled.tiling import Tile
from tl_blockscaled.toolchain import compile_kernel

ATOM = find_atom("sm_120a", NVFP4, NVFP4)
OMMA = "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"

SQUARE = GemmConfig(n=4096, k=4096)
TAILS = GemmConfig(n=129, k=608, epilogue=Epilogue("float32", "per_row", "per_row", "float16"))
ODD_ROWS = GemmConfig(n=133, k=1040, epilogue=Epilogue("float16", "per_row", "scalar", "bfloat16"))
SHORT = GemmConfig(n=96, k=480, m=200, tile=Tile(ATOM, (64, 32, 128), (2, 2), stages=3, order="serpentine"))
TALL = GemmConfig(n=257, k=128, m=2**24 + 1, tile=Tile(ATOM, (256, 64, 64), (4, 2)))
CONFIGS = {"square": SQUARE, "tails": TAILS, "odd rows": ODD_ROWS, "short": SHORT, "tall": TALL}


@cache
def lowered(config):
    return lower(gemm(config), "sm_120a")


@pytest.mark.parametrize("name", CONFIGS)
def test_the_source_follows_the_contract(name):
    tile, issues = CONFIGS[name].chosen_tile, parse_issues(lowered(CONFIGS[name]))
    assert issues == tile.issues()
    assert len(sm120.check_issues(issues, tile.shape)) == tile.m * tile.n


def test_a_short_tile_reads_its_own_part_of_a_scale_chunk():
    issues = parse_issues(lowered(SHORT), {"blockIdx.x": 5})  # Rows from 64, columns from 64.
    sm120.check_issues(issues, SHORT.tile.shape, first_rows=(64, 64))
    with pytest.raises(sm120.WrongOperand):
        sm120.check_issues(issues, SHORT.tile.shape)


@pytest.mark.parametrize("name", ["tails", "short"])
def test_scales_past_k_are_cleared_inside_the_last_word(name):
    config = CONFIGS[name]
    turns = trace(lowered(config).source, {})
    mmas = list(itertools.chain(*turns))
    per_step = len(turns[0]) * 64 // config.chosen_tile.k
    assert len(turns) == -(-config.k // config.chosen_tile.k)
    # Whole words past K are never copied from global memory: the copy fills them with zeros.
    for index, mma in enumerate(mmas[: -(-config.k // 64) * per_step]):
        valid_bytes = min(4, config.k // 16 - index // per_step * 4)
        for operand in (mma.a, mma.b):
            assert np.all(operand.scales.mask % 2**32 == 256**valid_bytes - 1)


def test_tma_sees_scales_as_chunks_that_end_at_k():
    arguments = re.search(r'create_tiled", \w+, \d+, 3, w_scales, ([\d, ]+)', str(lowered(TAILS).host_mod))
    sizes_strides_box = [128, 10, 2, 4, 512, 5120, 128, 4, 1]
    assert [int(number) for number in arguments[1].split(",")[:9]] == sizes_strides_box


def test_only_rows_that_tma_cannot_address_go_by_cp_async():
    for config, tma in ((SQUARE, True), (TAILS, True), (ODD_ROWS, False)):
        source = lowered(config).source
        assert ("tl::tma_load" in source, "bs_copy_async<8>(" in source) == (tma, not tma)
        assert config.uses_tma == tma


def test_part_of_a_warpgroup_does_not_ask_for_registers():
    source = lowered(GemmConfig(n=16, k=64, tile=Tile(ATOM, (16, 16, 64), (1, 1)))).source
    assert "tl::tma_load" in source
    assert "warpgroup_reg" not in source


def test_each_sum_meets_the_scales_and_bias_of_its_own_row_and_column():
    (a, a_values), (w, w_values) = exact_operand(130, TAILS.k, 0), exact_operand(TAILS.n, TAILS.k, 1)
    a_scale, w_scale = (2.0 ** torch.randint(-3, 4, (rows,)) for rows in (130, TAILS.n))
    bias, out = torch.arange(TAILS.n).half(), torch.full((130, TAILS.n), torch.nan)
    emulate.build(gemm(TAILS), "sm_120a")(a.codes, a.scales, w.codes, w.scales, a_scale, w_scale, bias, out)
    assert torch.equal(out, (a_values @ w_values.T * w_scale * a_scale[:, None] + bias).float())


def test_the_rows_of_a_tall_output_are_addressed_in_64_bits():
    source = lowered(TALL).source
    row = re.search(r"\bout\[.*?(\w+)\)? \* \(int64_t\)257", source)[1]
    assert re.search(rf"int64_t {row} =", source)


def test_more_than_65535_tiles_of_rows_fit_the_grid():
    assert lowered(TALL).launches[0].grid == (65537 * 5, 1, 1)


@pytest.mark.parametrize(
    ("name", "arch"),
    [("square", "sm_120a"), ("square", "sm_121a"), ("tails", "sm_120a"), ("odd rows", "sm_121a")],
)
def test_it_compiles_to_the_real_instruction_and_fits(name, arch):
    kernel = compile_kernel(gemm(CONFIGS[name]), arch)
    assert count_opcodes(kernel.sass, modifiers=True)[OMMA] >= len(CONFIGS[name].chosen_tile.issues())
    assert kernel.resources.spill_bytes == 0
    assert 73_728 <= kernel.resources.shared_bytes <= 101_376


def test_the_main_loop_is_no_longer_than_tilelangs():
    counts = count_opcodes(main_loop(compile_kernel(gemm(SQUARE), "sm_120a").sass))
    assert (counts.pop("OMMA"), counts.pop("LDSM"), counts.pop("LDS")) == (128, 32, 8)
    assert counts.total() - counts["NOP"] <= 52


@pytest.mark.parametrize("sizes", [{"n": 0, "k": 64}, {"n": 8, "k": 64.0}, {"n": 8, "k": 64, "m": 0}])
def test_sizes_must_be_positive_ints(sizes):
    with pytest.raises(ValueError, match="must be a positive int"):
        GemmConfig(**sizes)
