"""Rounds one weight matrix so as to keep a layer's outputs, rather than its weights, close.

This is GPTQ with a search for scales. Columns are rounded one at a time, and the columns yet to be rounded
move to make up for each one's error. On reaching a block, every row rounds it once for each scale that
`search` would try, and keeps the scale that adds least to the error of the outputs.
"""

from collections.abc import Mapping

import torch

from ..formats import Element, FloatScale, Format, GroupSize, Integer, ScaleAndZero, get_format, pack_codes
from ..formats.rules import search_offsets
from ..ops.quantize import quantize
from ..reference.rules import scale_blocks
from ..tensor import QuantizedTensor, TensorScale

_DAMPING = 0.01
"""This share of the mean squared input is added to the diagonal of the Gram matrix.

It keeps directions that the samples hardly cover from taking all the error.
"""

_BATCH = 256
"""The errors of this many columns are passed to the rest of the matrix in one product."""

ROW_RUN = 32
"""Where a whole row shares one scale, this many columns are rounded together in the place of a block."""


def quantize_calibrated(
    w: torch.Tensor,
    inputs: torch.Tensor,
    format: str | Format = "nvfp4",
    tensor_scale: TensorScale = None,
    *,
    group_size: GroupSize = None,
    block_rows: int = 1,
) -> QuantizedTensor:
    """Quantizes `w` [N, K] to keep `inputs @ w.T` close, for sample `inputs` [..., K].

    The result is an ordinary tensor of that format. Scales that `block_rows` rows share are those of
    `quantize`, and only the elements are fitted.
    """
    if not isinstance(inputs, torch.Tensor) or not isinstance(w, torch.Tensor):
        raise TypeError("quantize_calibrated takes unquantized weights and inputs, as torch.Tensors")
    if w.ndim != 2 or inputs.shape[-1:] != w.shape[1:] or inputs.numel() == 0:
        raise ValueError(
            f"give weights [N, K] and at least one input [..., K], not {tuple(w.shape)} and "
            f"{tuple(inputs.shape)}"
        )
    return round_with_feedback(
        w, gram_matrix(inputs.to(w.device)), format, tensor_scale, group_size, block_rows
    )


def gram_matrix(inputs: torch.Tensor) -> torch.Tensor:
    """Gives `inputs.T @ inputs` in float32. A sum of these is all that need be kept of a layer's inputs."""
    rows = inputs.detach().reshape(-1, inputs.shape[-1]).float()
    with torch.autocast(rows.device.type, enabled=False):
        return rows.T @ rows


def round_with_feedback(
    w: torch.Tensor,
    gram: torch.Tensor,
    format: str | Format,
    tensor_scale: TensorScale,
    group_size: GroupSize,
    block_rows: int = 1,
) -> QuantizedTensor:
    check_finite({"weights": w, "sample inputs": gram})
    rule = best_rule(format, block_rows)
    plain = quantize(w, format, rule, tensor_scale, group_size=group_size, block_rows=block_rows)
    if w.numel() == 0:
        return plain
    with torch.no_grad(), torch.autocast(w.device.type, enabled=False):
        return _round(w, gram, plain, plain.format.per_row or block_rows > 1)


def check_finite(tensors: Mapping[str, torch.Tensor | None]) -> None:
    for name, values in tensors.items():
        if values is not None and not values.isfinite().all():
            raise ValueError(f"the {name} hold NaN or Inf, which calibration would spread; remove them")


def best_rule(format: str | Format, block_rows: int = 1) -> str | None:
    return "search" if block_rows == 1 and "search" in get_format(format).rules else None


