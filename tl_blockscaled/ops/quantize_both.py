"""`quantize_both` gives a matrix and its transpose, as the products of a training step take them."""

from typing import Any

import torch
from torch.compiler import is_compiling

from ..backends.quantize import both_shapes, plan_quantize_both
from ..backends.tensors import checked_tensor_scale, has_aligned_lines, strided_rows
from ..formats import GIVEN, FloatScale, Format, Quantizer
from ..formats.format import format_key, format_of_key
from ..formats.quantizer import ElementRounding
from ..reference.fused import rotated
from ..reference.quantize import quantize_as
from ..specs.quantize import BothSpec
from ..tensor import QuantizedTensor, TensorScale
from .call import find_launch
from .library import Op, empty_parts, joined_scale, needs_op, tensor_or_number
from .limits import check_rows
from .quantize import check_input, has_kernel
from .quantizer_inputs import seed_for

Both = tuple[QuantizedTensor, QuantizedTensor]

_BLOCK_SIZES = (16, 32)


def quantize_both(
    x: torch.Tensor,
    format: str | Format | Quantizer,
    rule: str | None = None,
    tensor_scale: TensorScale | tuple[TensorScale, TensorScale] = None,
    *,
    rounding: ElementRounding = "nearest",
    generator: torch.Generator | None = None,
    seed: int | torch.Tensor | None = None,
    block_rows: int = 1,
    transposed: str | Format | Quantizer | None = None,
    rotate: bool = False,
    emulate: str | None = None,
) -> Both:
    """Gives `quantize(x, ...)` and `quantize(x.T, ...)` of a matrix, in NVFP4 or MX, from one read of it.

    The arguments are those of `quantize`. `tensor_scale` is one value, or a pair with one for each result.
    Without it, one more read finds both. The second result takes `~seed`, and is quantized as `transposed`
    says, if that is given.

    `rotate` pads the rows of `x.T` to a multiple of 16, and rotates each 16 elements by fixed signs and a
    Hadamard matrix. Rotations cancel in the product of two such results, as in a weight's gradient.

    Each side of `x` is at most 2^31 - 2^16.
    """
    check_input(x)
    if x.ndim != 2:
        raise ValueError(f"quantize_both takes a matrix, not {tuple(x.shape)}; join the axes before K")
    if not isinstance(format, Quantizer):
        format = Quantizer(format, rule, rounding=rounding, block_rows=block_rows)
    elif (rounding, block_rows) != ("nearest", 1):
        raise ValueError("a Quantizer holds the rounding and block_rows; set them there")
    first = Quantizer.of(format, rule)
    second = first if transposed is None else Quantizer.of(transposed)
    if rotate and second.block_rows > 1:
        raise ValueError("a rotated transpose shares no scales among rows; leave out block_rows or rotate")
    drawn = seed_for(first.is_stochastic or second.is_stochastic, seed, generator, x.device)
    scales = _tensor_scales(tensor_scale, first, second)
    for quantizer, scale in zip((first, second), scales, strict=True):
        _check_quantizer(quantizer)
        seed_is_the_others = not quantizer.is_stochastic and (first.is_stochastic or second.is_stochastic)
        quantizer.check_inputs(scale, None if seed_is_the_others else drawn, None)
    if not (needs_op(x, emulate) or x.is_meta):
        return run_both(x, first, second, bool(rotate), drawn, emulate, *scales)
    if not is_compiling():
        check_rows(x.shape)
    given = (*tensor_or_number(scales[0]), *tensor_or_number(scales[1]))
    parts = QUANTIZE_BOTH(x, _key_of(first), _key_of(second), bool(rotate), drawn, emulate, *given)
    (shape, shape_t), count = both_shapes(x.shape, rotate), 2 + first.format.has_tensor_scale
    return (
        QuantizedTensor(parts[0], parts[1], first.format, shape, *parts[2:count]),
        QuantizedTensor(parts[count], parts[count + 1], second.format, shape_t, *parts[count + 2 :]),
    )


