"""The repack into strips, which needs no GPU."""

import copy

import pytest
import torch

import tl_blockscaled as bs
from tests.formats.cases import NAMES, assert_same_bytes, normal
from tl_blockscaled.formats import get_format
from tl_blockscaled.ops.repacked import RepackedTensor
from tl_blockscaled.runtime import Recipe, load, target_of

FORMATS = [
    *map(get_format, NAMES),
    *(get_format(name, size) for name in ("int4", "uint4") for size in (32, 64, "row")),
]


@pytest.mark.parametrize("kind", [torch.bfloat16, bs.FP8], ids=str)
@pytest.mark.parametrize("format", FORMATS, ids=repr)
@pytest.mark.parametrize("hard", [False, True])
def test_a_repack_is_undone_and_never_saved(format, kind, hard):
    x = normal(37, 453)
    x[3], x[5, 64:192] = 0, 0
    if hard:
        x[7, 9], x[8, :32] = torch.nan, 1e-20
    w = bs.quantize(x, format)
    repacked = RepackedTensor(w, kind, round_weights=True)
    assert_same_bytes(repacked, w)
    assert_same_bytes(saved := copy.deepcopy(repacked), w)
    assert type(saved) is bs.QuantizedTensor


@pytest.mark.parametrize("format", NAMES)
def test_a_repacked_stack_gives_its_parts_and_moves(format):
    w = bs.quantize(normal(111, 453).view(3, 37, 453), format)
    repacked = RepackedTensor(w, torch.bfloat16)
    assert_same_bytes(repacked, w)
    assert repacked.to("meta").scales.shape == w.scales.shape


@pytest.mark.parametrize("kind", [torch.bfloat16, bs.FP8], ids=str)
@pytest.mark.parametrize("format", NAMES)
def test_a_repack_is_as_small_as_the_weights(format, kind):
    w = bs.quantize(normal(128, 4096), format)
    assert RepackedTensor(w, kind, round_weights=True).nbytes <= 1.02 * w.nbytes


@pytest.mark.parametrize(
    "format",
    [
        bs.NVFP4,
        bs.MXFP4,
        bs.MXFP6_E2M3,
        bs.MXFP8,
        bs.FP8,
        bs.UINT4,
        get_format("int4", 32),
        get_format("uint4", "row"),
    ],
    ids=repr,
)
def test_the_repacking_kernel_agrees_with_pytorch(format):
    x = normal(48, 474)
    x[7, 9] = torch.nan
    w = bs.quantize(x, format)
    expected = RepackedTensor(w, torch.bfloat16).strips
    kernel = load(Recipe("repack:repack_kernel", (format, 48, 474), target_of(w.device, "sm_90a")))
    scales = None if format == bs.FP8 else w.scales
    kernel(w.codes, scales, strips := torch.zeros_like(expected))
    assert torch.equal(strips, expected)
