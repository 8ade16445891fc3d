"""Indexing a quantized tensor, against indexing its values; and the tensor as a pytree."""

import pytest
import torch
from torch.utils import _pytree

import tl_blockscaled as bs
from tests.formats.cases import NAMES, assert_same_bytes, normal
from tl_blockscaled.ops.repacked import RepackedTensor

EVERY = slice(None)
INDICES = [
    1,
    -1,
    slice(1, None),
    slice(0),
    (EVERY, slice(3, 60, 7)),
    (1, 5),
    [2, 0, 0],
    (torch.tensor([0, 2]), torch.tensor([69, 1])),
    normal(3, 70) > 0,
    (None, ...),
    (..., slice(128, 256)),
    (..., slice(256, None)),
    (..., slice(128, 128)),
    (..., 4, slice(128)),
    (0, slice(5), slice(128, None)),
]


@pytest.mark.parametrize("format", [*NAMES, bs.formats.get_format("int4", "row")], ids=repr)
def test_an_index_selects_the_same_values(format):
    rows = normal(3, 70).exp() if format == "nvfp4" else None
    q = bs.quantize(normal(3, 70, 301), format, tensor_scale=rows)
    for index in INDICES:
        assert torch.equal(bs.dequantize(q[index]), bs.dequantize(q)[index]), index


def test_a_slice_is_stored_as_if_quantized_alone():
    x = normal(200, 96)
    assert_same_bytes(bs.quantize(x, "mxfp4")[130:135, 32:], bs.quantize(x[130:135, 32:], "mxfp4"))


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ((EVERY, slice(8, 32)), "multiples of 16, not at 8:32"),
        ((EVERY, slice(20)), "multiples of 16"),
        ((EVERY, slice(0, 32, 2)), "only a range"),
        ((0, 0), "only a range"),
        ((0, 0, EVERY), "too many"),
    ],
)
def test_a_block_is_never_cut(index, message):
    with pytest.raises(IndexError, match=message):
        bs.quantize(normal(4, 64), "nvfp4")[index]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4"])
@pytest.mark.parametrize("kind", [None, torch.bfloat16, bs.FP8], ids=str)
def test_a_pytree_is_rebuilt_from_its_leaves(format, kind):
    plain = bs.quantize(normal(37, 301), format)
    q = plain if kind is None else RepackedTensor(plain, kind, round_weights=True)
    paths, structure = _pytree.tree_flatten_with_path(q)
    assert all(_pytree.key_get(q, path) is leaf for path, leaf in paths)
    structure = _pytree.treespec_loads(_pytree.treespec_dumps(structure))
    copy = _pytree.tree_unflatten([leaf.clone() for _, leaf in paths], structure)
    assert (type(copy), vars(copy).keys()) == (type(q), vars(q).keys())
    assert_same_bytes(copy, plain)


def test_torch_functions_name_the_way_out():
    with pytest.raises(TypeError, match="linear cannot take a QuantizedTensor"):
        torch.nn.functional.linear(normal(2, 32), bs.quantize(normal(4, 32), "nvfp4"))


@pytest.mark.parametrize("index", [slice(8), 3, (EVERY, slice(32)), Ellipsis])
@pytest.mark.parametrize("shape", [(), (16,)], ids=["one scale", "one for each row"])
def test_a_slice_shares_no_memory_with_its_parent(index, shape):
    parent = bs.quantize(normal(16, 64), "nvfp4", tensor_scale=torch.full(shape, 0.5))
    before = bs.dequantize(parent)
    for part in _pytree.tree_leaves(parent[index]):
        part.zero_()
    assert torch.equal(bs.dequantize(parent), before)
