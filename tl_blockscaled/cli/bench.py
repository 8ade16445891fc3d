"""Time `linear` beside PyTorch's bfloat16 matmul, and check the results that were timed."""

import argparse
import contextlib
from collections.abc import Iterator

import torch

from ..formats import FORMATS
from ..nn.progress import progress_bar
from ..ops.linear import linear
from ..ops.operands import Activations
from ..ops.prepare import prepare
from ..ops.timing import Burst, Call, HostBurst, burst_length, clones, copies_for, race
from ..tensor import QuantizedTensor
from ._cases import Case, parse_shape, relative_error, values
from ._shared import Report, add_json, positive, show, table, usable_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--shapes",
        nargs="+",
        type=parse_shape,
        default=[(4096, 4096)],
        metavar="NxK",
        help="(default: 4096x4096)",
    )
    add("--m", nargs="+", type=positive, default=[1, 16, 256, 4096], help="tokens (default: 1 16 256 4096)")
    add("--weights", type=str.lower, choices=FORMATS, default="nvfp4", help="(default: %(default)s)")
    add(
        "--activations",
        type=str.lower,
        choices=["bf16", "fp16", *FORMATS],
        default="bf16",
        help="(default: %(default)s)",
    )
    add("--device", default="cuda", help="cpu times the PyTorch back end (default: %(default)s)")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    device, case, rows = usable_device(arguments.device), Case(arguments.weights, arguments.activations), []
    on_gpu = device.type == "cuda"
    with (
        torch.cuda.device(device) if on_gpu else contextlib.nullcontext(),
        progress_bar("Timing", "shape", len(arguments.shapes) * len(arguments.m)) as bar,
    ):
        for n, k in arguments.shapes:
            for row in _time(case, case.random_weights(n, k, device.type), arguments.m):
                rows.append(row)
                bar.update()
    report = {
        "device": torch.cuda.get_device_name(device) if on_gpu else "cpu",
        "weights": case.weights,
        "activations": case.activations,
        "round_weights": case.round_weights and on_gpu,
        "gemms": rows,
    }
    show(report, _lines(report), arguments)


def _time(case: Case, w: QuantizedTensor, ms: list[int]) -> Iterator[Report]:
    (n, k), on_gpu, w_values = w.shape, w.device.type == "cuda", values(w)
    weights = (
        [prepare(each, case.activations, round_weights=case.round_weights) for each in clones(w)]
        if on_gpu
        else [w]
    )
    dense = [w_values.bfloat16() for _ in range(copies_for(2 * n * k) if on_gpu else 1)]

    def calls(a: Activations) -> dict[str, Call]:
        x = values(a).bfloat16()
        return {
            "ours": lambda index: linear(a, weights[index % len(weights)]),
            "bf16": lambda index: x @ dense[index % len(dense)].T,
        }

    for m in ms:
        a, length = case.random_activations(m, k, w.device.type), burst_length(m, w.codes.nbytes)
        bursts: dict[str, Burst | HostBurst] = {
            name: Burst(call, length) if on_gpu else HostBurst(call) for name, call in calls(a).items()
        }
        times, error = race(bursts), relative_error(bursts["ours"].last, values(a), w_values)
        if not error < case.max_error:
            raise RuntimeError(
                f"the result for M = {m}, N = {n}, K = {k} is wrong, by {error:.1e} of its norm"
            )
        yield {
            "m": m,
            "n": n,
            "k": k,
            "microseconds": times["ours"],
            "bf16_microseconds": times["bf16"],
            "error": error,
        }


def _lines(report: Report) -> Iterator[str]:
    rounded = ", rounded to e4m3," if report["round_weights"] else ""
    yield "{weights} weights{} and {activations} activations on {device}\n".format(rounded, **report)
    rows = [("N x K", "M", "microseconds", "in bfloat16", "speed-up", "TFLOPS", "error")]
    for each in report["gemms"]:
        m, n, k, ours, theirs = (each[key] for key in ("m", "n", "k", "microseconds", "bf16_microseconds"))
        rates = f"{theirs / ours:.2f}", f"{2e-6 * m * n * k / ours:.2f}"
        rows.append((f"{n} x {k}", str(m), f"{ours:.1f}", f"{theirs:.1f}", *rates, f"{each['error']:.1e}"))
    yield from table(rows, left=0)
