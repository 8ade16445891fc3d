import math

import pytest
import torch

import tl_blockscaled as bs
from tests.ops.backends import also_emulated, on_every_backend, on_every_vendor
from tests.oracles.products import exact_activations, exact_operand, operand

KINDS = [torch.bfloat16, torch.float16, "nvfp4"]


def sixes(rows, k):
    return bs.quantize(torch.full((rows, k), 6.0), "nvfp4", tensor_scale=1.0)


@on_every_backend
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(("n", "k"), [(33, 464), (264, 1344)])
def test_exact_with_tails_everywhere(backend, kind, n, k):
    w, w_values = exact_operand(n, k, seed=1, tensor_scale=0.5)
    for m in (1, 13, 37, 130):
        a, a_values = exact_activations(kind, m, k, seed=m)
        assert torch.equal(backend.linear(a, w).double(), a_values @ w_values.T)


@also_emulated
@pytest.mark.parametrize("kind", [torch.bfloat16, "nvfp4"], ids=str)
def test_k_that_does_not_fill_its_last_block(backend, kind):
    w, w_values = exact_operand(33, 453, seed=2, tensor_scale=0.5)
    a, a_values = exact_activations(kind, 5, 453, seed=3)
    assert torch.equal(backend.linear(a, w).double(), a_values @ w_values.T)


def every_scale_byte():
    """Each row has every code and one scale byte. The NaN is not last, so that a leak from it would show."""
    codes = torch.arange(16, dtype=torch.uint8).repeat(129, 4)
    return operand(codes, (torch.arange(129) % 128).to(torch.uint8).roll(1)[:, None].expand(129, 4))


def assert_same_numbers(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=0, equal_nan=True)


@also_emulated
@pytest.mark.parametrize("m", [16, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_scale_byte_times_every_code(backend, dtype, m):
    (w, values), a = every_scale_byte(), torch.eye(64).repeat(2, 1)[:m]
    assert_same_numbers(backend.linear(a.to(dtype), w), a.double() @ values.T)


@on_every_vendor
def test_every_scale_byte_times_every_other(backend):
    q, values = every_scale_byte()
    assert_same_numbers(backend.linear(q, q), values @ values.T)


@also_emulated
@pytest.mark.parametrize("m", [5, 70])
def test_per_row_scales_and_bias_round_once(backend, m):
    n, k = 40, 64
    w, w_values = exact_operand(n, k, seed=4, tensor_scale=2.0 ** (torch.arange(n) % 5 - 2.0))
    a, a_values = exact_operand(m, k, seed=5, tensor_scale=2.0 ** (torch.arange(m) % 3 - 1.0))
    bias = torch.arange(n, dtype=torch.bfloat16) / 4
    expected = (a_values @ w_values.T + bias.double()).bfloat16()
    assert torch.equal(backend.linear(a, w, bias, torch.bfloat16), expected)


@on_every_vendor
def test_tensor_scales_apply_before_narrowing(backend):
    codes, scales = torch.full((8, 64), 7, dtype=torch.uint8), torch.full((8, 4), 0x7E, dtype=torch.uint8)
    q, _ = operand(codes, scales, 2.0**-10)
    assert backend.linear(q, q, out_dtype=torch.float16).unique().tolist() == [441]


@on_every_vendor
def test_joined_parts_keep_their_tensor_scales(backend):
    codes, scales = torch.full((4, 64), 2, dtype=torch.uint8), torch.full((4, 4), 0x38, dtype=torch.uint8)
    w = bs.cat([operand(codes, scales, 1.0)[0], operand(codes, scales, 1.25)[0]])
    assert backend.linear(torch.ones(1, 64, dtype=torch.bfloat16), w).tolist() == [[64] * 4 + [80] * 4]


@on_every_vendor
@pytest.mark.parametrize("m", [5, 100])
def test_poisoned_scale_padding_is_not_read(backend, m):
    a, w = sixes(m, 80), sixes(8, 80)
    for q in (a, w):
        q.scales[q.scales == 0] = 0x7F
    assert backend.linear(a, w).unique().tolist() == [2880]


@also_emulated
def test_strided_misaligned_and_batched_activations(backend):
    w, w_values = exact_operand(33, 464, seed=6, tensor_scale=0.5)
    big = exact_activations(torch.bfloat16, 12, 930, seed=7)[0].to(backend.device)
    views = [big[:, 1:465], big[:, :928:2], big.view(-1)[1:465], big[:, :464].unflatten(0, (3, 4))]
    for a in views:
        assert torch.equal(backend.linear(a, w).double(), a.cpu().double() @ w_values.T)


@on_every_vendor
def test_rows_too_odd_for_tma_and_codes_off_their_boundary(backend):
    a, w = sixes(3, 464).to(backend.device), sixes(33, 464).to(backend.device)
    shifted = (torch.cat([q.codes.new_zeros(1), q.codes.flatten()])[1:].view_as(q.codes) for q in (a, w))
    views = [
        bs.QuantizedTensor.from_parts(codes, q.scale_bytes(), "nvfp4", 1.0)
        for codes, q in zip(shifted, (a, w), strict=True)
    ]
    assert [view.codes.data_ptr() % 16 for view in views] == [1, 1]
    for operands in ((a, w), views):
        assert backend.linear(*operands).unique().tolist() == [16704]


@also_emulated
def test_float32_activations_keep_every_bit(backend):
    codes, scales = 2 * torch.eye(64, dtype=torch.uint8), torch.full((64, 4), 0x38, dtype=torch.uint8)
    identity, _ = operand(codes, scales)
    a = torch.randn(2, 64, generator=torch.Generator().manual_seed(8))
    a[0, 0] = torch.finfo(torch.float32).max
    assert torch.equal(backend.linear(a, identity), a)


@also_emulated
def test_a_nan_token_stays_in_its_row(backend):
    w, w_values = exact_operand(33, 464, seed=9, tensor_scale=0.5)
    for m in (3, 70):
        a, a_values = exact_activations(torch.bfloat16, m, 464, seed=10)
        a[1, 0] = a_values[1, 0] = math.nan
        assert_same_numbers(backend.linear(a, w), a_values @ w_values.T)


@on_every_vendor
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 64), (3, 0, 64), (3, 8, 0)])
def test_nothing_to_do(backend, m, n, k):
    bias = torch.arange(n, dtype=torch.float32)
    out = backend.linear(torch.ones(m, k, dtype=torch.bfloat16), sixes(n, k), bias)
    assert torch.equal(out, bias.expand(m, n))


