"""Our Hopper kernels on the CPU: as they are, and with faults planted in their source."""

import re
from dataclasses import replace
from functools import cache

import pytest
import torch

import tl_blockscaled as bs
from tests.oracles.products import exact_activations, exact_in
from tests.roles import FULL_WAIT
from tl_blockscaled import emulate
from tl_blockscaled.backends.decoding.configs import WgmmaConfig
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.formats import get_format
from tl_blockscaled.ops.arguments import GemmArguments
from tl_blockscaled.ops.call import Pin, run_gemm
from tl_blockscaled.ops.repacked import RepackedTensor
from tl_blockscaled.runtime import load, target_of
from tl_blockscaled.testing import assert_matches

N, K = 200, 1440
TWO_SMS = replace(target_of(torch.device("cpu"), "sm_90a"), sm_count=2)
"""So that a persistent block takes several tiles."""
SPLIT = WgmmaConfig(tokens=16, consumers=2, fragments=1, split_k=2, blocks_per_sm=2, staggered=True)
TWO_PASSES = WgmmaConfig(tokens=64, fragments=1, records=2, batch=4, overlap=False, staggered=True, passes=2)


@cache
def operands(kind, weights, m, prepared=True):
    (w, w_values), is_quantized = exact_in(weights, N, K, seed=0), isinstance(kind, str)
    a, a_values = (exact_in if is_quantized else exact_activations)(kind, m, K, seed=1)
    w = RepackedTensor(w, get_format(kind) if is_quantized else kind) if prepared else w
    return a, w, a_values @ w_values.T


@pytest.mark.parametrize(
    ("kind", "weights", "m", "prepared", "kernel"),
    [
        (torch.bfloat16, "nvfp4", 1, True, "small-M"),
        (torch.float16, "int4", 300, True, "wgmma"),
        ("fp8", "mxfp4", 300, True, "wgmma"),
        ("fp8", "int4", 11, True, "small-M"),
        (torch.bfloat16, "mxfp8", 300, True, "wgmma"),
    ],
    ids=str,
)
def test_linear_is_exact_with_the_tile_that_it_picks(kind, weights, m, prepared, kernel):
    a, w, expected = operands(kind, weights, m, prepared)
    assert bs.explain(a, w, arch="sm_90a").kernel.startswith(kernel)
    assert_matches(bs.linear(a, w, out_dtype=torch.float32, emulate="sm_90a"), expected)


@pytest.mark.parametrize(
    ("kind", "weights", "prepared", "tile"),
    [
        (torch.bfloat16, "mxfp4", False, WgmmaConfig(tokens=32)),
        ("fp8", "int4", True, WgmmaConfig(tokens=32, fragments=1, records=4, batch=4, staggered=True)),
        ("fp8", "int4", True, TWO_PASSES),
        (torch.bfloat16, "nvfp4", True, SPLIT),
    ],
    ids=str,
)
def test_persistent_blocks_and_clusters_are_exact(kind, weights, prepared, tile):
    a, w, expected = operands(kind, weights, 99, prepared)
    assert_matches(run_gemm(GemmArguments(a, w, None, torch.float32), Pin(TWO_SMS, tile)), expected)


# The text to replace, what replaces it, and what the message must say.
FAULTS = {
    "no wait before A is decoded again": (
        r"tl::warpgroup_wait<1>\(\);",
        "",
        "race .* wgmma .* a wait is missing",
    ),
    "a wait that leaves too many groups": (
        r"warpgroup_wait<1>(?![\s\S]*warpgroup_wait<1>)",
        "warpgroup_wait<2>",
        "race .* writes a register of A while the wgmma",
    ),
    "no wait before the epilogue": (r"tl::warpgroup_wait<0>\(\);", "", "race .* wgmma .* a wait is missing"),
    "an accumulator read in flight": (
        r"(fence_operand\(reinterpret_cast<float\*>\((\w+)[\s\S]*?commit_batch\(\);)",
        r"\1 float early = \2[3];",
        "race .* reads a register of the accumulator while the wgmma",
    ),
    "an operand overwritten in flight": (
        r"(initialize_wgmma_descriptor.*?\*\)(\w+)\)\[[\s\S]*?)(tl::warpgroup_wait<0>\(\);)",
        r"\1 bs_barrier_sync(1, 256); for (int i = 0; i < 8; ++i) ((int *)\2)[512 * i + 31] = 0; \3",
        "race .* writes byte .* while the wgmma .* may still be reading it",
    ),
    "no wait for the stage": (FULL_WAIT, "", "race .* (ldmatrix|wgmma)"),
    "a descriptor past shared memory": (
        r"descriptor<1, 1, 64>",
        "descriptor<1, 1, 9999>",
        "out of bounds .* wgmma",
    ),
    "no proxy fence before a stage is freed": (
        r"tl::fence_proxy_async\(\);",
        "",
        "race .* overwrites .* a fence.proxy.async is missing",
    ),
    "a warp that skips a wgmma": (
        r"(tl::wgmma_rs.*)",
        r"if (threadIdx.x >= 32) \1",
        "divergence .* same warpgroup",
    ),
    "more registers than were given up": (
        "reg_alloc<104>",
        "reg_alloc<112>",
        "deadlock .* to have 112 registers",
    ),
    "a turn never passed on": (
        r"bs_barrier_arrive\(2, 256\);",
        "",
        "deadlock .* on barrier 2, which has 128 of",
    ),
    "no cluster barrier before the sums": (
        r"tl::cluster_sync\(\);",
        "",
        "race .* cluster barrier is missing",
    ),
    "no cluster barrier before the exit": (
        r"tl::cluster_wait\(\);",
        "",
        "race .* exit.* cluster barrier is missing",
    ),
    "a rank outside the cluster": (
        r'"r"\(rank\)',
        '"r"(rank + 1)',
        "illegal operand .* rank 2 of a cluster of 2",
    ),
}


@cache
def split_kernel():
    a, w, _ = operands(torch.bfloat16, "nvfp4", 9)
    return load(backend_for(GemmArguments(a, w, None, torch.float32).spec(), TWO_SMS).recipe(SPLIT))


def edited(pattern, replacement):
    return split_kernel().edited(lambda source: re.sub(pattern, replacement, source))


def check(kernel, seed):
    a, w, expected = operands(torch.bfloat16, "nvfp4", 9)
    out = torch.full((9, N), torch.nan)
    kernel.run(a, w.strips, None, None, None, None, out, seed=seed)
    assert_matches(out, expected)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_whatever_the_seed(fault):
    *edit, message = FAULTS[fault]
    kernel = edited(*edit)
    for seed in range(3):
        with pytest.raises(emulate.KernelFault, match=re.compile(message, re.DOTALL)):
            check(kernel, seed)


def test_a_descriptor_with_the_wrong_swizzle_gives_wrong_values():
    with pytest.raises(AssertionError, match="are wrong, in rows 1-7 and"):
        check(edited("descriptor<1, 1, 64>", "descriptor<2, 1, 64>"), seed=0)
