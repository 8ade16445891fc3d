"""The size limits of docs/formats.md. The tensors are broadcast, so only a late refusal would take memory."""

import pytest
import torch

import tl_blockscaled as bs

LIMIT = 2_147_418_112
OVER = LIMIT + 32
REFUSAL = f"is at most {LIMIT:,}, not {OVER:,}; reshape or split"

W = bs.quantize(torch.ones(64, 64), "mxfp4")
QUANTIZERS = {
    "quantize": lambda x, **place: bs.quantize(x, "mxfp4", **place),
    "per_token": bs.quantize_per_token,
    "silu_mul": lambda x, **place: bs.silu_mul_quantize(x, x, "mxfp4", **place),
    "rms_norm": lambda x, **place: bs.rms_norm_quantize(x, x[0], "mxfp4", **place),
    "hadamard": lambda x, **place: bs.hadamard_quantize(x, "mxfp4", **place),
}
PRODUCTS = {
    "linear": lambda x, **place: bs.linear(x, W, **place),
    "epilogue": lambda x, **place: bs.linear(x, W, epilogue=torch.relu, out_format="fp8", **place),
    "gated": lambda x, **place: bs.gated_linear(x, W, **place),
    "grouped": lambda x, **place: bs.grouped_linear(x, bs.stack([W, W]), [1, 1], **place),
    "chained": lambda x, **place: bs.chained_linear(x, W, W, **place),
}
OPS = QUANTIZERS | PRODUCTS
everywhere = pytest.mark.parametrize("emulate", [None, "sm_120a", "sm_90a", "gfx950"])


def broadcast(*shape):
    return torch.ones((), dtype=torch.bfloat16).expand(shape)


@everywhere
@pytest.mark.parametrize("op", OPS)
def test_too_many_rows(op, emulate):
    with pytest.raises(ValueError, match=REFUSAL):
        OPS[op](broadcast(OVER, 64), emulate=emulate)


@everywhere
@pytest.mark.parametrize("op", QUANTIZERS)
def test_too_long_a_row(op, emulate):
    with pytest.raises(ValueError, match=f"K {REFUSAL}"):
        OPS[op](broadcast(1, OVER), emulate=emulate)


@pytest.mark.parametrize("extent", "mnk")
def test_too_large_a_gemm_is_not_compiled(extent):
    with pytest.raises(ValueError, match=f"{extent.upper()} {REFUSAL}"):
        bs.compile_gemm(**{"m": 64, "n": 64, "k": 64, extent: OVER}, arch="sm_120a")
