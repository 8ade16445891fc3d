"""The cost model and the tuned table."""

import json
from dataclasses import replace

import pytest
import torch

import tl_blockscaled as bs
from tl_blockscaled.backends import tuning
from tl_blockscaled.backends.choose import choose, configs_for_all_m
from tl_blockscaled.backends.decoding.configs import WgmmaConfig
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.runtime import typical_target
from tl_blockscaled.specs.gemm import GemmSpec
from tl_blockscaled.tiling.decoding import FP8_OPERAND, Decoding
from tl_blockscaled.toolchain import compile_kernel

DECODINGS = [
    Decoding(bs.NVFP4),
    Decoding(bs.MXFP4, torch.float16, folded=True),
    Decoding(bs.MXFP4, FP8_OPERAND, folded=True),
    Decoding(bs.MXFP4, FP8_OPERAND, folded=True, fast_accumulation=True),
    Decoding(bs.INT4),
    Decoding(bs.INT4, FP8_OPERAND),
]
every_decoding = pytest.mark.parametrize("decoding", DECODINGS, ids=str)


def on_h100(n, k, decoding, experts=None):
    a = bs.FP8 if decoding.is_fp8 else decoding.operand
    options = {"experts": experts, "storage": decoding, "fast_accumulation": decoding.fast_accumulation}
    return backend_for(GemmSpec(n, k, a, decoding.format, **options), typical_target("sm_90a"))


@every_decoding
@pytest.mark.parametrize(("n", "k"), [(8192, 8192), (2880, 2880), (11008, 5120), (7, 16)])
def test_a_handful_of_legal_tiles_serves_every_m(decoding, n, k):
    backend = on_h100(n, k, decoding)
    chosen = {choose(backend, m) for m in (*range(1, 300), 700, 5000, 10**6)}
    assert chosen <= set(configs_for_all_m(backend))
    assert len(configs_for_all_m(backend)) <= 12
    for tile in backend.candidates(1):
        if isinstance(tile, WgmmaConfig):
            tile.check(decoding)


@every_decoding
def test_no_estimate_beats_the_card(decoding):
    """An H100 reads 3.35 TB/s, and is rated at 989 TFLOP/s in 16 bits and twice that in 8."""
    backend, flops_per_us = on_h100(7168, 5120, decoding), 989e6 * (1 + decoding.is_fp8)
    for m in (1, 37, 700, 8192):
        floor = max(7168 * 5120 / 2 / 3.35e6, 2 * m * 7168 * 5120 / flops_per_us)
        assert floor < backend.cost(choose(backend, m), m) < 2.5 * floor


def test_the_menu_leaves_no_deep_gap_between_its_anchors():
    backend = on_h100(5120, 7168, DECODINGS[0])
    for m in (300, 400, 700):
        best = min(backend.cost(tile, m) for tile in backend.candidates(1))
        assert backend.cost(choose(backend, m), m) < 1.25 * best


def test_few_channels_are_spread_over_the_sms():
    tile = choose(on_h100(4096, 16384, DECODINGS[0]), 64)
    assert 4096 // tile.channels * (64 // tile.tokens) * tile.split_k > 100


def test_every_tuned_entry_names_a_tile_that_is_then_chosen():
    entries = json.loads(tuning.SHIPPED.read_text(encoding="utf-8"))["entries"]
    assert entries
    for entry in entries:
        backends = (on_h100(entry["n"], entry["k"], decoding) for decoding in DECODINGS)
        served = [each for each in backends if each.tuning_key["pipeline"] == entry["pipeline"]]
        assert {str(choose(backend, entry["m"])) for backend in served} == {entry["tile"]}


@pytest.mark.parametrize(
    ("decoding", "experts"),
    [(DECODINGS[5], None), (replace(DECODINGS[1], operand=torch.bfloat16), 32)],
    ids=["promoted", "experts"],
)
def test_the_largest_tiles_neither_spill_nor_wait_for_each_wgmma(decoding, experts):
    backend = on_h100(5760, 2880, decoding, experts)
    kernel = compile_kernel(backend.recipe(choose(backend, 4096)).trace(), "sm_90a")
    assert kernel.resources.spill_bytes == 0
    assert 0 < kernel.sass.count("WARPGROUP.DEPBAR") < kernel.sass.count("GMMA")
