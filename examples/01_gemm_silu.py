"""An NVFP4 GEMM with SiLU fused in, lowered for SM120 and checked against its contract. Needs no GPU."""

import tilelang.language as T

from tl_blockscaled import NVFP4
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma
from tl_blockscaled.testing import lower, parse_issues
from tl_blockscaled.tiling import Tile

M, N, K = 1000, 4096, 4096

tile = Tile(find_atom("sm_120a", NVFP4, NVFP4), shape=(128, 128, 256), warps=(2, 2))
mma = BlockMma(tile)


@T.prim_func
def gemm_silu(
    A: mma.a.codes(M, K),
    SFA: mma.a.scales(M, K),
    B: mma.b.codes(N, K),
    SFB: mma.b.scales(N, K),
    Y: T.Tensor((M, N), "bfloat16"),
):
    with T.Kernel(T.ceildiv(M, tile.m), T.ceildiv(N, tile.n), threads=tile.threads) as (bm, bn):
        a, b, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
        for ko in T.Pipelined(T.ceildiv(K, tile.k), num_stages=2):
            a.load(A, SFA, bm, ko)
            b.load(B, SFB, bn, ko)
            mma(a, b, acc)
        for i, j in T.Parallel(tile.m, tile.n):  # acc is an ordinary fragment
            acc[i, j] *= T.sigmoid(acc[i, j])
        T.copy(acc, Y[bm * tile.m, bn * tile.n])


if __name__ == "__main__":
    issues = parse_issues(lower(gemm_silu, "sm_120a"))
    assert issues == tile.issues()
    print(f"All {len(issues)} MMAs of the generated main loop follow the contract. The last one:")
    print(issues[-1])
