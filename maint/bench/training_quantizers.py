"""Times the quantizers of a training step beside a device copy, for `maint.bench.quantizers --training`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tl_blockscaled as bs
from tl_blockscaled.backends.quantize import plan_quantize_both, plan_quantize_tiles
from tl_blockscaled.ops.timing import ROTATED_BYTES, Burst, HostBurst, race
from tl_blockscaled.runtime import Recipe, Target, entries, target_of
from tl_blockscaled.specs.quantize import BothSpec, QuantizeSpec

LEAST_SHARE = 0.8
"""Of a copy's bytes per second."""

_CALLS = 8
_CORNER = 256
"""This many rows and columns are compared with the CPU's."""


class Case(NamedTuple):
    first: bs.Quantizer
    second: bs.Quantizer | None = None
    rotates: bool = False
    finds_scales: bool = False
    """The input is then read twice, and both reads count."""

    def recipes(self, target: Target, shape: Sequence[int]) -> list[Recipe]:
        how = self.first
        if self.second:
            spec = BothSpec(how, self.second, self.rotates)
            return plan_quantize_both(target, spec, shape, not self.finds_scales).recipes
        one = QuantizeSpec(how.format, how.rule, rounding=how.rounding, block_rows=how.block_rows)
        return plan_quantize_tiles(
            target, one._replace(tensor_scale="of_tensor") if self.finds_scales else one, shape, 1
        ).recipes

    def quantize(
        self, x: torch.Tensor, scales: Sequence[float | None], seed: torch.Tensor
    ) -> Sequence[bs.QuantizedTensor]:
        options: dict[str, Any] = {"seed": seed} if (self.second or self.first).is_stochastic else {}
        if self.second:
            options |= {"transposed": self.second, "rotate": self.rotates}
            return bs.quantize_both(x, self.first, tensor_scale=tuple(scales), **options)
        return [bs.quantize(x, self.first, tensor_scale=scales[0], **options)]


_NEAREST, _STOCHASTIC = bs.Quantizer("nvfp4"), bs.Quantizer("nvfp4", rounding="stochastic")
_SQUARES, _MXFP8 = bs.Quantizer("nvfp4", block_rows=16), bs.Quantizer("mxfp8")
CASES = {
    "nvfp4, stochastic": Case(_STOCHASTIC),
    "nvfp4, stochastic, scale found": Case(_STOCHASTIC, finds_scales=True),
    "mxfp8, stochastic": Case(bs.Quantizer("mxfp8", rounding="stochastic")),
    "nvfp4, 16x16": Case(_SQUARES),
    "nvfp4, 16x16, both": Case(_SQUARES, _SQUARES),
    "nvfp4 input, both": Case(_NEAREST, _STOCHASTIC, True),
    "nvfp4 input, both, scales found": Case(_NEAREST, _STOCHASTIC, True, True),
    "nvfp4 gradient, both": Case(_STOCHASTIC, _STOCHASTIC, True),
    "nvfp4 gradient, both, scales found": Case(_STOCHASTIC, _STOCHASTIC, True, True),
    "mxfp8, both": Case(_MXFP8, _MXFP8),
}


def burst(call: Any, x: torch.Tensor) -> Burst | HostBurst:
    return Burst(call, _CALLS) if x.is_cuda else HostBurst(call)


def measure(case: Case, x: torch.Tensor, copy: Burst | HostBurst) -> dict[str, Any]:
    is_given = case.first.format.has_tensor_scale and not case.finds_scales
    scales = [x.abs().max().item() / case.first.format.max if is_given else None] * 2
    seed, made = torch.tensor([1], device=x.device), []

    def quantize(_: int) -> torch.Tensor:
        made[:] = case.quantize(x, scales, seed)
        return made[0].codes

    times = race({"ours": burst(quantize, x), "copy": copy})
    used = [None if q.tensor_scale is None else q.tensor_scale.item() for q in made]
    corners = zip(made, case.quantize(x[:_CORNER, :_CORNER].cpu(), used, seed.cpu()), strict=True)
    right = all(
        torch.equal(bs.dequantize(q[:_CORNER, :_CORNER].cpu()), bs.dequantize(cpu)) for q, cpu in corners
    )
    moved = x.nbytes * (1 + case.finds_scales) + sum(q.nbytes for q in made)
    rate, copy_rate = moved / times["ours"] / 1e6, 2 * x.nbytes / times["copy"] / 1e6
    return {"microseconds": times["ours"], "rate": rate, "share": rate / copy_rate, "right": right}


def run(shape: tuple[int, int], device: str, output: Path | None) -> None:
    if min(shape) < _CORNER or shape[1] % 16:
        sys.exit(f"both sizes must be {_CORNER} or more, and K a multiple of 16")
    x = torch.randn(shape, device=device, dtype=torch.bfloat16)
    if x.is_cuda:
        entries(recipe for case in CASES.values() for recipe in case.recipes(target_of(x.device), shape))
    out, card = torch.empty_like(x), torch.cuda.get_device_name() if x.is_cuda else "CPU"
    copy, results, faults = burst(lambda _: out.copy_(x), x), {}, []
    print(f"{card}, torch {torch.__version__}, {shape} bf16\n")
    print(f"| {'Quantizer':<36} |      us |  TB/s | Of a copy |\n|---|---:|---:|---:|")
    for name, case in CASES.items():
        result = results[name] = measure(case, x, copy)
        time, rate, share = (result[key] for key in ("microseconds", "rate", "share"))
        print(f"| {name:<36} | {time:7.1f} | {rate:5.2f} | {share:9.3f} |", flush=True)
        if not result["right"]:
            faults.append(f"{name} differs from the CPU")
        # What fits in L2 says nothing of bandwidth.
        if share < LEAST_SHARE and x.nbytes >= ROTATED_BYTES:
            faults.append(f"{name} moves {share:.3f} of a copy's bytes, below {LEAST_SHARE}")
    if output:
        output.write_text(json.dumps({"card": card, **results}, indent=1))
    if faults:
        sys.exit("\n".join(faults))
