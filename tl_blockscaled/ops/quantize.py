"""`quantize` and `dequantize` use PyTorch on the CPU and a kernel on a GPU, with the same bytes from both."""

from typing import Any

import torch
from torch.compiler import is_compiling

from .. import reference
from ..backends.quantize import plan_dequantize, plan_quantize, plan_quantize_tiles
from ..backends.tensors import (
    checked_tensor_scale,
    has_aligned_lines,
    has_aligned_rows,
    lies_by_columns,
    strided_matrices,
    strided_rows,
)
from ..formats import GIVEN, GROUP_SIZES, Format, GroupSize, Quantizer, get_format
from ..formats.quantizer import ElementRounding
from ..reference.quantize import quantize_as
from ..specs.quantize import QuantizeSpec
from ..tensor import QuantizedTensor, TensorScale
from .call import find_launch, runs_kernels
from .library import Op, empty_parts, joined_scale, needs_op, tensor_or_number
from .limits import check_rows
from .operands import FLOAT_DTYPES
from .quantizer_inputs import run_time_inputs

_OUTPUT_DTYPES = (*FLOAT_DTYPES, torch.float64)


def quantize(
    x: torch.Tensor,
    format: str | Format | Quantizer,
    rule: str | None = None,
    tensor_scale: TensorScale = None,
    *,
    group_size: GroupSize = None,
    scale_dtype: torch.dtype | None = None,
    rounding: ElementRounding = "nearest",
    generator: torch.Generator | None = None,
    seed: int | torch.Tensor | None = None,
    block_rows: int = 1,
    block_scales: torch.Tensor | float | None = None,
    emulate: str | None = None,
) -> QuantizedTensor:
    """Quantizes `x`, of shape [..., K] and any strides, in blocks along K. It never waits for the GPU.

    `rule` chooses block scales: see `Format.rules`. NVFP4's `tensor_scale` is a number, or a tensor of one
    value or one per row; by default it comes from the largest finite magnitude in `x`, in a second pass.

    int4 and uint4 have a `group_size` of 32, 64, 128 or "row", and a `scale_dtype`: by default torch.float16
    if `x` is, and otherwise torch.bfloat16.

    `format` may be a `Quantizer`, which holds the rule, `rounding` and `block_rows`. Stochastic rounding
    takes a `seed`, or else draws one from `generator` or from the default generator of the device.
    `block_scales` gives the scales, as one value or a float for each block.

    A block that holds NaN or Inf gets the NaN scale. So do the rows of a tensor scale that is on the GPU and
    is not finite and positive; on the host, such a scale is refused.

    With any options, the rows of all leading axes together and K are each at most 2^31 - 2^16.

    `emulate` names an architecture, whose own kernel is then emulated where `x` is.
    """
    check_input(x)
    options: tuple[Any, ...] = ()
    if isinstance(format, Quantizer):
        if (group_size, scale_dtype, rounding, block_rows) != (None, None, "nearest", 1):
            raise ValueError(
                "a Quantizer holds the format's variant, rounding and block_rows; set them there"
            )
        quantizer: Quantizer | None = Quantizer.of(format, rule)
    else:
        format, quantizer = format_variant(get_format(format), x, group_size, scale_dtype), None
        rule = GIVEN if rule is None and block_scales is not None else rule
        # A layer calls this for every input, and most calls can spare the microseconds of a Quantizer.
        has_inputs = generator is not None or seed is not None or block_scales is not None
        if has_inputs or rule == GIVEN or rounding != "nearest" or block_rows != 1:
            quantizer = Quantizer(format, rule, rounding=rounding, block_rows=block_rows)
    if quantizer is None:
        assert isinstance(format, Format)
        format.check_tensor_scale(tensor_scale)
        rule = format.resolve_rule(rule)
    else:
        format, rule = quantizer.format, quantizer.rule
        x, options = run_time_inputs(quantizer, x, tensor_scale, seed, generator, block_scales)
    if not (needs_op(x, emulate) or x.is_meta):
        return _quantize(x, format, rule, tensor_scale, emulate, *options)
    if not is_compiling():
        check_rows(x.shape)
    op = QUANTIZE_AS if options else QUANTIZE
    codes, scales, *used = op(x, format, rule, *tensor_or_number(tensor_scale), emulate, *options)
    return QuantizedTensor(codes, scales, format, x.shape, *used)


def dequantize(
    q: QuantizedTensor, dtype: torch.dtype = torch.float32, *, emulate: str | None = None
) -> torch.Tensor:
    """Computes (element x block scale) x tensor scale in float32 and rounds it once. float64 is exact."""
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"dequantize takes a QuantizedTensor, not {type(q).__name__}")
    if dtype not in _OUTPUT_DTYPES:
        raise TypeError(f"dequantize gives {_one_of(_OUTPUT_DTYPES)}, not {dtype!r}")
    return (DEQUANTIZE if needs_op(q, emulate) else _dequantize)(q, dtype, emulate)


