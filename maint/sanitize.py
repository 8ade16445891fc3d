"""Runs a small case of each kernel family under compute-sanitizer's memcheck and racecheck, on Hopper.

maint/run python -m maint.sanitize

The SM120 kernels run with software for the instructions that Hopper lacks. Each tool also gets a kernel with
a planted fault, which it must report: otherwise its silence means nothing.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

import tl_blockscaled as bs
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.formats import get_format
from tl_blockscaled.ops.arguments import GemmArguments
from tl_blockscaled.ops.call import Pin, run_gemm
from tl_blockscaled.ops.repacked import RepackedTensor
from tl_blockscaled.runtime import target_of

SM120, HOPPER = "sm_120a", "sm_90a"
OWN_FORMAT = replace(bs.FP8, block_size=64)
"""On Hopper, only a format that is not built in takes the decoding tiles."""
STOCHASTIC_SQUARES = bs.Quantizer("nvfp4", rounding="stochastic", block_rows=16)
SHARED_COLUMNS = bs.Quantizer(get_format("uint4", "row"), block_rows=32, transposed=True)
PLANTED_REPORTS = {"memcheck": "Invalid __global__ write", "racecheck": "Race reported"}


def normal(rows: int, k: int) -> torch.Tensor:
    return torch.randn(rows, k, generator=torch.Generator().manual_seed(rows)).bfloat16()


def emulated_if_on_cpu(device: str) -> str | None:
    return HOPPER if device == "cpu" else None


def sm120_gemm(k: int, device: str) -> None:
    from tl_blockscaled.testing import assert_matches, distinct_operands

    a, w, expected = distinct_operands(130, 24, k)
    assert_matches(bs.linear(a.to(device), w.to(device), out_dtype=torch.float32, emulate=SM120), expected)


def quantizer(
    format: str | bs.Quantizer, k: int, arch: str, device: str, rows: int = 130, seed: int | None = None
) -> None:
    x, emulate = normal(rows, k), SM120 if arch == SM120 else emulated_if_on_cpu(device)
    actual = bs.quantize(x.to(device), format, seed=seed, emulate=emulate).cpu()
    expected = bs.quantize(x, format, seed=seed)
    assert torch.equal(actual.codes, expected.codes)
    assert torch.equal(actual.scales, expected.scales)


def norm_and_back(device: str) -> None:
    """Takes the fused quantizer, and then the dequantizer."""
    x, weight, place = normal(130, 528), normal(1, 528)[0], {"emulate": emulated_if_on_cpu(device)}
    expected = bs.dequantize(bs.rms_norm_quantize(x, weight, "nvfp4"))
    q = bs.rms_norm_quantize(x.to(device), weight.to(device), "nvfp4", **place)
    assert (bs.dequantize(q, **place).cpu() - expected).norm() < 1e-2 * expected.norm()


def both_orientations(k: int, device: str) -> None:
    x, options = normal(130, k), {"rounding": "stochastic", "seed": 1, "rotate": True}
    actual = bs.quantize_both(x.to(device), "nvfp4", emulate=emulated_if_on_cpu(device), **options)
    for ours, expected in zip(actual, bs.quantize_both(x, "nvfp4", **options), strict=True):
        assert torch.equal(ours.codes.cpu(), expected.codes)
        assert torch.equal(ours.scales.cpu(), expected.scales)


def hopper_gemm(
    tokens: str,
    weights: str | bs.Format,
    m: int,
    family: str,
    device: str,
    prepared: bool = True,
    **traits: int,
) -> None:
    """By the best tile of the class `family` with those traits. Two SMs give each block several tiles."""
    k, traits = 1440, {"split_k": 1, "passes": 1} | traits
    a = normal(m, k) if tokens == "bf16" else bs.quantize(normal(m, k), tokens)
    w = bs.quantize(normal(600, k), weights, block_rows=128 if traits.get("transposed") else 1)
    expected = bs.linear(a, w, out_dtype=torch.float32)
    a, w = a.to(device), w.to(device)
    if prepared:
        w = RepackedTensor(w, torch.bfloat16 if tokens == "bf16" else a.format)
    target = target_of(torch.device(device), emulated_if_on_cpu(device))
    given = GemmArguments(a, w, None, torch.float32)
    backend = backend_for(given.spec(), target)
    config = next(
        each
        for each in sorted(backend.candidates(m), key=lambda each: backend.cost(each, m))
        if type(each).__name__ == family
        and all(getattr(each, name, 1) == value for name, value in traits.items())
    )
    actual = run_gemm(given, Pin(replace(target, sm_count=2), config)).cpu()
    assert (actual - expected).norm() < (1e-5 if tokens == "bf16" else 1e-3) * expected.norm()


def gated_experts(device: str) -> None:
    a, w = normal(90, 352), bs.stack([bs.quantize(normal(192, 352) / (4 + i), "nvfp4") for i in range(3)])
    options = {"gate": bs.swiglu, "out_format": "mxfp8"}
    expected = bs.dequantize(bs.grouped_linear(a, w, [70, 0, 9], **options))
    w = RepackedTensor(w.to(device), torch.bfloat16)
    actual = bs.grouped_linear(a.to(device), w, [70, 0, 9], emulate=emulated_if_on_cpu(device), **options)
    assert (bs.dequantize(actual.cpu()) - expected).norm() < 1e-2 * expected.norm()


def mixture(tokens: int, activations: str | None, arch: str, device: str) -> None:
    """Some of its ids name no expert."""
    stacks = [bs.quantize(normal(3 * n, k).view(3, n, k) / 16, "nvfp4") for n, k in ((144, 600), (600, 72))]
    ids = torch.randint(-2, 5, (tokens, 2), generator=torch.Generator().manual_seed(0))
    given = [normal(tokens, 600), *stacks, ids, normal(tokens, 2)]
    expected = bs.moe(*given, activations=activations).float()
    given = [each.to(device) for each in given]
    if arch == HOPPER:
        given[1:3] = (RepackedTensor(each, torch.bfloat16) for each in given[1:3])
    emulate = SM120 if arch == SM120 else emulated_if_on_cpu(device)
    actual = bs.moe(*given, activations=activations, emulate=emulate).cpu()
    assert (actual - expected).norm() < 2e-2 * expected.norm()


def prefill(format: str, size: int, device: str) -> None:
    """Its tiles overhang the queries, the keys and the head, and the first queries see no key."""
    q, k, v = (
        normal(rows, size).view(-1, tokens, size) for rows, tokens in ((600, 300), (140, 140), (280, 140))
    )
    given, options = (q, k, v[1:]), {"causal": "bottom_right", "format": format}
    expected = bs.attention(*given, **options).float()
    actual = bs.attention(*(each.to(device) for each in given), emulate=SM120, **options).cpu()
    assert (actual - expected).norm() < 2e-2 * expected.norm()


def decoding(format: str, page_size: int, device: str) -> None:
    """Some of its slots and pages lie just outside the cache, and one length passes the table's end."""
    pages, place = 640 // page_size, {"emulate": emulated_if_on_cpu(device)}
    k, v = normal(2 * 644, 256).view(2, 644, 2, 128)
    table = torch.arange(-1, pages + 1).repeat(3, 1)
    results = []
    for where, options in (("cpu", {}), (device, place)):
        cache = bs.KVCache(pages, page_size, 2, 128, format, where)
        cache.append(k.to(where), v.to(where), torch.arange(-2, 642, device=where), **options)
        q, lengths = normal(3, 2048).view(3, 2, 8, 128).to(where), torch.tensor([9999, 0, 77], device=where)
        results.append(bs.decode_attention(q, cache, table.to(where), lengths, **options).cpu().float())
    assert (results[1] - results[0]).norm() < 5e-3 * results[0].norm()


