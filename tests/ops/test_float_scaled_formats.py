"""fp8_block and uint4 on hard inputs, in fused ops and in layers, against values worked out by hand."""

import copy
import io
import pickle

import pytest
import torch

import tl_blockscaled as bs
from tests.formats.cases import assert_as_the_oracle_says, assert_same_bytes, normal
from tests.oracles.products import exact_in
from tl_blockscaled.formats import get_format

both = pytest.mark.parametrize("format", ["fp8_block", "uint4"])
WHOLE = {"fp8_block": 7.0, "uint4": 7.5}
"""Each format holds a block of this value exactly: 448 / 64, and 15 / 2."""


def places(*archs):
    return pytest.mark.parametrize("arch", [*archs, pytest.param("gpu", marks=pytest.mark.gpu)])


def at(arch, op, *arguments, **options):
    """Runs an op with PyTorch, in emulation or on the GPU, and gives its result on the CPU."""

    def moved(value):
        return value.cuda() if arch == "gpu" and hasattr(value, "cuda") else value

    options = {name: moved(value) for name, value in options.items()}
    return op(*map(moved, arguments), **options, emulate=None if arch in ("cpu", "gpu") else arch).cpu()


def filled(value, *shape):
    return torch.full(shape, value, dtype=torch.bfloat16)


@places("cpu", "sm_120a")
@both
def test_a_nan_stays_in_its_block_and_zeros_come_back(format, arch):
    x = filled(WHOLE[format], 8, 272)
    x[5, 3], x[6, 130], x[7, 271], x[4] = torch.nan, torch.inf, -torch.inf, 0
    wanted = x.float()
    wanted[5, :128] = wanted[6, 128:256] = wanted[7, 256:] = torch.nan
    values = bs.dequantize(at(arch, bs.quantize, x, format))
    torch.testing.assert_close(values, wanted, rtol=0, atol=0, equal_nan=True)


@places("cpu", "sm_120a")
@both
def test_strides_are_followed(format, arch):
    buffer = filled(96, 4, 544)
    buffer[:, :272] = WHOLE[format]
    buffer = buffer.cuda() if arch == "gpu" else buffer
    assert bs.dequantize(at(arch, bs.quantize, buffer[:, :272], format)).unique().tolist() == [WHOLE[format]]


@places("cpu", "sm_120a")
def test_uint4s_ties_ends_and_one_signed_blocks(arch):
    x = torch.zeros(5, 272)
    x[0, :7] = torch.tensor([-4, 11, -3.5, -2.5, 0.5, 1.5, 0.5 + 2**-24])
    x[1, :128], x[2, :128] = 15, -15
    x[3, :2], x[4, :2] = torch.tensor([2.0**127, -(2.0**127)]) * 1.875, torch.tensor([1e-42, -1e-42])
    q = at(arch, bs.quantize, x, "uint4")
    assert q.zero_points()[:, 0].tolist() == [4, 0, 15, 8, 0]
    assert q.scale_values()[:, 0].tolist() == [1, 1, 1, 2.0**125, 1]
    assert bs.dequantize(q)[0, :8].tolist() == [-4, 11, -4, -2, 0, 2, 1, 0]
    assert torch.equal(bs.dequantize(q)[1:3], x[1:3])


def test_a_float16_scale_of_uint4_saturates():
    q = bs.quantize(torch.tensor([[1e7, -1e5]]), "uint4", scale_dtype=torch.float16)
    assert (q.scale_values().item(), bs.dequantize(q).tolist()) == (65504, [[13 * 65504, -2 * 65504]])


@places("cpu", "sm_120a", "gfx950")
@both
def test_tails_odd_rows_and_an_offset_view(format, arch):
    w = bs.quantize(filled(WHOLE[format], 33, 464), format)
    for m in (0, 1, 33):
        a = (filled(6, m * 464 + 1).cuda() if arch == "gpu" else filled(6, m * 464 + 1))[1:].view(m, 464)
        out = at(arch, bs.linear, a, w, out_dtype=torch.float32)
        assert torch.equal(out, torch.full((m, 33), 6 * 464 * WHOLE[format]))


@places("cpu", "sm_120a")
@both
def test_nothing_is_narrowed_before_it_is_scaled(format, arch):
    """The sum of the bare elements is far beyond float16, and the result is not."""
    w = bs.quantize(torch.full((8, 128), WHOLE[format] * 2**-10), format)
    out = at(arch, bs.linear, torch.full((2, 128), 2048.0).half(), w)
    assert out.unique().tolist() == [256 * WHOLE[format]]


@places("cpu", "sm_90a")
def test_a_large_product_does_not_swallow_the_small_ones(arch):
    row = torch.ones(1, 4096)
    row[0, 0] = 256
    q = bs.QuantizedTensor.from_parts(row.to(torch.float8_e4m3fn), torch.ones(1, 32), "fp8_block")
    assert at(arch, bs.linear, q, q, out_dtype=torch.float32).item() == 69631


