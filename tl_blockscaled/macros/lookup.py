"""Converts 4-bit codes to e4m3 bytes by table, with byte permutes."""

from typing import Any

import tilelang.language as T
import torch

from ..formats import E2M1, E4M3, I4, Element
from .instructions import permute_bytes

__all__ = ["int4_to_e4m3", "int4_to_e4m3_amd"]


def _table(kind: Element) -> list[Any]:
    words = E4M3.encode(torch.tensor(kind.values, device="cpu")).view(torch.uint32)
    return [T.uint32(word) for word in words.tolist()]


_INT4_TABLE, _E2M1_TABLE = _table(I4), _table(E2M1)
_CONSTANTS = (_INT4_TABLE[0], _INT4_TABLE[2], T.uint32(0x32103210))


@T.macro
def hold_int4_constants() -> Any:
    """Holds registers for `int4_to_e4m3`, which in a hot loop the compiler would set for every permute.

    All lanes of a warp call it together: a shuffle hides from the compiler that they hold the same values.
    """
    held = T.alloc_local((len(_CONSTANTS),), "uint32")
    thread = T.cast(T.get_thread_binding(), "uint32")
    for i, constant in tuple(enumerate(_CONSTANTS)):
        held[i] = T.shfl_xor(constant ^ thread, 1) ^ thread ^ 1
    return held


def int4_to_e4m3(codes: Any, constants: Any = None) -> tuple[Any, Any]:
    """Converts the eight int4 codes of a uint32, lowest nibble first, to two uint32 of e4m3, on NVIDIA.

    Both halves of the table are looked up, and a third permute chooses. Letting a code's top bit silence
    the wrong half would not do: that selector spreads a sign, and the negative half would give NaN.
    The kernel must pass `macros.instructions.SOURCE` to `T.import_source`.
    """
    constants = _CONSTANTS if constants is None else constants
    negative, positive = (constants[0], _INT4_TABLE[1]), (constants[1], _INT4_TABLE[3])
    within, half = codes & T.uint32(0x77777777), codes >> 1 & T.uint32(0x44444444) | constants[2]
    low, high = (
        permute_bytes(permute_bytes(*negative, at), permute_bytes(*positive, at), choice)
        for at, choice in ((within, half), (_upper_half(within), _upper_half(half)))
    )
    return low, high


def int4_to_e4m3_amd(codes: Any) -> Any:
    """Converts four int4 codes, one in the low nibble of each byte of a uint32, to e4m3 bytes, on AMD."""
    within, half = codes & T.uint32(0x07070707), codes >> 1 & T.uint32(0x04040404) | T.uint32(0x03020100)
    negative, positive = (permute_bytes_amd(_INT4_TABLE[i], _INT4_TABLE[i + 1], within) for i in (0, 2))
    return permute_bytes_amd(negative, positive, half)


def e2m1_to_e4m3_amd(codes: Any) -> Any:
    """Converts e2m1 codes as `int4_to_e4m3_amd` converts int4 codes."""
    magnitudes = permute_bytes_amd(_E2M1_TABLE[0], _E2M1_TABLE[1], codes & T.uint32(0x07070707))
    return magnitudes | codes << 4 & T.uint32(0x80808080)


def permute_bytes_amd(low: Any, high: Any, selector: Any) -> Any:
    """Picks four of the eight bytes, one per byte of `selector`. A selector from 8 up gives 0 or 255."""
    return T.call_pure_extern("uint32", "__builtin_amdgcn_perm", high, low, selector)


def e2m1_to_e4m3(codes: Any, half: int, table_low: Any, table_high: Any) -> Any:
    """Looks up four of a word's codes, with bits as in `SIGNS_BY_BYTE`, in a table of eight magnitudes."""
    within = codes & T.uint32(0x77777777)
    magnitudes = permute_bytes(table_low, table_high, _upper_half(within) if half else within)
    return magnitudes | codes << 4 * half & T.uint32(0x80808080)


def _upper_half(word: Any) -> Any:
    # The compiler would move a shift ahead of the mask, and then mask twice.
    return permute_bytes(word, word, 0x32)
