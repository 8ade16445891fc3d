"""The stand-ins for what Ampere lacks, the refusals, and what the real compiler makes of the kernels."""

import itertools
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tilelang.language as T
import torch

import tl_blockscaled as bs
from tests.ampere.places import SHARED_BYTES, everywhere
from tests.emulate.ptx_types import codes_of, values_of
from tests.formats.cases import NAMES
from tests.ops.test_linear_formats import WEIGHTS
from tests.quantizers import quantizer
from tests.switch import RUN_ALL
from tl_blockscaled import emulate
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.backends.choose import choose
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.formats import get_format
from tl_blockscaled.formula import Formula
from tl_blockscaled.runtime import typical_target
from tl_blockscaled.specs.epilogue import EpilogueSpec
from tl_blockscaled.specs.gemm import GemmSpec
from tl_blockscaled.testing import main_loop
from tl_blockscaled.toolchain import compile_kernel, lower

COUNT, BF16 = 1 << 16, torch.bfloat16
PAIRWISE = [f"{name}.rn.bf16x2" for name in ("mul", "add", "sub")]
PAIRWISE += [f"{name}.{sign}16x2" for name in ("min", "max") for sign in "su"]
WIDENING = [f"cvt.rn.f16x2.{name}x2" for name in ("e4m3", "e5m2")]
NARROWING = [f"cvt.rn.satfinite.{name}x2.f32" for name in ("e4m3", "e5m2")]
STATEMENTS = [
    *(f'asm("{opcode} %0, %1, %2;" : "=r"(word) : "r"(a), "r"(b));' for opcode in PAIRWISE),
    *(f'asm("{opcode} %0, %1;" : "=r"(word) : "h"((unsigned short)(a >> 16)));' for opcode in WIDENING),
    *(f'asm("{opcode} %0, %1, %2;" : "=h"(half) : "f"(x), "f"(y)); word = half;' for opcode in NARROWING),
]
SOURCE = f"""
__device__ __forceinline__ void every_instruction(unsigned a, unsigned b, unsigned *out) {{
  const float x = __uint_as_float(a), y = __uint_as_float(b);
  unsigned word;
  unsigned short half;
  {" ".join(f"{text} out[{number}] = word;" for number, text in enumerate(STATEMENTS))}
}}"""


