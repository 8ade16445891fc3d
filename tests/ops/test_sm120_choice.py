"""The SM120 chooser, and `linear` on what it chooses."""

import math
from collections import Counter

import pytest
import torch

import tl_blockscaled as bs
from maint.sm120_table import table
from tests.oracles.products import exact_operand
from tl_blockscaled.backends import choose as chooser
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.kernels.sm120 import GemmConfig, gemm
from tl_blockscaled.runtime import Target
from tl_blockscaled.specs.gemm import GemmSpec
from tl_blockscaled.testing import lower, parse_issues

SHAPES = ((8192, 8192), (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))


def backend_of(n, k, a, w, sms):
    return backend_for(GemmSpec(n, k, a, w), Target("sm_120a", sms))


def choose(backend, m):
    return chooser.choose(backend, m).public_tile


def menu(backend):
    return [config.public_tile for config in chooser.configs_for_all_m(backend)]


def busy(tile, m, n, k, sms):
    """Deals out the steps as the docs say."""
    rows, columns = (n, m) if tile.swapped else (m, n)
    tiles, steps = math.ceil(rows / tile.m) * math.ceil(columns / tile.n), math.ceil(k / tile.k)
    waves, rest = divmod(tiles, sms)
    last_wave = math.ceil(rest * steps / sms) if tile.split_k else steps * (rest > 0)
    return tiles * steps / (sms * (waves * steps + last_wave))


@pytest.mark.parametrize("sms", [48, 170, 188])
def test_four_fifths_of_the_sms_are_busy_at_every_m(sms):
    for n, k in SHAPES:
        backend = backend_of(n, k, bs.NVFP4, bs.NVFP4, sms)
        for m in range(1, 8193):
            tile = choose(backend, m)
            assert busy(tile, m, n, k, sms) >= 0.8, (n, k, m, tile)
            assert tile.blocks == sms
            assert tile.swapped == (m <= 64)
            assert not tile.swapped or m <= tile.n < max(2 * m, 9)


@pytest.mark.parametrize(("a", "w"), [(bs.NVFP4, bs.NVFP4), (bs.MXFP8, bs.MXFP4), (bs.MXFP4, bs.MXFP6_E2M3)])
@pytest.mark.parametrize(("n", "k"), [(1, 64), (576, 1536), (151_936, 896)])
def test_a_short_menu_serves_every_m(a, w, n, k):
    backend = backend_of(n, k, a, w, 84)
    chosen = Counter(choose(backend, m) for m in (*range(1, 70), 129, 1000, 8193, 10**6, 2**31 - 2**16))
    assert set(chosen) <= set(menu(backend))
    assert len(menu(backend)) <= 10
    assert all(
        (tile.atom.a.format, tile.atom.b.format) == ((w, a) if tile.swapped else (a, w)) for tile in chosen
    )


def test_a_large_square_takes_the_full_tile_and_a_short_k_is_not_split():
    assert choose(backend_of(8192, 8192, bs.NVFP4, bs.NVFP4, 170), 8192).shape == (128, 128, 256)
    assert not choose(backend_of(576, 256, bs.NVFP4, bs.NVFP4, 170), 1).split_k


def test_the_printed_table_gives_each_tile_and_its_busy_share():
    rows = [line.split(" | ") for line in table().splitlines() if line.startswith("| 1 |")]
    # 4096 x 4096 has 64 tiles of 16 steps. On 48, 170 and 188 SMs the longest block takes 22, 7 and 6.
    assert [row[3] for row in rows] == [f"64x8x256 split, {share}%" for share in (97, 86, 91)]


def test_explain_names_the_schedule_and_the_busy_share():
    a, w = (bs.quantize(torch.ones(rows, 4096), "nvfp4") for rows in (3, 4096))
    told = bs.explain(a, w, arch="sm_120a")
    assert told.kernel == "block-scaled persistent GEMM, operands swapped, split K"
    assert told.tile == "64x8x256"
    assert "86% of 170 SMs" in told  # 64 tiles of 16 steps, and 7 steps in the longest block.


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_linear_splits_k_among_all_sms_exactly(device):
    (a, a_values), (w, w_values) = exact_operand(3, 4096, 1, 0.25), exact_operand(1200, 4096, 2, 2.0)
    bias = torch.arange(1200.0)
    assert "split K" in bs.explain(a, w, arch="sm_121a")
    out = bs.linear(a.to(device), w.to(device), bias.to(device), emulate="sm_121a")
    assert torch.equal(out.cpu(), (a_values @ w_values.T + bias).float().bfloat16())


@pytest.mark.gpu
def test_a_chain_of_dependent_launches_gives_the_same_bits_every_time():
    torch.manual_seed(0)
    w = bs.quantize(torch.randn(4096, 4096, device="cuda") / 64, "nvfp4")
    x = torch.randn(5, 4096, device="cuda").bfloat16()

    def chain(wait):
        y = x
        for _ in range(4):
            a = bs.quantize(y, "nvfp4")
            wait()
            y = bs.linear(a, w, emulate="sm_120a")
            wait()
        return y

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(lambda: None)
    for _ in range(3):
        graph.replay()
        assert torch.equal(replayed, expected)
        assert torch.equal(chain(lambda: None), expected)
    assert 0.5 < expected.float().std() < 2


@pytest.mark.parametrize("m", [3, 48 * 8])
def test_a_split_kernel_lowers_for_a_fixed_m_even_with_nothing_to_split(m):
    tile = choose(backend_of(1200, 4096, bs.NVFP4, bs.NVFP4, 48), 3)
    lowered = lower(gemm(GemmConfig(64, 512, m, tile=tile)), "sm_121a")
    assert [launch.grid[0] for launch in lowered.launches] == ([2, 1] if m == 3 else [48, 1])
    assert parse_issues(lowered) == tile.issues()
