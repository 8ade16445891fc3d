"""The records of the selector contract."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class OperandUse:
    """What one issue takes of A or of B, and where every thread of the block got it."""

    register: int
    """The first of its code registers, among those that a lane holds for this K step."""
    word: int
    """Its scale word, likewise."""
    byte_id: int
    thread_id: int
    code_offsets: tuple[tuple[int, ...], ...] = field(repr=False)
    """By register, then by thread: the byte offset in the staged codes, after the bank swizzle."""
    scale_offsets: tuple[int, ...] = field(repr=False)
    """By thread: the byte offset of the word in the staged scales."""
    code_end_offsets: tuple[tuple[int, ...], ...] = field(default=(), repr=False)
    """Like `code_offsets`, for the last byte of codes that are widened, which the swizzle may move apart."""


@dataclass(frozen=True)
class Issue:
    """One MMA instruction of a K tile. Every warp runs the same list."""

    step: int
    """Which atom-deep slice of the tile's K it multiplies."""
    accumulator: int
    """The first of its accumulator registers."""
    a: OperandUse
    b: OperandUse
    instruction: str = field(default="", repr=False)
    """Its name in assembly, which says what types it takes the registers for."""
