"""Fusions and experts on every config of the block GEMM. A sample, or all with TL_BLOCKSCALED_TEST_ALL=1."""

import itertools
import random
import re
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F

import tl_blockscaled as bs
from tests.amd.assembly import assert_no_scratch, count_main_loop
from tests.oracles.products import exact_in
from tests.switch import RUN_ALL
from tl_blockscaled.backends.choose import choose
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.formula import Formula
from tl_blockscaled.ops.arguments import GemmArguments
from tl_blockscaled.ops.call import Pin, run_gemm
from tl_blockscaled.ops.repacked import RepackedTensor
from tl_blockscaled.runtime import Target, typical_target
from tl_blockscaled.specs.epilogue import EpilogueSpec
from tl_blockscaled.specs.gemm import GemmSpec
from tl_blockscaled.testing import count_opcodes, main_loop
from tl_blockscaled.toolchain import compile_kernel, get_arch

FORMATS = {"sm_120a": bs.NVFP4, "gfx950": bs.MXFP4, "gfx1201": bs.MXFP4}
PLAIN = EpilogueSpec("bfloat16", bias="bfloat16")
FUSIONS = {
    "residual": {"epilogue": replace(PLAIN, formula=Formula.trace(F.gelu, 1), residual="bfloat16")},
    "gate": {"epilogue": replace(PLAIN, formula=Formula.trace(bs.swiglu, 2), out_format=bs.MXFP4)},
    "experts": {"epilogue": PLAIN, "experts": 32},
}


def spec_for(arch, **fields):
    return GemmSpec(4096, 4096, FORMATS[arch], FORMATS[arch], **({"epilogue": PLAIN} | fields))


def configs(spec, target):
    backend = backend_for(spec, target)
    found = (config for m in (8, 16, 32, 64, 4096) for config in backend.candidates(m))
    return {
        "-".join((each.geometry, *["swapped"] * each.swapped, each.schedule.kind)): each for each in found
    }


NAMES = {arch: list(configs(spec_for(arch), typical_target(arch))) for arch in FORMATS}


def sampled(seed, every):
    """Draws a tile for each vendor, schedule and fusion, and takes one of `every` such cases."""
    cases = [(arch, name, fusion) for arch in FORMATS for name in NAMES[arch] for fusion in FUSIONS]
    if not RUN_ALL:
        random.Random(seed).shuffle(cases)
        kinds = {(get_arch(case[0]).is_amd, case[1].split("-")[-1], case[2]): case for case in cases}
        cases = [kinds[kind] for kind in sorted(kinds)][::every]
    return pytest.mark.parametrize(("arch", "name", "fusion"), cases)


@pytest.mark.parametrize(("arch", "fusion"), list(itertools.product(FORMATS, FUSIONS)))
def test_a_fusion_has_every_config_of_the_plain_gemm(arch, fusion):
    assert len(NAMES[arch]) == (25 if arch == "sm_120a" else 3)
    assert set(configs(spec_for(arch, **FUSIONS[fusion]), typical_target(arch))) == set(NAMES[arch])


@pytest.mark.parametrize(("arch", "most_tokens"), [("sm_120a", 8), ("gfx950", 32), ("gfx1201", 32)])
def test_five_tokens_get_a_narrow_tile_whatever_is_fused(arch, most_tokens):
    a, w = (bs.quantize(torch.empty(rows, 4096, device="meta"), FORMATS[arch]) for rows in (5, 4096))
    residual = torch.empty(5, 4096, device="meta")
    for options in (
        {"epilogue": F.gelu},
        {"gate": bs.swiglu},
        {"residual": residual},
        {"out_format": "mxfp4"},
    ):
        tile = bs.explain(a, w, arch=arch, **options).tile
        assert min(map(int, re.match(r"(\d+)x(\d+)", tile).groups())) == most_tokens, tile


