"""NVIDIA's m16n8 MMAs and the memory around SM120's, restated from the PTX ISA.

Nothing here may import tl_blockscaled: agreement with itself would prove nothing.
"""

import itertools
from typing import NamedTuple

LANES = range(32)
BITS = {"e2m1": 4, "e2m3": 6, "e3m2": 6, "e4m3": 8, "e5m2": 8}


class WrongOperand(AssertionError):
    pass


class Instruction(NamedTuple):
    k: int
    scales: int
    bits: tuple[int, int]
    """Of A's and B's codes in memory."""


def read_instruction(name):
    *_, vector, _, a, b, _, _ = name.split(".")
    return Instruction(32 if "mxf8f6f4" in name else 64, int(vector[-2]), (BITS[a], BITS[b]))


def a_position(lane, register, element, width=8):
    """Row and k, with `width` elements in a register."""
    return lane // 4 + 8 * (register % 2), width * (lane % 4) + element + 4 * width * (register // 2)


def b_position(lane, register, element, width=8):
    """Column of the product, and k."""
    return lane // 4, width * (lane % 4) + element + 4 * width * register


def c_position(lane, register):
    return lane // 4 + 8 * (register // 2), 2 * (lane % 4) + register % 2


def a_scale_lane(row, thread_id):
    return 4 * (row % 8) + 2 * thread_id + row // 8


def b_scale_lane(column, thread_id):
    return 4 * column + thread_id


def chunk_offset(row, block, blocks):
    """The byte of a scale in cuBLAS's layout, with `blocks` a multiple of 4."""
    return 512 * (row // 128 * (blocks // 4) + block // 4) + 16 * (row % 32) + 4 * (row // 32 % 4) + block % 4


def staged_codes(rows, row_bytes):
    """Byte offset to (row, byte), after TMA has written boxes of the widest swizzle that divides a row."""
    width, row_bits = next((w, bits) for w, bits in ((128, 7), (64, 3), (32, 1)) if row_bytes % w == 0)
    cells = itertools.product(range(0, row_bytes, width), range(rows), range(width))
    return {
        plain ^ (plain >> 7 & row_bits) << 4: (row, box + byte)
        for plain, (box, row, byte) in enumerate(cells)
    }


def check_issues(issues, shape, first_rows=(0, 0)):
    """Checks that the issues multiply every m16n8 piece of a tile once, with the right scales.

    `first_rows` is where A's and B's rows start within their scale chunks. Returns the (row, column) that
    each (thread, accumulator register) ends up holding.
    """
    m, n, k = shape
    (name,) = {issue.instruction for issue in issues}
    mma = read_instruction(name)
    a_codes, b_codes = staged_codes(m, k * mma.bits[0] // 8), staged_codes(n, k * mma.bits[1] // 8)
    pieces, held = [], {}
    for issue in issues:
        for warp in range(0, len(issue.a.scale_offsets), 32):
            row, a_k = _origin("A", issue.a, warp, a_codes, a_position, 4, mma.k // 8, mma.bits[0])
            column, b_k = _origin("B", issue.b, warp, b_codes, b_position, 2, mma.k // 8, mma.bits[1])
            if a_k != b_k:
                raise WrongOperand(f"A is at k = {a_k} and B at k = {b_k}")
            _check_scales("A", issue.a, warp, first_rows[0] + row, 16, a_k, k, a_scale_lane, mma)
            _check_scales("B", issue.b, warp, first_rows[1] + column, 8, b_k, k, b_scale_lane, mma)
            pieces.append((row, column, a_k))
            for lane, register in itertools.product(LANES, range(4)):
                down, across = c_position(lane, register)
                place = (row + down, column + across)
                if held.setdefault((warp + lane, issue.accumulator + register), place) != place:
                    raise WrongOperand(f"accumulator {issue.accumulator} sums two places of the product")
    if sorted(pieces) != list(itertools.product(range(0, m, 16), range(0, n, 8), range(0, k, mma.k))):
        raise WrongOperand("some piece of the tile is multiplied twice or never")
    if len(held) != m * n:
        raise WrongOperand("some sum is split over two accumulators")
    return held


def _origin(name, use, warp, codes, position, registers, width, bits):
    row, byte = codes[use.code_offsets[0][warp]]
    k, size = byte * 8 // bits, width * bits // 8
    ends = [(use.code_offsets, 0), *([(use.code_end_offsets, size - 1)] if size < 4 else [])]
    for (offsets, skip), register, lane in itertools.product(ends, range(registers), LANES):
        down, along = position(lane, register, 0, width)
        if codes.get(offsets[register][warp + lane]) != (row + down, (k + along) * bits // 8 + skip):
            raise WrongOperand(f"{name}: register {register} of thread {warp + lane} holds the wrong codes")
    return row, k


def _check_scales(name, use, warp, first_row, rows, first_k, tile_k, scale_lane, mma):
    size = mma.k // mma.scales
    for row, block in itertools.product(range(rows), range(mma.scales)):
        read = use.scale_offsets[warp + scale_lane(row, use.thread_id)] + use.byte_id + block
        if read != chunk_offset(first_row + row, first_k // size + block, tile_k // size):
            raise WrongOperand(f"{name}: row {first_row + row} gets the wrong scale")
