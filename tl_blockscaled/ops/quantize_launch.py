"""Puts the checked arguments of `quantize` and `dequantize` into their kernels' form, and launches those."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import torch

from ..formats import MIN_TENSOR_SCALE, Format, pack_codes
from ..formats.rules import tensor_scale_target
from ..tensor import QuantizedTensor, TensorScale, as_tensor_scale, scale_layout
from ..toolchain.targets import VECTOR_BYTES
from .operands import aligned, dtype_name, flat
from .target import Target, check_extents

if TYPE_CHECKING:
    from ..kernels.quantize.walk import Walk

PIECE = 16
"""The most elements of a row that a thread takes at a time. Kernels need rows of codes to be whole pieces."""

_ROW_THREADS = (8, 16, 32, 64, 128, 256, 512)
_ROW_ITEMS = 4


def quantize_with_kernels(
    x: torch.Tensor,
    format: Format,
    rule: str,
    tensor_scale: TensorScale,
    target: Target,
    walk: "Walk | None" = None,
) -> QuantizedTensor:
    """`x` is not empty. `walk` pins the kernel's way through it."""
    *leading, k = x.shape
    rows, device = math.prod(leading), x.device
    check_extents(rows=rows, K=k)
    matrix = strided_rows(x)
    variant = (format, x.dtype, has_aligned_rows(matrix), target)
    code_bytes, written_bytes, scale_count = stored_sizes(format, rows, k)
    codes = torch.empty((rows, written_bytes), dtype=torch.uint8, device=device)
    scales = torch.empty(scale_count, dtype=format.scale.dtype, device=device)

    used = None
    if format.per_row:
        _quantizer(*variant, rule, walk or row_walk(k))(matrix, codes, scales)
        codes = codes if written_bytes == code_bytes else codes[:, :code_bytes].contiguous()
    elif not format.has_tensor_scale:
        _quantizer(*variant, rule, walk)(matrix, 0.0, None, None, codes, scales)
    else:
        number, given, used = tensor_scale_arguments(tensor_scale, x)
        if tensor_scale is None:
            _tensor_scale_finder(*variant, tensor_scale_target(format, rule))(matrix, given)
        _quantizer(*variant, rule, walk)(matrix, number, given, used.view(-1), codes, scales)
    return QuantizedTensor(codes.view(*leading, -1), scales, format, x.shape, used)


@lru_cache(maxsize=4096)
def find_decoder(
    format: Format,
    shape: torch.Size,
    k: int,
    dtype: torch.dtype,
    target: Target,
    *,
    block_scaled: bool = True,
    tensor_scaled: bool = False,
) -> Callable[[QuantizedTensor], torch.Tensor]:
    """From tensors of that format and shape to [rows, k], zero-padded: elements x block scale x tensor scale.

    Without the tensor scale that is exact in both 16-bit types for NVFP4; in bfloat16 for MX, within its
    range; in float32 for int4; and in float64 for fp8. Both 16-bit types hold every bare element.
    """
    rows = math.prod(shape[:-1])
    check_extents(rows=rows, K=k)
    if rows * k * shape[-1] == 0:
        return lambda q: torch.zeros((rows, k), dtype=dtype, device=q.device)
    code_bytes, read_bytes, _ = stored_sizes(format, rows, shape[-1])
    whole_vectors = k * dtype.itemsize % VECTOR_BYTES == 0
    kernel = _dequantizer(format, dtype, whole_vectors, tensor_scaled, block_scaled, target)

    def decode(q: QuantizedTensor) -> torch.Tensor:
        codes = q.codes if len(shape) == 2 else q.codes.reshape(rows, -1)
        if read_bytes != code_bytes:
            codes = torch.nn.functional.pad(codes, (0, read_bytes - code_bytes), value=_zero_byte(format))
        out = torch.empty(rows, k, dtype=dtype, device=codes.device)
        tensor_scale = flat(q.tensor_scale) if tensor_scaled else None
        kernel(aligned(codes), q.scales if block_scaled else None, tensor_scale, out)
        return out

    return decode


