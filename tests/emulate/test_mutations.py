"""Faults planted in generated source. Each must be caught, by a message that points at it."""

import re
from functools import cache

import pytest
import torch

import tl_blockscaled as bs
from tests.authored import pipelined_gemm
from tests.quantizers import quantizer
from tests.roles import EMPTY_WAIT, FULL_WAIT, RELEASE, planting
from tl_blockscaled import emulate
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.testing import assert_matches, distinct_operands
from tl_blockscaled.tiling import Tile

TILE = Tile(find_atom("sm_120a", bs.NVFP4, bs.NVFP4), (64, 64, 128))
M, N = 100, 56
K = {"tma": 608, "cp.async": 592}
operands = cache(distinct_operands)


@cache
def kernel_of(name):
    if name == "quantizer":
        return emulate.build(quantizer(bs.NVFP4, "nearest", "sm_120a"), "sm_120a")
    return emulate.build(pipelined_gemm(TILE, N, K[name]), "sm_120a")


def check(name, kernel, seed):
    if name == "quantizer":
        x = torch.randn(M, 256, generator=torch.Generator().manual_seed(0)) * 2.0 ** (
            torch.arange(M)[:, None] % 9
        )
        expected, q = (bs.quantize(each.bfloat16(), "nvfp4", tensor_scale=1.0) for each in (x, 0 * x))
        kernel.run(x.bfloat16(), 1.0, torch.ones(1), torch.ones(1), q.codes, q.scales, seed=seed)
        assert_matches(q, expected)
    else:
        a, w, expected = operands(M, N, K[name])
        # The padding of scales may hold anything.
        scales = [each.layout.pack(each.scale_bytes() ^ 0x7F) ^ 0x7F for each in (a, w)]
        out = torch.full((M, N), torch.nan)
        kernel.run(a.codes, scales[0], w.codes, scales[1], out, seed=seed)
        assert_matches(out, expected, tile=TILE, operands=(a, w))


def sub(pattern, replacement):
    return lambda source: re.sub(pattern, replacement, source)


def selector(position, value):
    """Rewrites one of each MMA's selectors: A's byte and thread id, then B's."""
    return planting(
        rf"(\)\), (?:static_cast<uint16_t>\(\d\), ){{{position}}}static_cast<uint16_t>\()(\d)",
        rf"\1({value})",
    )


def index_of(array, change):
    """Rewrites the index at which the consumers read a shared array."""
    return planting(rf"((?:ldmatrix_x4| = ).*\*\){array}\)\[)((?:[^][]|\[\d\])*)", rf"\1(\2) {change}")


SWAP_NIBBLES = "for (uint &r : A_REGS0) r = (r >> 4 & 0x0F0F0F0F) | (r << 4 & 0xF0F0F0F0);\n"

# The kernel, the edit, and what the message must say.
WRONG_VALUES = {
    "A's thread selector": (
        "tma",
        selector(1, r"\2 ^ 1"),
        "A's row 0 gets the scales of row 16, for all of K",
    ),
    "B's thread selector": (
        "tma",
        selector(3, r"\2 ^ 1"),
        "B's row 0 gets the scales of row 8, for all of K",
    ),
    "a scale from the next row": (
        "tma",
        index_of("A_SCALES", "^ 4"),
        "A's row 0 gets the scales of row 1,",
    ),
    "a scale from the other step": (
        "tma",
        planting(r"&\(B_WORDS1\[0\]\)", "&(B_WORDS0[0])"),
        r"B's block b gets the scale of block b [-^] 4, for k % 128 = 64\.\.127",
    ),
    "scale bytes in the wrong order": (
        "tma",
        planting(r"(A_WORDS0\[0\] = )(.*);", r"\1__byte_perm(\2, 0, 0x0123);"),
        r"A's block b gets the scale of block b \^ 3, for k % 128 = 0\.\.63",
    ),
    "nibble order": (
        "tma",
        planting(r"(?=tl::sm120_mma_sync)", SWAP_NIBBLES, 1),
        r"A's code for k comes from k \^ 1 .*nibbles.*k % 128 = 0\.\.63",
    ),
    "no swizzle": (
        "tma",
        planting(r"(\*\)B_CODES\)\[)([^\]]*)(?=.*B_REGS)", r"\1(\2) ^ (((\2) >> 7 & 3) << 4)"),
        r"columns 2-7, 10-15.*B's code for k comes from k \^ 32",
    ),
    "codes from the next row": ("tma", index_of("A_CODES", "^ 64"), "A's row 0 gets the codes of row 1,"),
    "a lost K step": (
        "tma",
        planting(r"(tl::sm120_mma_sync.*A_REGS1)", r"if (STEP != 2) \1"),
        r"k = 320\.\.383 is missing",
    ),
    "one warp's MMA twice": (
        "tma",
        planting(r"(tl::sm120_mma_sync.*ACC \+ 4\).*A_REGS0.*)", r"\1 if (threadIdx.x / 32 == 5) \1"),
        r"warp 1, lanes 0-31 and registers 4-7 .*k % 128 = 0\.\.63 is added twice",
    ),
    "rows stored in each other's place": (
        "tma",
        planting(
            r"\(ACC \+ \((\w+) \* 2\)\)", r"(ACC + (\1 * 2 ^ (threadIdx.x == 128 + 17 && \1 < 2 ? 2 : 0)))"
        ),
        r"warp 0 lane 17 register 0 holds D\[12, 2\], not D\[4, 2\]",
    ),
    "scale padding let through": ("tma", planting("65535", "-1"), "NaN may come .* a scale's padding"),
    "two asm operands swapped": (
        "quantizer",
        sub("b1, %4, %3", "b1, %3, %4"),
        r"columns 2-3, 10-11.*holds the value of codes\[i, j \^ 1\]",
    ),
    "a scale stored in the wrong row": (
        "quantizer",
        sub(r"Scales\[(.*)\] =", r"Scales[(\1) ^ 16] ="),
        r"holds the value of scales\[i \^ 1, j\]",
    ),
}

