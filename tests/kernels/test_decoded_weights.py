"""Hopper's kernels on every weight format: emulated, and on the GPU where there is one."""

import itertools
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import tl_blockscaled as bs
from tests.formats.cases import MX, NAMES
from tests.ops.test_linear_formats import WEIGHTS
from tests.oracles import rules
from tests.oracles.products import exact_activations, exact_in
from tests.switch import RUN_ALL
from tl_blockscaled.backends.choose import choose
from tl_blockscaled.backends.decoding.configs import SmallMConfig, WgmmaConfig
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.formats import get_format
from tl_blockscaled.formula import Formula
from tl_blockscaled.ops.arguments import GemmArguments
from tl_blockscaled.ops.call import Pin, run_gemm
from tl_blockscaled.ops.repacked import RepackedTensor
from tl_blockscaled.runtime import target_of, typical_target
from tl_blockscaled.specs.gemm import GemmSpec
from tl_blockscaled.testing import assert_matches, main_loop
from tl_blockscaled.toolchain import compile_kernel

on_hopper = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
FEW, MORE = SmallMConfig(strips=2, warps=8), WgmmaConfig(16, 1, 1, records=2, batch=4)
DIFFERENCE = Formula.trace(lambda gate, up: gate - 2 * up, 2)


def hopper(device):
    """Few SMs, so that a persistent block takes several tiles."""
    return replace(target_of(torch.device(device), "sm_90a" if device == "cpu" else None), sm_count=4)


def kind_of(a):
    return a.dtype if isinstance(a, torch.Tensor) else a.format


def given(a, w, device, prepared=True, **more):
    w = RepackedTensor(w.to(device), bs.FP8 if kind_of(a) == bs.MXFP8 else kind_of(a)) if prepared else w
    return GemmArguments(a.to(device), w.to(device), None, torch.float32, **more)


def multiplied(arguments, config):
    return run_gemm(arguments, Pin(hopper(arguments.w.device.type), config)).cpu().double()


