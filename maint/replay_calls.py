"""The calls that `maint/replay` makes. It runs this file with each commit's package, so they are public.

Kernels are caught on their way to the emulator, and are compiled but never run.
"""

import itertools
import json
import runpy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tl_blockscaled as bs
from tl_blockscaled import emulate
from tl_blockscaled.formats import FORMATS
from tl_blockscaled.toolchain import compile_kernel

HOPPER, SM120, CDNA4, RDNA4 = "sm_90a", "sm_120a", "gfx950", "gfx1201"
SHAPES = ((8192, 8192), (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (2880, 2880), (576, 1552))
TOKENS = (1, 5, 16, 37, 64, 100, 128, 200, 256, 700, 1024, 4096)
PAIRS = (("bf16", "nvfp4"), ("nvfp4", "nvfp4"), ("fp8", "int4"), ("mxfp8", "mxfp4"), ("fp16", "mxfp8"))
EXPERTS = 8

BUILT = (
    *((HOPPER, "bf16", "nvfp4", m, "plain") for m in (1, 16, 64, 256, 4096)),
    *((HOPPER, "fp8", w, m, "plain") for w in ("int4", "mxfp4") for m in (1, 4096)),
    *((HOPPER, "bf16", "nvfp4", m, form) for form in ("gated", "residual", "experts") for m in (16, 4096)),
    (HOPPER, "nvfp4", "mxfp4", 300, "unprepared"),
    (HOPPER, "fp32", "int4", 100, "unprepared"),
    *((SM120, "nvfp4", "nvfp4", m, form) for form in ("plain", "gated", "experts") for m in (5, 4096)),
    (SM120, "mxfp8", "mxfp6_e2m3", 300, "plain"),
    (SM120, "nvfp4", "nvfp4", 300, "odd K"),
    (SM120, "bf16", "mxfp4", 5, "residual"),
    (SM120, "bf16", "mxfp8", 300, "gated"),
    *((CDNA4, "mxfp8", "mxfp4", m, form) for form in ("plain", "gated") for m in (5, 4096)),
    *((RDNA4, "fp8", "int4", m, form) for form in ("plain", "experts") for m in (5, 4096)),
)
"""The GEMMs that are compiled too, on weights of 4096 x 4096."""

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def zeros(kind: str, *shape: int, device: str = "cpu") -> Any:
    if kind in _DTYPES:
        return torch.zeros(shape, dtype=_DTYPES[kind], device=device)
    shaped = bs.quantize(torch.empty(shape, device="meta"), kind)
    scale = None if shaped.tensor_scale is None else torch.ones((), device=device)
    parts = (torch.zeros_like(part, device=device) for part in (shaped.codes, shaped.scales))
    return bs.QuantizedTensor(*parts, shaped.format, shape, scale)


def prepared(w: bs.QuantizedTensor, a: str) -> bs.QuantizedTensor:
    """As `prepare` leaves weights on Hopper, which no public call does on a CPU."""
    (repacked,) = (each for each in bs.QuantizedTensor.__subclasses__() if each.__name__ == "RepackedTensor")
    return repacked(w, bs.FP8 if a == "fp8" else torch.bfloat16) if w.format.element.bits == 4 else w


def gemm(arch: str, a: str, w: str, m: int, form: str) -> str:
    n, k = 4096, 4112 if form == "odd K" else 4096
    weights = zeros(w, *((EXPERTS, n // EXPERTS, k) if form == "experts" else (n, k)))
    operands = zeros(a, m, k), prepared(weights, a) if arch == HOPPER and form != "unprepared" else weights
    op, options = {
        "gated": (bs.gated_linear, {"gate": bs.swiglu, "out_format": "nvfp4", "out_tensor_scale": 1.0}),
        "residual": (bs.linear, {"bias": zeros("bf16", n), "residual": zeros("bf16", m, n)}),
        "experts": (bs.grouped_linear, {"counts": [m // EXPERTS] * EXPERTS}),
    }.get(form, (bs.linear, {}))
    op(*operands, emulate=arch, **options)
    return chosen(*operands, arch=arch, **options)


def chosen(*operands: Any, **options: Any) -> str:
    told = bs.explain(*operands, **options)
    return f"{told.kernel}; {told.tile}"


def choices(arch: str, a: str, w: str, n: int, k: int) -> Iterator[tuple[str, Callable[[], Any]]]:
    held: list[bs.QuantizedTensor] = []

    def choice(m: int) -> str:
        if not held:
            held.append(prepared(zeros(w, n, k), a) if arch == HOPPER else zeros(w, n, k))
        return chosen(zeros(a, m, k), held[0], arch=arch)

    return ((f"choice {arch} {a} x {w} {m}x{n}x{k}", partial(choice, m)) for m in TOKENS)


def tutorial(arch: str) -> None:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "03_gemm.py"))
    emulate.build(example["gemm"](example["tile_for"](arch), 4096, 4096, 4096), arch)


def calls() -> Iterator[tuple[str, Callable[[], Any]]]:
    """A call that gives text names its choice."""
    for arch, pair, shape in itertools.product((HOPPER, SM120, "sm_121a", CDNA4, RDNA4), PAIRS, SHAPES):
        yield from choices(arch, *pair, *shape)
    for case in BUILT:
        yield "gemm {} {} x {} M = {} {}".format(*case), partial(gemm, *case)
    x = zeros("bf16", 8, 4096)
    for arch in (HOPPER, SM120, CDNA4):
        yield f"tutorial {arch}", partial(tutorial, arch)
        for format in FORMATS if arch == HOPPER else ("nvfp4",):
            yield f"quantize {arch} {format}", partial(bs.quantize, x, format, emulate=arch)
        yield f"dequantize {arch}", partial(bs.dequantize, zeros("mxfp6_e2m3", 8, 4096), emulate=arch)
        yield f"rms_norm_quantize {arch}", partial(bs.rms_norm_quantize, x, x[0], "nvfp4", emulate=arch)
    yield f"silu_mul_quantize {HOPPER}", partial(bs.silu_mul_quantize, x, x, "mxfp8", emulate=HOPPER)
    yield f"hadamard_quantize {HOPPER}", partial(bs.hadamard_quantize, x, "mxfp4", emulate=HOPPER)


def main(output: str, only: str) -> None:
    records, kernels = {}, []

    def catch(func: Any, arch: str) -> Callable[..., None]:
        kernel = compile_kernel(func, arch)
        kernels.append({"source": kernel.source, "assembly": kernel.assembly})
        return lambda *_: None

    emulate.build = catch
    for name, call in calls():
        if only in name:
            result = call()
            # The order in which a call builds its kernels means nothing.
            built = sorted(kernels, key=lambda kernel: len(kernel["assembly"]))
            records[name] = {"choice": result if isinstance(result, str) else None, "kernels": built}
            kernels.clear()
    Path(output).write_text(json.dumps(records), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