FAULTS = {
    "a byte selector": ("tma", selector(0, "2"), "illegal operand .* byte id 2 and thread id 0 for A"),
    "a dropped mbarrier wait": ("tma", planting(FULL_WAIT, ""), r"race .* of A_CODES.*ldmatrix_x4"),
    "a wait on the wrong phase": (
        "tma",
        planting(r"\.wait\(\(\(STEP & 3\) >> 1\)\)", ".wait(0)"),
        "race .*[AB]_(CODES|SCALES)",
    ),
    "a reused stage": (
        "tma",
        planting(EMPTY_WAIT, ""),
        "race .* overwrites .* A_CODES",
    ),
    "a stage freed before it is read": (
        "tma",
        planting(rf"({FULL_WAIT})([\s\S]*)({RELEASE})", r"\1 \3 \2"),
        "race .*[AB]_(CODES|SCALES)",
    ),
    "a stage never freed": (
        "tma",
        planting(RELEASE, ""),
        "deadlock .* threads 0-31 wait .* byte 16 of \\w+, whose phase 0 has 0 of its 128 arrivals",
    ),
    "a stage freed with no proxy fence": (
        "tma",
        planting(r"tl::fence_proxy_async\(\);", ""),
        "race .* overwrites .* of A_CODES, which .* reads .* a fence.proxy.async is missing",
    ),
    "a proxy fence ahead of the reads": (
        "tma",
        planting(rf"({FULL_WAIT})([\s\S]*)(tl::fence_proxy_async\(\);)", r"\1 \3 \2"),
        "race .* a fence.proxy.async is missing",
    ),
    "too many bytes expected": (
        "tma",
        planting(r"expect_tx\(1024", "expect_tx(2048"),
        "deadlock .* lacks 1024 bytes",
    ),
    "too few bytes expected": (
        "tma",
        planting(r"expect_tx\(1024", "expect_tx(0"),
        "race .* may still be writing|too many",
    ),
    "a dropped barrier after init": ("tma", planting(r"__syncthreads\(\);", ""), "race .* uses the mbarrier"),
    "an unguarded tail of M": (
        "tma",
        planting(r"\(m \+ 64\)", "999"),
        r"out of bounds .* of out, which has 22400 bytes",
    ),
    "a misaligned ldmatrix": ("tma", index_of("B_CODES", "+ 8"), "misaligned .* ldmatrix .* of B_CODES"),
    "a register past its array": (
        "tma",
        planting(r"A_REGS0\[4\]", "A_REGS0[12]"),
        "out of bounds .* element 12",
    ),
    "a dropped cp.async wait": (
        "cp.async",
        planting(r"tl::cp_async_wait<\d>\(\);", "", 1),
        "race .* a wait is missing",
    ),
    "a dropped barrier before reads": (
        "cp.async",
        planting(r"(cp_async_wait<\d>\(\);\s*)__syncthreads\(\);", r"\1", 1),
        "race .* reads .*[AB]_(CODES|SCALES)",
    ),
    "a dropped barrier before copies": (
        "cp.async",
        planting(r"(mma_sync[\s\S]*?)__syncthreads\(\);", r"\1", 1),
        "race .*[AB]_(CODES|SCALES)",
    ),
    "an unguarded load": (
        "cp.async",
        planting(r"(cp_async_gs_conditional<\d+>\(.*a_codes.*\]\)\), ).*;", r"\1true);"),
        "out of bounds .* of a_codes",
    ),
}


@pytest.mark.parametrize("name", ["tma", "cp.async", "quantizer"])
def test_the_kernels_pass_as_they_are(name):
    for seed in range(3):
        check(name, kernel_of(name), seed)


@pytest.mark.parametrize("fault", WRONG_VALUES)
def test_a_wrong_value_is_traced_to_its_cause(fault):
    name, edit, message = WRONG_VALUES[fault]
    with pytest.raises(AssertionError, match=re.compile(message, re.DOTALL)):
        check(name, kernel_of(name).edited(edit), seed=0)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_whatever_the_seed(fault):
    name, edit, message = FAULTS[fault]
    kernel = kernel_of(name).edited(edit)
    for seed in range(4):
        with pytest.raises(emulate.KernelFault, match=re.compile(message, re.DOTALL)):
            check(name, kernel, seed)
