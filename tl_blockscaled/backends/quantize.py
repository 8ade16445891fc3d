"""Writes the plans of the quantizers and of the dequantizer. Their kernels serve every GPU."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch

from ..formats import GIVEN, FloatScale, Format
from ..formats.format import check_for_kernels
from ..formats.parts import padding_code
from ..formats.quantizer import ROTATION_SIGNS
from ..formats.rules import peak_count, tensor_scale_target
from ..integers import ceil_div, round_up
from ..runtime import Target
from ..specs.quantize import BothSpec, DequantizeSpec, QuantizeSpec
from ..tensor import scale_layout
from ..tiling.schedule import MOST_CLUSTER_BLOCKS
from ..tiling.walk import PIECE, TILE_ROWS, Panel, Walk
from ..toolchain.targets import VECTOR_BYTES
from .plan import Plan, Slot
from .tensors import as_matrix, flat, strided_rows, tensor_scale_arguments

_CHUNK_WALK = Walk(run=8, items=4, threads=128)
"""A warp takes four rows, whose scales share a sector of a K-major chunk."""
_ROW_MAJOR_RUN = 512
"""Where scales are row-major, adjacent threads take this many elements of a row at a time."""
_PANEL_WALK = Walk(run=8, items=2, threads=256)
_PANELS = ((128, 65_536, 3), (64, 65_536, 3), (32, 65_536, 3), (32, 98_304, 2), (32, 196_608, 1))
"""These are the bytes of a panel's line and of a block's part, and the blocks on an SM, fastest first."""
_LEAST_PANEL_K = 256
"""Shorter rows would leave threads of even the smallest cluster idle."""
_MOST_THREADS = 512
LONGEST_ROW = 65_536
"""One block holds this much in registers, where a scale or a norm depends on the whole row."""


def plan_quantize(target: Target, spec: QuantizeSpec, shape: Sequence[int]) -> Plan:
    """The inputs are those of `add_quantize`, and so are the results."""
    plan = Plan(target, inputs=5)
    return plan.returning(*add_quantize(plan, spec, shape, *plan.inputs))


def plan_quantize_tiles(target: Target, spec: QuantizeSpec, shape: Sequence[int], batch: int) -> Plan:
    """Takes a `batch` of matrices, the tensor scale, a seed and given block scales. Gives the three parts."""
    plan = Plan(target, inputs=4)
    (x, scale, seed, block_scales), format = plan.inputs, spec.format
    rows, k = math.prod(shape[:-1]), shape[-1]
    check_for_kernels(format)
    codes = plan.empty((rows, _bytes_in_pieces(format, k)), torch.uint8)
    scales = empty_scales(plan, format, rows, k)
    if scale_layout(format).size((rows, format.blocks(k))) > rows * format.blocks(k):
        plan.call(torch.Tensor.zero_, scales)
    if panel := _panel_for(spec, k, target):
        spec = spec._replace(walk=_PANEL_WALK)
        plan.launch("quantize.panels:quantize_panels_kernel", (spec, panel, target.arch), x, codes, scales)
        return plan.returning(_as_stored(plan, codes, format, shape), scales, None)

    tensor_scale: list[Any] = [0.0, None, None]
    used = peaks = None
    if format.has_tensor_scale:
        *tensor_scale, used = plan.unpack(4, tensor_scale_arguments, scale, shape, plan.device)
    if spec.tensor_scale == "of_tensor":
        # The largest magnitude is the same whichever way the matrices lie.
        whole = spec.aligned and (rows // batch if spec.by_columns else k) % PIECE == 0
        finder = QuantizeSpec(format, format.rules[0], spec.dtype, aligned=whole, walk=_CHUNK_WALK)
        spec, arguments = (
            spec._replace(tensor_scale="given"),
            (finder, tensor_scale_target(format, spec.rule)),
        )
        plan.launch(
            "quantize.blocks:tensor_scale_kernel", arguments, plan.call(strided_rows, x), tensor_scale[1]
        )

    spec = spec._replace(walk=spec.walk or _tile_walk(spec))
    if format.per_row:
        bands = batch * ceil_div(rows // batch, spec.block_rows)
        peaks = plan.call(_zero_words, (bands, peak_count(format)), plan.device)
        plan.launch("quantize.tiles:row_peaks_kernel", (spec,), x, peaks)
    operands = x, seed, block_scales, peaks, *tensor_scale, codes, scales
    plan.launch("quantize.tiles:quantize_tiles_kernel", (spec, target.arch), *operands)
    return plan.returning(_as_stored(plan, codes, format, shape), scales, used)


def plan_quantize_both(target: Target, spec: BothSpec, shape: Sequence[int], is_given: bool) -> Plan:
    """Takes a matrix, a seed, and two tensor scales if they are given. Gives the three parts of each."""
    plan = Plan(target, inputs=4)
    x, seed, *given = plan.inputs
    operands, results, finding = [], [], []
    for quantizer, scale, (rows, k) in zip(
        spec.quantizers, given, both_shapes(shape, spec.rotates), strict=True
    ):
        format, used = quantizer.format, None
        check_for_kernels(format)
        tensor_scale: list[Any] = [0.0, None, None]
        if format.has_tensor_scale:
            *tensor_scale, used = plan.unpack(4, tensor_scale_arguments, scale, (rows, k), plan.device)
        parts = plan.empty((rows, format.code_bytes(k)), torch.uint8), empty_scales(plan, format, rows, k)
        operands += [*tensor_scale, *parts]
        results += [*parts, used]
        finding.append(tensor_scale[1])
    if not is_given and any(each.format.has_tensor_scale for each in spec.quantizers):
        targets = (
            tensor_scale_target(each.format, each.rule) if each.format.has_tensor_scale else None
            for each in spec.quantizers
        )
        arguments = spec.dtype, spec.aligned, spec.rotates, *targets
        plan.launch("quantize.both:both_tensor_scales_kernel", arguments, x, *finding)
    plan.launch("quantize.both:quantize_both_kernel", (spec, target.arch), x, seed, *operands)
    return plan.returning(*results)


def both_shapes(shape: Sequence[int], rotates: bool) -> tuple[tuple[int, int], tuple[int, int]]:
    """Gives the shapes of a matrix and of its transpose, whose rows a rotation pads to whole runs."""
    rows, k = shape
    return (rows, k), (k, round_up(rows, len(ROTATION_SIGNS)) if rotates else rows)


def plan_dequantize(
    target: Target, format: Format, shape: Sequence[int], dtype: torch.dtype, scaled: bool
) -> Plan:
    plan = Plan(target, inputs=1)
    values = add_dequantize(plan, plan.inputs[0], format, shape, dtype, tensor_scaled=scaled)
    return plan.returning(with_leading_axes(plan, values, shape))


def add_quantize(
    plan: Plan,
    spec: QuantizeSpec,
    shape: Sequence[int],
    x: Slot,
    scale: Any,
    other: Any = None,
    weight: Any = None,
    eps: Any = 0.0,
) -> tuple[Any, ...]:
    """Quantizes the matrix `x`. Gives codes, scales, the tensor scale, and the sum with any residual."""
    (*leading, k), format, arch = shape, spec.format, plan.target.arch
    rows = math.prod(leading)
    check_for_kernels(format)
    codes = plan.empty((rows, _bytes_in_pieces(format, k)), torch.uint8)
    scales = empty_scales(plan, format, rows, k)
    tensor_scale: list[Any] = [0.0, None, None]
    used = total = None
    if spec.tensor_scale == "per_token":
        used = plan.empty(leading, torch.float32)
        tensor_scale[-1] = plan.call(flat, used)
    elif format.has_tensor_scale:
        *tensor_scale, used = plan.unpack(4, tensor_scale_arguments, scale, shape, plan.device)

    spec = spec._replace(walk=spec.walk or walk_for(spec, k))
    if spec.tensor_scale == "of_tensor":
        spec, largest = spec._replace(tensor_scale="given"), tensor_scale_target(format, spec.rule)
        plan.launch("quantize.blocks:tensor_scale_kernel", (spec, largest), x, tensor_scale[1])
    if spec.step:
        total = plan.empty((rows, k), spec.dtype) if spec.step == "rms_norm" and spec.has_other else None
        operands = x, other, weight, total, eps, *tensor_scale, codes, scales
        plan.launch("quantize.fused:fused_quantize_kernel", (spec, k, arch), *operands)
    elif format.per_row:
        plan.launch("quantize.rows:quantize_rows_kernel", (spec, arch), x, codes, scales)
    else:
        plan.launch("quantize.blocks:quantize_kernel", (spec, arch), x, *tensor_scale, codes, scales)

    total = None if total is None else with_leading_axes(plan, total, shape)
    return _as_stored(plan, codes, format, shape), scales, used, total


def add_dequantize(
    plan: Plan,
    q: Slot,
    format: Format,
    shape: Sequence[int],
    dtype: torch.dtype,
    width: int | None = None,
    *,
    block_scaled: bool = True,
    tensor_scaled: bool = False,
) -> Slot:
    """Gives the values of `q` as a matrix, padded with zeros to `width`.

    Without the tensor scale they are exact in both 16-bit types for NVFP4, in bfloat16 for MX within its
    range, in float32 for integers, and in float64 for FP8. Both 16-bit types hold every bare element, which
    is a code less any zero point.
    """
    rows, width = math.prod(shape[:-1]), width or shape[-1]
    check_for_kernels(format)
    spec = DequantizeSpec(
        format, dtype, width * dtype.itemsize % VECTOR_BYTES == 0, tensor_scaled, block_scaled
    )
    codes, scales, scale = plan.unpack(3, attrgetter("codes", "scales", "tensor_scale"), q)
    if _bytes_in_pieces(format, shape[-1]) != format.code_bytes(shape[-1]):
        codes = plan.call(_in_whole_pieces, codes, scales, format, shape[-1])
    plan.launch(
        "quantize.dequantize:dequantize_kernel",
        (spec,),
        plan.call(as_matrix, codes),
        scales if block_scaled or format.has_zero_points else None,
        plan.call(flat, scale) if tensor_scaled else None,
        values := plan.empty((rows, width), dtype),
    )
    return values


def empty_scales(plan: Plan, format: Format, rows: int, k: int) -> Slot:
    return plan.empty((scale_layout(format).size((rows, format.blocks(k))),), format.scale.dtype)


def with_leading_axes(plan: Plan, matrix: Slot, shape: Sequence[int]) -> Slot:
    """Splits the rows of a matrix into the leading axes of `shape`."""
    return matrix if len(shape) == 2 else plan.call(torch.Tensor.view, matrix, (*shape[:-1], -1))


def walk_for(spec: QuantizeSpec, k: int) -> Walk:
    format, pieces = spec.format, 1 << ((k - 1) // PIECE).bit_length()
    if spec.step is None and not format.per_row:
        if not isinstance(format.scale, FloatScale):
            return _CHUNK_WALK
        width = _width(spec) if format.has_zero_points else PIECE
        return Walk(run=_ROW_MAJOR_RUN // width, items=4, threads=128, width=width)
    if spec.step is None:
        # These are the fewest threads that hold the row in their registers, at four pieces each.
        run = min(max(pieces // 4, 8), _MOST_THREADS)
        return Walk(run, items=4, threads=max(run, 128))
    if spec.needs_whole_row and k > LONGEST_ROW:
        raise ValueError(
            f"a kernel holds a row of at most {LONGEST_ROW:,} elements to find its norm or scale, not "
            f"{k:,}; take the steps apart, and use quantize"
        )
    # A row gets a warp or more, and a thread gets two pieces unless the row needs more.
    pieces = max(64, pieces) if spec.needs_whole_row else 64
    run = min(pieces // 2, _MOST_THREADS)
    return Walk(run, items=pieces // run, threads=max(run, 128))


def _tile_walk(spec: QuantizeSpec) -> Walk:
    """A thread takes four rows, which lie side by side in a transposed matrix."""
    width = _width(spec)
    run = max(TILE_ROWS, spec.format.block_size) // width
    return Walk(run, items=4, threads=TILE_ROWS // 4 * run, width=width)


def _panel_for(spec: QuantizeSpec, k: int, target: Target) -> Panel | None:
    """Gives the widest panel that a cluster holds. Without one, whole rows take a pass for their peaks."""
    is_plain = spec.rounding == "nearest" and spec.block_rows == 1 and spec.rule != GIVEN
    # Only Hopper has both clusters and the shared memory for several such blocks on an SM.
    if not (spec.format.per_row and spec.by_columns and spec.aligned and is_plain and target.has_wgmma):
        return None
    if k < _LEAST_PANEL_K:
        return None
    for line_bytes, part_bytes, per_sm in _PANELS:
        rows, blocks = line_bytes // spec.dtype.itemsize, max(2, ceil_div(k * line_bytes, part_bytes))
        if blocks <= MOST_CLUSTER_BLOCKS:
            lines_at_once = _PANEL_WALK.threads * _PANEL_WALK.items // rows * PIECE
            return Panel(rows, blocks, round_up(ceil_div(k, blocks), lines_at_once), per_sm)
    return None


def _width(spec: QuantizeSpec) -> int:
    """Every lane of a group works out its scale, which for integers costs enough to give it more elements."""
    format = spec.format
    is_narrow = spec.aligned and spec.dtype.itemsize == 2 and format.element.bits == 4
    is_long = not format.per_row and format.block_size % (2 * PIECE) == 0
    return 2 * PIECE if is_narrow and is_long and isinstance(format.scale, FloatScale) else PIECE


def _as_stored(plan: Plan, codes: Slot, format: Format, shape: Sequence[int]) -> Slot:
    if _bytes_in_pieces(format, shape[-1]) != format.code_bytes(shape[-1]):
        codes = plan.call(_first_columns, codes, format.code_bytes(shape[-1]))
    return with_leading_axes(plan, codes, shape)


def _zero_words(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.int32, device=device).view(torch.uint32)


def _bytes_in_pieces(format: Format, k: int) -> int:
    """Kernels read and write a row of codes in whole pieces."""
    return format.code_bytes(round_up(k, PIECE))


def _in_whole_pieces(codes: torch.Tensor, scales: torch.Tensor, format: Format, k: int) -> torch.Tensor:
    """Pads rows that are one block each with codes of zero. A byte holds one or two of those."""
    matrix = codes.new_empty((len(scales), _bytes_in_pieces(format, k)))
    matrix[:] = padding_code(format, scales[:, None]) * (0x11 if format.element.bits == 4 else 1)
    matrix[:, : codes.shape[-1]] = codes.reshape(len(scales), -1)
    return matrix


def _first_columns(matrix: torch.Tensor, count: int) -> torch.Tensor:
    return matrix[:, :count].contiguous()