def run_both(
    x: torch.Tensor,
    first: Quantizer,
    second: Quantizer,
    rotates: bool,
    seed: torch.Tensor | None,
    emulate: str | None,
    scale: TensorScale = None,
    scale_t: TensorScale = None,
) -> Both:
    """Takes arguments that have been checked."""
    shape, shape_t = both_shapes(x.shape, rotates)
    if not has_kernel(x.device, x.shape, emulate):
        x = x.detach()
        return (
            _with_pytorch(x, first, scale, seed),
            _with_pytorch(rotated(x.T) if rotates else x.T, second, scale_t, None if seed is None else ~seed),
        )
    matrix = strided_rows(x)
    spec = BothSpec(first, second, rotates, x.dtype, has_aligned_lines(matrix[None]))
    is_given = scale is not None or scale_t is not None
    launch = find_launch(plan_quantize_both, x.device, emulate, spec, shape, is_given)
    codes, scales, used, codes_t, scales_t, used_t = launch(matrix, seed, scale, scale_t)
    return (
        QuantizedTensor(codes, scales, first.format, shape, used),
        QuantizedTensor(codes_t, scales_t, second.format, shape_t, used_t),
    )


def _with_pytorch(
    x: torch.Tensor, quantizer: Quantizer, scale: TensorScale, seed: torch.Tensor | None
) -> QuantizedTensor:
    checked = checked_tensor_scale(scale, x.shape, x.device)
    own = None if checked is None else checked.clone()
    return quantize_as(x, quantizer, own, seed if quantizer.is_stochastic else None)


def _check_quantizer(quantizer: Quantizer) -> None:
    format = quantizer.format
    if isinstance(format.scale, FloatScale) or format.block_size not in _BLOCK_SIZES:
        raise ValueError(f"quantize_both gives NVFP4 and MX formats, not {format}; call quantize twice")
    if quantizer.rule == GIVEN or quantizer.transposed:
        raise ValueError(
            "quantize_both computes the block scales and does the transposing; leave the rule "
            f"{GIVEN!r} and transposed=True out of the Quantizer"
        )


def _tensor_scales(given: Any, first: Quantizer, second: Quantizer) -> tuple[TensorScale, TensorScale]:
    """Gives one for each result. A single value goes to each whose format has a tensor scale."""
    has_one = first.format.has_tensor_scale, second.format.has_tensor_scale
    if not isinstance(given, tuple | list):
        given = (given if has_one[0] or not has_one[1] else None, given if has_one[1] else None)
    if len(given) != 2 or any(isinstance(each, torch.Tensor) and each.numel() != 1 for each in given):
        raise ValueError("tensor_scale is one value, or a pair with one value for each result")
    if all(has_one) and (given[0] is None) != (given[1] is None):
        raise ValueError("one pass finds both tensor scales; give both, or neither")
    return given[0], given[1]


def _key_of(quantizer: Quantizer) -> str:
    return f"{format_key(quantizer.format)} {quantizer.rule} {quantizer.rounding} {quantizer.block_rows}"


def _of_key(key: str) -> Quantizer:
    format, rule, rounding, block_rows = key.split()
    return Quantizer(format_of_key(format), rule, rounding=rounding, block_rows=int(block_rows))  # type: ignore[arg-type]


def _both_parts(
    x: torch.Tensor,
    first: str,
    second: str,
    rotates: bool,
    seed: torch.Tensor | None,
    emulate: str | None,
    tensor_scale: torch.Tensor | None,
    number: float | None,
    tensor_scale_t: torch.Tensor | None,
    number_t: float | None,
) -> list[torch.Tensor]:
    scales = joined_scale(tensor_scale, number), joined_scale(tensor_scale_t, number_t)
    both = run_both(x, _of_key(first), _of_key(second), rotates, seed, emulate, *scales)
    return [part for q in both for part in q._flatten()[0]]


def _empty_both(x: torch.Tensor, first: str, second: str, rotates: bool, **_: object) -> list[torch.Tensor]:
    pairs = zip((first, second), both_shapes(x.shape, rotates), strict=True)
    return [
        part for key, shape in pairs for part in empty_parts(x.new_empty(shape), _of_key(key).format, None)
    ]


QUANTIZE_BOTH = Op("quantize_both", _both_parts, fake=_empty_both)
