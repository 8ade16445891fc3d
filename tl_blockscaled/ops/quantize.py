"""`quantize` and `dequantize`: PyTorch on the CPU, a kernel on a GPU, and the same bytes from both."""

import math
from collections.abc import Callable
from functools import cache, lru_cache

import torch

from .. import reference
from ..formats import GROUP_SIZES, INT4, MIN_TENSOR_SCALE, Format, GroupSize, get_format
from ..layouts import KMAJOR_CHUNK
from ..tensor import QuantizedTensor, TensorScale, as_tensor_scale
from ..toolchain.targets import VECTOR_BYTES
from .operands import FLOAT_DTYPES, dtype_name
from .target import Target, check_extents, target_of

_OUTPUT_DTYPES = (*FLOAT_DTYPES, torch.float64)


def quantize(
    x: torch.Tensor,
    format: str | Format,
    rule: str | None = None,
    tensor_scale: TensorScale = None,
    *,
    group_size: GroupSize = None,
    scale_dtype: torch.dtype | None = None,
    emulate: str | None = None,
) -> QuantizedTensor:
    """Quantizes `x`, of shape [..., K] and any strides, in blocks along K. It never waits for the GPU.

    `rule` chooses block scales: see `Format.rules`. NVFP4's `tensor_scale` is a number, or a tensor of one
    value or one per row; by default it comes from the largest finite magnitude in `x`, in a second pass.

    int4 has a `group_size` of 32, 64, 128 or "row", and a `scale_dtype`: by default torch.float16 if `x` is,
    and otherwise torch.bfloat16.

    A block that holds NaN or Inf gets the NaN scale. So do the rows of a tensor scale that is on the GPU and
    is not finite and positive; on the host, such a scale is refused.

    `emulate` names an architecture, such as "sm_120a", whose own kernel is to run where `x` is.
    """
    format = get_format(format)
    rule = format.resolve_rule(rule)
    format.check_tensor_scale(tensor_scale)
    _check_input(x)
    format = _variant(format, x, group_size, scale_dtype)
    if not x.is_cpu or emulate is not None:
        target = target_of(x.device, emulate)
        if x.numel():
            return _quantize_with_kernels(x, format, rule, tensor_scale, target)
    return reference.quantize(x, format, rule, _checked(tensor_scale, x))


def dequantize(q: QuantizedTensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """(element x block scale) x tensor scale in float32, rounded once to `dtype`. In float64 it is exact."""
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"dequantize takes a QuantizedTensor, not {type(q).__name__}")
    if dtype not in _OUTPUT_DTYPES:
        raise TypeError(f"dequantize gives {_one_of(_OUTPUT_DTYPES)}, not {dtype!r}")
    if q.device.type == "cpu":
        return reference.dequantize(q, dtype)
    return _dequantize_with_kernel(q, dtype, target_of(q.device))


def expand(q: QuantizedTensor, dtype: torch.dtype, target: Target) -> torch.Tensor:
    """element x block scale, without the tensor scale: [rows, K padded to whole blocks]. Exact in 16 bits."""
    format, k = q.format, q.shape[-1]
    codes = q.codes.reshape(q.rows, format.code_bytes(k))
    shape = (q.rows, format.blocks(k) * format.block_size)
    return _dequantize_with_kernel(QuantizedTensor(codes, q.scales, format, shape), dtype, target)


def _variant(
    format: Format, x: torch.Tensor, group_size: GroupSize, scale_dtype: torch.dtype | None
) -> Format:
    if format.name == INT4.name:
        if scale_dtype is None and x.dtype == torch.float16:
            scale_dtype = x.dtype
        if group_size == x.shape[-1] and group_size not in GROUP_SIZES:
            group_size = "row"
    return get_format(format, group_size, scale_dtype)


def _quantize_with_kernels(
    x: torch.Tensor, format: Format, rule: str, tensor_scale: TensorScale, target: Target
) -> QuantizedTensor:
    *leading, k = x.shape
    rows, device = math.prod(leading), x.device
    check_extents(rows=rows, K=k)
    matrix = x.detach().reshape(rows, k)
    if matrix.stride(1) != 1:
        matrix = matrix.contiguous()
    row_starts = matrix.data_ptr() | matrix.stride(0) * matrix.itemsize
    variant = (format, x.dtype, row_starts % VECTOR_BYTES == 0 and k % format.block_size == 0, target)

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


def _dequantize_with_kernel(q: QuantizedTensor, dtype: torch.dtype, target: Target) -> torch.Tensor:
    rows, k = q.rows, q.shape[-1]
    check_extents(rows=rows, K=k)
    out = torch.empty((rows, k), dtype=dtype, device=q.device)
    if out.numel():
        codes = q.codes.reshape(rows, -1)
        if codes.data_ptr() % VECTOR_BYTES:
            codes = codes.clone()
        tensor_scales = None if q.tensor_scale is None else q.tensor_scale.view(-1)
        kernel = _dequantizer(
            q.format, dtype, k % q.format.block_size == 0, tensor_scales is not None, target
        )
        kernel(codes, q.scales, tensor_scales, out)
    return out.view(q.shape)


@cache
def _quantizer(
    format: Format, dtype: torch.dtype, aligned: bool, target: Target, rule: str
) -> Callable[..., None]:
    from ..kernels.quantize import Input, quantize_kernel

    return target.build(quantize_kernel(Input(format, dtype_name(dtype), aligned), rule, target.arch))


@cache
def _tensor_scale_finder(
    format: Format, dtype: torch.dtype, aligned: bool, target: Target
) -> Callable[..., None]:
    from ..kernels.quantize import Input, tensor_scale_kernel

    return target.build(tensor_scale_kernel(Input(format, dtype_name(dtype), aligned)))


@cache
def _dequantizer(
    format: Format, dtype: torch.dtype, aligned: bool, scaled: bool, target: Target
) -> Callable[..., None]:
    from ..kernels.dequantize import Output, dequantize_kernel

    return target.build(dequantize_kernel(Output(format, dtype_name(dtype), aligned, scaled)))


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
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"quantize takes {_one_of(FLOAT_DTYPES)}, not {x.dtype}; convert it with .float()")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("quantize takes a dense tensor, not a sparse or nested one; make it dense first")
    if x.ndim == 0:
        raise ValueError("quantize needs an axis to cut into blocks; reshape a scalar with .view(1)")


def _one_of(dtypes: tuple[torch.dtype, ...]) -> str:
    return f"{', '.join(map(str, dtypes[:-1]))} or {dtypes[-1]}"
