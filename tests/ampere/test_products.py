"""Every GEMM op on Ampere and Ada, at ragged shapes and on operands whose sums are exact."""

import itertools

import pytest
import torch

import tl_blockscaled as bs
from tests.ampere.places import SHARED_BYTES, everywhere
from tests.formats.cases import NAMES
from tests.ops.test_linear_formats import WEIGHTS, activations
from tests.ops.test_moe import Layer
from tests.ops.test_products import K, experts_of, grouped, integers, poisoned_outputs  # noqa: F401
from tests.oracles.products import exact_in
from tl_blockscaled.backends.block import BlockConfig
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.ops.arguments import GemmArguments
from tl_blockscaled.ops.call import Pin, run_gemm
from tl_blockscaled.runtime import Target

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FEW, MANY = 3, 301
SIZES = (FEW, MANY)


@everywhere(
    "kind weights k m",
    [
        ("sm_80", BF16, "nvfp4", 1104, FEW),
        ("sm_86", BF16, "mxfp8", 1104, MANY),
        ("sm_87", "fp8_block", "fp8_block", 531, MANY),
        ("sm_89", "fp8", "fp8", 1104, MANY),
    ],
    [
        *(("sm_80", BF16, weights, 1104, m) for weights in NAMES for m in SIZES),
        *(("sm_80", F16, weights, 531, m) for weights in WEIGHTS[len(NAMES) :] for m in SIZES),
        *(("sm_80", a, w, 1104, m) for a, w in (("nvfp4", "nvfp4"), ("mxfp8", "mxfp4")) for m in SIZES),
        *(("sm_80", *pair, 1104, MANY) for pair in ((F32, "int4"), (F16, "nvfp4"), ("fp8", "int4"))),
        *(("sm_89", *pair, 1104, FEW) for pair in (("fp8", "uint4"), ("fp8_block",) * 2, (BF16, "mxfp8"))),
    ],
    [
        (arch, kind, weights, k, m)
        for (kind, weights), arch, k, m in zip(
            itertools.product((F16, F32, *NAMES), NAMES),
            itertools.cycle(SHARED_BYTES),
            itertools.cycle((531, 1104, 40)),
            itertools.cycle((FEW, MANY, 1, 70, 17, 130, 33)),
        )
    ],
)
def test_linear(place, kind, weights, k, m):
    # A GPU has time for enough rows to get the widest tile.
    m *= 39 if (place.device, m) == ("cuda", MANY) else 1
    (a, a_values), (w, w_values), bias = (
        activations(kind, m, k),
        exact_in(weights, 139, k, seed=0),
        integers(139),
    )
    assert torch.equal(place(bs.linear, a, w, bias, F32).double(), a_values @ w_values.T + bias)


@everywhere("kind weights", [], [("sm_80", BF16, "nvfp4")], [("sm_89", "fp8", "int4")])
def test_every_tile_and_schedule_with_several_tiles_for_each_block(place, kind, weights):
    (a, a_values), (w, w_values) = activations(kind, 261, 592), exact_in(weights, 262, 592, seed=0)
    given = GemmArguments(a.to(place.device), w.to(place.device), None, F32)
    target = Target(place.arch, sm_count=4, emulated=True)
    configs = [
        each for each in backend_for(given.spec(), target).candidates(1) if isinstance(each, BlockConfig)
    ]
    assert len(configs) >= 6
    for config in configs:
        assert torch.equal(run_gemm(given, Pin(target, config)).cpu().double(), a_values @ w_values.T), config


@pytest.mark.gpu
def test_a_real_layer_at_any_m():
    (a, a_values), (w, w_values) = activations(BF16, 4200, 4096), exact_in("nvfp4", 4096, 4096, seed=0)
    a, w, expected = a.cuda(), w.cuda(), (a_values.cuda() @ w_values.cuda().T).bfloat16()
    for m in (*range(1, 70), *range(70, 4200, 197)):
        assert torch.equal(bs.linear(a[:m], w, emulate="sm_80"), expected[:m]), m


