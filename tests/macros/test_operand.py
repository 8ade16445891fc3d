"""A product follows the `load` that ran last, and a kernel is built only for a GPU that has its atoms."""

import itertools
import re

import pytest
import tilelang
import tilelang.language as T
import torch

import tl_blockscaled as bs
from tests.authored import pipelined_gemm
from tl_blockscaled import emulate
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma
from tl_blockscaled.testing import distinct_operands
from tl_blockscaled.tiling import Tile
from tl_blockscaled.toolchain import compile_kernel, lower

K = 128


def tile_on(arch, rows=64):
    return Tile(find_atom(arch, "nvfp4", "nvfp4"), shape=(64, rows, K), stages=1 + arch.startswith("sm"))


def prefetching(tile, rows):
    """Each turn multiplies the block of B that the turn before it loaded."""
    mma = BlockMma(tile)

    @T.prim_func
    def kernel(
        A: mma.a.codes(64, K),
        SFA: mma.a.scales(64, K),
        B: mma.b.codes(rows, K),
        SFB: mma.b.scales(rows, K),
        C: T.Tensor((64, rows), "float32"),
    ):
        with T.Kernel(1, threads=tile.threads):
            a, b = mma.a.alloc_shared(), mma.b.alloc_shared()
            a.load(A, SFA, 0, 0)
            b.load(B, SFB, 0, 0)
            for block in T.serial(rows // tile.n):
                acc = mma.alloc_accumulator()
                mma(a, b, acc)
                if block + 1 < rows // tile.n:
                    b.load(B, SFB, block + 1, 0)
                T.copy(acc, C[0, block * tile.n])

    return kernel


@pytest.mark.parametrize(("arch", "rows"), [("sm_120a", 64), ("sm_120a", 16), ("sm_90a", 64), ("gfx950", 64)])
def test_a_prefetched_operand_keeps_its_own_scales(arch, rows):
    a, b, expected = distinct_operands(64, 256, K)
    c = torch.empty(64, 256)
    emulate.build(prefetching(tile_on(arch, rows), 256), arch)(a.codes, a.scales, b.codes, b.scales, c)
    assert torch.equal(c, expected)


@pytest.mark.parametrize("arch", ["sm_120a", "sm_90a"])
def test_each_branch_brings_its_own_rows_and_its_own_end_of_k(arch):
    mma, short = BlockMma(tile_on(arch)), 96

    @T.prim_func
    def kernel(
        A: mma.a.codes(64, K),
        SFA: mma.a.scales(64, K),
        B: mma.b.codes(128, K),
        SFB: mma.b.scales(128, K),
        Short: mma.b.codes(128, short),
        SFShort: mma.b.scales(128, short),
        C: T.Tensor((128, 64), "float32"),
        Values: T.Tensor((128, K), "float32"),
    ):
        with T.Kernel(2, threads=mma.tile.threads) as block:
            a, b, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            values = T.alloc_fragment((64, K), "float32")
            a.load(A, SFA, 0, 0)
            if block == 0:
                b.load(Short, SFShort, 1, 0)
            else:
                b.load(B, SFB, 0, 0)
            mma(a, b, acc)
            b.dequantize(values)
            T.copy(acc, C[64 * block, 0])
            T.copy(values, Values[64 * block, 0])

    a, b, _ = distinct_operands(64, 128, K)
    cut, (c, values) = b[:, :short], (torch.empty(128, width) for width in (64, K))
    nan_padded = cut.layout.pack(cut.scale_bytes() ^ 0x7F) ^ 0x7F
    emulate.build(kernel, arch)(a.codes, a.scales, b.codes, b.scales, cut.codes, nan_padded, c, values)
    rows = bs.dequantize(b).roll(64, 0)
    rows[:64, short:] = 0
    assert torch.equal(values, rows)
    assert torch.equal(c, torch.cat([bs.dequantize(a) @ half.T for half in rows.chunk(2)]))


@pytest.mark.parametrize(
    ("own", "other"), list(itertools.permutations(["sm_120a", "sm_90a", "gfx950", "gfx1201"], 2))
)
def test_a_tile_for_one_gpu_is_refused_on_another(own, other):
    with pytest.raises(ValueError, match=f"which is for {own}.* and not for {other}"):
        lower(prefetching(tile_on(own), 64), other)


def events(text):
    """The reads of a stage, the proxy fences and the releases, in PTX or in CUDA."""
    return re.findall(r"ldmatrix|fence.proxy.async|mbarrier\.arrive(?!\.expect_tx)|\.arrive\(\)", text)


@pytest.mark.parametrize(
    ("arch", "a", "w"),
    [
        ("sm_120a", "nvfp4", "nvfp4"),
        ("sm_90a", "bf16", "nvfp4"),
        ("sm_90a", "fp8", "int4"),
    ],
)
def test_the_librarys_kernels_fence_a_stage_before_they_free_it(arch, a, w):
    found = events(bs.compile_gemm(4096, 4096, 4096, a, w, arch).ptx)
    assert {"ldmatrix", "mbarrier.arrive"} <= set(found)
    assert ("ldmatrix", "mbarrier.arrive") not in set(itertools.pairwise(found))


@pytest.mark.parametrize("arch", ["sm_120a", "sm_90a"])
def test_an_authors_kernel_has_the_fence_whoever_lowers_it(arch):
    func, target = (
        pipelined_gemm(tile_on(arch), 64, 1024),
        tilelang.tvm.target.Target({"kind": "cuda", "arch": arch}),
    )
    with target:
        theirs = tilelang.lower(func, target=target).kernel_source
    assert events(theirs)[-3:] == ["ldmatrix", "fence_proxy_async", ".arrive()"]
    assert events(compile_kernel(func, arch).source) == events(theirs)


@pytest.mark.parametrize(("arch", "specialised"), [("sm_120a", True), ("sm_90a", False)])
def test_lowering_adds_the_fences_that_tilelangs_own_gemm_lacks(arch, specialised):
    @T.prim_func
    def square(X: T.Tensor((64, 512), "bfloat16"), Y: T.Tensor((64, 64), "float32")):
        T.annotate_pass_configs({"tl.disable_warp_specialized": not specialised})
        with T.Kernel(1, threads=128):
            x, y = T.alloc_shared((64, 64), "bfloat16"), T.alloc_fragment((64, 64), "float32")
            T.clear(y)
            for step in T.Pipelined(8, num_stages=2):
                T.copy(X[0, 64 * step], x)
                T.gemm(x, x, y, transpose_B=True)
            T.copy(y, Y)

    kernel, x, y = emulate.build(square, arch), torch.randint(-4, 5, (64, 512)).float(), torch.empty(64, 64)
    kernel(x.bfloat16(), y)
    assert torch.equal(y, x @ x.T)
    with pytest.raises(emulate.KernelFault, match=r"fence\.proxy\.async is missing"):
        kernel.edited(lambda source: source.replace("tl::fence_proxy_async();", ""))(x.bfloat16(), y)
