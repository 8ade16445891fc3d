"""Puts tensors into the form in which kernels take them. A tensor that has that form is not copied."""

from functools import lru_cache

import torch

from ..formats import MIN_TENSOR_SCALE
from ..tensor import TensorScale, aligned, as_tensor_scale
from ..tiling.walk import PIECE
from ..toolchain.targets import VECTOR_BYTES


def is_aligned(x: torch.Tensor) -> bool:
    """Tells whether vector loads and TMA can read `x` in place."""
    return x.is_contiguous() and x.data_ptr() % VECTOR_BYTES == 0


def as_matrix(x: torch.Tensor, least_width: int = 0) -> torch.Tensor:
    """Joins the leading axes, and pads the rows to `least_width`."""
    if x.ndim != 2:
        x = x.reshape(-1, x.shape[-1])
    if least_width and (missing := least_width - x.shape[1]) > 0:
        x = torch.nn.functional.pad(x, (0, missing))
    return aligned(x)


def strided_rows(x: torch.Tensor) -> torch.Tensor:
    """Joins the leading axes. The quantizers read rows that are any distance apart."""
    matrix = x.detach().reshape(-1, x.shape[-1])
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def has_aligned_rows(matrix: torch.Tensor) -> bool:
    """Tells whether every row starts on a vector and is whole pieces."""
    row_starts = matrix.data_ptr() | matrix.stride(0) * matrix.itemsize
    return row_starts % VECTOR_BYTES == 0 and matrix.shape[1] % PIECE == 0


def lies_by_columns(x: torch.Tensor) -> bool:
    """Tells whether `x` is a transposed view."""
    return x.ndim > 1 and x.stride(-1) != 1 and x.stride(-2) == 1 and min(x.shape[-2:]) > 1


def strided_matrices(x: torch.Tensor, block_rows: int) -> tuple[torch.Tensor, bool]:
    """Gives [batch, rows, K] with dense rows, or its transposes if that is how it lies, and says which."""
    if lies_by_columns(x):
        return x.detach().mT.reshape(-1, x.shape[-1], x.shape[-2]), True
    rows = strided_rows(x)
    # Matrices stay apart only where a run of rows that share scales would reach into the next.
    stay_apart = x.ndim > 2 and x.shape[-2] % block_rows
    return rows.unflatten(0, (-1, x.shape[-2])) if stay_apart else rows[None], False


def has_aligned_lines(matrices: torch.Tensor) -> bool:
    """Tells whether every line of a batch of matrices starts on a vector and is whole vectors."""
    steps = matrices.stride(1) | matrices.shape[2] | (matrices.stride(0) if len(matrices) > 1 else 0)
    return (matrices.data_ptr() | steps * matrices.itemsize) % VECTOR_BYTES == 0


def flat(x: torch.Tensor | None) -> torch.Tensor | None:
    return x if x is None or x.ndim == 1 else x.view(-1)


def checked_tensor_scale(
    scale: TensorScale, shape: tuple[int, ...], device: torch.device
) -> torch.Tensor | None:
    return as_tensor_scale(scale, shape, device, least=MIN_TENSOR_SCALE)


def tensor_scale_arguments(
    scale: TensorScale, shape: tuple[int, ...], device: torch.device
) -> tuple[float, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Gives a quantizing kernel's `number`, `Given` and `Used`, and then `Used` in the result's shape."""
    if not isinstance(scale, int | float | None):
        given = checked_tensor_scale(scale, shape, device)
        assert given is not None
        # The kernel copies it, so that the caller may go on to change theirs.
        used = torch.empty_like(given)
        return 0.0, given.view(-1), used.view(-1), used
    if scale is None:
        number, used = 0.0, torch.full((), MIN_TENSOR_SCALE, dtype=torch.float32, device=device)
    else:
        # As an argument, a number costs no launch of its own.
        number, used = _checked_number(scale), torch.empty((), dtype=torch.float32, device=device)
    return number, (vector := used.view(1)), vector, used


@lru_cache(maxsize=4096)
def _checked_number(scale: float) -> float:
    checked = checked_tensor_scale(scale, (), torch.device("cpu"))
    assert checked is not None
    return checked.item()
