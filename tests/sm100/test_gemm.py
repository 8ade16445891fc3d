"""The library's tcgen05 GEMM is exact in emulation, and no planted fault in it goes unseen."""

import itertools
import re
from functools import cache

import pytest
import torch
import torch.nn.functional as F

import tl_blockscaled as bs
from tests.ops.test_products import poisoned_outputs  # noqa: F401
from tests.oracles import operands
from tests.oracles.products import exact_in
from tests.sm100.cases import ARCH, CONFIGS, FEW_SMS, PAIRS, config_named, sampled, with_nan_padding
from tl_blockscaled import emulate
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.formula import Formula
from tl_blockscaled.ops.arguments import GemmArguments
from tl_blockscaled.ops.call import Pin, run_gemm
from tl_blockscaled.testing import SourceError, parse_issues


def operand(format, rows, k, seed):
    codes, scales, values = operands.scaled(format, rows, k, seed)
    return with_nan_padding(bs.QuantizedTensor.from_parts(codes, scales, format, shape=(rows, k))), values


def run(name, given):
    return run_gemm(given, Pin(FEW_SMS, config_named(name, given.spec(), FEW_SMS)))


def sides_of(name):
    return map(int, re.findall(r"\d+", name))


@sampled(
    ("a", "w", "name", "k"),
    [("nvfp4", "nvfp4", "128x256-stream_k", 1056), ("mxfp4", "mxfp6_e3m2", "16x128-persistent", 411)],
    [
        *((*pair, CONFIGS[5 * n % len(CONFIGS)], 544) for n, pair in enumerate(PAIRS)),
        *(("nvfp4", "nvfp4", name, 1056) for name in CONFIGS),
        *(
            ("nvfp4", "nvfp4", name, k)
            for name, k in zip(CONFIGS[1::2], (1, 16, 592, 600, 2320, 64), strict=True)
        ),
        *(("mxfp4", "mxfp4", name, 800) for name in CONFIGS[::3]),
    ],
)
def test_ragged_products_are_exact_whatever_pads_the_scales(a, w, name, k):
    tokens, channels = sides_of(name)
    weights, w_values = operand(w, 3 * channels + 6, k, seed=0)
    for m in (tokens + 3, 1, 3 * tokens - 1):
        x, x_values = operand(a, m, k, seed=m)
        assert torch.equal(
            run(name, GemmArguments(x, weights, None, torch.float32)).double(), x_values @ w_values.T
        )


@sampled(
    ("name", "fusion"),
    [("128x128-persistent", "gate"), ("32x128-stream_k", "experts")],
    itertools.product(CONFIGS, ("function", "residual", "gate", "quantized", "experts", "gated experts")),
)
def test_fusions_and_experts_are_exact(name, fusion):
    (tokens, channels), k, experts = sides_of(name), 608, 3 if "experts" in fusion else 1
    m, n = tokens + 35, channels + 48 if experts > 1 else 3 * channels + (48 if fusion == "gate" else 38)
    a, a_values = exact_in("nvfp4", m, k, seed=9)
    parts, w_values = zip(*(exact_in("nvfp4", n, k, seed) for seed in range(experts)), strict=True)
    bias, residual = torch.randint(-8, 9, (experts, n)).float(), torch.randint(-8, 9, (m, n)).float()
    sums = a_values @ torch.stack(w_values).mT + bias[:, None]
    given, gated = GemmArguments(a, parts[0], bias[0], torch.float32), sums[..., 0::2] - 2 * sums[..., 1::2]
    gate, function = (
        Formula.trace(lambda gate, up: gate - 2 * up, 2),
        Formula.trace(lambda x: x.relu() / 2, 1),
    )
    if fusion == "function":
        out = run(name, given._replace(formula=function, out_dtype=torch.bfloat16))
        assert torch.equal(out, (sums[0].relu() / 2).bfloat16())
    elif fusion == "residual":
        out = run(name, given._replace(formula=function, residual=residual))
        assert torch.equal(out.double(), sums[0].relu() / 2 + residual)
    elif fusion == "gate":
        assert torch.equal(run(name, given._replace(formula=gate, out_dtype=torch.float16)), gated[0].half())
    elif fusion == "quantized":
        out = run(name, given._replace(formula=gate, out_format=bs.MXFP4))
        expected = bs.quantize(gated[0].float(), "mxfp4")
        assert torch.equal(out.scales, expected.scales)
        assert torch.equal(bs.dequantize(out), bs.dequantize(expected))
    else:
        given = given._replace(w=bs.stack(parts), bias=bias, formula=gate if "gated" in fusion else None)
        for counts in ([2, 0, m - 3], [0, m, 0], [0, 0, 0]):
            owners = torch.repeat_interleave(torch.tensor(counts))
            expected = (gated if "gated" in fusion else sums)[owners, torch.arange(len(owners))]
            out = run(name, given._replace(counts=torch.tensor(counts)))
            assert torch.equal(out.double(), F.pad(expected, (0, 0, 0, m - len(owners)))), counts


