import re

import numpy as np
import pytest
import torch

from tl_blockscaled import emulate


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request):
    """Runs a `T.prim_func` on arrays, in place. On a GPU it must give the bits that the CPU gave."""

    def run(func, *arrays, arch="sm_120a"):
        kernel = emulate.build(func, arch)
        tensors = [torch.from_numpy(each) for each in arrays]
        on_gpu = [each.cuda() for each in tensors] if request.param == "cuda" else []
        kernel(*tensors)
        if on_gpu:
            kernel(*on_gpu)
            for modelled, real in zip(tensors, on_gpu, strict=True):
                np.testing.assert_array_equal(real.cpu().numpy(), modelled.numpy())
        elif re.search("block_scale|b8x16|e2m1x2.f32", kernel.source):
            # Hopper has none of these, so this compiles only if software replaced them.
            kernel.for_gpu("sm_90a")
        return kernel

    return run
