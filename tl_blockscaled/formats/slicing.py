"""Finds which codes and scales an index of a [..., K] tensor selects."""

from typing import Any

import torch

from .format import Format


def split_index(index: Any, ndim: int) -> tuple[tuple[Any, ...], Any]:
    """Gives what indexes the axes before K, and what indexes K."""
    items = index if isinstance(index, tuple) else (index,)
    if not items or items[-1] is Ellipsis:
        items, reaches_k = items[:-1], False
    else:
        reaches_k = any(item is Ellipsis for item in items)
    axes = sum(map(_axes_taken, items))
    if axes > ndim:
        raise IndexError(f"too many indices for a quantized tensor of {ndim} axes")
    return (items[:-1], items[-1]) if reaches_k or axes == ndim else (items, slice(None))


def columns_of(format: Format, k: int, columns: Any) -> tuple[int, slice, slice]:
    """Gives the new K, and its ranges in a row of codes and in a row of scales."""
    unit = format.padded(1)
    if not isinstance(columns, slice) or columns.step not in (None, 1):
        raise IndexError(
            f"K takes only a range, such as [..., :{unit}], not {columns!r}; or dequantize first"
        )
    chosen = range(k)[columns]
    start, stop = chosen.start, chosen.start + len(chosen)
    if start % unit or (stop % unit and stop != k):
        raise IndexError(
            f"{format} is cut along K at multiples of {unit}, not at {start}:{stop}; or dequantize first"
        )
    scales = slice(None) if format.per_row else slice(format.blocks(start), format.blocks(stop))
    return stop - start, slice(format.code_bytes(start), format.code_bytes(stop)), scales


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.ndim if isinstance(item, torch.Tensor) and item.dtype == torch.bool else 1
