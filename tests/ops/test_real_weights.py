"""SmolLM2's 210 projections against torchao, and NVFP4's `search` on them. The first run downloads 270 MB.

Each MX format and rule takes its own fifteenth of the weights, or all of them with TL_BLOCKSCALED_TEST_ALL=1.
"""

import itertools
import os

import pytest
import torch

import tl_blockscaled as bs
from maint.quality import projections, sqnr
from tl_blockscaled.formats import unpack_codes

THEIR_ELEMENTS = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
}
THEIR_RULES = {"floor": "FLOOR", "ceil": "RCEIL", "even": "EVEN"}
PAIRS = list(itertools.product(THEIR_ELEMENTS, THEIR_RULES))


@pytest.fixture(scope="module")
def weights():
    weights = projections()
    assert len(weights) == 210
    return weights


def test_every_projection_has_torchaos_nvfp4_bytes(weights):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.prototype.mx_formats.utils import to_blocked

    for weight in weights:
        tensor_scale = per_tensor_amax_to_scale(weight.abs().max())
        theirs, ours = (
            NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=tensor_scale),
            bs.quantize(weight, "nvfp4"),
        )
        assert torch.equal(ours.tensor_scale, tensor_scale)
        assert torch.equal(ours.codes, theirs.qdata.view(torch.uint8))
        assert torch.equal(ours.scale_bytes(), theirs.scale.view(torch.uint8))
        assert torch.equal(ours.scales, to_blocked(theirs.scale).view(torch.uint8).flatten())


@pytest.mark.parametrize(("name", "rule"), PAIRS)
def test_mx_bytes_are_torchaos(weights, name, rule):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.utils import to_blocked

    share = weights[PAIRS.index((name, rule)) :: len(PAIRS)]
    for weight in weights if os.environ.get("TL_BLOCKSCALED_TEST_ALL") else share:
        scales, codes = to_mx(weight, THEIR_ELEMENTS[name], 32, ScaleCalculationMode[THEIR_RULES[rule]])
        ours = bs.quantize(weight, name, rule)
        # torchao keeps six-bit codes one to a byte.
        assert torch.equal(
            unpack_codes(ours.codes, 6) if "fp6" in name else ours.codes, codes.view(torch.uint8)
        )
        assert torch.equal(ours.scales, to_blocked(scales).view(torch.uint8).flatten())


def test_nvfp4_search_reaches_its_signal_to_noise_ratio(weights):
    assert sqnr(weights, bs.NVFP4, "search") >= 21.75
