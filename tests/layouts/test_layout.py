import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.oracles.nvfp4 import chunk_offset, chunked
from tl_blockscaled.layouts import KMAJOR_CHUNK, STAGED_CHUNK, Digit, Layout


@st.composite
def layouts_and_shapes(draw):
    axes, digits = ("x", "y", "z")[: draw(st.integers(1, 3))], []
    for axis in axes:
        step = 1
        for size in draw(st.lists(st.integers(2, 4), max_size=2)):
            digits.append(Digit(axis, step, size))
            step *= size
        digits.append(Digit(axis, step))
    shape = tuple(draw(st.integers(1, 20)) for _ in axes)
    return Layout("drawn", axes, tuple(draw(st.permutations(digits)))), shape


def every_index(shape):
    return torch.meshgrid(*map(torch.arange, shape), indexing="ij")


def mapped(index_map, *index):
    return tuple(map(int, index_map.map_indices(list(index))))


@settings(deadline=None, derandomize=True)
@given(layouts_and_shapes())
def test_offsets_are_a_bijection_and_index_is_its_inverse(drawn):
    layout, shape = drawn
    index = every_index(layout.padded_shape(shape))
    offsets = layout.offset(index, shape)
    assert offsets.flatten().sort().values.tolist() == list(range(layout.size(shape)))
    assert all(map(torch.equal, layout.index(offsets, shape), index))


@settings(deadline=None, derandomize=True)
@given(layouts_and_shapes())
def test_packing_puts_each_element_at_its_offset_and_zeros_elsewhere(drawn):
    layout, shape = drawn
    array = torch.arange(1, math.prod(shape) + 1).view(shape)
    storage = layout.pack(array)
    assert torch.equal(storage[layout.offset(every_index(shape), shape)], array)
    assert (len(storage), storage.count_nonzero()) == (layout.size(shape), array.numel())
    assert torch.equal(layout.unpack(storage, shape), array)


@settings(deadline=None, derandomize=True, max_examples=20)
@given(layouts_and_shapes())
def test_ints_tensors_and_index_maps_agree(drawn):
    layout, shape = drawn
    forward, backward = layout.index_map(*shape), layout.inverse_index_map(*shape)
    offsets = layout.offset(every_index(shape), shape)
    for index in itertools.product(*((extent // 2, extent - 1) for extent in shape)):
        offset = layout.offset(index, shape)
        assert (offset,) == (offsets[index].item(),) == mapped(forward, *index)
        assert index == layout.index(offset, shape) == mapped(backward, offset)


@pytest.mark.parametrize("layout", [KMAJOR_CHUNK, STAGED_CHUNK])
@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (200, 9), (257, 36), (0, 4)])
def test_chunks_are_in_cublas_order(layout, shape):
    array = torch.arange(1, math.prod(shape) + 1).view(shape)
    np.testing.assert_array_equal(layout.pack(array), chunked(array.numpy()))


def test_tvm_pads_and_inverts_the_index_map_as_we_do():
    index_map = KMAJOR_CHUNK.index_map(200, 9)
    assert mapped(index_map, 161, 9) == (2581,)
    assert int(index_map.map_shape([200, 9])[0]) == 3072
    assert mapped(index_map.inverse([256, 12]), 2581) == (161, 9)


def test_an_index_map_counts_past_32_bits():
    rows, cols = 2**24, 1024
    offset = chunk_offset(rows - 2, cols - 3, cols)
    assert mapped(KMAJOR_CHUNK.index_map(rows, cols), rows - 2, cols - 3) == (offset,)
    assert mapped(KMAJOR_CHUNK.inverse_index_map(rows, cols), offset) == (rows - 2, cols - 3)


def test_a_shape_may_be_symbolic():
    from tilelang import tvm

    variables = [tvm.tirx.Var(name, "int32") for name in ("row", "col", "rows", "cols")]
    expression = KMAJOR_CHUNK.offset(variables[:2], variables[2:])
    for row, col, rows, cols in ((161, 8, 200, 9), (1000, 35, 1001, 36)):
        values = dict(zip(variables, map(tvm.tirx.const, (row, col, rows, cols)), strict=True))
        offset = tvm.arith.Analyzer().simplify(tvm.tirx.stmt_functor.substitute(expression, values))
        assert int(offset) == chunk_offset(row, col, cols)


@pytest.mark.parametrize(
    ("axes", "digits", "message"),
    [
        (("x", "x"), [Digit("x")], "names an axis twice"),
        (("x",), [Digit("x"), Digit("y")], "a digit of 'y'"),
        (("x",), [Digit("x", 1, 4)], "exactly one digit without a size"),
        (("x",), [Digit("x", 8), Digit("x", 1, 4)], "needs step 4, not 8"),
        (("x",), [Digit("x", 2), Digit("x", 1, 4)], "needs step 4, not 2"),
        (("x",), [Digit("x"), Digit("x", 1, 1)], "at least 2"),
    ],
)
def test_digits_must_cover_each_axis_once(axes, digits, message):
    with pytest.raises(ValueError, match=message):
        Layout("bad", axes, tuple(digits))


def test_wrong_ranks_and_sizes_are_refused():
    with pytest.raises(ValueError, match=r"got the index \(1,\)"):
        KMAJOR_CHUNK.offset((1,), (128, 4))
    with pytest.raises(ValueError, match=r"got the shape \(128,\)"):
        KMAJOR_CHUNK.pack(torch.zeros(128))
    with pytest.raises(ValueError, match="takes 1024 elements"):
        KMAJOR_CHUNK.unpack(torch.zeros(512), (129, 4))
