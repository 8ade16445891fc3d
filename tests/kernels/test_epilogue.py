import pytest
import tilelang.language as T

from tl_blockscaled.kernels.epilogue import Epilogue
from tl_blockscaled.macros import Output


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
    @T.prim_func
    def main(total: T.float32):
        T.evaluate(Output(epilogue, 5, 7).declare().scaled(total, 2, 3))

    assert [int(main.buffer_map[param].shape[0]) for param in main.params[1:4]] == shapes
    assert f"T.evaluate({expression})" in main.script()


@pytest.mark.parametrize("field", ["out_dtype", "a_scale", "w_scale", "bias"])
def test_an_unknown_kind_is_refused(field):
    with pytest.raises(ValueError, match=f"{field} must be one of .*not 'int8'"):
        Epilogue(**{field: "int8"})