def from_codes(name, codes, scales):
    bits = get_format(name).element.bits
    packed = np.packbits(
        (codes[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1), -1, bitorder="little"
    )
    q = bs.QuantizedTensor.from_parts(torch.from_numpy(packed), scales, name)
    return q, torch.from_numpy(rules.values_of(q))


@on_hopper
@pytest.mark.parametrize(
    ("name", "dtype", "prepared", "config"),
    [
        ("mxfp6_e2m3", torch.bfloat16, False, FEW),
        ("mxfp6_e2m3", torch.float16, True, MORE),
        ("mxfp6_e3m2", torch.float16, True, FEW),
        ("mxfp6_e3m2", torch.bfloat16, False, MORE),
        ("mxfp8", torch.bfloat16, True, FEW),
        ("mxfp8_e5m2", torch.bfloat16, False, FEW),
        ("mxfp8_e5m2", torch.float16, True, MORE),
        ("fp8_block", torch.bfloat16, False, replace(MORE, batch=8, overlap=False)),
    ],
    ids=lambda each: getattr(each, "factory", str(each)),
)
def test_every_code_in_every_place_of_a_lane_has_its_value(device, name, dtype, prepared, config):
    """A row has one code, so NaN and infinity hide no other. Rows of one code differ in where it lies."""
    format = get_format(name)
    rows = np.arange(16 << format.element.bits)
    codes = np.zeros((len(rows), 128), np.uint8)
    codes[rows, (rows + 16 * (rows // 16)) % 128] = rows // 16
    scale = torch.tensor(0.25) if name == "fp8_block" else torch.tensor(125, dtype=torch.uint8)
    w, values = from_codes(name, codes, scale.expand(len(rows), format.blocks(128)))
    out = multiplied(given(torch.ones(1, 128, dtype=dtype), w, device, prepared), config)
    torch.testing.assert_close(out[0], values.sum(1), rtol=0, atol=0, equal_nan=True)


@on_hopper
@pytest.mark.parametrize(("name", "widest"), list(zip(MX[1:], (22, 23, 22, 8), strict=True)))
def test_float16_holds_the_least_code_up_to_the_widest_span(device, name, widest):
    """Each token picks out one weight. The least code is 1, and float16 ends at 2^-24."""
    element = get_format(name).element
    codes = np.tile(np.array([1, element.max_code], np.uint8), (1, 64))
    a = torch.eye(128, dtype=torch.float16)[[0, 1, 32, 33]]
    for span in (widest, widest + 1):
        w, values = from_codes(name, codes, torch.tensor([[100 + span, 100, 100, 100]], dtype=torch.uint8))
        arguments = given(a, w, device)
        assert ("split" in bs.explain(*arguments[:2], arch="sm_90a")) == (span > widest)
        if span == widest:
            assert torch.equal(multiplied(arguments, FEW), a.double() @ values.T)


def shared_in_runs(w):
    """Gives each 128 rows the scales of their first."""
    scales = w.scale_bytes()[::128].repeat_interleave(128, 0)[: len(w.codes)]
    q = bs.QuantizedTensor.from_parts(
        w.codes, scales * torch.arange(1, 1 + scales.shape[1]), w.format, shape=w.shape
    )
    return q, torch.from_numpy(rules.values_of(q))


def drawn(seed):
    """Draws operands, an epilogue and one of their candidates. The seeds go through the formats in turn."""
    draw = random.Random(seed)
    pairs = [(weights, draw.choice([torch.bfloat16, torch.float16])) for weights in WEIGHTS[2:]]
    pairs += itertools.product([bs.FP8, bs.FP8_BLOCK, bs.INT4], ["fp8", "fp8_block"])
    weights, kind = [*pairs, (bs.MXFP4, "fp8_block"), (bs.MXFP4, "mxfp8")][seed % (len(pairs) + 2)]
    m, n, k = draw.choice([3, 21, 70, 270]), 2 * draw.randint(20, 150), draw.choice([512, 608, 531, 1100])
    prepared = isinstance(kind, str) or draw.random() < 0.6
    return draw, weights, kind, (m, n, k), prepared, draw.choice(["plain", "plain", "gate", "experts"])


@on_hopper
@pytest.mark.parametrize("seed", range(210 if RUN_ALL else 21))
def test_any_candidate_is_exact(device, seed):
    draw, weights, kind, (m, n, k), prepared, fusion = drawn(seed)
    a, a_values = (exact_in if isinstance(kind, str) else exact_activations)(kind, m, k, seed)
    w, w_values = exact_in(weights, n, k, seed + 1)
    expected, more = a_values @ w_values.T, {}
    if fusion == "gate":
        expected, more = expected[:, 0::2] - 2 * expected[:, 1::2], {"formula": DIFFERENCE}
    if fusion == "experts":
        w = bs.QuantizedTensor(w.codes.unflatten(0, (2, -1)), w.scales, w.format, (2, n // 2, k))
        expected = torch.cat([expected[: m // 3, : n // 2], expected[m // 3 :, n // 2 :]])
        more = {"counts": torch.tensor([m // 3, m - m // 3], device=device)}
    if not prepared and w.format.name in MX:
        a = a.bfloat16()
    arguments = given(a, w, device, prepared, **more)
    candidates = backend_for(arguments.spec(), hopper(device)).candidates(m)
    factory = draw.choice(sorted({each.factory for each in candidates}))
    config = draw.choice([each for each in candidates if each.factory == factory])
    assert_matches(multiplied(arguments, config), expected)


@on_hopper
@pytest.mark.parametrize(("channels", "has_residual"), [(256, False), (128, True)])
def test_block_fp8_with_shared_scales_is_exact_with_its_tokens_in_registers(device, channels, has_residual):
    (a, a_values), (w, w_values) = (
        exact_in("fp8_block", 300, 400, 0),
        shared_in_runs(exact_in("fp8_block", 402, 400, 1)[0]),
    )
    residual = torch.randint(9, (300, 402)).float()
    arguments = given(a, w, device, **({"residual": residual.to(device)} if has_residual else {}))
    candidates = backend_for(arguments.spec(), hopper(device)).candidates(300)
    (config,) = (
        each for each in candidates if "tokens in registers" in str(each) and each.channels == channels
    )
    assert_matches(multiplied(arguments, config), a_values @ w_values.T + has_residual * residual)


def test_one_row_with_a_scale_of_its_own_keeps_the_tokens_out_of_registers():
    a, w = (bs.quantize(torch.randn(rows, 256), "fp8_block", block_rows=128) for rows in (8192, 8192))
    scales = w.scale_bytes().clone()
    scales[-1, -1] *= 2
    told = [
        "tokens in registers" in bs.explain(a, RepackedTensor(each, bs.FP8_BLOCK), arch="sm_90a")
        for each in (w, bs.QuantizedTensor.from_parts(w.codes, scales, "fp8_block"))
    ]
    assert told == [True, False]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
@pytest.mark.parametrize("name", NAMES)
def test_no_weights_are_expanded_for_16_bit_activations(arch, name):
    w = bs.quantize(torch.empty(4096, 4096, device="meta"), name)
    for dtype, m in itertools.product((torch.bfloat16, torch.float16), (1, 16, 100, 4096)):
        assert "expanded" not in bs.explain(torch.empty(m, 4096, dtype=dtype, device="meta"), w, arch=arch)


def operands_overwritten_in_flight(loop):
    """Lists the instructions that write the register operand of a wgmma that has not been waited for."""
    groups, open_group, found = [], set(), []
    for opcode, operands in re.findall(r"\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);", loop) * 2:
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        if "GMMA" in opcode:
            open_group |= set(range(registers[1], registers[1] + 4))
            if "gsb0" in operands:
                groups, open_group = [*groups, open_group], set()
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[len(groups) - min(len(groups), int(operands.split()[-1], 16)) :]
        elif re.match(r"\s*R\d", operands):
            width = 4 if opcode.endswith((".4", ".128")) else 2 if opcode.endswith((".2", ".64")) else 1
            if set(range(registers[0], registers[0] + width)) & open_group.union(*groups):
                found.append(opcode + operands)
    return found


@pytest.mark.parametrize(
    "config",
    [
        WgmmaConfig(128, 2, 1, records=2, batch=4, overlap=False, staggered=True),
        WgmmaConfig(256, 2, 1, records=2, batch=4, overlap=False, passes=4, alternates=True),
        WgmmaConfig(128, 1, 1, records=4, batch=4),
    ],
    ids=str,
)
def test_fp8_weights_never_land_in_the_registers_of_a_wgmma_in_flight(config):
    """The compilers merge registers that only copy each other, which the emulator cannot see."""
    a, w = (bs.quantize(torch.ones(128, 4096), "fp8") for _ in range(2))
    backend = backend_for(given(a, w, "cpu").spec(), typical_target("sm_90a"))
    loop = main_loop(compile_kernel(backend.recipe(config).trace(), "sm_90a").sass)
    assert "QGMMA" in loop
    assert operands_overwritten_in_flight(loop) == []
    assert operands_overwritten_in_flight(loop.replace("DEPBAR", "NOTHING"))


@pytest.mark.parametrize("kind", ["fp8_block", "mxfp8"])
def test_nvfp4_that_may_be_rounded_for_fp8_is_not_rounded_for_other_activations(kind):
    a, w = bs.quantize(torch.ones(4, 256), kind), bs.quantize(torch.ones(16, 256), "nvfp4")
    told = bs.explain(a, RepackedTensor(w, bs.FP8, round_weights=True), arch="sm_90a")
    assert "to bfloat16" in told.kernel
    assert "round" not in told


WHOLE_AND_RAGGED = itertools.product(("nvfp4", "mxfp6_e3m2", "uint4", "fp8"), (4096, 4131))


@pytest.mark.parametrize(("name", "k"), list(WHOLE_AND_RAGGED) if RUN_ALL else [("uint4", 4131)])
def test_the_small_m_gemm_does_not_spill_on_sm120(name, k):
    backend = backend_for(GemmSpec(4096, k, torch.bfloat16, get_format(name)), typical_target("sm_120a"))
    config = choose(backend, 1)
    assert isinstance(config, SmallMConfig)
    assert compile_kernel(backend.recipe(config).trace(), "sm_120a").resources.spill_bytes == 0
