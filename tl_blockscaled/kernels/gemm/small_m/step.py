"""Holds what both kinds of step share. Lane (g, q) takes quarter q of a step's K, in rows 2g and 2g + 1."""

from typing import Any, NamedTuple

import tilelang.language as T
import torch

from ....macros.assembly import MMA_TYPES

TWO_BY_TWO = ((0, 0), (0, 1), (1, 0), (1, 1))


class Held(NamedTuple):
    """Holds a lane's registers for the steps in flight, with a row per step and strip or token group."""

    codes: Any
    scales: Any
    tokens: Any
    token_scales: Any


def words_of(held: Any, row: Any) -> list[Any]:
    return [held[row, word] for word in range(int(held.shape[1]))]


def mma(operand: torch.dtype, a: Any, b: Any, acc: Any, first: Any) -> Any:
    kind, operands = MMA_TYPES[operand], (a.data, 0, b.data, 0, acc.data, first)
    return T.ptx_mma("float32", "m16n8k16", "row", "col", kind, kind, "fp32", *operands, T.bool(False))