@everywhere("m", [("sm_86", MANY)], [("sm_80", FEW)])
def test_bias_then_function_then_residual(place, m):
    (a, a_values), (w, w_values) = activations(BF16, m, K), exact_in("int4", 203, K, seed=0)
    bias, residual = integers(203), integers(m, 203)
    out = place(bs.linear, a, w, bias, epilogue=lambda x: x.relu() * 0.75, residual=residual)
    assert torch.equal(out, ((a_values @ w_values.T + bias).relu() * 0.75 + residual).bfloat16())


@everywhere("m format", [("sm_80", FEW, "nvfp4")], [("sm_80", MANY, "nvfp4"), ("sm_86", MANY, "mxfp8")])
def test_a_gated_product_requantized(place, m, format):
    (a, a_values), (gate, g), (up, u) = (
        activations(BF16, m, K),
        *(exact_in("mxfp4", 100, K, s) for s in (3, 4)),
    )
    scale = 4.0 if format == "nvfp4" else None
    options = {
        "gate": lambda gate, up: gate.clamp(-16, 16) * up,
        "out_format": format,
        "out_tensor_scale": scale,
    }
    expected = bs.quantize(((a_values @ g.T).clamp(-16, 16) * (a_values @ u.T)).float(), format, None, scale)
    out = place(bs.gated_linear, a, bs.interleave(gate, up), **options)
    # Zeros may differ in sign.
    assert torch.equal(bs.dequantize(out), bs.dequantize(expected))
    assert torch.equal(out.scales, expected.scales)


@everywhere(
    "kind weights m",
    [],
    [("sm_80", BF16, "nvfp4", 13), ("sm_80", BF16, "uint4", MANY), ("sm_89", "fp8", "fp8", MANY)],
)
def test_experts_with_any_counts(place, kind, weights, m):
    (a, a_values), (w, w_values), bias = activations(kind, m, K), experts_of(weights, 5, 72), integers(5, 72)
    for counts in ([3, 0, 0, 5, 0], [0] * 5, [0, m, 0, 0, 0], [m // 9, 1, m // 2, m // 5, m // 7]):
        out = place(bs.grouped_linear, a, w, torch.tensor(counts), bias, F32)
        assert torch.equal(out.double(), grouped(a_values, w_values, counts, bias)), counts


@everywhere(
    "weights kind tokens",
    [],
    [("sm_86", "mxfp4", None, 150), ("sm_80", "nvfp4", None, 2), ("sm_80", "nvfp4", "nvfp4", 150)],
    [("sm_89", "int4", "fp8", 150), ("sm_87", "fp8_block", "fp8_block", 23), ("sm_80", "mxfp8", "mxfp8", 3)],
)
def test_a_mixture_of_experts(place, weights, kind, tokens):
    layer = Layer(place.arch, weights, kind, tokens, place.device)
    x, ids, shares = layer.inputs()
    layer.check(x, ids, shares)
    layer.check(x, torch.where(ids == 1, -1, ids), shares)


@everywhere("m", [], [("sm_80", FEW)], [("sm_89", MANY)])
def test_a_chain(place, m):
    (a, a_values), (first, first_values) = activations(BF16, m, K), exact_in("mxfp4", 96, K, seed=0)
    second, second_values = exact_in("mxfp4", 50, 96, seed=1)
    out = place(bs.chained_linear, a, first, second, None, None, F32, activation=lambda x: (x > 0) * 3.0)
    assert torch.equal(out.double(), (a_values @ first_values.T > 0).double() * 3 @ second_values.T)


@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_weights_are_read_in_place_by_a_kernel_that_suits_m(arch):
    kernels = ((1, "small-M"), (16, "small-M"), (4096, "decoding tiles"))
    for weights, n, (m, kernel) in itertools.product(WEIGHTS, (139, 4096), kernels):
        w = bs.quantize(torch.empty(n, 4096, device="meta"), weights)
        told = bs.explain(torch.empty(m, 4096, dtype=BF16, device="meta"), w, arch=arch)
        assert kernel in told.kernel
        assert not told.extra_steps
