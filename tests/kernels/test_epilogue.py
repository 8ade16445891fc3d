from dataclasses import astuple

import pytest
import tilelang.language as T

import tl_blockscaled as bs
from tl_blockscaled.kernels.epilogue import Epilogue
from tl_blockscaled.macros.output import Output
from tl_blockscaled.specs import epilogue as specs
from tl_blockscaled.specs.gemm import GemmSpec


@pytest.mark.parametrize(
    ("epilogue", "shapes", "expression"),
    [
        (Epilogue(), [1, 1, 1], "total"),
        (Epilogue(a_scale="per_row", w_scale="scalar"), [5, 1, 1], "total * w_scale[0] * a_scale[2]"),
        (
            Epilogue(a_scale="scalar", w_scale="per_row", bias="float16"),
            [1, 7, 7],
            'total * w_scale[3] * a_scale[0] + T.Cast("float32", bias[3])',
        ),
    ],
)
def test_parameters_and_arithmetic(epilogue, shapes, expression):
    spec = GemmSpec(7, 64, bs.NVFP4, bs.NVFP4, specs.Epilogue(*astuple(epilogue)))

    @T.prim_func
    def main(total: T.float32):
        T.evaluate(Output(spec, 5, "sm_120a").scaled(total, 2, 3))

    assert [int(main.buffer_map[param].shape[0]) for param in main.params[1:4]] == shapes
    assert f"T.evaluate({expression})" in main.script()


@pytest.mark.parametrize("field", ["out_dtype", "a_scale", "w_scale", "bias"])
def test_an_unknown_kind_is_refused(field):
    with pytest.raises(ValueError, match=f"{field} must be one of .*not 'int8'"):
        Epilogue(**{field: "int8"})
