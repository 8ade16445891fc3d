"""An operand takes a `Quantizer` as its rule, and holds the values that the oracle gives."""

import numpy as np
import pytest
import tilelang.language as T
import torch

from tests.formats.cases import spread
from tests.macros.places import place_of, run
from tests.oracles.quantizer import quantized_values
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.formats import Quantizer
from tl_blockscaled.macros import BlockMma
from tl_blockscaled.tiling import Tile


@pytest.mark.parametrize("arch", ["sm_120a", "sm_90a", "gfx950"])
def test_an_operand_takes_a_quantizer(arch):
    tile = Tile(find_atom(arch, "mxfp4", "mxfp4"), shape=(64, 64, 128), stages=1 + arch.startswith("sm"))
    mma, quantizer = BlockMma(tile), Quantizer("mxfp4", rounding="stochastic", block_rows=32, transposed=True)

    @T.prim_func
    def kernel(X: T.Tensor((128, 128), "float32"), Y: T.Tensor((128, 128), "float32")):
        with T.Kernel(2, threads=tile.threads) as block:
            a = mma.a.alloc_shared()
            given, held = T.alloc_fragment((128, 64), "float32"), T.alloc_fragment((64, 128), "float32")
            T.copy(X[0, 64 * block], given)
            a.quantize(given, quantizer, seed=11, origin=(0, 64 * block))
            a.dequantize(held)
            T.copy(held, Y[64 * block, 0])

    x, y = spread(128, 128, 3), torch.empty(128, 128)
    run(place_of(arch), kernel, x, y)
    np.testing.assert_array_equal(y, quantized_values(x, quantizer, seed=11))
