"""`quantize` and `dequantize`: PyTorch on the CPU, a kernel on a GPU, and the same bytes from both."""

import math
from functools import cache, lru_cache

import torch

from .. import reference
from ..formats import MIN_TENSOR_SCALE, Format, get_format
from ..layouts import KMAJOR_CHUNK
from ..tensor import QuantizedTensor, TensorScale, as_tensor_scale
from ..toolchain import Kernel, arch_of_device, compile_kernel
from ..toolchain.targets import VECTOR_BYTES

_INPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_OUTPUT_DTYPES = (*_INPUT_DTYPES, torch.float64)

_MAX_EXTENT = 2**31 - 2**16
"""Kernels count rows and columns in 32 bits, and round them up to tiles. Offsets have 64."""


def quantize(
    x: torch.Tensor, format: str | Format, rule: str | None = None, tensor_scale: TensorScale = None
) -> QuantizedTensor:
    """Quantizes `x`, of shape [..., K] and any strides, in blocks along K. It never waits for the GPU.

    `rule` chooses block scales: see `Format.rules`. `tensor_scale` is a number, or a tensor of one value or
    one per row; by default it comes from the largest finite magnitude in `x`, which takes a second pass.

    A block that holds NaN or Inf gets the NaN scale. So do the rows of a tensor scale that is on the GPU and
    is not finite and positive; on the host, such a scale is refused.
    """
    format = get_format(format)
    rule = format.resolve_rule(rule)
    _check_input(x)
    if not x.is_cpu:
        arch = arch_of_device(x.device)
        if x.numel():
            return _quantize_with_kernels(x, format, rule, tensor_scale, arch)
    return reference.quantize(x, format, rule, _checked(tensor_scale, x))


def dequantize(q: QuantizedTensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """(element x block scale) x tensor scale in float32, rounded once to `dtype`. In float64 it is exact."""
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"dequantize takes a QuantizedTensor, not {type(q).__name__}")
    if dtype not in _OUTPUT_DTYPES:
        raise TypeError(f"dequantize gives {_one_of(_OUTPUT_DTYPES)}, not {dtype!r}")
    if q.device.type == "cpu":
        return reference.dequantize(q, dtype)
    return _dequantize_with_kernel(q, dtype, arch_of_device(q.device))


