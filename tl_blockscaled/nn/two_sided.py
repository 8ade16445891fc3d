"""Rounds one weight matrix so as to keep the whole model's outputs close.

To second order, an error D in the weights costs trace(G @ D @ H @ D.T). H is the Gram matrix of the layer's
inputs, and G that of the gradients at its outputs. `feedback` knows only H, and passes errors along each row.
Here they also pass down the columns, from each band of rows to the later ones. So a tile of one band and one
block waits for those above it and to its left, and each diagonal of tiles is rounded at once.
"""

import torch
from torch.nn.functional import pad

from ..formats import ScaleAndZero, pack_codes
from ..integers import ceil_div
from ..tensor import QuantizedTensor
from .feedback import ROW_RUN, busiest_first, candidate_scales, check_finite, damped_root, try_scales

_BANDS = 32
"""The rows are cut into this many bands. More are slower, and rows of one band cannot help one another."""

_MOST_INPUT_DAMPING = 0.1


def round_two_sided(
    w: torch.Tensor,
    inputs: torch.Tensor,
    gradients: torch.Tensor | None,
    tokens: int,
    plain: QuantizedTensor,
    block_rows: int = 1,
) -> QuantizedTensor:
    """Takes Gram matrices [K, K] and [N, N] of so many `tokens`. Without the second, all rows are one band.

    `plain` gives the format and the tensor scale, and the block scales too if rows or blocks share them.
    """
    check_finite({"weights": w, "sample inputs": inputs, "gradients": gradients})
    if w.numel() == 0:
        return plain
    with torch.no_grad(), torch.autocast(w.device.type, enabled=False):
        return _round(w, inputs, gradients, tokens, plain, plain.format.per_row or block_rows > 1)


def _round(
    w: torch.Tensor,
    inputs: torch.Tensor,
    gradients: torch.Tensor | None,
    tokens: int,
    plain: QuantizedTensor,
    keeps_scales: bool,
) -> QuantizedTensor:
    format, (n, k), device = plain.format, w.shape, w.device
    run, height = format.block_size or ROW_RUN, n if gradients is None else ceil_div(n, _BANDS)
    bands, blocks = ceil_div(n, height), ceil_div(k, run)
    # The fewer tokens there are for each feature, the less a Gram matrix is trusted.
    inputs = pad(inputs, (0, -k % run) * 2)
    columns = busiest_first(inputs.diagonal(), run)
    damping = min(0.02 + k / (2 * tokens), _MOST_INPUT_DAMPING)
    leftward, inverses = _shares(inputs[columns[:, None], columns], run, damping)
    rows, upward = torch.arange(n, device=device), None
    if gradients is not None:
        gradients = pad(gradients, (0, -n % height) * 2)
        rows = busiest_first(gradients.diagonal(), 1)
        upward, _ = _shares(gradients[rows[:, None], rows], height, 0.1 + 3 * n / tokens)
    sensitivity = inverses.diagonal(dim1=1, dim2=2).reciprocal()
    spread = inverses * sensitivity[:, :, None]

    # Blocks are held last first, so that a diagonal is a slice of the bands and a slice of the blocks.
    leftward, spread, sensitivity = (each.flip(0) for each in (leftward, spread, sensitivity))
    leftward = leftward.unflatten(2, (blocks, run)).flip(2).flatten(2)
    columns = columns.view(blocks, run).flip(0)
    wide = pad(w.float(), (0, -k % run, 0, -n % height))[rows][:, columns].view(bands, height, blocks, run)
    stored = columns[:, 0] * (not format.per_row) // run
    scales = plain.scale_bytes()[rows.clamp(max=n - 1)][:, stored].view(bands, height, blocks)
    codes = torch.empty_like(wide, dtype=torch.uint8)
    by_block, by_band = wide.new_zeros(blocks, run, bands, height), wide.new_zeros(bands, blocks, run, height)
    unit = 1.0 if plain.tensor_scale is None else plain.tensor_scale

    for shift in range(blocks - 1, -bands, -1):
        band = torch.arange(first := max(0, -shift), end := min(bands, blocks - shift), device=device)
        block, of_bands, of_blocks = band + shift, slice(first, end), slice(first + shift, end + shift)
        # Tiles are [tiles, run, height].
        own = wide[band, :, block].mT
        moved = own if upward is None else own.baddbmm(by_block[of_blocks].flatten(2), upward[of_bands].mT)
        wanted = moved.baddbmm(leftward[of_blocks], by_band[of_bands].flatten(1, 2))
        if keeps_scales:
            tried = scales[band, :, block][:, None]
        else:
            tried = candidate_scales(wanted.mT.flatten(0, 1), plain).unflatten(1, (-1, height)).movedim(0, 1)
        steps = format.scale.decode(tried) * unit
        zero_points = format.scale.zero_points(tried) if isinstance(format.scale, ScaleAndZero) else None
        elements, errors = try_scales(wanted, steps, zero_points, spread[of_blocks], format.element)
        costs = errors.mul_(sensitivity[of_blocks, :, None, None]).square_().sum(1)
        best = costs.nan_to_num_(torch.inf, torch.inf).argmin(1, keepdim=True)
        chosen = elements.take_along_dim(best[:, None], 2)[:, :, 0]
        scales[band, :, block] = tried.take_along_dim(best, 1)[:, 0]
        codes[band, :, block] = format.element.encode(chosen).mT
        rounded = (chosen if zero_points is None else chosen - zero_points) * steps.take_along_dim(best, 1)
        by_block[block, :, band], by_band[band, block] = own - rounded, moved - rounded

    in_order = rows.argsort()[:n]
    codes = codes.view(bands * height, -1)[in_order][:, columns.flatten().argsort()]
    scales = scales.flatten(0, 1)[in_order][:, stored.argsort()[: format.blocks(k)]]
    packed = pack_codes(codes[:, : format.padded(k)], format.element.bits)
    return QuantizedTensor.from_parts(packed, scales, format, plain.tensor_scale, w.shape, format.group_size)


def _shares(gram: torch.Tensor, size: int, damping: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the share that each run of `size` takes of every error before it, as [runs, size, all].

    It also gives the inverses of the blocks on the root's diagonal, which pass errors on within a run.
    """
    root = damped_root(gram, damping)
    own = root.unflatten(1, (-1, size)).unflatten(0, (-1, size)).diagonal(dim1=0, dim2=2).movedim(2, 0)
    identity = torch.eye(size, dtype=root.dtype, device=root.device)
    inverses = torch.linalg.solve_triangular(own, identity, upper=True)
    return inverses.mT @ root.T.unflatten(0, (-1, size)), inverses
