"""One tensor-core instruction on one warp. The atom knows which lane holds what."""

import tilelang.language as T
import torch

from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import WarpMma
from tl_blockscaled.testing import Place


def one_mma(atom):
    mma = WarpMma(atom)

    @T.prim_func
    def kernel(
        A: T.Tensor((atom.m, atom.k), "bfloat16"),
        B: T.Tensor((atom.n, atom.k), "bfloat16"),
        C: T.Tensor((atom.m, atom.n), "float32"),
    ):
        with T.Kernel(1, threads=atom.lanes):
            a, b, c = mma.alloc_a(), mma.alloc_b(), mma.alloc_accumulator()
            a.load(A)
            b.load(B)
            mma(a, b, c)  # c += a @ b.T
            mma.store(c, C)

    return kernel


def main(place):
    """A `Place` is your GPU, or the emulator on a CPU."""
    atom = find_atom(place.arch, "bf16", "bf16")
    a, b = (torch.randn(rows, atom.k, device=place.device).bfloat16() for rows in (atom.m, atom.n))
    c = torch.empty(atom.m, atom.n, device=place.device)
    place.build(one_mma(atom))(a, b, c)
    torch.testing.assert_close(c, a.float() @ b.float().T, rtol=1e-4, atol=1e-4)
    print(f"{atom} matches PyTorch on {place}")


if __name__ == "__main__":
    main(Place.here())