M, N, K = 250, 600, 1824
"""Each block takes more jobs than there are accumulators, and more steps than there are stages."""


@cache
def victim():
    (a, a_values), (w, w_values) = operand("mxfp4", M, K, seed=1), operand("mxfp4", N, K, seed=2)
    spec = GemmArguments(a, w, None, torch.float32).spec()
    config = config_named("128x128-persistent", spec, FEW_SMS)
    kernel = emulate.build(backend_for(spec, FEW_SMS).recipe(config).trace(), ARCH)
    return kernel, config.tile, (a.codes, a.scales, w.codes, w.scales), a_values @ w_values.T


def is_exact(edit=None):
    kernel, _, parts, expected = victim()
    kernel, out = kernel.edited(edit) if edit else kernel, torch.empty(M, N)
    for seed in range(3):
        kernel.run(*parts, None, None, None, out, None, seed=seed)
    return torch.equal(out.double(), expected)


def planting(pattern, replacement):
    """Edits the first match in the kernel's own body."""

    def edit(source):
        head, start, body = source.rpartition("__launch_bounds__")
        planted, found = re.subn(pattern, replacement, body, count=1)
        assert found, f"the source has no {pattern}"
        return head + start + planted

    return edit


def descriptor(change):
    """Edits the instruction descriptor of the second MMA."""
    return planting(r"(_descriptor, 32, )(\d+)", rf"\1(\2 {change})")


WAIT = r"\w+\[\w+\]\.wait\(.*;"
NEXT_WITHOUT_A_WAIT = r"(?=(?:\n(?!.*\.wait\().*)*?\n.*{})"
FAULTS = {
    "no commit of a stage": (planting(r"bs_tcgen05_commit\(.*;", ""), "deadlock"),
    "no commit of the sums": (
        planting(r"(?s)(bs_tcgen05_commit.*?)bs_tcgen05_commit[^;]*;", r"\1"),
        "deadlock",
    ),
    "a stage released without a commit": (
        planting(r"bs_tcgen05_commit\(\(&\((.*)\)\)\);", r"\1.arrive();"),
        "race",
    ),
    "an early read": (planting(WAIT + NEXT_WITHOUT_A_WAIT.format("bs_tcgen05_load"), ""), "race|illegal"),
    "an early free": (
        planting(
            r"(?s)(bs_tcgen05_commit.*bs_tcgen05_commit[^;]*;)(.*?)(bs_tcgen05_free)",
            lambda found: found[1] + re.sub(WAIT, "", found[2]) + found[3],
        ),
        "race|illegal",
    ),
    "no free": (planting(r"bs_tcgen05_free\(.*;", ""), "illegal"),
    "a release before the loads end": (planting(r"bs_tcgen05_wait_for_loads\(\);", ""), "race"),
    "a product of a stage in flight": (
        planting(WAIT + NEXT_WITHOUT_A_WAIT.format("bs_tcgen05_copy"), ""),
        "race",
    ),
    "a scale id that the kind lacks": (descriptor("^ 1 << 4"), "illegal"),
}
WRONG_VALUES = {
    "A's scale id": descriptor("^ 2 << 29"),
    "B's scale id": descriptor("^ 2 << 4"),
    "another chunk": planting(r"(sfb_descriptor), 512\)", r"\1, 0)"),
    "another part of K": planting(r"(\ba_descriptor), 64,", r"\1, 96,"),
    "another swizzle": planting(r"(\(b_descriptor, .*), 2\);", r"\1, 4);"),
}


