"""Block rotations: each run of a layer's input is multiplied by a small matrix, which its weights undo.

That spreads a large input over its run, so that it no longer sets a scale that is too coarse for the others.
"""

from collections.abc import Mapping

import torch

from ..ops.fused_quantize import ROTATION_SIZES
from ..reference.chunks import row_chunks
from ..reference.fused import hadamard

Rotation = int | torch.Tensor | None


def hadamard_matrix(size: int) -> torch.Tensor:
    """Gives Sylvester's Hadamard matrix divided by the root of its size, in float32 on the CPU."""
    return hadamard(torch.eye(size, dtype=torch.float32, device="cpu"), size)


def is_hadamard(matrix: torch.Tensor) -> bool:
    """Says whether it is a matrix that `hadamard_quantize` can apply."""
    return len(matrix) in ROTATION_SIZES and torch.equal(matrix.cpu(), hadamard_matrix(len(matrix)))


def check_size(size: object) -> None:
    if size is not None and (type(size) is not int or size not in ROTATION_SIZES):
        raise ValueError(f"a rotation is a number of input features, one of {ROTATION_SIZES}, not {size!r}")


def check_widths(size: int, widths: Mapping[str, int]) -> None:
    """Checks that `size` divides the number of input features of each layer in `widths`."""
    for name, k in widths.items():
        if k % size:
            fitting = [each for each in ROTATION_SIZES if not any(k % each for k in widths.values())]
            way_out = f"choose {' or '.join(map(str, fitting))}, or " if fitting else ""
            raise ValueError(
                f"rotations of {size} do not divide the {k} input features of {name!r}; {way_out}leave that "
                "layer out"
            )


def checked_rotation(rotation: int | torch.Tensor, k: int) -> torch.Tensor:
    """Gives the matrix as float32 [size, size], for a layer with `k` input features."""
    if not isinstance(rotation, torch.Tensor):
        check_size(rotation)
        rotation = hadamard_matrix(rotation)
    if not rotation.is_floating_point():
        raise TypeError(f"input_rotation is a size or a matrix of floats, not of {rotation.dtype}")
    shape, most = tuple(rotation.shape), ROTATION_SIZES[-1]
    if len(shape) != 2 or not 0 < shape[0] == shape[1] <= most:
        raise ValueError(f"input_rotation must be a square matrix of at most {most} rows, not {shape}")
    if k % shape[0]:
        raise ValueError(f"rotations of {shape[0]} do not divide {k} input features")
    if rotation.is_meta:
        raise ValueError(
            "input_rotation is on the meta device, and its values decide the kernels; give its size"
        )
    if not rotation.isfinite().all():
        raise ValueError("input_rotation holds NaN or Inf")
    return rotation.float()


def rotate(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Multiplies each run of the last axis by `matrix`, in float32 or better, and keeps the type of `x`."""
    dtype = torch.promote_types(x.dtype, matrix.dtype)
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        runs = x.to(dtype).unflatten(-1, (x.shape[-1] // len(matrix), len(matrix)))
        return (runs @ matrix.to(x.device, dtype)).flatten(-2).to(x.dtype)


def rotated(values: torch.Tensor, size: int | None) -> torch.Tensor:
    """Rotates weights or samples exactly as `hadamard_quantize` does, in float32. No size means no change."""
    if size is None:
        return values
    rows = values.detach().flatten(0, -2) if values.ndim > 1 else values.detach()[None]
    result = rows.new_empty(rows.shape, dtype=torch.float32)
    for chunk in () if rows.is_meta else row_chunks(*rows.shape):
        result[chunk] = hadamard(rows[chunk], size)
    return result.view(values.shape)
