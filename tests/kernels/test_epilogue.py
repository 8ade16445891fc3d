import pytest
import tilelang.language as T

from tl_blockscaled.kernels.epilogue import Epilogue


@pytest.mark.parametrize(
    ("epilogue", "shapes", "expression"),
    [
        (Epilogue(), [1, 1, 1], "total"),
        (Epilogue(a_scale="per_row", w_scale="scalar"), [5, 1, 1], "total * w[0] * a[2]"),
        (
            Epilogue(a_scale="scalar", w_scale="per_row", bias="float16"),
            [1, 7, 7],
            'total * w[3] * a[0] + T.Cast("float32", bias[3])',
        ),
    ],
)
def test_parameters_and_arithmetic(epilogue, shapes, expression):
    @T.prim_func
    def main(
        total: T.float32,
        a: epilogue.a_scale_param(5),
        w: epilogue.w_scale_param(7),
        bias: epilogue.bias_param(7),
    ):
        T.evaluate(epilogue.apply(total, 2, 3, a, w, bias))

    assert [int(main.buffer_map[param].shape[0]) for param in main.params[1:]] == shapes
    assert f"T.evaluate({expression})" in main.script()


@pytest.mark.parametrize("field", ["out_dtype", "a_scale", "w_scale", "bias"])
def test_an_unknown_kind_is_refused(field):
    with pytest.raises(ValueError, match=f"{field} must be one of .*not 'int8'"):
        Epilogue(**{field: "int8"})
