"""Holds what both kinds of step share. Lane (g, q) takes quarter q of a step's K, in rows 2g and 2g + 1."""

from typing import Any, NamedTuple

import tilelang.language as T
import torch

from ....macros.prepared.decoding import MMA_TYPES


class Held(NamedTuple):
    """Holds a lane's registers for the steps in flight, with a row per step and strip or token group."""

    codes: Any
    scales: Any
    tokens: Any


def mma(operand: torch.dtype, a: Any, b: Any, acc: Any, first: Any) -> Any:
    kind, operands = MMA_TYPES[operand], (a.data, 0, b.data, 0, acc.data, first)
    return T.ptx_mma("float32", "m16n8k16", "row", "col", kind, kind, "fp32", *operands, T.bool(False))