@cache
def instructions():
    @T.prim_func
    def instructions(Pairs: T.Tensor((COUNT, 2), "int32"), Out: T.Tensor((COUNT, len(STATEMENTS)), "int32")):
        with T.Kernel(COUNT // 128, threads=128) as block:
            T.import_source(SOURCE.replace("unsigned *out", "int *out"))
            row = block * 128 + T.get_thread_binding()
            T.pdl_sync()
            T.call_extern(
                "handle", "every_instruction", Pairs[row, 0], Pairs[row, 1], T.access_ptr(Out[row, 0], "w")
            )

    return instructions


def assert_same_values(codes, expected, name):
    """Any NaN equals any other, but the two zeros differ."""
    with np.errstate(all="ignore"):
        is_nan = np.isnan(values_of(codes, name))
        np.testing.assert_array_equal(is_nan, np.isnan(expected))
        np.testing.assert_array_equal(codes[~is_nan], codes_of(expected, name)[~is_nan])


@everywhere("seed", [("sm_80", 0)], [("sm_89", 1)])
def test_each_stand_in_gives_the_bits_of_its_instruction(place, seed):
    """The upper halves take every value, so the floats include every tie of FP8, and their neighbours."""
    rng, upper = np.random.default_rng(seed), np.arange(COUNT, dtype=np.uint32) << 16
    lower = rng.choice(np.array([1, 0xFFFF, 0x8000, 0x3F80], np.uint32), COUNT)
    pairs = np.stack([upper, rng.permutation(upper) | lower], 1)
    out = torch.zeros(COUNT, len(STATEMENTS), dtype=torch.int32, device=place.device)
    kernel = emulate.build(instructions(), place.arch)
    kernel(torch.from_numpy(pairs.view(np.int32)).to(place.device), out)
    results = dict(zip([*PAIRWISE, *WIDENING, *NARROWING], out.T.cpu().contiguous().numpy(), strict=True))
    a, b = (each.copy().view(np.uint16) for each in pairs.T)
    with np.errstate(all="ignore"):
        for opcode, function in zip(PAIRWISE[:3], (np.multiply, np.add, np.subtract), strict=True):
            exact = function(values_of(a, "bf16"), values_of(b, "bf16"))
            assert_same_values(results[opcode].view(np.uint16), exact, "bf16")
        for opcode in PAIRWISE[3:]:
            kind, function = np.int16 if ".s" in opcode else np.uint16, getattr(np, opcode[:3] + "imum")
            np.testing.assert_array_equal(results[opcode].view(kind), function(a.view(kind), b.view(kind)))
        for name, largest, widen, narrow in zip(
            ("e4m3", "e5m2"), (448, 57344), WIDENING, NARROWING, strict=True
        ):
            assert_same_values(
                results[widen].view(np.uint16), values_of(a[1::2].copy().view(np.uint8), name), "f16"
            )
            codes = results[narrow].view(np.uint8).reshape(-1, 4)[:, 1::-1]
            floats = pairs.view(np.float32)
            assert_same_values(codes, floats.clip(-largest, largest), name)
            assert (codes[np.isnan(floats)] == 0x7F).all()


def test_ada_keeps_its_own_conversions_and_hopper_everything():
    def kept(arch):
        source = lower(instructions(), arch).source
        return [each for each in (*PAIRWISE, *WIDENING, *NARROWING, "GridDependency") if each in source]

    assert kept("sm_86") == []
    assert kept("sm_89") == [*WIDENING, *NARROWING]
    assert kept("sm_90a") == [*PAIRWISE, *WIDENING, *NARROWING, "GridDependency"]


def test_a_later_gpu_gets_amperes_own_ptx():
    kernel = emulate.build(instructions(), "sm_80").for_gpu("sm_90a")
    assert ".target sm_80" in kernel.ptx
    assert "code for sm_90" in kernel.sass
    assert "E4M3" not in kernel.sass
    with pytest.raises(ValueError, match="a sm_80 cannot stand in for a sm_89"):
        emulate.build(instructions(), "sm_89").for_gpu("sm_80")


def test_what_has_no_stand_in_is_refused_by_name():
    @T.prim_func
    def in_pairs(Out: T.Tensor((2,), "int32")):
        with T.Kernel(2, threads=32, cluster_dims=2) as block:
            T.cluster_sync()
            Out[block] = 1

    with pytest.raises(ValueError, match=r"in_pairs uses clusters \(tl.cluster_sync\), which sm_86 lacks"):
        lower(in_pairs, "sm_86")
    with pytest.raises(ValueError, match=r"no atom multiplies e4m3 by e4m3 on 'sm_80'.*sm_89"):
        find_atom("sm_80", "e4m3", "e4m3")


GATED = EpilogueSpec(
    "bfloat16", bias="bfloat16", formula=Formula.trace(bs.swiglu, 2), out_format=bs.NVFP4, out_scale="scalar"
)
FORMS = {
    "plain": {},
    "ragged": {"k": 4131, "epilogue": GATED, "experts": 8, "gathers": True},
    "gated": {"epilogue": GATED},
    "experts": {"epilogue": GATED, "experts": 8, "gathers": True},
}
SAMPLE = [("sm_80", BF16, bs.NVFP4, "plain"), ("sm_89", bs.FP8, bs.FP8, "plain")]
EVERYTHING = [
    *(("sm_80", BF16, weights, "plain") for weights in WEIGHTS),
    *(("sm_86", torch.float16, weights, "experts") for weights in WEIGHTS),
    *(("sm_86", BF16, weights, "ragged") for weights in WEIGHTS),
    ("sm_89", bs.FP8, bs.FP8, "ragged"),
    *(("sm_87", BF16, get_format(name), "gated") for name in ("nvfp4", "mxfp8", "int4")),
    *(("sm_89", BF16, get_format(name), "plain") for name in ("nvfp4", "mxfp6_e3m2", "fp8")),
    *itertools.product(
        ("sm_80", "sm_89"), (bs.FP8, bs.FP8_BLOCK), (bs.FP8, bs.FP8_BLOCK, bs.INT4), ["plain"]
    ),
]


@pytest.mark.parametrize(("arch", "a", "w", "form"), SAMPLE + EVERYTHING * RUN_ALL, ids=str)
def test_the_gemms_fit_and_do_not_spill(arch, a, w, form):
    backend = backend_for(replace(GemmSpec(4096, 4096, a, w), **FORMS[form]), typical_target(arch))
    for config in dict.fromkeys(choose(backend, m) for m in ((1, 16, 64, 512, 4096) if RUN_ALL else (8192,))):
        kernel = compile_kernel(backend.recipe(config).trace(), arch)
        assert kernel.resources.spill_bytes == 0, config
        assert kernel.resources.shared_bytes <= SHARED_BYTES[arch], config
        if not RUN_ALL:
            loop = main_loop(kernel.sass)
            assert "LDGSTS" in loop
            assert set(re.findall(r"[HQ]MMA", loop)) == {"QMMA" if arch == "sm_89" else "HMMA"}


@pytest.mark.parametrize(
    ("arch", "name"), list(itertools.product(("sm_80", "sm_89"), NAMES)) if RUN_ALL else [("sm_86", "mxfp8")]
)
def test_the_quantizers_do_not_spill(arch, name):
    format = get_format(name)
    assert compile_kernel(quantizer(format, format.rules[0], arch), arch).resources.spill_bytes == 0
