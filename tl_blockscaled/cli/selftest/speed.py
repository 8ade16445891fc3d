"""Times `linear` beside PyTorch's own scaled matmul, where that takes the formats on this GPU."""

from collections.abc import Iterator
from functools import partial

import torch

from ...interop import to_scaled_mm
from ...ops.explain import explain
from ...ops.linear import linear
from ...ops.operands import activation_kind
from ...ops.prepare import lay_out
from ...ops.quantize import quantize
from ...ops.timing import Burst, Call, burst_length, clones, race
from ...tensor import QuantizedTensor
from .._cases import Case, relative_error, values
from .check import Check, Place

_N = _K = 4096


def block_scaled(place: Place) -> Iterator[Check]:
    yield from checks(place, Case("nvfp4", "nvfp4"), (1, 16, 64, 256, 1024, 4096), peer="nvfp4")
    for format in ("mxfp4", "mxfp8"):
        yield from checks(place, Case(format, format), (16, 4096), peer=format)


def decoding(place: Place) -> Iterator[Check]:
    """For GPUs with no block-scaled instruction, where PyTorch's only scaled matmul is on 8-bit weights."""
    for case in (Case("nvfp4", "bf16"), Case("mxfp4", "fp8")):
        yield from checks(place, case, (16, 4096), peer="fp8")


def checks(place: Place, case: Case, ms: tuple[int, ...], peer: str) -> Iterator[Check]:
    """There are none in emulation. PyTorch gets the same numbers, with both sides in the format `peer`."""
    for m in () if place.emulated else ms:
        name = f"speed {case.activations} x {case.weights} {m}x{_N}x{_K}"
        yield Check(name, partial(_check, case, m, peer), partial(_time, case, m, peer))


def _check(case: Case, m: int, peer: str, place: Place) -> str:
    """This also compiles all that `_time` runs."""
    w, a = case.random_weights(_N, _K), case.random_activations(m, _K)
    laid_out = lay_out(w, activation_kind(case.activations))
    _check_result(linear(a, laid_out), values(a), values(w), case)
    quantize(values(w), peer)
    return explain(a, laid_out).tile


def _time(case: Case, m: int, peer: str, place: Place) -> str:
    w, a = case.random_weights(_N, _K), case.random_activations(m, _K)
    weights = [lay_out(each, activation_kind(case.activations)) for each in clones(w)]
    length = burst_length(m, w.codes.nbytes)
    bursts = {"ours": Burst(lambda index: linear(a, weights[index % len(weights)]), length)}
    call = _scaled_mm(quantize(values(a), peer), quantize(values(w), peer))
    try:
        call(0)
    except (RuntimeError, ValueError) as error:
        theirs = f"torch's scaled_mm refuses {peer} ({str(error).strip().splitlines()[0]})"
    else:
        bursts["torch"] = Burst(call, length)
    times = race(bursts)
    _check_result(bursts["ours"].last, values(a), values(w), case)
    if "torch" in times:
        theirs = f"torch's scaled_mm on {peer} x {peer} {times['torch']:.1f} us"
    return f"{times['ours']:.1f} us, {2e-6 * m * _N * _K / times['ours']:.0f} TFLOP/s; {theirs}"


def _scaled_mm(a: QuantizedTensor, w: QuantizedTensor) -> Call:
    left, rights = to_scaled_mm(a), [to_scaled_mm(each, transposed=True) for each in clones(w)]

    def call(index: int) -> torch.Tensor:
        right = rights[index % len(rights)]
        scales = left.scales, left.recipes, right.scales, right.recipes
        return torch.nn.functional.scaled_mm(left.data, right.data, *scales, left.swizzles, right.swizzles)

    return call


def _check_result(out: torch.Tensor, a: torch.Tensor, w: torch.Tensor, case: Case) -> None:
    if not (error := relative_error(out, a, w)) < case.max_error:
        raise AssertionError(
            f"the product is wrong by {error:.1e} of its norm, where {case.max_error} is allowed"
        )