@sampled(seed=0, every=1)
def test_the_result_is_exact(arch, name, fusion, monkeypatch):
    # Three blocks take several tiles each, and leave some over for stream-K to cut.
    target, k = Target(arch, 3, emulated=True), 4 * 256 + 64
    sides = configs(spec_for(arch), target)[name].sides
    m, n = sides[0] + 3, (128 + 40 if fusion == "experts" else 3 * sides[1] + 38)
    (a, a_values), experts = exact_in(FORMATS[arch], m, k, seed=9), 3 if fusion == "experts" else 1
    parts, w_values = zip(*(exact_in(FORMATS[arch], n, k, seed) for seed in range(experts)), strict=True)
    bias, residual = torch.randint(-8, 9, (experts, n)).float(), torch.randint(-8, 9, (m, n)).float()
    sums = a_values @ torch.stack(w_values).mT + bias[:, None]
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, **options: empty(*args, **options).fill_(0x7F))

    def run(given):
        return run_gemm(given, Pin(target, configs(given.spec(), target)[name]))

    given = GemmArguments(a, parts[0], bias[0], torch.float32)
    if fusion == "residual":
        out = run(given._replace(formula=Formula.trace(lambda x: x.relu() / 2, 1), residual=residual))
        assert torch.equal(out.double(), sums[0].relu() / 2 + residual)
    elif fusion == "gate":
        gate = Formula.trace(lambda gate, up: gate.clamp(-1, 1) * up + 2.0**-4, 2)
        out = run(given._replace(formula=gate, out_format=bs.MXFP4))
        expected = bs.quantize((sums[0, :, 0::2].clamp(-1, 1) * sums[0, :, 1::2] + 2.0**-4).float(), "mxfp4")
        assert torch.equal(out.codes, expected.codes)
        assert torch.equal(out.scales, expected.scales)
    else:
        for counts in ([2, 0, m - 3], [0, m, 0], [0, 0, 0]):
            out = run(given._replace(w=bs.stack(parts), bias=bias, counts=torch.tensor(counts)))
            owners = torch.repeat_interleave(torch.tensor(counts))
            expected = sums[owners, torch.arange(len(owners))]
            assert torch.equal(out.double(), F.pad(expected, (0, 0, 0, m - len(owners)))), counts


@cache
def compiled_loop(arch, name, fusion=None):
    spec, target = spec_for(arch, **FUSIONS.get(fusion, {})), typical_target(arch)
    kernel = compile_kernel(backend_for(spec, target).recipe(configs(spec, target)[name]).trace(), arch)
    if get_arch(arch).is_amd:
        counts = count_main_loop(kernel.assembly)
    else:
        counts = count_opcodes(main_loop(kernel.sass))
    work = re.compile(r"MMA|^LD[GSL]|mfma|wmma|_load_|^ds_read")
    return kernel.resources, {opcode: count for opcode, count in counts.items() if work.search(opcode)}


@pytest.mark.parametrize(
    ("arch", "activations"),
    [("sm_90a", None), ("sm_120a", None), ("sm_120a", "nvfp4"), ("gfx950", None), ("gfx1201", "mxfp4")],
)
def test_the_gather_of_a_large_mixture_does_not_spill(arch, activations):
    stacks = (bs.quantize(torch.zeros(2, n, 64), activations or "mxfp4") for n in (128, 64))
    experts = bs.Experts(*stacks, gate=bs.clamped_swiglu, activations=activations)
    if arch == "sm_90a":
        experts.gate_up = RepackedTensor(experts.gate_up, torch.bfloat16)
    spec = replace(experts._spec(torch.bfloat16, 8, torch.float32).gate_up, n=1536, k=2048, experts=128)
    backend = backend_for(spec, typical_target(arch))
    kernel = compile_kernel(backend.recipe(choose(backend, 8 * 4096)).trace(), arch)
    assert kernel.resources.spill_bytes == 0
    if arch == "sm_90a":
        # Short of registers, ptxas would wait for every wgmma by itself.
        assert 0 < 2 * kernel.sass.count("WARPGROUP.DEPBAR") < kernel.sass.count("HGMMA")


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
def test_six_bit_outputs_need_no_scratch_memory(arch):
    gemm = bs.compile_gemm(1024, 1024, 48, "mxfp8", "mxfp4", arch, out_format="mxfp6_e2m3")
    assert_no_scratch(gemm)


@sampled(seed=1, every=4)
def test_it_does_not_spill_and_its_main_loop_is_the_plain_one(arch, name, fusion):
    (resources, loop), (_, plain_loop) = compiled_loop(arch, name, fusion), compiled_loop(arch, name)
    assert resources.spill_bytes == 0
    assert resources.shared_bytes <= get_arch(arch).shared_bytes
    assert len(plain_loop) >= 2
    assert loop == plain_loop