def _round(
    w: torch.Tensor, gram: torch.Tensor, plain: QuantizedTensor, keeps_scales: bool
) -> QuantizedTensor:
    """`plain` gives the format and the tensor scale, and the block scales too if they are kept."""
    format, (n, k) = plain.format, w.shape
    run = format.block_size or ROW_RUN
    missing = -k % run
    gram = torch.nn.functional.pad(gram, (0, missing, 0, missing))
    order = busiest_first(gram.diagonal(), run)
    spread, sensitivity = _feedback(gram[order[:, None], order])
    # The matrix is transposed, so that each step works on contiguous memory.
    columns = torch.nn.functional.pad(w.float(), (0, missing)).T[order]
    codes = torch.empty_like(columns, dtype=torch.uint8)
    scales = plain.scale_bytes().clone()
    unit = 1.0 if plain.tensor_scale is None else plain.tensor_scale
    every_row, blocks = torch.arange(n, device=w.device), (order[::run] // run).tolist()

    for start in range(0, len(order), _BATCH):
        stop = min(start + _BATCH, len(order))
        for first in range(start, stop, run):
            here, later = slice(first, first + run), slice(first + run, stop)
            block = 0 if format.per_row else blocks[first // run]
            tried = scales[None, :, block] if keeps_scales else candidate_scales(columns[here].T, plain)
            zero_points = format.scale.zero_points(tried) if isinstance(format.scale, ScaleAndZero) else None
            elements, errors = try_scales(
                columns[here],
                format.scale.decode(tried) * unit,
                zero_points,
                spread[here, here],
                format.element,
            )
            costs = (errors * sensitivity[here, None, None]).square_().sum(0)
            best = costs.nan_to_num_(torch.inf, torch.inf).argmin(0)
            scales[:, block] = tried[best, every_row]
            codes[here] = format.element.encode(elements[:, best, every_row])
            # Finished columns are not read again, so they keep their errors.
            columns[here] = errors[:, best, every_row]
            columns[later].addmm_(spread[here, later].T, columns[here], alpha=-1)
        columns[stop:].addmm_(spread[start:stop, stop:].T, columns[start:stop], alpha=-1)

    packed = pack_codes(codes[order.argsort()].T[:, : format.padded(k)], format.element.bits)
    return QuantizedTensor.from_parts(packed, scales, format, plain.tensor_scale, w.shape, format.group_size)


def busiest_first(energy: torch.Tensor, run: int) -> torch.Tensor:
    """Orders the columns by the size of their inputs, and keeps each block together.

    Those that matter most are then rounded while many others can still make up for them.
    """
    blocks = energy.view(-1, run)
    within = blocks.argsort(dim=1, descending=True, stable=True)
    outer = blocks.amax(1).argsort(descending=True, stable=True)
    return (outer[:, None] * run + within[outer]).flatten()


def _feedback(gram: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the share of column i's error that column j takes, at [i, j], and what each error still costs."""
    # The root's inverse is the Cholesky factor of gram's inverse.
    root = damped_root(gram, _DAMPING)
    identity = torch.eye(len(root), dtype=root.dtype, device=root.device)
    factor = torch.linalg.solve_triangular(root, identity, upper=True)
    sensitivity = root.diagonal().clone()
    return factor.mul_(sensitivity[:, None]), sensitivity


def damped_root(gram: torch.Tensor, damping: float) -> torch.Tensor:
    """Scales and damps `gram` in place, and gives the upper triangular R for which it is R @ R.T."""
    mean = gram.diagonal().mean()
    if mean > 0:
        gram /= mean
    gram.diagonal().add_(damping)
    return torch.linalg.cholesky(gram.flip(0, 1)).flip(0, 1)


def candidate_scales(block: torch.Tensor, plain: QuantizedTensor) -> torch.Tensor:
    """Gives the stored scales [tries, N] that are worth trying for `block` [N, block size]."""
    format, tensor_scale = plain.format, plain.tensor_scale
    per_row = None if tensor_scale is None else tensor_scale.expand(len(block))[:, None]
    first = scale_blocks(block[:, None], format, "floor" if "floor" in format.rules else "nearest", per_row)
    if isinstance(format.scale, FloatScale):
        return first.scales.T
    offsets = torch.tensor(search_offsets(format), device=block.device)
    return (first.scales.T + offsets[:, None]).clamp_(0, format.scale.max_code).byte()


def try_scales(
    block: torch.Tensor,
    scales: torch.Tensor,
    zero_points: torch.Tensor | None,
    spread: torch.Tensor,
    element: Element,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rounds `block` [..., run, N] under each of `scales` [..., tries, N].

    Gives elements and errors [..., run, tries, N]. The elements have any zero points added.
    """
    scales = scales[..., None, :, :]
    values = (block[..., None, :] / scales).contiguous()
    if zero_points is not None:
        values += zero_points[..., None, :, :]
    elements = torch.empty_like(values)
    flat, rounded = values.flatten(-2), elements.flatten(-2)
    for column in range(block.shape[-2]):
        here, later = slice(column, column + 1), slice(column + 1, None)
        rounded[..., here, :] = _nearest(flat[..., here, :], element)
        error = flat[..., here, :].sub_(rounded[..., here, :])
        flat[..., later, :].addcmul_(spread[..., here, later].mT, error, value=-1)
    return elements, values.mul_(scales)


def _nearest(x: torch.Tensor, element: Element) -> torch.Tensor:
    if isinstance(element, Integer):
        return x.round().clamp_(element.values[0], element.values[-1])
    return element.round_magnitude(x.abs()).copysign_(x)
