"""The persistent schedule on all its tiles. A seeded sample, or all with TL_BLOCKSCALED_TEST_ALL=1."""

import itertools
import random
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.kernels.test_sm120_pairs import FULL_EPILOGUE, operand
from tests.oracles import operands, sm120
from tests.roles import EMPTY_WAIT, planting
from tests.switch import RUN_ALL
from tl_blockscaled import emulate
from tl_blockscaled.backends.sm120 import persistent_tiles
from tl_blockscaled.formats import FORMATS
from tl_blockscaled.kernels.epilogue import Epilogue
from tl_blockscaled.kernels.sm120 import GemmConfig, gemm
from tl_blockscaled.testing import SourceError, count_opcodes, main_loop, parse_issues
from tl_blockscaled.toolchain import compile_kernel, nvcc, tools

BLOCKS = 3
PAIRS = [("nvfp4", "nvfp4"), *itertools.product(operands.MX, repeat=2)]


def tiles_of(a, w):
    tiles = persistent_tiles(FORMATS[a], FORMATS[w], 170)
    return {f"{a}-{w}-{tile}".replace(", ", "-").replace(" K", ""): tile for tile in tiles}


TILES = {name: tile for pair in PAIRS for name, tile in tiles_of(*pair).items()}
NVFP4 = [name for name in TILES if name.startswith("nvfp4")]
FULL, NARROWEST = "nvfp4-nvfp4-128x128x256-split", "nvfp4-nvfp4-64x8x256-swapped-split"
# Between them: each width of code on either side, teams that share a tile, and a swap of unlike formats.
MIXED = [
    "mxfp6_e2m3-mxfp4-128x128x128-split",
    "mxfp8-mxfp6_e3m2-128x16x128-swapped",
    "mxfp4-mxfp8_e5m2-64x128x128",
    "mxfp4-mxfp4-128x128x128-split",
]


def names(*sample, more=0):
    drawn = random.Random(6).sample([name for name in NVFP4 if name not in sample], more)
    return pytest.mark.parametrize("name", TILES if RUN_ALL else [*sample, *drawn])


def small_config(name):
    """Eight tiles at the first M of `check_products`. Every axis ends inside a tile, and K inside a word."""
    tile = replace(TILES[name], blocks=BLOCKS)
    n = (7 * tile.m if tile.swapped else 3 * tile.n) + (5 if "64x" in name else 6)
    k = 4 * tile.k + (64 if "mxfp6" in name else 32) - 9
    return GemmConfig(n, k, epilogue=Epilogue("float32", "per_row", "per_row", "float32"), tile=tile)


def check_product(config, m, run, device="cpu"):
    *a, a_values = operand(config.a.name, m, config.k, seed=1)
    *w, w_values = operand(config.w.name, config.n, config.k, seed=2)
    a_scale, w_scale, bias = (
        2.0 ** (torch.arange(m) % 3),
        2.0 ** -(torch.arange(config.n) % 5),
        w_values[:, 0],
    )
    out = torch.full((m, config.n), -1.0, device=device)
    partials = (
        torch.full(config.tile.partials_shape, torch.nan, device=device) if config.tile.split_k else None
    )
    result = run(*(tensor.to(device) for tensor in (*a, *w, a_scale, w_scale, bias.float())), out, partials)
    assert torch.equal(out.cpu(), (a_values @ w_values.T * w_scale * a_scale[:, None] + bias).float())
    return result


def token_counts(tile):
    """For three blocks, these leave two tiles, one tile and no tile to the last wave."""
    return (tile.tokens, tile.tokens + 1, 1) if tile.swapped else (tile.tokens + 2, 1, 2 * tile.tokens + 1)


def test_there_are_twelve_tiles_for_nvfp4_each_with_and_without_split_k():
    wide = ["128x128x256", "128x128x128", "64x128x256", "64x64x256"]
    narrow = [f"{channels}x{tokens}x256-swapped" for channels in (64, 128) for tokens in (8, 16, 32, 64)]
    assert set(NVFP4) == {f"nvfp4-nvfp4-{name}{end}" for name in wide + narrow for end in ("", "-split")}
    assert [TILES[f"nvfp4-nvfp4-{name}"].stages for name in wide] == [2, 5, 3, 4]


@names(FULL, NARROWEST, *MIXED[:2], more=2)
def test_the_product_is_exact_under_several_seeds_and_follows_the_contract(name):
    config = small_config(name)
    tile, kernel = config.tile, emulate.build(gemm(config), "sm_120a")
    for seed, m in enumerate(token_counts(tile)):
        report = check_product(config, m, lambda *args, seed=seed: kernel.run(*args, seed=seed))
        assert not report.unwritten_reads
        assert report.bank_conflicts("ldmatrix") == 0
    issues = parse_issues(kernel.source, {"m": token_counts(tile)[0]})
    assert issues == tile.issues()
    sm120.check_issues(issues, tile.shape)


