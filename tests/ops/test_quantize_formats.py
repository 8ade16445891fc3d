"""The kernels of every format give the CPU's bytes: emulated for each architecture, and on a GPU.

The emulator takes a sample that has every format, rule and code path in it. For all of them, on all
architectures: TL_BLOCKSCALED_TEST_ALL=1 pytest tests/ops/test_quantize_formats.py
"""

import itertools
import os

import pytest
import torch

import tl_blockscaled as bs
from tests.formats.cases import NAMES, RECIPES, assert_same_bytes, label, normal, spread
from tl_blockscaled.backends.plan import Plan
from tl_blockscaled.backends.quantize import add_dequantize
from tl_blockscaled.runtime import target_of

HOPPER, SM120, CDNA4, RDNA4 = "sm_90a", "sm_120a", "gfx950", "gfx1201"
EVERYTHING = bool(os.environ.get("TL_BLOCKSCALED_TEST_ALL"))
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64

SAMPLE = [
    ({"format": "nvfp4", "rule": "search"}, BF16, 272, SM120),
    ({"format": "mxfp4", "rule": "even"}, BF16, 272, HOPPER),
    ({"format": "mxfp6_e2m3", "rule": "search"}, BF16, 272, HOPPER),
    ({"format": "mxfp6_e3m2", "rule": "floor"}, F32, 261, HOPPER),
    ({"format": "mxfp6_e3m2", "rule": "ceil"}, F16, 272, SM120),
    ({"format": "mxfp8", "rule": "ceil"}, F32, 272, HOPPER),
    ({"format": "mxfp8_e5m2", "rule": "floor"}, BF16, 272, SM120),
    ({"format": "fp8"}, F32, 261, SM120),
    ({"format": "int4", "group_size": 128}, F32, 272, HOPPER),
    ({"format": "int4", "group_size": "row"}, F16, 261, SM120),
    ({"format": "nvfp4", "rule": "nearest"}, BF16, 272, CDNA4),
    ({"format": "mxfp6_e3m2", "rule": "floor"}, F32, 261, CDNA4),
    ({"format": "fp8"}, BF16, 272, RDNA4),
    ({"format": "fp8_block"}, BF16, 272, SM120),
    ({"format": "uint4", "group_size": 128}, F32, 272, SM120),
    ({"format": "uint4", "group_size": 32}, BF16, 272, HOPPER),
    ({"format": "uint4", "group_size": "row"}, F16, 261, CDNA4),
]
"""A recipe, the input's type, K and an architecture."""
DECODED = [
    ("nvfp4", F16, 261),
    ("mxfp4", F64, 272),
    ("mxfp6_e2m3", BF16, 272),
    ("mxfp6_e3m2", F32, 261),
    ("mxfp8", BF16, 272),
    ("mxfp8_e5m2", F32, 272),
    ("fp8", BF16, 261),
    ("int4", F32, 272),
    ("fp8_block", F32, 261),
    ("uint4", BF16, 272),
]


def cases(emulated, on_gpu):
    """Each ends in the architecture to emulate, or in None for the GPU."""
    for *case, arch in [*emulated, *((*case, None) for case in on_gpu)]:
        words = [label(part) if isinstance(part, dict) else str(part) for part in (*case, arch or "gpu")]
        yield pytest.param(*case, arch, id="-".join(words), marks=() if arch else pytest.mark.gpu)


def quantizer_cases():
    usual = [(recipe, BF16, 272) for recipe in RECIPES]
    unusual = [case[:-1] for case in SAMPLE if case[:-1] not in usual and case[-1] in (HOPPER, SM120)]
    every = [(*case, arch) for case in usual + unusual for arch in (HOPPER, SM120, CDNA4, RDNA4)]
    return cases(every if EVERYTHING else SAMPLE, usual + unusual)


def dequantizer_cases():
    every = itertools.product(NAMES, (BF16, F32, F64), (261, 272))
    emulated = [(*case, HOPPER) for case in DECODED] + [("mxfp8", BF16, 272, RDNA4)]
    all_emulated = [(*case, arch) for case in every for arch in (HOPPER, CDNA4)]
    return cases(all_emulated if EVERYTHING else emulated, DECODED)


def place(tensor, arch):
    return tensor if arch else tensor.cuda()