def planted(tool: str, device: str) -> None:
    import tilelang.language as T

    from tl_blockscaled import emulate

    @T.prim_func
    def reverse(X: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            staged, thread = T.alloc_shared((64,), "int32"), T.get_thread_binding()
            staged[thread] = X[thread]
            T.sync_threads()
            X[thread] = staged[63 - thread]

    fault = {"memcheck": "__syncthreads(); X[64] = 0;", "racecheck": ""}[tool]
    kernel = emulate.build(reverse, SM120).edited(lambda source: source.replace("__syncthreads();", fault))
    kernel(torch.zeros(64, dtype=torch.int32).to(device))


Case = Callable[[str], None]
GROUPS: list[dict[str, Case]] = [
    {"sm120-gemm-tma": partial(sm120_gemm, 864)},
    {"sm120-gemm-cp.async": partial(sm120_gemm, 848)},
    {
        "sm120-quantize-nvfp4": partial(quantizer, "nvfp4", 528, SM120),
        "quantize-mxfp4-unaligned": partial(quantizer, "mxfp4", 531, HOPPER),
        "quantize-int4": partial(quantizer, "int4", 528, HOPPER),
        "quantize-fp8": partial(quantizer, "fp8", 528, HOPPER),
        "quantize-both": partial(both_orientations, 168),
    },
    {
        "quantize-tiles-stochastic": partial(quantizer, STOCHASTIC_SQUARES, 168, HOPPER, seed=1),
        "quantize-tiles-row-peaks": partial(quantizer, SHARED_COLUMNS, 141, HOPPER),
        "quantize-panels": partial(quantizer, bs.Quantizer("fp8", transposed=True), 72, HOPPER, rows=1100),
        "fused-quantize-and-dequantize": norm_and_back,
    },
    {
        "small-m": partial(hopper_gemm, "bf16", "nvfp4", 5, "SmallMConfig"),
        "decoding-tiles": partial(hopper_gemm, "bf16", OWN_FORMAT, 70, "BlockConfig", prepared=False),
    },
    {
        "repack-and-wgmma": partial(hopper_gemm, "bf16", "nvfp4", 70, "WgmmaConfig", prepared=False),
        "wgmma-split-k": partial(hopper_gemm, "bf16", "nvfp4", 30, "WgmmaConfig", split_k=2),
    },
    {
        "wgmma-fp8-int4": partial(hopper_gemm, "fp8", "int4", 90, "WgmmaConfig"),
        "wgmma-fp8-mxfp4": partial(hopper_gemm, "fp8", "mxfp4", 30, "WgmmaConfig"),
    },
    {"wgmma-fp8-four-passes": partial(hopper_gemm, "fp8", "fp8", 270, "WgmmaConfig", passes=4)},
    {
        "wgmma-block-fp8": partial(hopper_gemm, "fp8_block", "fp8_block", 40, "WgmmaConfig"),
        "wgmma-tokens-in-registers": partial(
            hopper_gemm, "fp8_block", "fp8_block", 140, "WgmmaConfig", passes=2, transposed=True
        ),
    },
    {
        "small-m-split-k": partial(hopper_gemm, "bf16", "uint4", 12, "SmallMConfig", split_k=2),
        "repack-6-bit": partial(hopper_gemm, "bf16", "mxfp6_e3m2", 40, "WgmmaConfig", prepared=False),
    },
    {
        "small-m-fp8": partial(hopper_gemm, "fp8", "mxfp4", 5, "SmallMConfig"),
        "wgmma-gated-experts": gated_experts,
    },
    {"moe-few": partial(mixture, 3, None, HOPPER), "moe-many": partial(mixture, 600, None, HOPPER)},
    {"decode-nvfp4": partial(decoding, "nvfp4", 16), "decode-mxfp8": partial(decoding, "mxfp8", 5)},
    {"sm120-moe": partial(mixture, 20, "nvfp4", SM120)},
    {"sm120-prefill-nvfp4": partial(prefill, "nvfp4", 128)},
    {"sm120-prefill-mxfp8": partial(prefill, "mxfp8", 56)},
]
"""The cases of a group share a process, as starting one under a tool takes longer than they do."""
CASES = {name: case for group in GROUPS for name, case in group.items()}
PLANTED = {f"planted-{tool}": partial(planted, tool) for tool in PLANTED_REPORTS}


def run_cases(names: Sequence[str], tool: str | None, seconds: int) -> tuple[int, str]:
    command = [sys.executable, "-u", "-m", "maint.sanitize", "--cases", *names]
    if tool:
        # PyTorch probes the driver with calls that are meant to fail.
        options = ["--error-exitcode", "1", "--print-limit", "6", "--report-api-errors", "no"]
        command = ["compute-sanitizer", "--tool", tool, *options, *command]
    # From PyTorch's pool, a write past one tensor would land in memory that counts as allocated.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        ["timeout", "-k", "2", str(seconds), *command],
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    return done.returncode, done.stdout


def sanitize(seconds: int) -> bool:
    """Prints the log of each run that went wrong, and then a verdict on every run."""
    start = time.monotonic()
    groups = [list(group) for group in GROUPS]
    runs = [(names, tool) for tool in PLANTED_REPORTS for names in (*groups, [f"planted-{tool}"])]
    with ThreadPoolExecutor(len(CASES | PLANTED)) as pool:
        # Building first keeps the compilers out from under the tools.
        list(pool.map(lambda name: run_cases([name], None, seconds), CASES | PLANTED))
        built = time.monotonic()
        results = list(pool.map(lambda run: run_cases(*run, seconds), runs))
    verdicts = []
    for (names, tool), (status, log) in zip(runs, results, strict=True):
        # A race that is only a warning leaves the status at 0.
        is_planted, reported = names[0] in PLANTED, PLANTED_REPORTS[tool] in log
        good = reported if is_planted else status == 0 and not reported
        verdict = f"FAILED with status {status}" if not good else "reported" if is_planted else "clean"
        verdicts.append(f"{tool} {', '.join(names)}: {verdict}")
        if not good:
            print(f"--- {tool} {', '.join(names)}\n{log}")
    print(*verdicts, sep="\n")
    print(f"Building took {built - start:.0f} s, and the tools {time.monotonic() - built:.0f} s.")
    return not any("FAILED" in each for each in verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES | PLANTED, help="run only these, with no tool")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"), help="for --cases; cpu emulates")
    parser.add_argument("--seconds", type=int, default=120, help="the limit for each process")
    options = parser.parse_args()
    if not options.cases:
        if not torch.cuda.is_available() or not shutil.which("compute-sanitizer"):
            sys.exit("this needs a Hopper GPU, and the CUDA toolkit's compute-sanitizer on PATH")
        sys.exit(not sanitize(options.seconds))
    for name in options.cases:
        print(f"Running {name}")
        (CASES | PLANTED)[name](options.device)
        if options.device == "cuda":
            torch.cuda.synchronize()


if __name__ == "__main__":
    main()
