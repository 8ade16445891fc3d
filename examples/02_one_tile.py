"""One thread block multiplies one tile of MXFP4, block scales included."""

import tilelang.language as T
import torch

import tl_blockscaled as bs
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma
from tl_blockscaled.testing import Place
from tl_blockscaled.tiling import Tile


def one_tile(tile):
    """A quantized matrix is two parameters: its packed codes A, and its block scales SFA."""
    mma = BlockMma(tile)

    @T.prim_func
    def kernel(
        A: mma.a.codes(tile.m, tile.k),
        SFA: mma.a.scales(tile.m, tile.k),
        B: mma.b.codes(tile.n, tile.k),
        SFB: mma.b.scales(tile.n, tile.k),
        C: T.Tensor((tile.m, tile.n), "float32"),
    ):
        with T.Kernel(1, threads=tile.threads):
            a, b, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            a.load(A, SFA, 0, 0)  # The first tile of rows, and the first along K.
            b.load(B, SFB, 0, 0)
            mma(a, b, acc)
            T.copy(acc, C)

    return kernel


def main(place):
    atom = find_atom(place.arch, "mxfp4", "mxfp4")
    tile = Tile(atom, shape=(max(32, atom.m), 64, 128))  # SM100's instruction has 128 rows.
    a, b = (bs.quantize(torch.randn(rows, tile.k), "mxfp4") for rows in (tile.m, tile.n))
    expected = bs.dequantize(a) @ bs.dequantize(b).T

    a, b, c = a.to(place.device), b.to(place.device), torch.empty(tile.m, tile.n, device=place.device)
    place.build(one_tile(tile))(a.codes, a.scales, b.codes, b.scales, c)
    torch.testing.assert_close(c.cpu(), expected, rtol=1e-4, atol=1e-4)
    print(f"A tile of {tile.atom} matches PyTorch on {place}")


if __name__ == "__main__":
    main(Place.here())
