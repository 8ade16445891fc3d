"""nvcc builds SM100's kernels with no spills, and with the instructions that they are meant to have."""

import itertools
from functools import partial

import pytest
import torch

import tl_blockscaled as bs
from maint.replay_calls import zeros
from tests.kernels.test_every_schedule import FUSIONS, PLAIN
from tests.sm100.cases import ARCHS, CONFIGS, PAIRS, config_named, sampled
from tl_blockscaled.backends import plan
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.formats import FORMATS, get_format
from tl_blockscaled.runtime import typical_target
from tl_blockscaled.specs.gemm import GemmSpec
from tl_blockscaled.testing import count_opcodes, main_loop, parse_issues
from tl_blockscaled.toolchain import compile_kernel

SHARED_BYTES = 232_448
WIDE = [name for name in CONFIGS if name.startswith("128")]
NARROW = [name for name in CONFIGS if name not in WIDE]
FIELDS = {
    "plain": {"epilogue": PLAIN},
    **FUSIONS,
    "gather": FUSIONS["gate"] | {"experts": 32, "gathers": True},
}


def compiled(recipe):
    kernel = compile_kernel(recipe.trace(), recipe.target.arch)
    assert kernel.resources.spill_bytes == 0, recipe
    assert kernel.resources.shared_bytes <= SHARED_BYTES
    return kernel


def on_each_in_turn(cases):
    return [(*case, ARCHS[number % 3]) for number, case in enumerate(cases)]


@sampled(
    ("a", "w", "name", "fusion", "arch"),
    [
        ("nvfp4", "nvfp4", "128x256-persistent", "plain", "sm_100a"),
        ("mxfp8", "mxfp4", "16x128-persistent", "plain", "sm_110a"),
    ],
    on_each_in_turn(
        [
            *(("nvfp4", "nvfp4", *case) for case in itertools.product(WIDE, FIELDS)),
            *(("nvfp4", "nvfp4", *case) for case in zip(NARROW, itertools.cycle(FIELDS))),
            *((*pair, CONFIGS[5 * n % len(CONFIGS)], "plain") for n, pair in enumerate(PAIRS[1::3])),
            *(("mxfp6_e2m3", "mxfp4", *case) for case in itertools.product(WIDE[:2], ("residual", "gather"))),
        ]
    ),
)
def test_the_main_loop_copies_scales_and_multiplies_by_tcgen05(a, w, name, fusion, arch):
    spec, target = GemmSpec(4096, 4096, get_format(a), get_format(w), **FIELDS[fusion]), typical_target(arch)
    config = config_named(name, spec, target)
    kernel = compiled(backend_for(spec, target).recipe(config))
    loop, whole = count_opcodes(main_loop(kernel.sass)), count_opcodes(kernel.sass)
    mma, chunks = {"nvfp4": ("UTCOMMA", 4), "mxfp4": ("UTCOMMA", 2)}.get(
        a if a == w else None, ("UTCQMMA", 1)
    )
    assert {opcode: count for opcode, count in whole.items() if "MMA" in opcode} == {mma: 4}
    assert (loop[mma], loop["UTCBAR"]) == (4, 1)
    assert loop["UTCCP"] == whole["UTCCP"] == chunks * (3 if "256" in name else 2)
    assert loop["LDTM"] == 0 < whole["LDTM"]
    assert any(f"UTCOMMA.{each}" in kernel.sass for each in ("4X", "BLOCK16")) == (a == "nvfp4")
    if not spec.experts:
        assert parse_issues(kernel, {"m": 300}) == config.tile.issues()


def linear(a, w, m, op=bs.linear, *, emulate, k=4096, **options):
    rows = (8, 512) if "counts" in options else (4096,)
    op(zeros(a, m, k), zeros(w, *rows, k), emulate=emulate, **options)


def mixture(activations, tokens, *, emulate):
    stacks = zeros(activations or "mxfp4", 8, 1024, 2048), zeros(activations or "mxfp4", 8, 2048, 512)
    routes = torch.zeros(tokens, 4, dtype=torch.int32), torch.ones(tokens, 4)
    bs.moe(zeros("bf16", tokens, 2048), *stacks, *routes, activations=activations, emulate=emulate)


X = torch.zeros(8, 4096, dtype=torch.bfloat16)
FOR_ALL = {
    "linear": partial(linear, "nvfp4", "nvfp4", 5),
    "weight-only": partial(linear, "bf16", "nvfp4", 5),
    "gated": partial(linear, "bf16", "mxfp4", 512, bs.gated_linear, gate=bs.swiglu, out_format="mxfp8"),
    "grouped": partial(linear, "mxfp8", "mxfp4", 512, bs.grouped_linear, counts=[64] * 8),
    "moe": partial(mixture, "nvfp4", 16),
    "quantize": partial(bs.quantize, X, "nvfp4"),
    "quantize tiles": partial(bs.quantize, X, bs.Quantizer("nvfp4", block_rows=16, transposed=True)),
    "dequantize": lambda emulate: bs.dequantize(zeros("nvfp4", 8, 4096), emulate=emulate),
    "per token": partial(bs.quantize_per_token, X),
    "rms_norm": partial(bs.rms_norm_quantize, X, X[0], "nvfp4"),
    "silu_mul": partial(bs.silu_mul_quantize, X, X, "mxfp8"),
    "hadamard": partial(bs.hadamard_quantize, X, "mxfp4"),
}
FOR_ONE = {
    **{f"bf16 x {w} at {m}": partial(linear, "bf16", w, m) for w in FORMATS for m in (16, 4096)},
    **{
        f"{a} x {w}": partial(linear, a, w, 4096)
        for a, w in (("fp8", "int4"), ("fp8_block",) * 2, ("fp16", "uint4"))
    },
    **{
        f"ragged bf16 x {w} at {m}": partial(linear, "bf16", w, m, k=4131)
        for w, m in itertools.product(("nvfp4", "mxfp6_e2m3", "uint4"), (16, 4096))
    },
    **{f"ragged {a} x {a}": partial(linear, a, a, 4096, k=4131) for a in ("nvfp4", "fp8", "fp8_block")},
    **{f"weight-only moe of {tokens}": partial(mixture, None, tokens) for tokens in (1, 2048)},
    **{f"quantize {name}": partial(bs.quantize, X, name) for name in FORMATS},
}


@sampled(("name", "arch"), [], [*itertools.product(FOR_ALL, ARCHS), *on_each_in_turn(zip(FOR_ONE))])
def test_every_op_compiles_with_no_spills(name, arch, monkeypatch):
    def catch(recipes):
        raise LookupError([*recipes])

    monkeypatch.setattr(plan, "load_all", catch)
    with pytest.raises(LookupError) as caught:
        (FOR_ALL | FOR_ONE)[name](emulate=arch)
    assert [compiled(recipe) for recipe in caught.value.args[0]]
