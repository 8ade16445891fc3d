"""`prepare`: the work that need be done only once for each weight."""

from concurrent.futures import ThreadPoolExecutor

import torch

from ..formats import Format
from ..tensor import QuantizedTensor
from .linear import launching
from .operands import activation_kind, check_bias, check_float_dtype, check_weights
from .quantize import expand, quantize
from .repacked import RepackedTensor
from .target import target_of


def prepare(
    w: QuantizedTensor,
    activations: str | torch.dtype | Format = "bf16",
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> QuantizedTensor:
    """The same weights, laid out for their GPU, with `linear`'s kernels compiled for every M.

    Drop `w` afterwards and there is one copy: the result's `codes` and `scales` undo any repack on demand.
    The other arguments only say what to compile now; any other call of `linear` compiles on first use.
    On the CPU there is nothing to do.
    """
    check_weights(w)
    check_bias(bias, w)
    check_float_dtype(out_dtype, "out_dtype")
    kind = activation_kind(activations)
    if w.device.type == "cpu":
        return w
    target, launch = target_of(w.device), launching()
    if 0 in w.shape:
        return w
    if target.has_wgmma and not isinstance(w, RepackedTensor):
        w = RepackedTensor(w, target)

    a = torch.zeros(
        (1, w.shape[1]), dtype=torch.bfloat16 if isinstance(kind, Format) else kind, device=w.device
    )
    sample = quantize(a, kind) if isinstance(kind, Format) else a
    problem = launch.problem_of(target, sample, w, bias, out_dtype)
    if isinstance(sample, QuantizedTensor) and not problem.is_block_scaled:
        expand(sample, problem.operand_dtype, target)
    # Most of a build is nvcc, which runs outside the interpreter.
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda tile: launch.build(problem, tile, None), problem.tiles()))
    return w