def test_the_kernel_of_the_faults_is_exact_and_follows_its_contract():
    kernel, tile, *_ = victim()
    assert is_exact()
    assert parse_issues(kernel.source, {"m": M}) == tile.issues()


@sampled("name", ["no commit of the sums", "an early read", "an early free"], FAULTS)
def test_the_emulator_names_a_planted_fault(name):
    edit, kind = FAULTS[name]
    with pytest.raises(emulate.KernelFault) as raised:
        is_exact(edit)
    assert re.match(kind, raised.value.kind), raised.value


def test_every_signal_about_tensor_memory_has_its_fence():
    """The emulator ignores these fences, and they leave no SASS."""
    body = victim()[0].source.rpartition("__launch_bounds__")[2]
    events = {
        "wait": r"\.wait\(",
        "meet": "bs_barrier_sync",
        "signal": r"\.arrive\(",
        "use": "tcgen05_(?:copy|load|free)",
    }
    events |= {"before": "fence_before", "after": "fence_after"}
    found = re.finditer("|".join(f"(?P<{name}>{pattern})" for name, pattern in events.items()), body)
    order = " ".join(each.lastgroup for each in found)
    assert len(re.findall("(?:wait|meet) after use", order)) == 3
    assert not re.search("(wait|meet) use|use (signal|meet)|(?<!before) meet", order), order


def test_the_scales_past_k_would_reach_the_sums_if_they_were_not_cleared():
    assert not is_exact(lambda source: re.sub(r"(?m)^ +bs_store_if\(.*", "", source))


@sampled("name", ["A's scale id"], WRONG_VALUES)
def test_a_wrong_descriptor_gives_wrong_values(name):
    assert not is_exact(WRONG_VALUES[name])


@pytest.mark.parametrize("name", WRONG_VALUES)
def test_a_wrong_descriptor_breaks_the_contract(name):
    kernel, tile, *_ = victim()
    assert parse_issues(WRONG_VALUES[name](kernel.source), {"m": M}) != tile.issues()


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"bs_tcgen05_copy\(.*;", "", "copied no scales to the columns that the MMA reads for A"),
        (r"(bs_tcgen05_copy\(.*)sfa_", r"\1sfb_", "supplies both"),
        (r"(bs_tcgen05_mma.*), 1\);", r"\1, 0);", "does not add"),
        (r"(bs_tcgen05_mma.*), \(\(int\).*;", r"\1, 1);", "sums that nothing has written"),
        (r"(bs_tcgen05_mma\w+\()", r"\1 200 + ", "share columns"),
        (r"(\ba_descriptor), 64,", r"\1, 64 + 16 * (cursor_1[0] == 2),", "differ in turns 0 and 2"),
        (r"if \(tl::tl_shuffle_elect<32>\(\)\)(?= \{\s*tl::initialize)", "if (1)", "one thread must"),
        (r"(?s)bs_tcgen05_commit[^;]*;(.*)bs_tcgen05_commit[^;]*;", r"\1", "no commit follows"),
    ],
)
def test_the_contract_check_says_what_no_contract_allows(pattern, replacement, message):
    with pytest.raises(SourceError, match=message):
        parse_issues(planting(pattern, replacement)(victim()[0].source), {"m": M})
