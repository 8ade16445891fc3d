"""`prepare`: the work that need be done only once for each weight."""

from concurrent.futures import ThreadPoolExecutor

import torch

from ..formats import Format
from ..tensor import QuantizedTensor
from ..tiling.decoding import Decoding
from .linear import launching
from .operands import (
    ActivationKind,
    activation_kind,
    check_bias,
    check_float_dtype,
    check_rounding,
    check_weights,
)
from .product import Product
from .quantize import quantize
from .repacked import RepackedTensor
from .target import target_of


def prepare(
    w: QuantizedTensor,
    activations: str | torch.dtype | Format = "bf16",
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    fast_accumulation: bool = False,
    round_weights: bool = False,
) -> QuantizedTensor:
    """The same weights, laid out for their GPU and these activations, with kernels compiled for every M.

    `w` is [N, K], or stacked experts. Drop it afterwards and there is one copy: the result's `codes` and
    `scales` undo any repack on demand.

    `bias`, `out_dtype` and `fast_accumulation` only say what to compile now; any other call of `linear`
    compiles on first use. On the CPU there is nothing to do.

    `round_weights` lets Hopper multiply NVFP4 weights by "fp8" activations on its FP8 tensor cores, which
    rounds each weight to e4m3 on the way. The stored weights do not change.
    """
    check_weights(w, stacked=getattr(w, "ndim", None) == 3)
    check_bias(bias, w)
    check_float_dtype(out_dtype, "out_dtype")
    kind = activation_kind(activations)
    check_rounding(round_weights, kind)
    if w.device.type == "cpu":
        return w
    target, launch = target_of(w.device), launching()
    if 0 in w.shape:
        return w
    w = lay_out(w, kind, round_weights)

    a = torch.zeros(
        (1, w.shape[-1]), dtype=torch.bfloat16 if isinstance(kind, Format) else kind, device=w.device
    )
    sample = quantize(a, kind) if isinstance(kind, Format) else a
    counts = torch.zeros(w.shape[0], dtype=torch.int64, device=w.device) if w.ndim == 3 else None
    product = Product(sample, w, bias, out_dtype, counts, fast_accumulation=fast_accumulation)
    problem = product.call(target).problem
    # Most of a build is nvcc, which runs outside the interpreter.
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda tile: launch.build(problem, tile, None), problem.tiles()))
    # This builds whatever runs around those kernels.
    product.run()
    return w


def lay_out(w: QuantizedTensor, kind: ActivationKind, round_weights: bool = False) -> QuantizedTensor:
    """The half of `prepare` that compiles nothing."""
    if w.device.type != "cuda" or 0 in w.shape or not Decoding.exists_for(w.format):
        return w
    is_ready = isinstance(w, RepackedTensor) and w.suits(kind, round_weights)
    return RepackedTensor(w, kind, round_weights) if target_of(w.device).has_wgmma and not is_ready else w