@pytest.mark.gpu
@names(*NVFP4, *MIXED)
def test_the_product_is_exact_on_the_gpu(name):
    config = small_config(name)
    kernel = emulate.build(gemm(config), "sm_120a")
    for m in token_counts(config.tile):
        check_product(config, m, kernel, "cuda")


def test_only_scale_loads_meet_in_a_bank():
    config = small_config(FULL)
    report = check_product(config, 1, emulate.build(gemm(config), "sm_120a").run)
    requests = {"ldmatrix": 0, "ld.shared": 0}
    for loads in report.shared_loads:
        requests[loads.instruction] += loads.requests
        # The 32 rows of a scale word lie 16 bytes apart, so four lanes share each bank.
        assert loads.conflicts == (3 * loads.requests if loads.buffer.startswith("sf") else 0)
    warp_steps = 4 * 4 * 5
    assert requests == {"ldmatrix": 32 * warp_steps, "ld.shared": 16 * warp_steps}


@pytest.mark.parametrize(
    ("pattern", "kinds"),
    [
        (r"\n *bs_barrier_(sync|arrive)\(.*", ("race", "deadlock")),
        (EMPTY_WAIT, ("race",)),
        (r"tl::fence_proxy_async\(\);", ("race",)),
    ],
    ids=["the teams' turns", "the producer's wait", "the proxy fence"],
)
def test_the_emulator_notices_a_missing_wait(pattern, kinds):
    config = small_config(NARROWEST)
    broken = emulate.build(gemm(config), "sm_120a").edited(planting(pattern, "\n"))
    with pytest.raises(emulate.KernelFault) as caught:
        check_product(config, 9, broken)
    assert caught.value.kind in kinds


def test_the_contract_check_follows_the_ring_and_both_teams():
    source, values = emulate.build(gemm(small_config(NARROWEST)), "sm_120a").source, {"m": 8}
    for fault in ("(threadIdx.x == 200)", "(STEP == 3 && threadIdx.x == 9)"):
        broken = planting(r"(B_WORDS0\[0\] = .*)\] & ", rf"\1 + {fault}] & ", 1)(source)
        with pytest.raises(SourceError, match="differ between turns 0 and"):
            parse_issues(broken, values)
    with pytest.raises(SourceError, match="the value of m is unknown"):
        parse_issues(source)


def compiled(name, arch):
    return compile_kernel(gemm(GemmConfig(4096, 4096, epilogue=FULL_EPILOGUE, tile=TILES[name])), arch)


def launch_registers(kernel):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.binary)
        usage = tools.run([nvcc._find_tool("cuobjdump"), "--dump-resource-usage", file.name])
    return max(map(int, re.findall(r"REG:(\d+)", usage)))


@pytest.mark.parametrize(
    ("name", "arch"),
    list(itertools.product(TILES, ("sm_120a", "sm_121a")))
    if RUN_ALL
    else [(FULL, "sm_120a"), (NARROWEST, "sm_121a"), (MIXED[0], "sm_121a")],
)
def test_it_compiles_to_the_real_instruction_fits_and_follows_the_contract(name, arch):
    tile, kernel = TILES[name], compiled(name, arch)
    loop = main_loop(kernel.sass)
    mmas = [opcode for opcode in count_opcodes(loop, modifiers=True).elements() if "MMA.SF" in opcode]
    assert mmas
    assert len(mmas) % len(tile.issues()) == 0
    assert loop.index("TRYWAIT") < loop.index("LDS")
    assert loop.rindex("LDS") < loop.rindex("SYNCS.ARRIVE")
    assert kernel.resources.spill_bytes == 0
    # Launched with fewer than they trade, 40 + 2 x 232, the consumers would wait for ever.
    if "USETMAXREG" in kernel.sass:
        assert (launch_registers(kernel), kernel.resources.registers) == (168, 232)
    assert kernel.resources.shared_bytes <= 101_376
    assert parse_issues(kernel, {"m": 1}) == tile.issues()
    assert kernel.source.count("cudaGridDependencySynchronize") == 1 + tile.split_k
    assert kernel._files["launcher.cc"].count(b'", true, false}') == 1 + tile.split_k


@pytest.mark.parametrize("name", [FULL, FULL.removesuffix("-split")])
def test_the_main_loop_is_no_longer_than_tilelangs(name):
    counts = count_opcodes(main_loop(compiled(name, "sm_120a").sass))
    assert (counts.pop("OMMA"), counts.pop("LDSM"), counts.pop("LDS")) == (128, 32, 8)
    assert counts.total() - counts["NOP"] <= 52


def test_a_persistent_tile_refuses_by_name():
    with pytest.raises(ValueError, match="takes 4 or 8 warps"):
        replace(TILES[NARROWEST], warps=(2, 1))
    with pytest.raises(ValueError, match="blocks must be a positive int"):
        replace(TILES[FULL], blocks=0)
    with pytest.raises(ValueError, match=r"loads by TMA.*K = 48; leave the tile out"):
        GemmConfig(64, 48, tile=TILES[FULL])
