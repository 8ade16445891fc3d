"""`compile_gemm` builds one of `linear`'s kernels, for any supported GPU, whether or not it is at hand."""

from collections.abc import Callable
from typing import Any, Literal

import torch

from ..backends.choose import choose
from ..backends.gemm import backend_for, kernel_rows, repacks, why_quantized_apart
from ..formats import Format, get_format
from ..runtime import Target, entries, target_of, typical_target
from ..specs.epilogue import EpilogueSpec
from ..specs.gemm import GemmSpec
from ..specs.operands import check_extents, dtype_name
from ..tensor import QuantizedTensor, TensorScale
from ..tiling.checks import check_sizes
from ..toolchain import ARCHS, Kernel, Resources, arch_of_device
from .arguments import Gate, GemmArguments, formula_of
from .call import Pin, run_gemm
from .operands import Activations, activation_kind, check_float_dtype, check_rounding
from .repacked import best_decoding

_TYPICAL_M = 4096
"""A kernel for every M takes the tile that suits this many tokens."""


class Gemm:
    """Holds a compiled GEMM. Inspect it anywhere; on its GPU, call it like `linear`."""

    def __init__(self, spec: GemmSpec, target: Target, m: int | None) -> None:
        self._spec, backend = spec, backend_for(spec, target)
        config = choose(backend, m or _TYPICAL_M)
        self._pin = Pin(target, config, m)
        self.arch: str = target.arch
        self.tile = config.public_tile
        self._recipe = backend.recipe(config, m)
        self._kernel = Kernel(*entries([self._recipe]))

    @property
    def func(self) -> Any:
        """Traces the `T.prim_func`, which takes TileLang."""
        return self._recipe.trace()

    @property
    def source(self) -> str:
        return self._kernel.source

    @property
    def binary(self) -> bytes:
        """Gives the binary that the driver loads."""
        return self._kernel.binary

    @property
    def ptx(self) -> str:
        return self._kernel.ptx

    @property
    def sass(self) -> str:
        return self._kernel.sass

    @property
    def assembly(self) -> str:
        """Gives the machine instructions, whoever makes the GPU."""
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
        spec, epilogue = self._spec, self._spec.epilogue
        output = epilogue.formula, residual, epilogue.out_format, out_tensor_scale
        given = GemmArguments(
            a, w, bias, getattr(torch, epilogue.out_dtype), None, *output, spec.fast_accumulation
        )
        given.check()
        asked = given.spec()
        if (asked.a, asked.w) != (spec.a, spec.w):
            raise TypeError(
                f"{self} cannot take {asked.a!r} activations and {asked.w!r} weights; "
                "compile another, or use linear"
            )
        if w.shape != (spec.n, spec.k) or self._pin.m not in (None, given.m):
            raise ValueError(
                f"{self} cannot take M = {given.m} and weights {tuple(w.shape)}; "
                "compile another, or use linear"
            )
        if w.device.type != "cuda" or arch_of_device(w.device) != self.arch:
            raise RuntimeError(
                f"{self} cannot run on '{w.device}'; move the tensors to such a GPU, or use linear"
            )
        is_sibling = asked.storage == spec.storage and asked.epilogue.residual == epilogue.residual
        return run_gemm(given, self._pin if is_sibling and not why_quantized_apart(asked) else None)

    def __repr__(self) -> str:
        spec = self._spec
        return (
            f"Gemm(m={self._pin.m}, n={spec.n}, k={spec.k}, a={spec.a!r}, w={spec.w!r}, arch={self.arch!r})"
        )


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
    """Builds the kernel for `[m, k] @ [n, k].T`, for weights as `prepare` leaves them. It needs no GPU.

    With no `m`, it serves every M. With no `arch`, it is for the current GPU. `bias` and `residual` are
    dtypes. An NVFP4 operand has one tensor scale. `epilogue` and `out_format` are as for `linear`, `gate` as
    for `gated_linear`, and the last two arguments as for `prepare`.
    """
    check_sizes(n=n, k=k, m=1 if m is None else m)
    check_extents(M=m or 1, N=n, K=k)
    kind, format = activation_kind(a), get_format(w).for_kernels
    kind = kind.for_kernels if isinstance(kind, Format) else kind
    check_rounding(round_weights, kind)
    check_float_dtype(out_dtype, "out_dtype")
    for name, dtype in (("bias", bias), ("residual", residual)):
        if dtype is not None:
            check_float_dtype(dtype, name)
    formula, output = formula_of(epilogue, gate), None if out_format is None else get_format(out_format)
    if gate is not None and n % 2:
        raise ValueError(f"n counts the rows of gate and up together, so it must be even, not {n}")
    if arch is None and not torch.cuda.is_available():
        raise RuntimeError(
            f"there is no GPU to take the architecture from; give arch= one of {', '.join(ARCHS)}"
        )
    target = typical_target(arch) if arch else target_of(torch.device("cuda", torch.cuda.current_device()))
    stored = best_decoding(format, kind, round_weights) if repacks(format, target) else None
    scales = _scale_kind(kind), _scale_kind(format)
    fusion = formula, residual and dtype_name(residual), output, _scale_kind(output)
    whole = EpilogueSpec(dtype_name(out_dtype), *scales, bias and dtype_name(bias), *fusion)  # type: ignore[arg-type]
    spec = GemmSpec(n, k, kind, format, whole, None, stored, fast_accumulation)
    if why_quantized_apart(spec):
        raise ValueError(f"no one kernel multiplies and quantizes to {output}; use linear, which takes two")
    if kernel_rows(spec, backend_for(spec, target), 1) > 1:
        raise TypeError(
            f"no one kernel takes {kind} activations and {format} weights exactly; "
            "compile for 'bf16', or use linear"
        )
    return Gemm(spec, target, m)


def _scale_kind(kind: torch.dtype | Format | None) -> Literal["scalar"] | None:
    return "scalar" if isinstance(kind, Format) and kind.has_tensor_scale else None