def expand(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    """element x block scale, without the tensor scale: [rows, K padded to whole blocks]. Exact in 16 bits."""
    format, k = q.format, q.shape[-1]
    codes = q.codes.reshape(q.rows, format.code_bytes(k))
    shape = (q.rows, format.blocks(k) * format.block_size)
    return dequantize(QuantizedTensor(codes, q.scales, format, shape), dtype)


def _quantize_with_kernels(
    x: torch.Tensor, format: Format, rule: str, tensor_scale: TensorScale, arch: str
) -> QuantizedTensor:
    *leading, k = x.shape
    rows, device = math.prod(leading), x.device
    _check_extents(rows, k)
    matrix = x.detach().reshape(rows, k)
    if matrix.stride(1) != 1:
        matrix = matrix.contiguous()
    row_starts = matrix.data_ptr() | matrix.stride(0) * matrix.itemsize
    variant = (format, x.dtype, row_starts % VECTOR_BYTES == 0 and k % format.block_size == 0, arch)

    number, scale_shape = 0.0, torch.Size()
    if tensor_scale is None:
        given = used = torch.full((1,), MIN_TENSOR_SCALE, dtype=torch.float32, device=device)
        _tensor_scale_finder(*variant)(matrix, given)
    elif isinstance(tensor_scale, int | float):
        # As an argument, a number costs no launch of its own.
        number = _checked_number(tensor_scale)
        given = used = torch.empty(1, dtype=torch.float32, device=device)
    else:
        checked = _checked(tensor_scale, x)
        assert checked is not None
        # The kernel copies it, so that the caller may go on to change theirs.
        given, scale_shape = checked.view(-1), checked.shape
        used = torch.empty_like(given)

    codes = torch.empty((rows, format.code_bytes(k)), dtype=torch.uint8, device=device)
    scales = torch.empty(_scale_bytes(rows, format.blocks(k)), dtype=torch.uint8, device=device)
    _quantizer(*variant, rule)(matrix, number, given, used, codes, scales)
    return QuantizedTensor(codes.view(*leading, -1), scales, format, x.shape, used.view(scale_shape))


def _dequantize_with_kernel(q: QuantizedTensor, dtype: torch.dtype, arch: str) -> torch.Tensor:
    rows, k = q.rows, q.shape[-1]
    _check_extents(rows, k)
    out = torch.empty((rows, k), dtype=dtype, device=q.device)
    if out.numel():
        codes = q.codes.reshape(rows, -1)
        if codes.data_ptr() % VECTOR_BYTES:
            codes = codes.clone()
        tensor_scales = None if q.tensor_scale is None else q.tensor_scale.view(-1)
        kernel = _dequantizer(q.format, dtype, k % q.format.block_size == 0, tensor_scales is not None, arch)
        kernel(codes, q.scales, tensor_scales, out)
    return out.view(q.shape)


@cache
def _quantizer(format: Format, dtype: torch.dtype, aligned: bool, arch: str, rule: str) -> Kernel:
    from ..kernels.quantize import Input, quantize_kernel

    return compile_kernel(quantize_kernel(Input(format, _name(dtype), aligned), rule, arch), arch)


@cache
def _tensor_scale_finder(format: Format, dtype: torch.dtype, aligned: bool, arch: str) -> Kernel:
    from ..kernels.quantize import Input, tensor_scale_kernel

    return compile_kernel(tensor_scale_kernel(Input(format, _name(dtype), aligned)), arch)


@cache
def _dequantizer(format: Format, dtype: torch.dtype, aligned: bool, scaled: bool, arch: str) -> Kernel:
    from ..kernels.dequantize import Output, dequantize_kernel

    return compile_kernel(dequantize_kernel(Output(format, _name(dtype), aligned, scaled)), arch)


@lru_cache(maxsize=4096)
def _scale_bytes(rows: int, blocks: int) -> int:
    return KMAJOR_CHUNK.size((rows, blocks))


def _checked(tensor_scale: TensorScale, x: torch.Tensor) -> torch.Tensor | None:
    return as_tensor_scale(tensor_scale, x.shape, x.device, least=MIN_TENSOR_SCALE)


@lru_cache(maxsize=4096)
def _checked_number(tensor_scale: float) -> float:
    checked = as_tensor_scale(tensor_scale, (), torch.device("cpu"), least=MIN_TENSOR_SCALE)
    assert checked is not None
    return checked.item()


def _check_input(x: torch.Tensor) -> None:
    if not isinstance(x, torch.Tensor):
        way_out = "dequantize it first" if isinstance(x, QuantizedTensor) else "use torch.as_tensor"
        raise TypeError(f"quantize takes a torch.Tensor, not {type(x).__name__}; {way_out}")
    if x.dtype not in _INPUT_DTYPES:
        raise TypeError(f"quantize takes {_one_of(_INPUT_DTYPES)}, not {x.dtype}; convert it with .float()")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("quantize takes a dense tensor, not a sparse or nested one; make it dense first")
    if x.ndim == 0:
        raise ValueError("quantize needs an axis to cut into blocks; reshape a scalar with .view(1)")


def _check_extents(rows: int, k: int) -> None:
    if max(rows, k) > _MAX_EXTENT:
        raise ValueError(
            f"on a GPU, rows and K are each at most {_MAX_EXTENT:,}, not {rows:,} and {k:,}; "
            "reshape or split the tensor"
        )


def _one_of(dtypes: tuple[torch.dtype, ...]) -> str:
    return f"{', '.join(map(str, dtypes[:-1]))} or {dtypes[-1]}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
