import ml_dtypes
import numpy as np
import pytest
import tilelang.language as T
import torch

from tl_blockscaled import emulate
from tl_blockscaled.macros import instructions
from tl_blockscaled.macros.lookup import hold_int4_constants, int4_to_e4m3
from tl_blockscaled.toolchain import arch_of_device, compile_kernel

WORDS = 1 << 16


@T.prim_func
def look_up(Codes: T.Tensor((WORDS,), "uint32"), Out: T.Tensor((2, WORDS, 2), "uint32")):
    with T.Kernel(WORDS // 128, threads=128) as block:
        T.import_source(instructions.SOURCE)
        index = block * 128 + T.get_thread_binding()
        held = hold_int4_constants()
        for half in (0, 1):
            Out[0, index, half] = int4_to_e4m3(Codes[index])[half]
            Out[1, index, half] = int4_to_e4m3(Codes[index], held)[half]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_four_codes_in_each_half_of_a_word(device):
    low = np.arange(WORDS, dtype=np.uint32)
    words = low | np.random.default_rng(0).permutation(low) << 16
    values = (words[:, None] >> np.arange(0, 32, 4) & 15) - 8
    expected = torch.from_numpy(values.astype(ml_dtypes.float8_e4m3fn).view(np.uint32))
    out = torch.empty((2, WORDS, 2), dtype=torch.uint32, device=device)
    kernel = (
        emulate.build(look_up, "sm_90a")
        if device == "cpu"
        else compile_kernel(look_up, arch_of_device(device))
    )
    kernel(torch.from_numpy(words).to(device), out)
    assert torch.equal(out.cpu(), expected.expand(2, -1, -1))
