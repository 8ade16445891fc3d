"""`linear` on every pair of formats."""

import pytest
import torch

import tl_blockscaled as bs
from tests.formats.cases import NAMES
from tests.ops.backends import Backend, also_emulated, on_every_backend, on_every_vendor
from tests.oracles import rules
from tests.oracles.products import exact_activations, exact_in
from tl_blockscaled.formats import get_format

INT4_VARIANTS = [get_format("int4", 32), get_format("int4", 64, torch.float16), get_format("int4", "row")]
UINT4_VARIANTS = [get_format("uint4", 32, torch.float16), get_format("uint4", "row")]
WEIGHTS = [*map(get_format, NAMES), *INT4_VARIANTS, *UINT4_VARIANTS]
N, K = 72, 416


def activations(kind, m, k=K):
    return (
        exact_in(kind, m, k, seed=m)
        if not isinstance(kind, torch.dtype)
        else exact_activations(kind, m, k, seed=m)
    )


def mxfp4(codes, scales):
    scales = torch.as_tensor(scales, dtype=torch.uint8)
    q = bs.QuantizedTensor.from_parts(codes.expand(len(scales), -1).contiguous(), scales, "mxfp4")
    return q, torch.from_numpy(rules.values_of(q))


@on_every_backend
@pytest.mark.parametrize("weights", WEIGHTS, ids=repr)
def test_every_pair_is_exact(backend, weights):
    w, w_values = exact_in(weights, N, K, seed=0)
    for kind in (torch.bfloat16, torch.float16, *NAMES):
        for m in (3, 130):
            a, a_values = activations(kind, m)
            assert torch.equal(backend.linear(a, w).double(), a_values @ w_values.T), (kind, m)


@pytest.mark.parametrize(
    ("kind", "weights"), [(torch.float16, "mxfp4"), ("fp8", "int4"), ("int4", "mxfp6_e3m2")]
)
def test_the_routes_for_other_pairs_in_emulation(kind, weights):
    (w, w_values), (a, a_values) = exact_in(weights, N, K, seed=0), activations(kind, 3)
    assert torch.equal(Backend("cpu", emulate="sm_120a").linear(a, w).double(), a_values @ w_values.T)


@pytest.mark.parametrize(
    ("kind", "weights", "arch"),
    [
        (torch.bfloat16, bs.UINT4, "sm_120a"),
        ("fp8_block", bs.FP8_BLOCK, "sm_120a"),
        (UINT4_VARIANTS[1], UINT4_VARIANTS[1], "sm_90a"),
        ("fp8_block", bs.UINT4, "gfx950"),
        ("uint4", UINT4_VARIANTS[0], "gfx1201"),
    ],
    ids=str,
)
def test_zero_points_and_block_fp8_in_emulation(kind, weights, arch):
    (w, w_values), (a, a_values) = exact_in(weights, N, 410, seed=0), activations(kind, 3, 410)
    assert torch.equal(Backend("cpu", emulate=arch).linear(a, w).double(), a_values @ w_values.T)


@on_every_vendor
@pytest.mark.parametrize("m", [1, 8, 33])
def test_mxfp4_tails(backend, m):
    a, w = (bs.quantize(torch.full((rows, 96), 6.0), "mxfp4") for rows in (m, 48))
    assert backend.linear(a, w).unique().tolist() == [3456]


@on_every_backend
@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, "fp8"], ids=str)
@pytest.mark.parametrize("span", [14, 15, 24, 25, 200])
def test_mxfp4_rows_of_any_span_are_exact(backend, kind, span):
    """Each token picks out one weight, so no sum hides a small one."""
    every_code = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8).repeat(4)
    w, values = mxfp4(every_code, [[20 + span, 20], [30, 30 + span], [127, 127]])
    a = torch.eye(64)
    if kind == "fp8":
        a = bs.QuantizedTensor.from_parts((0x38 * a).byte(), torch.ones(64, 1), "fp8")
    assert torch.equal(backend.linear(a if kind == "fp8" else a.to(kind), w).double(), values.T)


@also_emulated
@pytest.mark.parametrize("m", [4, 130])
@pytest.mark.parametrize("scale_bytes", [(0, 134, 254, 254), (0, 134, 254, 255)], ids=["finite", "nan"])
def test_the_ends_of_ue8m0(backend, m, scale_bytes):
    w, values = mxfp4(torch.tensor([2] + [0] * 15, dtype=torch.uint8), [[byte] for byte in scale_bytes])
    out = backend.linear(torch.ones(m, 32, dtype=torch.bfloat16), w)
    torch.testing.assert_close(out.double(), values[:, 0].expand(m, -1), rtol=0, atol=0, equal_nan=True)


@on_every_vendor
def test_the_ends_of_ue8m0_in_both_operands(backend):
    """Each product is far from the ends of float32."""
    one = torch.tensor([2] + [0] * 15, dtype=torch.uint8)
    low, high = mxfp4(one, [[0], [20], [255], [27]])[0], mxfp4(one, [[254], [134], [255], [254]])[0]
    expected = torch.tensor([2.0**-127, 2.0**-107, torch.nan, 2.0**-100], dtype=torch.float64)[:, None]
    expected = expected * torch.tensor([2.0**127, 128, torch.nan, 2.0**127], dtype=torch.float64)
    for a, w, wanted in ((low, high, expected), (high, low, expected.T)):
        torch.testing.assert_close(backend.linear(a, w).double(), wanted, rtol=0, atol=0, equal_nan=True)


@on_every_backend
@pytest.mark.parametrize(("weights", "first", "expected"), [("mxfp8", 256, 69631), ("mxfp4", 4, 5119)])
def test_a_large_product_does_not_swallow_the_small_ones(backend, weights, first, expected):
    a, w = torch.ones(2, 1, 4096)
    a[0, 0], w[0, 0] = 256, first
    codes = a.to(torch.float8_e4m3fn).view(torch.uint8)
    for q in (bs.quantize(a, "mxfp8"), bs.QuantizedTensor.from_parts(codes, torch.ones(1, 1), "fp8")):
        assert abs(backend.linear(q, bs.quantize(w, weights)).item() - expected) <= 128


@pytest.mark.gpu
@pytest.mark.parametrize("fast", [False, True])
def test_nvfp4_is_rounded_to_fp8_only_when_asked(fast):
    torch.manual_seed(0)
    a, w = (bs.quantize(torch.randn(200, K, device="cuda"), name) for name in ("fp8", "nvfp4"))
    expected = torch.from_numpy(rules.values_of(a.cpu()) @ rules.values_of(w.cpu()).T)
    for round_weights, least, most in ((False, 0, 1e-6), (True, 1e-3, 2e-2)):
        options = {"out_dtype": torch.float32, "fast_accumulation": fast}
        prepared = bs.prepare(w, "fp8", round_weights=round_weights, **options)
        assert least <= (bs.linear(a, prepared, **options).cpu() - expected).norm() / expected.norm() < most
        assert ("rounded to e4m3" in bs.explain(a, prepared, **options)) == round_weights
        assert torch.equal(prepared.codes, w.codes)
