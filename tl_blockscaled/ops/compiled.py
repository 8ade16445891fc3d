"""`compile_gemm`: one of `linear`'s kernels, for any supported GPU, whether or not it is at hand."""

import math
from typing import Any

import torch

from ..formats import Format, get_format
from ..tensor import QuantizedTensor
from ..toolchain import Resources, arch_of_device, compile_kernel
from .linear import launching, linear
from .operands import Activations, activation_kind, check_float_dtype, check_operands, kind_of
from .target import target_of, typical_target

_TYPICAL_M = 4096
"""A kernel for every M takes the tile that suits this many tokens."""


class Gemm:
    """A compiled GEMM. Inspect it anywhere; on its GPU, call it like `linear`."""

    def __init__(self, problem: Any, k: int, m: int | None, out_dtype: torch.dtype) -> None:
        self._problem, self._k, self._m, self._out_dtype = problem, k, m, out_dtype
        self.arch: str = problem.target.arch
        self.tile = problem.tile(m or _TYPICAL_M)
        self.func = problem.prim_func(self.tile, m)
        self._kernel = compile_kernel(self.func, self.arch)

    @property
    def source(self) -> str:
        return self._kernel.source

    @property
    def binary(self) -> bytes:
        """The cubin."""
        return self._kernel.binary

    @property
    def sass(self) -> str:
        return self._kernel.sass

    @property
    def resources(self) -> Resources:
        return self._kernel.resources

    def __call__(self, a: Activations, w: QuantizedTensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """Another kind of bias or tensor scale than was compiled for gets a sibling kernel."""
        check_operands(a, w, bias, self._out_dtype)
        problem, m = self._problem, math.prod(a.shape[:-1])
        if kind_of(a) != problem.activations:
            raise TypeError(f"{self} cannot take {kind_of(a)} activations; compile another, or use linear")
        if w.shape != (problem.n, self._k) or self._m not in (None, m):
            raise ValueError(
                f"{self} cannot take M = {m} and weights {tuple(w.shape)}; compile another, or use linear"
            )
        if w.device.type != "cuda" or arch_of_device(w.device) != self.arch:
            raise RuntimeError(
                f"{self} cannot run on '{w.device}'; move the tensors to such a GPU, or use linear"
            )
        if m == 0:
            return linear(a, w, bias, self._out_dtype)
        return launching().multiply(problem.target, a, w, bias, self._out_dtype, self.tile, self._m)

    def __repr__(self) -> str:
        problem = self._problem
        return f"Gemm(m={self._m}, n={problem.n}, k={self._k}, a={problem.activations}, arch={self.arch!r})"


def compile_gemm(
    n: int,
    k: int,
    m: int | None = None,
    a: str | torch.dtype | Format = "nvfp4",
    w: str | Format = "nvfp4",
    arch: str | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: torch.dtype | None = None,
) -> Gemm:
    """The kernel for `[m, k] @ [n, k].T`, with one tensor scale on each quantized operand. Needs no GPU.

    With no `m`, it serves every M. With no `arch`, it is for the current GPU. `bias` is the bias's dtype.
    """
    for name, extent in (("n", n), ("k", k), ("m", 1 if m is None else m)):
        if not isinstance(extent, int) or isinstance(extent, bool) or extent < 1:
            raise ValueError(f"{name} must be a positive int, not {extent!r}")
    kind, format = activation_kind(a), get_format(w)
    if kind is torch.float32:
        raise TypeError(
            "no one kernel takes float32 activations; compile for 'bf16' or 'fp16', or use linear"
        )
    check_float_dtype(out_dtype, "out_dtype")
    if bias is not None:
        check_float_dtype(bias, "bias")
    if arch is None and not torch.cuda.is_available():
        raise RuntimeError("there is no GPU to take the architecture from; name one, as in arch='sm_120a'")
    target = typical_target(arch) if arch else target_of(torch.device("cuda", torch.cuda.current_device()))
    a_scale = "scalar" if isinstance(kind, Format) else None
    whole_k = format.blocks(k) * format.block_size
    problem = launching().make_problem(target, n, whole_k, kind, True, out_dtype, a_scale, "scalar", bias)
    return Gemm(problem, k, m, out_dtype)