def hard_rows(k, dtype):
    """Every 16-bit number, ties, every binade, and blocks of zeros, NaN and Inf."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(F16 if dtype == F16 else BF16).float()
    ties = torch.arange(-4 * k, 4 * k).view(8, k) % 257 / 16 - 8
    ties[:, ::16] = torch.tensor([6, -6, 7.5, 8, -8, 28, 448, 57344])[:, None]
    special = normal(6, k)
    special[0], special[1, :128] = 0.0, -0.0
    special[2, 3], special[3, 30], special[4, -1], special[5, 130] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        3.4e38,
    )
    parts = [torch.nn.functional.pad(every, (0, -len(every) % k)).view(-1, k), ties, special]
    return torch.cat([*parts, spread(60, k, 14 if dtype == F16 else 125), normal(3, k) * 1e-42]).to(dtype)


def assert_as_on_the_cpu(x, arch, **arguments):
    actual, expected = (
        bs.quantize(place(x, arch), **arguments, emulate=arch).cpu(),
        bs.quantize(x, **arguments),
    )
    if arguments.get("rule") == "search":
        # The order of a sum decides a near tie. Such rows must be few, and no worse.
        near_ties = (actual.scale_bytes() != expected.scale_bytes()).any(1)
        errors = [(bs.dequantize(q, F64) - x).square().nansum(1) for q in (actual, expected)]
        torch.testing.assert_close(*errors, rtol=1e-5, atol=0)
        assert near_ties.float().mean() < 0.02
        assert torch.equal(actual.codes[~near_ties], expected.codes[~near_ties])
    else:
        assert_same_bytes(actual, expected)


@pytest.fixture(autouse=True)
def _poisoned_allocations(monkeypatch):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: empty(*args, **kwargs).fill_(0x7F))


@pytest.mark.parametrize(("recipe", "dtype", "k", "arch"), list(quantizer_cases()))
def test_quantize(recipe, dtype, k, arch):
    given = {"tensor_scale": 0.37} if recipe["format"] == "nvfp4" else {}
    x = hard_rows(k, dtype)
    assert_as_on_the_cpu(x, arch, **recipe, **given)
    assert_as_on_the_cpu(spread(131, k, 4).to(dtype), arch, **recipe)
    assert_as_on_the_cpu(x[-70:-69], arch, **recipe, **given)
    if recipe["format"] != "fp8" and recipe.get("group_size") != "row":
        assert_as_on_the_cpu(spread(3, k + 4096, 4).to(dtype), arch, **recipe)


@pytest.mark.parametrize(("k", "arch"), list(cases([(70_000, HOPPER)], [(8192,), (70_000,)])))
def test_fp8_rows_that_many_warps_share_or_that_outgrow_their_registers(k, arch):
    x = normal(4, k).bfloat16()
    x[0, 5], x[1, k // 2], x[2, -1], x[3, k // 3] = 100, -200, 300, torch.nan
    assert_as_on_the_cpu(x, arch, format="fp8")


def every_code_and_scale(name, k):
    format, generator = bs.formats.get_format(name), torch.Generator().manual_seed(k)
    codes = torch.randint(256, (256, format.code_bytes(k)), generator=generator).byte()
    scales = (torch.arange(256)[:, None] + 7 * torch.arange(format.blocks(k))) % 2**format.scale.bits
    if name in ("fp8", "fp8_block", "int4"):
        scales = spread(256, format.blocks(k), 120).to(format.scale.dtype)
    if name == "uint4":
        scales = spread(256, format.blocks(k), 120).bfloat16().float().view(torch.int32) | scales % 16
    tensor_scale = spread(256, 1, 4).abs() if name == "nvfp4" else None
    return bs.QuantizedTensor.from_parts(codes, scales.to(format.scale.dtype), name, tensor_scale, (256, k))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("name", "dtype", "k", "arch"), list(dequantizer_cases()))
def test_dequantize(name, dtype, k, arch):
    q = every_code_and_scale(name, k)
    assert_equal(bs.dequantize(place(q, arch), dtype, emulate=arch), bs.dequantize(q, dtype))


@pytest.mark.parametrize(
    ("name", "scaled", "arch"),
    list(cases([("mxfp8", True, HOPPER), ("int4", False, SM120)], [("mxfp8", True), ("int4", False)])),
)
def test_a_decoder_is_exact_and_pads_with_zeros(name, scaled, arch):
    q = bs.quantize(spread(5, 75, 30), name, group_size=None if scaled else "row")
    expected = bs.dequantize(q, F64) / (1 if scaled else q.scale_values())
    placed = place(q, arch)
    plan = Plan(target_of(placed.device, arch), inputs=1)
    values = add_dequantize(plan, *plan.inputs, q.format, q.shape, BF16, 128, block_scaled=scaled)
    actual = plan.returning(values).bind(placed.device)(placed)
    assert_equal(actual.double(), torch.nn.functional.pad(expected, (0, 128 - 75)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mxfp8", "fp8"])
def test_codes_past_two_gibibytes(name):
    x = torch.full((131_073, 16_384), 6.0, dtype=BF16, device="cuda")
    x[-1] = 96
    assert torch.equal(bs.dequantize(bs.quantize(x, name), BF16), x)
