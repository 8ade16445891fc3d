"""A small SM100 GEMM in TileLang's own tcgen05 functions, and faults planted in its source."""

import re
from functools import cache

import numpy as np
import pytest
import tilelang.language as T
import torch

from tests.emulate.ptx_types import codes_of
from tl_blockscaled import emulate

ROWS, N, STEPS, TILES, STAGES = 128, 128, 3, 2, 2
K = 128 * STEPS


@cache
def gemm():
    """MXFP4, which TMA pads, by MXFP8. Warp 4 loads, warp 5 multiplies, and the rest drain each tile."""

    @T.prim_func
    def gemm(
        A: T.Tensor((TILES * ROWS, K), T.float4_e2m1fn),
        B: T.Tensor((N, K), "float8_e4m3fn"),
        AScales: T.Tensor((TILES * STEPS * ROWS,), "uint32"),
        BScales: T.Tensor((STEPS * N,), "uint32"),
        D: T.Tensor((TILES * ROWS, N), "float32"),
    ):
        with T.Kernel(1, threads=192):
            a = T.alloc_shared((STAGES, ROWS, 128), T.float4_e2m1_unpacked)
            b = T.alloc_shared((STAGES, N, 128), "float8_e4m3fn")
            a_chunk = T.alloc_shared((STAGES, ROWS), "uint32")
            b_chunk = T.alloc_shared((STAGES, N), "uint32")
            sums = T.alloc_tmem((ROWS, N), "float32")
            a_scales, b_scales = T.alloc_tmem((ROWS, 4), "uint32"), T.alloc_tmem((ROWS, 4), "uint32")
            full, empty = T.alloc_barrier([32] * STAGES), T.alloc_barrier([1] * STAGES)
            summed, drained = T.alloc_barrier([1]), T.alloc_barrier([128])
            held, thread = T.alloc_fragment((ROWS, N), "float32"), T.get_thread_binding()
            if thread < 128:
                for tile in T.serial(TILES):
                    T.mbarrier_wait_parity(summed[0], tile % 2)
                    T.copy(sums, held)
                    T.mbarrier_arrive(drained[0])
                    T.copy(held, D[tile * ROWS, 0])
            elif thread < 160:
                for turn in T.serial(TILES * STEPS):
                    stage, k = turn % STAGES, turn % STEPS * 128
                    T.mbarrier_wait_parity(empty[stage], 1 - turn // STAGES % 2)
                    first = turn // STEPS * ROWS
                    T.tma_copy(A[first : first + ROWS, k : k + 128], a[stage, :, :], barrier=full[stage])
                    T.tma_copy(B[:, k : k + 128], b[stage, :, :], barrier=full[stage])
                    T.tma_copy(
                        AScales[turn * ROWS : (turn + 1) * ROWS], a_chunk[stage, :], barrier=full[stage]
                    )
                    T.tma_copy(BScales[k : k + N], b_chunk[stage, :], barrier=full[stage])
                    T.mbarrier_arrive(full[stage])
            else:
                for tile in T.serial(TILES):
                    T.mbarrier_wait_parity(drained[0], 1 - tile % 2)
                    for step in T.serial(STEPS):
                        turn = tile * STEPS + step
                        stage = turn % STAGES
                        T.mbarrier_wait_parity(full[stage], turn // STAGES % 2)
                        T.tcgen05_cp_warpx4(a_chunk[stage, :], a_scales)
                        T.tcgen05_cp_warpx4(b_chunk[stage, :], b_scales)
                        T.tcgen05_gemm_blockscaled(
                            a[stage, :, :],
                            b[stage, :, :],
                            sums,
                            a_scales,
                            b_scales,
                            transpose_B=True,
                            mbar=empty[stage],
                            clear_accum=step == 0,
                            k_start=step * 128,
                            sf_a_granularity_k=32,
                            sf_b_granularity_k=32,
                        )
                    T.tcgen05_mma_arrive(summed[0])
            T.sync_threads()

    return emulate.build(gemm, "sm_100a")


@cache
def operands():
    rng = np.random.default_rng(0)
    a, b = rng.choice([-6, -1.5, 0.5, 1, 3, 4], (TILES * ROWS, K)), rng.integers(-8, 9, (N, K))
    exponents = [rng.integers(-2, 3, (len(each), K // 32)) for each in (a, b)]
    # From [tile, row // 32, row % 32, step, scale] to the 512-byte chunks that tcgen05.cp takes.
    chunks = [(127 + each).reshape(-1, 4, 32, STEPS, 4).transpose(0, 3, 2, 1, 4) for each in exponents]
    nibbles = codes_of(a, "e2m1").astype(np.uint8)
    tensors = (
        torch.from_numpy(nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.float4_e2m1fn_x2),
        torch.from_numpy(b).to(torch.float8_e4m3fn),
        *(torch.from_numpy(each.astype(np.uint8).flatten().view(np.uint32)) for each in chunks),
    )
    a, b = (x * 2.0 ** each.repeat(32, axis=1) for x, each in zip((a, b), exponents, strict=True))
    return [each.clone() for each in tensors], torch.from_numpy(a @ b.T).float()


def is_exact(kernel, seed=0):
    tensors, expected = operands()
    out = torch.full_like(expected, torch.nan)
    kernel.run(*tensors, out, seed=seed)
    return torch.equal(out, expected)


def planted(pattern, replacement):
    return gemm().edited(lambda source: re.sub(pattern, replacement, source))


def test_it_is_exact():
    assert all(is_exact(gemm(), seed) for seed in range(4))


@pytest.mark.parametrize("shift", [29, 4])
def test_a_wrong_scale_id_gives_wrong_sums(shift):
    assert not is_exact(planted(rf"\(ki << {shift}\)", f"((ki & 2) << {shift})"))


LOAD = r"tl::tcgen05_ld_32dp32bNx<128, false>\(sums\[0\], 0, \(&\(held\[0\]\)\)\);"
FREE_STAGE = r"tl::tcgen05_mma_arrive\(\(&\((empty\[.*\])\)\)\);"
RELINQUISH = 'asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");'
COMMIT = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64"
FAULTS = {
    "no commit": (r"tl::tcgen05_mma_arrive\(\(&\(summed.*", "", "deadlock", "summed"),
    "an arrival for the commit of a stage": (
        FREE_STAGE,
        r"if (cute::elect_one_sync()) \1.arrive();",
        "race",
        "starts a copy that overwrites .* tcgen05.commit of that thread",
    ),
    "a commit by another thread": (
        FREE_STAGE,
        rf'if (threadIdx.x == 161) asm("{COMMIT} [%0];" :: "l"(&\1));',
        "race",
        "tcgen05.commit of that thread",
    ),
    "an early read": (
        r"summed\[0\].wait\(tile\);",
        "empty[0].wait(0);",
        "race",
        "tcgen05.ld .* tcgen05.mma|tcgen05.mma .* tcgen05.ld",
    ),
    "an early free": (
        r"__syncthreads\(\);(?=[^{]*\{\s*tl::tmem_deallocate)",
        "",
        "race",
        "tcgen05.dealloc .* tcgen05.ld|tcgen05.ld .* frees",
    ),
    "no wait for the readers": (
        r"drained\[0\].wait.*",
        "if (tile_1) summed[0].wait(0);",
        "race",
        "tcgen05.ld .* tcgen05.mma|tcgen05.mma .* tcgen05.ld",
    ),
    "no wait::ld": (
        LOAD,
        "tl::tmem_ld_32dp32bNx<false>::copy<128>(sums[0], (uint32_t *)held);",
        "race",
        "wait::ld is missing",
    ),
    "no wait for TMA": (r"full\[.*tile_1.*\.wait.*", "", "race", "tcgen05"),
    "the accumulator taken to be at 0": (
        r"\(sums\[0\], 0,",
        "(0, 0,",
        "illegal operand",
        "no allocation holds",
    ),
    "no free": (r"tl::tmem_deallocate\(\(&\(sums.*", "", "illegal operand", "dealloc is missing"),
    "half a free": (r"(deallocate\(\(&\(sums.*)128", r"\g<1>64", "illegal operand", "no tcgen05.alloc gave"),
    "an odd count": (r"(tmem_allocate.*)32", r"\g<1>48", "illegal operand", "not a power of two"),
    "a growing count": (r"(tmem_allocate.*)32", r"\g<1>256", "illegal operand", "may not grow"),
    "too many columns": (r"(tmem_allocate.*)(32|128)", r"\g<1>512", "deadlock", "holds too many"),
    "no permit": (r"(tl::tmem_allocate.*128.*)", rf"\1 {RELINQUISH}", "illegal operand", "relinquished"),
    "one thread allocates": (
        r"tl::tmem_allocate.*32",
        r"if (!threadIdx.x) \g<0>",
        "deadlock",
        "tcgen05.alloc",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_in_any_order(name):
    pattern, replacement, kind, message = FAULTS[name]
    kernel = planted(pattern, replacement)
    for seed in range(4):
        with pytest.raises(emulate.KernelFault, match=message) as caught:
            is_exact(kernel, seed)
        assert caught.value.kind == kind


def test_tma_may_overwrite_the_address_that_an_allocation_wrote():
    spare = "tl::tmem_allocate(a, 32); uint32_t third = 320; tl::tmem_deallocate(&third, 32);"
    assert is_exact(planted(r"tl::tmem_allocate.*32.*", rf"\g<0> {spare}"))


def test_pairs_of_blocks_have_no_model():
    with pytest.raises(emulate.NoModel, match="cta_group::2"):
        is_exact(planted("tcgen05_cp<false>", "tcgen05_cp<true>"))


def test_no_gpu_stands_in_for_tensor_memory():
    with pytest.raises(ValueError, match=r"tensor memory; emulate sm_100a with \.cpu\(\) tensors"):
        gemm().for_gpu("sm_90a")
