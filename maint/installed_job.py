"""The main job, as `maint/check_install` runs it on an installed package. It needs no GPU."""

import sys
from pathlib import Path

import torch

import tl_blockscaled as bs
from tl_blockscaled.testing import assert_matches


def main() -> None:
    if not Path(bs.__file__).is_relative_to(sys.prefix):
        sys.exit(f"{bs.__file__} is not installed in this environment, {sys.prefix}")
    torch.manual_seed(0)
    x, weights = torch.randn(16, 256), torch.randn(128, 256)
    a, w = bs.quantize(x, "nvfp4"), bs.quantize(weights, "nvfp4")
    y, exact = bs.linear(a, w, out_dtype=torch.float32), x @ weights.T
    error = float((y - exact).norm() / exact.norm())
    assert error < 0.2, error
    print(f"Quantized and multiplied on the CPU, with a relative error of {error:.1%}.")

    # Between them, these two vendors' kernels read the emulator's headers.
    for arch in ("sm_120a", "gfx950"):
        assert_matches(bs.quantize(weights, "nvfp4", emulate=arch), w)
        assert_matches(bs.linear(a, w, out_dtype=torch.float32, emulate=arch), y, rtol=1e-5, atol=1e-4)
        print(f"Emulated the quantizer and the GEMM of {arch}.")

    # The shipped table gives this shape's tile. A worker process builds the kernel and its launcher.
    gemm = bs.compile_gemm(4096, 4096, 16, a=torch.bfloat16, arch="sm_90a")
    print(f"Compiled a GEMM for sm_90a, which takes {gemm.resources.registers} registers.")


if __name__ == "__main__":
    main()