@places("cpu", "sm_120a", "gfx950")
@both
def test_experts_of_ragged_sizes_and_counts(format, arch):
    parts = [exact_in(format, 72, 200, seed) for seed in range(4)]
    a, w = torch.randint(-4, 5, (8, 200)).bfloat16(), bs.stack([q for q, _ in parts])
    out = at(arch, bs.grouped_linear, a, w, torch.tensor([3, 0, 0, 5]), out_dtype=torch.float32)
    assert torch.equal(
        out.double(), torch.cat([a[:3].double() @ parts[0][1].T, a[3:].double() @ parts[3][1].T])
    )


@pytest.mark.parametrize(
    ("format", "arch"),
    [
        ("uint4", "sm_90a"),
        ("fp8_block", "gfx1201"),
        *(pytest.param(name, "gpu", marks=pytest.mark.gpu) for name in WHOLE),
    ],
)
def test_a_gate_with_an_output_in_the_same_format(format, arch):
    (gate, gate_values), (up, up_values) = (exact_in(format, 136, 128, seed) for seed in range(2))
    a = torch.randint(-1, 2, (5, 128)).bfloat16()
    out = at(arch, bs.gated_linear, a, bs.interleave(gate, up), gate=torch.maximum, out_format=format)
    sums = torch.maximum(a.double() @ gate_values.T, a.double() @ up_values.T)
    assert_as_the_oracle_says(out, sums, bs.Quantizer(format))


@places("sm_90a")
@pytest.mark.parametrize("format", [bs.FP8_BLOCK, get_format("uint4", "row")], ids=repr)
def test_a_fused_quantizer_takes_them(format, arch):
    x = normal(5, 1280).bfloat16()
    assert_same_bytes(at(arch, bs.hadamard_quantize, x, format), bs.hadamard_quantize(x, format))


@pytest.mark.parametrize("format", [bs.FP8_BLOCK, bs.UINT4, get_format("uint4", 32, torch.float16)], ids=repr)
def test_pickles_and_state_dicts_give_every_bit_back(format):
    w = normal(40, 200)
    w[3, 5] = torch.nan
    q = bs.quantize(w, format)
    assert_same_bytes(pickle.loads(pickle.dumps(q)), q)
    assert_same_bytes(copy.deepcopy(bs.Linear(q)).weight, q)
    torch.save(bs.Linear(q).state_dict(), file := io.BytesIO())
    other = bs.Linear(bs.quantize(normal(40, 200, seed=1), format))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same_bytes(other.weight, q)


def test_uint4_from_its_parts():
    codes, scales = torch.full((2, 16), 0x31, dtype=torch.uint8), torch.tensor([[0.5], [-2.0]]).half()
    q = bs.QuantizedTensor.from_parts(
        codes, scales, "uint4", shape=(2, 30), zero_points=torch.tensor([[3], [0]])
    )
    assert q.format == get_format("uint4", 32, torch.float16)
    assert bs.dequantize(q)[:, -2:].tolist() == [[-1, 0], [-2, -6]]
    assert q.codes[:, -1].tolist() == [0x33, 0]
    assert sorted(bs.Linear(q).state_dict()) == ["weight_scales", "weight_uint4", "weight_zero_points"]


@pytest.mark.parametrize(
    ("format", "zero_points", "error", "message"),
    [
        ("uint4", None, ValueError, "pass them as zero_points"),
        ("uint4", torch.tensor([[16], [0]]), ValueError, "from 0 to 15, not 16"),
        ("uint4", torch.tensor([[-1], [0]]), ValueError, "from 0 to 15, not -1"),
        ("uint4", torch.zeros(2, 2).byte(), ValueError, r"must be \(2, 1\) like the scales"),
        ("uint4", torch.zeros(2, 1), TypeError, "not torch.float32"),
        ("int4", torch.zeros(2, 1).byte(), ValueError, "int4 has no zero points"),
    ],
)
def test_bad_zero_points_are_refused(format, zero_points, error, message):
    codes, scales = torch.zeros(2, 16).byte(), torch.ones(2, 1).half()
    with pytest.raises(error, match=message):
        bs.QuantizedTensor.from_parts(codes, scales, format, zero_points=zero_points)


@pytest.mark.parametrize("order", [torch.zeros(64).long(), torch.arange(32), torch.arange(1, 65)])
def test_an_input_order_names_each_feature_once(order):
    with pytest.raises(ValueError, match="each of the 64 input features once"):
        bs.Linear(bs.quantize(normal(4, 64), "uint4"), input_order=order)


@pytest.mark.parametrize(("format", "block_rows"), [("fp8_block", 128), ("nvfp4", 16)])
def test_calibration_keeps_shared_scales_and_lowers_the_error(format, block_rows):
    w, inputs = normal(130, 256), normal(512, 24, seed=1) @ normal(24, 256, seed=2)
    plain = bs.quantize(w, format, block_rows=block_rows)
    fitted = bs.quantize_calibrated(w, inputs, format, block_rows=block_rows)
    assert torch.equal(fitted.scales, plain.scales)
    errors = [(inputs @ (bs.dequantize(q) - w).T).norm() for q in (fitted, plain)]
    assert errors[0] < 0.5 * errors[1]
