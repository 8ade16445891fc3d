"""The cost model and the tuned table."""

import json

import pytest
import torch

import tl_blockscaled as bs
from tl_blockscaled.kernels.fusion import Fusion
from tl_blockscaled.kernels.gemm.wgmma.tile import WgmmaTile
from tl_blockscaled.ops.choice import Shape, candidates, choose, menu, microseconds, tuned
from tl_blockscaled.ops.launch import Call
from tl_blockscaled.ops.target import typical_target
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


def on_h100(n, k, decoding):
    return Shape(n, k, decoding, repacked=True, sm_count=132, has_wgmma=True)


@every_decoding
@pytest.mark.parametrize(("n", "k"), [(8192, 8192), (2880, 2880), (11008, 5120), (7, 16)])
def test_a_handful_of_legal_tiles_serves_every_m(decoding, n, k):
    shape = on_h100(n, k, decoding)
    chosen = {choose(shape, m) for m in (*range(1, 300), 700, 5000, 10**6)}
    assert chosen <= set(menu(shape))
    assert len(menu(shape)) <= 8
    for tile in candidates(shape):
        if isinstance(tile, WgmmaTile):
            tile.check(decoding)


@every_decoding
def test_no_estimate_beats_the_card(decoding):
    """An H100 reads 3.35 TB/s, and is rated at 989 TFLOP/s in 16 bits and twice that in 8."""
    shape, flops_per_us = on_h100(7168, 5120, decoding), 989e6 * (1 + decoding.is_fp8)
    for m in (1, 37, 700, 8192):
        floor = max(7168 * 5120 / 2 / 3.35e6, 2 * m * 7168 * 5120 / flops_per_us)
        assert floor < microseconds(shape, choose(shape, m), m) < 2.5 * floor


def test_the_menu_leaves_no_deep_gap_between_its_anchors():
    shape = on_h100(5120, 7168, DECODINGS[0])
    for m in (300, 400, 700):
        best = min(microseconds(shape, tile, m) for tile in candidates(shape))
        assert microseconds(shape, choose(shape, m), m) < 1.25 * best


def test_few_channels_are_spread_over_the_sms():
    tile = choose(on_h100(4096, 16384, DECODINGS[0]), 64)
    assert 4096 // tile.channels * (64 // tile.tokens) * tile.split_k > 100


def test_every_tuned_entry_names_a_tile_that_is_then_chosen():
    table, seen = json.loads(tuned.TABLE.read_text(encoding="utf-8")), set()
    for key, winners in table.items():
        n, k = map(int, key.split()[-1].split("x"))
        for shape in (on_h100(n, k, decoding) for decoding in DECODINGS):
            if tuned.key_of(shape) == key:
                seen.add(key)
                assert {m: tuned.name_of(choose(shape, int(m))) for m in winners} == winners
    assert seen == set(table) != set()


@pytest.mark.parametrize(
    ("kind", "decoding", "fusion"),
    [(bs.FP8, DECODINGS[5], None), (torch.bfloat16, DECODINGS[1], Fusion("sm_90a", experts=32))],
    ids=["promoted", "experts"],
)
def test_the_largest_tiles_neither_spill_nor_wait_for_each_wgmma(kind, decoding, fusion):
    operands = (kind, decoding.format, decoding, None, None, None, torch.bfloat16)
    problem = Call(typical_target("sm_90a"), 5760, 2880, *operands, fusion=fusion).problem
    kernel = compile_kernel(problem.prim_func(problem.tile(4096)), "sm_90a")
    assert kernel.resources.spill_bytes == 0
    assert 0 < kernel.sass.count("WARPGROUP.DEPBAR") < kernel.sass.count("GMMA")
