"""`cuTensorMapEncodeTiled`, with the refusals that cuda.h documents."""

import struct

from .errors import KernelFault, NoModel

_ELEMENT_BITS = (8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6)
"""By CUtensorMapDataType."""
_PADDED_TYPES = (14, 15)
"""Sixteen of their elements take 16 bytes of shared memory, whatever their width."""
_SWIZZLE_BYTES = (0, 32, 64, 128)
_MAX_RANK = 5


def encode_tensor_map(data_type: int, rank: int, address: int, *rest: int) -> bytes:
    """The runtime's `TensorMap`. Axes start with the innermost, and strides are in bytes."""
    sizes, strides, box, steps = (rest[rank * part : rank * (part + 1)] for part in range(4))
    interleave, swizzle, _, nan_fill = rest[4 * rank :]
    if interleave or nan_fill or set(steps) != {1} or swizzle >= len(_SWIZZLE_BYTES):
        raise NoModel.of(
            "a tensor map with interleaving, element strides, NaN fill or a swizzle of wide atoms"
        )
    bits, span, padded = _ELEMENT_BITS[data_type], _SWIZZLE_BYTES[swizzle], data_type in _PADDED_TYPES
    per_piece, alignment = (16, 32) if padded else (128 // bits, 16)
    row_bytes = box[0] * 16 / per_piece
    rules = {
        f"the tensor must start on a {alignment}-byte boundary": address % alignment == 0,
        f"strides must be multiples of {alignment} bytes": all(each % alignment == 0 for each in strides[1:]),
        "sizes must be from 1 to 2^32": all(0 < each < 2**32 for each in sizes),
        "a box has 1 to 256 elements along each of at most 5 axes": rank <= _MAX_RANK
        and all(0 < each <= 256 for each in box),
        "a box's rows must be multiples of 16 bytes": row_bytes % 16 == 0,
        "a box's rows must fit the swizzle": not span or row_bytes <= span,
        "padded types need boxes of 128 elements, rows of a multiple of 128, and no swizzle or the widest": (
            not padded or (box[0] == 128 and sizes[0] % 128 == 0 and span in (0, 128))
        ),
    }
    for rule, kept in rules.items():
        if not kept:
            described = f"sizes {list(sizes)}, strides {list(strides)} and box {list(box)}"
            raise KernelFault(
                f"illegal operand: the driver refuses a tensor map of {described}: {rule}", "illegal operand"
            )
    if row_bytes < span:
        raise NoModel.of("a tensor map whose rows are narrower than its swizzle")
    unused = (0,) * (_MAX_RANK - rank)
    return struct.pack(
        "=6Q14I", address, *strides, *unused, *sizes, *unused, *box, *unused, rank, bits, per_piece, span
    )