def strided_rows(x: torch.Tensor) -> torch.Tensor:
    """[rows, K], in place if its last axis is contiguous. `x` is not empty."""
    matrix = x.detach().reshape(-1, x.shape[-1])
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def has_aligned_rows(matrix: torch.Tensor) -> bool:
    """Whether every row starts on a vector, and is whole pieces."""
    row_starts = matrix.data_ptr() | matrix.stride(0) * matrix.itemsize
    return row_starts % VECTOR_BYTES == 0 and matrix.shape[1] % PIECE == 0


def checked_tensor_scale(tensor_scale: TensorScale, x: torch.Tensor) -> torch.Tensor | None:
    return as_tensor_scale(tensor_scale, x.shape, x.device, least=MIN_TENSOR_SCALE)


@lru_cache(maxsize=4096)
def row_walk(k: int) -> "Walk":
    """The fewest threads that hold a row of `k` in their registers."""
    from ..kernels.quantize.walk import Walk

    run = next((run for run in _ROW_THREADS if run * _ROW_ITEMS * PIECE >= k), _ROW_THREADS[-1])
    return Walk(run, _ROW_ITEMS, threads=max(run, 128), width=PIECE)


def quantizer_program(
    format: Format, dtype: torch.dtype, aligned: bool, arch: str, rule: str, walk: "Walk | None"
) -> Any:
    from ..kernels.quantize.blocks import Input, quantize_kernel
    from ..kernels.quantize.rows import quantize_rows_kernel

    kernel = quantize_rows_kernel if format.per_row else quantize_kernel
    return kernel(Input(format, dtype_name(dtype), aligned, walk), rule, arch)


def tensor_scale_arguments(
    tensor_scale: TensorScale, x: torch.Tensor
) -> tuple[float, torch.Tensor, torch.Tensor]:
    """The quantizer's `number` and `Given`, and its `Used` in the shape that the result is to have."""
    if tensor_scale is None:
        used = torch.full((), MIN_TENSOR_SCALE, dtype=torch.float32, device=x.device)
        return 0.0, used.view(1), used
    if isinstance(tensor_scale, int | float):
        # As an argument, a number costs no launch of its own.
        used = torch.empty((), dtype=torch.float32, device=x.device)
        return checked_number(tensor_scale), used.view(1), used
    checked = checked_tensor_scale(tensor_scale, x)
    assert checked is not None
    # The kernel copies it, so that the caller may go on to change theirs.
    return 0.0, checked.view(-1), torch.empty_like(checked)


@cache
def _quantizer(
    format: Format, dtype: torch.dtype, aligned: bool, target: Target, rule: str, walk: "Walk | None"
) -> Callable[..., None]:
    return target.build(quantizer_program(format, dtype, aligned, target.arch, rule, walk))


@cache
def _tensor_scale_finder(
    format: Format, dtype: torch.dtype, aligned: bool, target: Target, largest: float
) -> Callable[..., None]:
    from ..kernels.quantize.blocks import Input, tensor_scale_kernel

    return target.build(tensor_scale_kernel(Input(format, dtype_name(dtype), aligned), largest))


@cache
def _dequantizer(
    format: Format, dtype: torch.dtype, aligned: bool, scaled: bool, block_scaled: bool, target: Target
) -> Callable[..., None]:
    from ..kernels.quantize.dequantize import Output, dequantize_kernel

    return target.build(dequantize_kernel(Output(format, dtype_name(dtype), aligned, scaled, block_scaled)))


@lru_cache(maxsize=4096)
def stored_sizes(format: Format, rows: int, k: int) -> tuple[int, int, int]:
    """The bytes in a row of codes, those in whole pieces, and the number of stored scales."""
    whole_pieces = format.code_bytes(k + -k % PIECE)
    return format.code_bytes(k), whole_pieces, scale_layout(format).size((rows, format.blocks(k)))


@cache
def _zero_byte(format: Format) -> int:
    codes = torch.full((8,), format.element.zero_code, dtype=torch.uint8, device="cpu")
    return int(pack_codes(codes, format.element.bits)[0])


@lru_cache(maxsize=4096)
def checked_number(tensor_scale: float) -> float:
    checked = as_tensor_scale(tensor_scale, (), torch.device("cpu"), least=MIN_TENSOR_SCALE)
    assert checked is not None
    return checked.item()
