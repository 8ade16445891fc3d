"""`prepare` does the work that need be done only once for each weight."""

import torch

from ..backends.choose import configs_for_all_m
from ..backends.gemm import backend_for, repacks
from ..backends.operands import plan_strips
from ..formats import Format
from ..runtime import load_all, target_of
from ..specs.operands import ActivationKind
from ..tensor import QuantizedTensor
from ..tiling.decoding import Decoding
from .arguments import GemmArguments
from .call import find_launch, run_gemm
from .operands import activation_kind, check_bias, check_float_dtype, check_rounding, check_weights
from .quantize import has_kernel, quantize
from .repacked import RepackedTensor, best_decoding


def prepare(
    w: QuantizedTensor,
    activations: str | torch.dtype | Format = "bf16",
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    fast_accumulation: bool = False,
    round_weights: bool = False,
) -> QuantizedTensor:
    """Lays the weights out for their GPU and these activations, and compiles the kernels for every M.

    `w` is [N, K], or stacked experts. Drop it afterwards and there is one copy: the result's `codes` and
    `scales` undo any repack on demand.

    `bias`, `out_dtype` and `fast_accumulation` only say what to compile now; any other call of `linear`
    compiles on first use. For a stack it compiles `grouped_linear`. `moe` takes the same layout, but its
    kernels depend on both stacks and on top k, so they compile on first use. The CPU has nothing to do.

    `round_weights` lets a GPU that repacks weights multiply NVFP4 by "fp8" activations on its FP8 tensor
    cores, which rounds each weight to e4m3 on the way. The stored weights do not change.
    """
    check_weights(w, stacked=getattr(w, "ndim", None) == 3)
    check_bias(bias, w)
    check_float_dtype(out_dtype, "out_dtype")
    kind = activation_kind(activations)
    check_rounding(round_weights, kind)
    if w.device.type == "cpu":
        return w
    target = target_of(w.device)
    if 0 in w.shape:
        return w
    w = lay_out(w, kind, round_weights)

    a = torch.zeros(
        (1, w.shape[-1]), dtype=torch.bfloat16 if isinstance(kind, Format) else kind, device=w.device
    )
    sample = quantize(a, kind) if isinstance(kind, Format) else a
    counts = torch.zeros(w.shape[0], dtype=torch.int64, device=w.device) if w.ndim == 3 else None
    given = GemmArguments(sample, w, bias, out_dtype, counts, fast_accumulation=fast_accumulation)
    backend = backend_for(given.spec(), target)
    load_all(map(backend.recipe, configs_for_all_m(backend)))
    # This builds whatever runs around those kernels.
    run_gemm(given)
    return w


def lay_out(w: QuantizedTensor, kind: ActivationKind, round_weights: bool = False) -> QuantizedTensor:
    """Does the half of `prepare` that compiles nothing."""
    if w.device.type != "cuda" or 0 in w.shape or not repacks(w.format, target_of(w.device)):
        return w
    is_ready = isinstance(w, RepackedTensor) and w.suits(kind, round_weights)
    return w if is_ready else RepackedTensor(w, kind, round_weights)


def lay_out_quickly(w: QuantizedTensor, kind: ActivationKind, emulate: str | None = None) -> QuantizedTensor:
    """Gives what `lay_out` does for a matrix, by a kernel that never waits for the GPU where there is one."""
    format = w.format
    if not has_kernel(w.device, w.shape, emulate) or not repacks(format, target_of(w.device, emulate)):
        return w
    if best_decoding(format, kind, False) != Decoding(format):
        return RepackedTensor(w, kind)
    return RepackedTensor(
        w, kind, strips=find_launch(plan_strips, w.device, emulate, format, tuple(w.shape))(w)
    )
