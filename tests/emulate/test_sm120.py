"""Our SM120 kernels, run on the CPU and, with software for the missing instructions, on a GPU."""

import random

import pytest
import torch

import tl_blockscaled as bs
from tests.oracles import products
from tests.roles import named_by_role
from tl_blockscaled import emulate
from tl_blockscaled.kernels.epilogue import Epilogue
from tl_blockscaled.kernels.sm120 import GemmConfig, gemm
from tl_blockscaled.testing import assert_matches, count_opcodes, distinct_operands
from tl_blockscaled.toolchain import compile_kernel

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def ragged_shape(seed, by_tma):
    """Some Ms, an N and a K. All end inside a tile, and K takes three to six turns."""
    draw = random.Random(seed).randrange
    k = 256 * draw(2, 6) + 32 * draw(1, 8) - 16 * (not by_tma)
    return (1, draw(2, 128), 128 + draw(1, 128)), 128 + draw(1, 128), k


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("seed", "by_tma"), [(0, True), (1, True), (2, False)])
def test_the_gemm_is_exact_on_ragged_shapes(seed, by_tma, device):
    ms, n, k = ragged_shape(seed, by_tma)
    config = GemmConfig(n, k, epilogue=Epilogue("float32"))
    kernel = emulate.build(gemm(config), "sm_120a", seed)
    assert ("tl::tma_load" in kernel.source) == by_tma
    for m in ms:
        a, w, expected = distinct_operands(m, n, k, seed=seed)
        a, w, out = a.to(device), w.to(device), torch.full((m, n), torch.nan, device=device)
        kernel(a.codes, a.scales, w.codes, w.scales, None, None, None, out)
        assert_matches(out, expected, tile=config.chosen_tile, operands=(a, w))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["nvfp4", torch.bfloat16, torch.float16], ids=str)
def test_linear_applies_tensor_scales_and_bias(kind, device):
    m, n, k = 9, 100, 288
    a, a_values = products.exact_activations(kind, m, k, seed=0)
    w, w_values = products.exact_operand(n, k, 1, 2.0 ** (torch.arange(n) % 3))
    bias = torch.arange(n).half()
    out = bs.linear(a.to(device), w.to(device), bias.to(device), torch.bfloat16, emulate="sm_120a")
    assert out.device.type == device
    assert_matches(out, a_values @ w_values.T + bias)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "aligned"), [(torch.bfloat16, True), (torch.float32, False)], ids=str)
def test_the_quantizer_recovers_exact_inputs(dtype, aligned, device):
    draw, generator = random.Random(3).randrange, torch.Generator().manual_seed(3)
    for rows in (1, draw(2, 128), 128 + draw(1, 128)):
        blocks = draw(33, 70)
        codes = torch.randint(16, (rows, 16 * blocks), generator=generator, dtype=torch.uint8)
        scales = torch.randint(0x08, 0x7F, (rows, blocks), generator=generator, dtype=torch.uint8)
        # A 6 in each block gives away its scale, and a 448 the tensor scale.
        codes[:, ::16], scales[-1, -1] = 7, 0x7E
        k = 16 * blocks - (0 if aligned else draw(1, 16))
        codes[:, k:] = 0
        expected, values = products.operand(codes, scales, 0.125, k)
        assert_matches(bs.quantize(values.to(device, dtype), "nvfp4", emulate="sm_120a"), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rule", ["nearest", "ceil"])
def test_the_quantizer_rounds_as_the_reference_does(rule, device):
    generator = torch.Generator().manual_seed(4)
    x = (
        torch.randn(70, 320, generator=generator) * 2.0 ** torch.randint(-12, 4, (70, 1), generator=generator)
    ).half()
    x[3, 5], x[4, 100], x[5, :40] = torch.nan, -torch.inf, 0
    assert_matches(bs.quantize(x.to(device), "nvfp4", rule, emulate="sm_120a"), bs.quantize(x, "nvfp4", rule))


def test_operand_loads_have_no_bank_conflicts():
    (m, *_), n, k = ragged_shape(0, by_tma=True)
    kernel = emulate.build(gemm(GemmConfig(n, k, epilogue=Epilogue("float32"))), "sm_120a")
    a, w, out = distinct_operands(m, n, k)
    report = kernel.edited(named_by_role).run(a.codes, a.scales, w.codes, w.scales, None, None, None, out)
    operand_loads = [each for each in report.shared_loads if each.instruction == "ldmatrix"]
    assert {each.buffer for each in operand_loads} == {"A_CODES", "B_CODES"}
    assert sum(each.requests for each in operand_loads) == 2 * 4 * 32 * -(
        -k // 256
    )  # Blocks, warps, loads, turns.
    assert report.bank_conflicts("ldmatrix") == 0
    assert report.unwritten_reads == {}


def test_the_software_build_keeps_tma_and_is_never_served_to_an_sm120():
    func = gemm(GemmConfig(n=64, k=64))
    software = emulate.build(func, "sm_120a").for_gpu("sm_90a")
    counts = count_opcodes(software.sass)
    assert (software.arch, counts["OMMA"], counts["BPT"], counts["USETMAXREG"]) == ("sm_90a", 0, 0, 0)
    assert all(counts[opcode] for opcode in ("UTMALDG", "LDSM", "SYNCS", "SHFL"))
    real = compile_kernel(func, "sm_120a")
    assert count_opcodes(real.sass)["OMMA"]
    assert emulate.build(func, "sm_120a").for_gpu("sm_120a").binary == real.binary
    assert emulate.build(func, "sm_120a").for_gpu("sm_90a").binary == software.binary
