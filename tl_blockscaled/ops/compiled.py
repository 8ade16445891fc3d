"""`compile_gemm`: one of `linear`'s kernels, for any supported GPU, whether or not it is at hand."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch

from ..formats import FloatScale, Format, get_format
from ..tensor import QuantizedTensor, TensorScale
from ..tiling.decoding import Decoding
from ..toolchain import Resources, arch_of_device, compile_kernel
from .gated import Gate, formula_for
from .linear import launching
from .operands import Activations, activation_kind, check_float_dtype, check_rounding, dtype_name, kind_of
from .product import Product, launching_fused
from .repacked import best_decoding
from .target import check_extents, target_of, typical_target

_TYPICAL_M = 4096
"""A kernel for every M takes the tile that suits this many tokens."""


class Gemm:
    """A compiled GEMM. Inspect it anywhere; on its GPU, call it like `linear`."""

    def __init__(self, call: Any, m: int | None) -> None:
        self._call, self._m, problem = call, m, call.problem
        self.arch: str = problem.target.arch
        self.tile = problem.tile(m or _TYPICAL_M)
        self.func = problem.prim_func(self.tile, m)
        self._kernel = compile_kernel(self.func, self.arch)

    @property
    def source(self) -> str:
        return self._kernel.source

    @property
    def binary(self) -> bytes:
        """The cubin, or AMD's code object."""
        return self._kernel.binary

    @property
    def ptx(self) -> str:
        return self._kernel.ptx

    @property
    def sass(self) -> str:
        return self._kernel.sass

    @property
    def assembly(self) -> str:
        """The machine instructions, for either vendor."""
        return self._kernel.assembly

    @property
    def resources(self) -> Resources:
        return self._kernel.resources

    def __call__(
        self,
        a: Activations,
        w: QuantizedTensor,
        bias: torch.Tensor | None = None,
        *,
        residual: torch.Tensor | None = None,
        out_tensor_scale: TensorScale = None,
    ) -> Any:
        """A bias, residual, tensor scale or repack that was not compiled for gets a sibling kernel."""
        compiled = self._call
        formula, format = (
            (compiled.fusion.formula, compiled.fusion.format) if compiled.fusion else (None, None)
        )
        product = Product(
            a,
            w,
            bias,
            compiled.out_dtype,
            None,
            formula,
            residual,
            format,
            out_tensor_scale,
            compiled.fast_accumulation,
        )
        product.check()
        m = math.prod(a.shape[:-1])
        if (kind_of(a), w.format) != (compiled.activations, compiled.weights):
            raise TypeError(
                f"{self} cannot take {kind_of(a)!r} activations and {w.format!r} weights; "
                "compile another, or use linear"
            )
        if w.shape != (compiled.n, compiled.k) or self._m not in (None, m):
            raise ValueError(
                f"{self} cannot take M = {m} and weights {tuple(w.shape)}; compile another, or use linear"
            )
        if w.device.type != "cuda" or arch_of_device(w.device) != self.arch:
            raise RuntimeError(
                f"{self} cannot run on '{w.device}'; move the tensors to such a GPU, or use linear"
            )
        call = product.call(compiled.target)
        if (
            m == 0
            or product.why_quantized_apart()
            or (call.route, call.fusion) != (compiled.route, compiled.fusion)
        ):
            return product.run()
        if call.fusion is None:
            return launching().multiply(call, a, w, bias, self.tile, self._m)
        return launching_fused().multiply_fused(
            call, a, w, bias, None, residual, out_tensor_scale, self.tile, self._m
        )

    def __repr__(self) -> str:
        call = self._call
        operands = f"a={call.activations!r}, w={call.weights!r}"
        return f"Gemm(m={self._m}, n={call.n}, k={call.k}, {operands}, arch={self.arch!r})"


def compile_gemm(
    n: int,
    k: int,
    m: int | None = None,
    a: str | torch.dtype | Format = "nvfp4",
    w: str | Format = "nvfp4",
    arch: str | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: torch.dtype | None = None,
    *,
    epilogue: Callable[[torch.Tensor], torch.Tensor] | None = None,
    gate: Gate | None = None,
    residual: torch.dtype | None = None,
    out_format: str | Format | None = None,
    fast_accumulation: bool = False,
    round_weights: bool = False,
) -> Gemm:
    """The kernel for `[m, k] @ [n, k].T`, for weights as `prepare` leaves them. Needs no GPU.

    With no `m`, it serves every M. With no `arch`, it is for the current GPU. `bias` and `residual` are
    dtypes. An NVFP4 operand has one tensor scale. `epilogue` and `out_format` are as for `linear`, `gate` as
    for `gated_linear`, and the last two arguments as for `prepare`.
    """
    from ..kernels.fusion import Fusion
    from .launch import Call

    for name, extent in (("n", n), ("k", k), ("m", 1 if m is None else m)):
        if not isinstance(extent, int) or isinstance(extent, bool) or extent < 1:
            raise ValueError(f"{name} must be a positive int, not {extent!r}")
    check_extents(M=m or 1, N=n, K=k)
    kind, format = activation_kind(a), get_format(w)
    check_rounding(round_weights, kind)
    check_float_dtype(out_dtype, "out_dtype")
    for name, dtype in (("bias", bias), ("residual", residual)):
        if dtype is not None:
            check_float_dtype(dtype, name)
    formula, output = formula_for(epilogue, gate), None if out_format is None else get_format(out_format)
    if gate is not None and n % 2:
        raise ValueError(f"n counts the rows of gate and up together, so it must be even, not {n}")
    if output is not None and isinstance(output.scale, FloatScale):
        raise ValueError(f"no one kernel multiplies and quantizes to {output}; use linear, which takes two")
    if arch is None and not torch.cuda.is_available():
        raise RuntimeError("there is no GPU to take the architecture from; name one, as in arch='sm_120a'")
    target = typical_target(arch) if arch else target_of(torch.device("cuda", torch.cuda.current_device()))
    can_repack = target.has_wgmma and Decoding.exists_for(format)
    stored = best_decoding(format, kind, round_weights) if can_repack else None
    scales = _scale_kind(kind), _scale_kind(format)
    call = Call(target, n, k, kind, format, stored, *scales, bias, out_dtype, fast_accumulation)
    if formula or residual or output:
        added: Any = residual and dtype_name(residual)
        call = call._replace(fusion=Fusion(target.arch, formula, added, output))
    if call.terms > 1:
        raise TypeError(
            f"no one kernel takes {kind} activations and {format} weights exactly; "
            "compile for 'bf16', or use linear"
        )
    return Gemm(call, m)


def _scale_kind(kind: torch.dtype | Format) -> Literal["scalar"] | None:
    return "scalar" if isinstance(kind, Format) and kind.has_tensor_scale else None
