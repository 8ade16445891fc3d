"""Transposed views and a `Quantizer`'s options go to the quantizer of tiles, which gives the CPU's bytes."""

import pytest
import torch

import tl_blockscaled as bs
from tests.formats.cases import NAMES, assert_as_the_oracle_says, assert_same_bytes, quantizer_inputs, spread
from tl_blockscaled.backends.quantize import plan_quantize_tiles
from tl_blockscaled.formats import get_format
from tl_blockscaled.runtime import typical_target
from tl_blockscaled.specs.quantize import QuantizeSpec

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SAMPLE = [
    (bs.Quantizer("nvfp4", rounding="stochastic", block_rows=16), BF16, (150, 168), "sm_120a"),
    (bs.Quantizer("mxfp6_e3m2", "given", transposed=True), F16, (141, 136), "sm_90a"),
    (bs.Quantizer("uint4", rounding="stochastic", block_rows=128), F32, (150, 141), "gfx950"),
    (bs.Quantizer("uint4", block_rows=64, transposed=True), BF16, (141, 136), "sm_120a"),
    (bs.Quantizer(get_format("int4", "row"), block_rows=32, transposed=True), BF16, (141, 70), "sm_90a"),
]
ON_A_GPU = [
    (bs.Quantizer(name, rule, **options), dtype, shape, None)
    for name in NAMES
    for rule, options, dtype, shape in [
        (None, {"transposed": True}, BF16, (141, 136)),
        (None, {"rounding": "stochastic", "block_rows": 128}, F32, (150, 141)),
        ("given", {"block_rows": 16}, F16, (150, 168)),
    ]
]


@pytest.mark.parametrize(
    ("quantizer", "dtype", "shape", "arch"),
    [*SAMPLE, *(pytest.param(*case, marks=pytest.mark.gpu) for case in ON_A_GPU)],
)
def test_the_kernel_is_as_the_oracle_says(quantizer, dtype, shape, arch):
    x, inputs = quantizer_inputs(quantizer, shape)
    x = x.to(dtype)
    q = bs.quantize(x if arch else x.cuda(), quantizer, **inputs, emulate=arch)
    assert_as_the_oracle_says(q, x, quantizer, **inputs)
    assert_same_bytes(q, bs.quantize(x, quantizer, **inputs))


@pytest.mark.parametrize("arch", ["sm_90a", pytest.param(None, marks=pytest.mark.gpu)])
def test_transposed_experts_are_read_in_place_with_any_tensor_scale(arch):
    x = spread(3 * 90, 48, 6).bfloat16().view(3, 90, 48).mT
    for scale in (None, 0.5, torch.rand(3, 48) + 0.1):
        q = bs.quantize(x if arch else x.cuda(), "nvfp4", tensor_scale=scale, emulate=arch)
        assert_same_bytes(q, bs.quantize(x.contiguous(), "nvfp4", tensor_scale=scale))


WHOLE_ROWS = [get_format("fp8"), get_format("int4", "row"), get_format("uint4", "row")]
PANELS = [
    (WHOLE_ROWS[0], BF16, (1100, 72)),
    (WHOLE_ROWS[1], F32, (270, 44)),
    (WHOLE_ROWS[2], F16, (4100, 40)),
    (WHOLE_ROWS[1], BF16, (8200, 24)),
]
PANELS_ON_A_GPU = [
    (format, dtype, (k, 136))
    for format in WHOLE_ROWS
    for dtype, k in [(F16, 270), (F32, 2100), (BF16, 8192), (BF16, 14_000), (BF16, 20_000), (BF16, 50_000)]
]


@pytest.mark.parametrize(
    ("format", "dtype", "shape", "arch"),
    [
        *((*case, "sm_90a") for case in PANELS),
        *(pytest.param(*case, None, marks=pytest.mark.gpu) for case in PANELS_ON_A_GPU),
    ],
)
def test_a_cluster_finds_the_scales_of_transposed_rows(format, dtype, shape, arch):
    (k, rows), quantizer = shape, bs.Quantizer(format, transposed=True)
    x = torch.randn(2, k, rows, generator=torch.Generator().manual_seed(k)) * 2.0 ** (torch.arange(rows) % 9)
    x[0, :, 0], x[0, :, 1], x[0, :, 2] = 0, x[0, :, 1].abs(), -x[0, :, 2].abs()
    x[1, :, 0] *= 2.0**-125
    # Each of these decides its row, and any block of the cluster may hold it.
    for row, value in enumerate((torch.nan, -torch.nan, torch.inf, -torch.inf, 6e4, -6e4), 3):
        x[0, (k - 1) * (row - 3) // 5, row] = x[1, (k - 1) * (8 - row) // 5, row] = value
    x = x.to(dtype)
    q = bs.quantize(x if arch else x.cuda(), quantizer, emulate=arch)
    assert_same_bytes(q, bs.quantize(x, quantizer))


@pytest.mark.parametrize(
    ("arch", "k", "reads"), [("sm_90a", 8192, 1), ("sm_90a", 50_000, 2), ("gfx950", 8192, 2)]
)
def test_transposed_rows_are_read_once_where_a_cluster_holds_them(arch, k, reads):
    spec = QuantizeSpec(get_format("fp8"), get_format("fp8").rules[0], by_columns=True)
    assert len(plan_quantize_tiles(typical_target(arch), spec, (64, k), 1).recipes) == reads


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_new_bits():
    x, graph = torch.randn(64, 256, device="cuda"), torch.cuda.CUDAGraph()
    bs.quantize(x, "nvfp4", rounding="stochastic")
    with torch.cuda.graph(graph):
        q = bs.quantize(x, "nvfp4", rounding="stochastic")
    graph.replay()
    first = q.codes.clone()
    graph.replay()
    assert not torch.equal(first, q.codes)