def test_cpu_chunks_cover_a_large_product():
    w, w_values = exact_operand(1100, 2048, seed=11)
    a, a_values = exact_activations(torch.bfloat16, 3, 2048, seed=12)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        out = bs.linear(a, w, out_dtype=torch.float32)
    assert torch.equal(out.double(), a_values @ w_values.T)


def test_the_default_output_is_bfloat16():
    assert bs.linear(torch.ones(2, 16, dtype=torch.float16), sixes(3, 16)).dtype == torch.bfloat16


def test_gradients_reach_activations_and_bias():
    w, w_values = exact_operand(8, 32, seed=13)
    a, bias = torch.ones(2, 3, 32, requires_grad=True), torch.zeros(8, requires_grad=True)
    bs.linear(a, w, bias, torch.float32).sum().backward()
    assert torch.equal(a.grad.double(), w_values.sum(0).expand(2, 3, 32))
    assert bias.grad.tolist() == [6] * 8


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": torch.ones(2, 64, dtype=torch.float64)}, TypeError, "not torch.float64; convert"),
        ({"a": torch.ones(2, 64, dtype=torch.int8)}, TypeError, "not torch.int8; convert"),
        ({"a": [[1.0] * 64]}, TypeError, "not list"),
        ({"a": torch.ones(2, 48)}, ValueError, r"K differs: activations are \(2, 48\) and weights \(8, 64\)"),
        ({"a": torch.ones(())}, ValueError, "K differs"),
        ({"a": torch.ones(2, 64, device="meta")}, ValueError, "on meta and weights on cpu; move"),
        ({"w": torch.ones(8, 64)}, TypeError, "use quantize"),
        ({"w": bs.quantize(torch.ones(2, 4, 64), "nvfp4")}, ValueError, r"must be \[N, K\]"),
        ({"bias": torch.ones(7)}, ValueError, "one value per weight row"),
        ({"bias": torch.ones(8, dtype=torch.int32)}, TypeError, "bias must be"),
        ({"bias": torch.ones(8, device="meta")}, ValueError, "bias is on meta"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype must be"),
    ],
)
def test_bad_operands_are_refused_by_name(change, error, message):
    arguments = {"a": torch.ones(2, 64), "w": sixes(8, 64)} | change
    for function in (bs.linear, bs.explain):
        with pytest.raises(error, match=message):
            function(**arguments)


@also_emulated
def test_a_repeated_call_reads_its_own_operands_and_still_checks_them(backend):
    (w, w_values), (other, other_values) = (exact_operand(33, 464, seed, tensor_scale=0.5) for seed in (1, 2))
    for seed, (weights, values) in enumerate([(w, w_values), (other, other_values), (w, w_values)]):
        a, a_values = exact_activations(torch.bfloat16, 13, 464, seed)
        assert torch.equal(backend.linear(a, weights).double(), a_values @ values.T)
    with pytest.raises(TypeError, match="dense tensor"):
        backend.linear(a.to_sparse(), w)
    with pytest.raises(ValueError, match="one value per weight row"):
        backend.linear(a, w, torch.ones(32))


def test_an_unsupported_device_is_refused():
    with pytest.raises(ValueError, match="no kernels for 'meta' tensors"):
        bs.prepare(sixes(8, 64).to("meta"))