def has_kernel(device: torch.device, shape: torch.Size, emulate: str | None) -> bool:
    """Tells whether a kernel takes such a tensor, or else PyTorch. Either way the device must be served."""
    check_rows(shape)
    return runs_kernels(device, emulate) and 0 not in shape


def run_quantizer(
    spec: QuantizeSpec,
    x: torch.Tensor,
    tensor_scale: TensorScale,
    emulate: str | None,
    other: torch.Tensor | None = None,
    weight: torch.Tensor | None = None,
    eps: float = 0.0,
) -> tuple[Any, ...]:
    """Takes a tensor that is not empty. Gives codes, scales, the tensor scale and any residual's sum."""
    matrix, *others = matrices = [None if each is None else strided_rows(each) for each in (x, other, weight)]
    if not all(each is None or has_aligned_rows(each) for each in matrices):
        spec = spec._replace(aligned=False)
    return find_launch(plan_quantize, x.device, emulate, spec, x.shape)(matrix, tensor_scale, *others, eps)


def _quantize(
    x: torch.Tensor,
    format: Format,
    rule: str,
    tensor_scale: TensorScale,
    emulate: str | None,
    seed: torch.Tensor | None = None,
    block_scales: torch.Tensor | None = None,
    block_rows: int = 1,
) -> QuantizedTensor:
    rounding: ElementRounding = "nearest" if seed is None else "stochastic"
    if not has_kernel(x.device, x.shape, emulate):
        quantizer = Quantizer(format, rule, rounding=rounding, block_rows=block_rows)
        checked = checked_tensor_scale(tensor_scale, x.shape, x.device)
        return quantize_as(x, quantizer, checked, seed, block_scales)
    is_found = tensor_scale is None and format.has_tensor_scale
    spec = QuantizeSpec(format, rule, x.dtype, "of_tensor" if is_found else "given")
    if seed is None and block_scales is None and block_rows == 1 and not lies_by_columns(x):
        codes, scales, used, _ = run_quantizer(spec, x, tensor_scale, emulate)
    else:
        matrices, by_columns = strided_matrices(x, block_rows)
        spec = spec._replace(
            aligned=has_aligned_lines(matrices),
            rounding=rounding,
            block_rows=block_rows,
            by_columns=by_columns,
        )
        if isinstance(tensor_scale, torch.Tensor) and tensor_scale.numel() > 1:
            spec = spec._replace(tensor_scale="given_by_row")
        launch = find_launch(plan_quantize_tiles, x.device, emulate, spec, x.shape, len(matrices))
        codes, scales, used = launch(matrices, tensor_scale, seed, block_scales)
    return QuantizedTensor(codes, scales, format, x.shape, used)


def _quantized_parts(
    x: torch.Tensor,
    format: Format,
    rule: str,
    tensor_scale: torch.Tensor | None,
    number: float | None,
    emulate: str | None,
) -> list[torch.Tensor]:
    return _parts_with_options(x, format, rule, tensor_scale, number, emulate, None, None, 1)


def _parts_with_options(
    x: torch.Tensor,
    format: Format,
    rule: str,
    tensor_scale: torch.Tensor | None,
    number: float | None,
    emulate: str | None,
    seed: torch.Tensor | None,
    block_scales: torch.Tensor | None,
    block_rows: int,
) -> list[torch.Tensor]:
    scale = joined_scale(tensor_scale, number)
    parts, _ = _quantize(x, format, rule, scale, emulate, seed, block_scales, block_rows)._flatten()
    # With no kernel to copy it, the caller's tensor scale would come back.
    return parts if x.numel() else [part.clone() for part in parts]


def _dequantize(q: QuantizedTensor, dtype: torch.dtype, emulate: str | None) -> torch.Tensor:
    if q.device.type == "meta":
        return _empty_values(q, dtype)
    if not has_kernel(q.device, q.shape, emulate):
        return reference.dequantize(q, dtype)
    return find_launch(
        plan_dequantize, q.device, emulate, q.format, q.shape, dtype, q.tensor_scale is not None
    )(q)


def _empty_values(q: QuantizedTensor, dtype: torch.dtype, **_: object) -> torch.Tensor:
    return torch.empty(q.shape, dtype=dtype, device=q.device)


QUANTIZE = Op("quantize", _quantized_parts, fake=empty_parts)
# Exported programs hold the first op's schema, so the options have an op of their own.
QUANTIZE_AS = Op("quantize_as", _parts_with_options, fake=empty_parts)
DEQUANTIZE = Op("dequantize", _dequantize, fake=_empty_values)


def format_variant(
    format: Format, x: torch.Tensor, group_size: GroupSize, scale_dtype: torch.dtype | None
) -> Format:
    """Gives the variant of an integer format that these options mean for `x`."""
    if format.has_variants:
        if scale_dtype is None and x.dtype == torch.float16:
            scale_dtype = x.dtype
        if group_size is not None and group_size not in GROUP_SIZES and group_size == x.shape[-1]:
            group_size = "row"
    return get_format(format, group_size, scale_dtype)


def check_input(x: torch.Tensor) -> None:
    """Checks the tensor that any quantizer is given."""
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
