"""Times what an eager GEMM or layer costs the CPU: `python -m maint.bench.host`."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import tl_blockscaled as bs
from tl_blockscaled.ops.prepare import lay_out
from tl_blockscaled.ops.timing import Call

MOST_MICROSECONDS = 10
MOST_OVER_PLAIN = 1.3
_ROUNDS = 15


def host_microseconds(call: Call, calls: int = 500) -> float:
    """Measures what an eager call costs the CPU, as long as the GPU keeps up."""
    call(0)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call(0)
    elapsed = time.perf_counter() - start
    torch.cuda.synchronize()
    return elapsed / calls * 1e6


def small_calls() -> dict[str, Call]:
    """These are so small that the GPU waits for the host."""
    x, counts = torch.randn(16, 1024, device="cuda").bfloat16(), torch.full((4,), 4, device="cuda")
    w, experts = (
        lay_out(bs.quantize(torch.randn(shape, device="cuda"), "nvfp4"), x.dtype)
        for shape in ((1024, 1024), (4, 256, 1024))
    )
    return {
        "linear": lambda _: bs.linear(x, w),
        "gated_linear": lambda _: bs.gated_linear(x, w),
        "grouped_linear": lambda _: bs.grouped_linear(x, experts, counts),
        "grouped_linear with a gate": lambda _: bs.grouped_linear(x, experts, counts, gate=bs.swiglu),
    }


def small_mixture() -> Call:
    x, ids = torch.randn(1, 256, device="cuda").bfloat16(), torch.arange(2, device="cuda")[None]
    gate_up, down = (
        lay_out(bs.quantize(torch.randn(4, n, k, device="cuda"), "nvfp4"), x.dtype)
        for n, k in ((256, 256), (256, 128))
    )
    weights = torch.rand(ids.shape, device="cuda")
    return lambda _: bs.moe(x, gate_up, down, ids, weights)


def small_layers() -> dict[str, tuple[Call, Call]]:
    """Gives a quantized layer and PyTorch's for each kind of call."""

    def pair(has_bias: bool, *leading: int) -> tuple[Call, Call]:
        plain = torch.nn.Linear(1024, 1024, has_bias, device="cuda", dtype=torch.bfloat16)
        ours, x = bs.Linear.from_float(plain), torch.randn(*leading, 1024, device="cuda").bfloat16()
        return lambda _: ours(x), lambda _: plain(x)

    return {
        "[16, K]": pair(False, 16),
        "[1, 1, K]": pair(False, 1, 1),
        "[16, K] with a bias": pair(True, 16),
        "[1, 1, K] with a bias": pair(True, 1, 1),
    }


@torch.no_grad()
def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a CUDA GPU, and a build of PyTorch that sees it")
    ops, layers = small_calls(), small_layers()
    calls = {**ops, "moe, of four launches": small_mixture()}
    for kind, (ours, plain) in layers.items():
        calls |= {f"bs.Linear, {kind}": ours, f"nn.Linear, {kind}": plain}
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda call: call(0),
                [*ops.values(), calls["moe, of four launches"], *(ours for ours, _ in layers.values())],
            )
        )
    laps = [{name: host_microseconds(call) for name, call in calls.items()} for _ in range(_ROUNDS)]
    times = {name: statistics.median(lap[name] for lap in laps) for name in calls}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    for name, each in times.items():
        print(f"{name:<34} {each:5.1f} us  {each / times['linear']:.2f}")
    if times["linear"] > MOST_MICROSECONDS:
        sys.exit(f"linear costs the host more than {MOST_MICROSECONDS} us")
    if any(times[f"bs.Linear, {kind}"] > times[f"nn.Linear, {kind}"] for kind in layers):
        sys.exit("a quantized layer costs the host more than PyTorch's")
    if max(times[name] for name in ops) > MOST_OVER_PLAIN * times["linear"]:
        sys.exit(f"a call costs the host more than {MOST_OVER_PLAIN} times a plain one")


if __name__ == "__main__":
    main()
