"""The fused quantizers against their steps in float64, then `quantize`."""

import pytest
import torch
from torch.nn.functional import rms_norm, silu

import tl_blockscaled as bs

everywhere = pytest.mark.parametrize(
    ("device", "emulate"),
    [("cpu", None), ("cpu", "sm_120a"), pytest.param("cuda", None, marks=pytest.mark.gpu)],
)


def noise(*shape, dtype=torch.bfloat16, seed=0):
    """Rows of very different sizes."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (x * torch.logspace(-2, 1, shape[-2])[:, None]).to(dtype)


def token_scales(x):
    return (x.float().abs().nan_to_num(0, 0).amax(-1) / torch.tensor(6 * 448.0)).clamp(min=2.0**-120)


def assert_quantizes(q, values, format, tensor_scale=None, flips=2e-3):
    """Another rounding of `values` may tip the few that lie near a tie."""
    q = q.cpu()
    if format == "nvfp4":
        wanted = token_scales(values) if tensor_scale is None else torch.tensor(tensor_scale)
        torch.testing.assert_close(q.tensor_scale, wanted, rtol=1e-5 if flips else 0, atol=0)
    expected = bs.quantize(values.float(), format, tensor_scale=q.tensor_scale)
    assert (q.shape, q.format, q.codes.shape) == (expected.shape, expected.format, expected.codes.shape)
    assert (q.codes != expected.codes).float().mean() <= flips
    if q.scales.is_floating_point():
        torch.testing.assert_close(q.scales, expected.scales, rtol=1e-5, atol=0)
    else:
        assert (q.scales != expected.scales).sum() <= flips * q.scale_bytes().numel()


@everywhere
def test_rms_norm(device, emulate):
    x, weight = noise(2, 67, 4096), noise(1, 4096, dtype=torch.float32)[0] + 1
    q = bs.rms_norm_quantize(x.to(device), weight.to(device), "nvfp4", eps=1e-4, emulate=emulate)
    assert_quantizes(q, rms_norm(x.double(), (4096,), weight.double(), 1e-4), "nvfp4")


@everywhere
@pytest.mark.parametrize(
    ("format", "k", "dtype"), [("mxfp8", 1056, torch.bfloat16), ("fp8", 203, torch.float16)]
)
def test_rms_norm_of_a_sum(device, emulate, format, k, dtype):
    x, residual, weight = (
        noise(9, k, dtype=dtype),
        noise(9, k, dtype=dtype, seed=1),
        noise(2, k, dtype=dtype)[1],
    )
    given = residual.to(device, copy=True)
    q, total = bs.rms_norm_quantize(x.to(device), weight.to(device), format, residual=given, emulate=emulate)
    assert torch.equal(total.cpu(), x + residual)
    assert torch.equal(given.cpu(), residual)
    assert_quantizes(q, rms_norm((x + residual).double(), (k,), weight.double(), 1e-6), format)


@everywhere
def test_silu_mul_of_two_halves(device, emulate):
    y = noise(131, 2 * 1104)
    y[0, :2] = torch.tensor([-200.0, 200.0])
    q = bs.silu_mul_quantize(*y.to(device).chunk(2, -1), "nvfp4", tensor_scale=0.25, emulate=emulate)
    gate, up = y.double().chunk(2, -1)
    assert_quantizes(q, silu(gate) * up, "nvfp4", 0.25)


@everywhere
def test_each_token_gets_its_own_scale(device, emulate):
    x = noise(130, 272)
    x[1, 5], x[2, 40], x[3] = torch.nan, -torch.inf, 0
    assert_quantizes(bs.quantize_per_token(x.to(device), emulate=emulate), x, "nvfp4", flips=0)


@everywhere
def test_the_rotation_is_sylvesters(device, emulate):
    # Sums of small integers, over the root of 64, are exact.
    x = (noise(33, 1088).float() * 8).round().clamp(-200, 200).bfloat16()
    matrix = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(64)] for i in range(64)]) / 8
    q = bs.hadamard_quantize(x.to(device), "mxfp4", size=64, emulate=emulate).cpu()
    expected = bs.quantize((x.float().view(33, -1, 64) @ matrix).view(33, -1), "mxfp4")
    assert torch.equal(q.scales, expected.scales)
    assert torch.equal(bs.dequantize(q), bs.dequantize(expected))


def test_rotating_both_operands_keeps_their_product():
    a, w = noise(8, 256), noise(16, 256, seed=1)
    y = bs.linear(bs.hadamard_quantize(a, "mxfp8"), bs.hadamard_quantize(w, "mxfp8"), out_dtype=torch.float32)
    exact = a.float() @ w.float().T
    assert (y - exact).norm() < 0.06 * exact.norm()


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (32,)])
def test_empty_tensors_and_vectors(shape):
    x = torch.ones(shape)
    results = (
        bs.rms_norm_quantize(x, torch.ones(shape[-1]), "nvfp4"),
        bs.silu_mul_quantize(x, x, "int4"),
        bs.quantize_per_token(x),
        bs.hadamard_quantize(x, "mxfp4"),
    )
    assert [bs.dequantize(q).shape for q in results] == [shape] * 4


def test_they_compile_into_one_graph():
    def block(x, weight):
        q, total = bs.rms_norm_quantize(x, weight, "nvfp4", residual=x)
        others = bs.silu_mul_quantize(x, total, "nvfp4", tensor_scale=0.5), bs.hadamard_quantize(x, "mxfp4")
        return (
            total,
            q.tensor_scale,
            *(bs.dequantize(each) for each in (q, *others, bs.quantize_per_token(x))),
        )

    arguments = noise(2, 3, 64), noise(1, 64)[0]
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, compiled(*arguments), block(*arguments)))


X = torch.ones(4, 48)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bs.rms_norm_quantize(X, X, "nvfp4"), ValueError, r"weight must have the shape \(48,\)"),
        (lambda: bs.rms_norm_quantize(X, X[0], "nvfp4", eps=-1), ValueError, "eps must be a finite"),
        (lambda: bs.rms_norm_quantize(X, X[0], "fp8", residual=X.half()), TypeError, "must be torch.float32"),
        (lambda: bs.silu_mul_quantize(X, "nvfp4", "ceil"), TypeError, "up must be a torch.Tensor, not str"),
        (lambda: bs.silu_mul_quantize(X, X, "mxfp4", tensor_scale=1.0), ValueError, "has no tensor scale"),
        (lambda: bs.quantize_per_token(X, "mxfp4"), ValueError, "use quantize"),
        (lambda: bs.quantize_per_token(torch.ones(70000), emulate="sm_120a"), ValueError, "at most 65,536"),
        (lambda: bs.hadamard_quantize(X, "mxfp4"), ValueError, "rotations of 32 do not divide rows of 48"),
        (lambda: bs.hadamard_quantize(X, "nvfp4", size=24), ValueError, "size is one of"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
