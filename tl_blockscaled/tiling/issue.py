"""Defines the records of a tile's contract, which lists each MMA of a pass with all that it reads."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class OperandUse:
    """Says what one issue takes of A or of B, and where every thread of the block got it."""

    register: int
    """This is the issue's first code register, among the ones that a lane holds for this K step."""
    word: int
    """This is the issue's scale word, among the ones that a lane holds for this K step."""
    byte_id: int
    thread_id: int
    code_offsets: tuple[tuple[int, ...], ...] = field(repr=False)
    """These are byte offsets in the staged codes after the bank swizzle, by register and then by thread."""
    scale_offsets: tuple[int, ...] = field(repr=False)
    """These are the byte offsets of the word in the staged scales, by thread."""
    code_end_offsets: tuple[tuple[int, ...], ...] = field(default=(), repr=False)
    """These are like `code_offsets`, for the last byte of widened codes, which the swizzle may move apart."""

    def without_offsets(self) -> "OperandUse":
        return replace(self, code_offsets=(), scale_offsets=(), code_end_offsets=())


@dataclass(frozen=True)
class Issue:
    """Describes one MMA instruction in a pass of the main loop. Every warp runs the same list of them."""

    step: int
    """The issue multiplies this atom-deep slice of the tile's K."""
    accumulator: int
    """This is the first of the issue's accumulator registers."""
    a: OperandUse
    b: OperandUse
    instruction: str = field(default="", repr=False)
    """This is the name in assembly, which says what types the instruction takes the registers for."""


@dataclass(frozen=True)
class DescriptorUse:
    """Says what one of SM100's MMAs takes of its A or B."""

    code_offset: int
    """The descriptor's address is this many bytes into the staged codes."""
    descriptor: int
    """These are its other bits."""
    scale_id: int
    scale_offsets: tuple[int, ...]
    """The MMA reads the columns to which the chunks at these bytes of the staged scales were copied."""
    scale_descriptor: int
    """Those copies had this descriptor, but for its address."""


@dataclass(frozen=True)
class TensorIssue:
    """Describes one of SM100's MMAs of a K tile, with A and B in the instruction's own order."""

    step: int
    descriptor: int
    """This is the instruction descriptor, which holds the types, the shape and both scale ids."""
    a: DescriptorUse
    b: DescriptorUse
    instruction: str = field(default="", repr=False)
