"""One warp-wide multiply-accumulate instruction."""

from dataclasses import dataclass

from ..formats import Format
from .lanes import LaneMap

REGISTER_BYTES = 4


@dataclass(frozen=True)
class AtomOperand:
    """A or B of an atom. Both are [rows, K]: a row of B is a column of the product."""

    format: Format
    codes: LaneMap
    scales: LaneMap
    """The [rows, blocks] of scales that one word in every lane holds. That is enough for several issues."""
    lanes_per_thread_id: int
    """How far one step of the thread id moves the lanes whose words the instruction reads."""

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    @property
    def k(self) -> int:
        return self.codes.shape[1]

    @property
    def elements_per_register(self) -> int:
        return REGISTER_BYTES * 8 // self.format.element.bits

    @property
    def registers(self) -> int:
        return self.codes.elements // self.elements_per_register

    def selectors(self, row: int, block: int) -> tuple[int, int]:
        """The byte id and thread id of an issue whose first scale is [row, block] of `scales`."""
        lane, byte = self.scales.owner(row, block)
        return byte, lane // self.lanes_per_thread_id


@dataclass(frozen=True, repr=False)
class Atom:
    """`c += (a x a's scales) @ (b x b's scales).T`, with `c` in float32."""

    kind: str
    """The instruction's variant, as its instruction set spells it."""
    archs: tuple[str, ...]
    a: AtomOperand
    b: AtomOperand
    c: LaneMap

    def __post_init__(self) -> None:
        if self.c.shape != (self.a.rows, self.b.rows) or self.a.k != self.b.k:
            raise ValueError(
                f"A {self.a.codes.shape} times B {self.b.codes.shape} transposed is not C {self.c.shape}"
            )
        maps = (self.a.codes, self.a.scales, self.b.codes, self.b.scales, self.c)
        if len(lanes := {lane_map.lanes for lane_map in maps}) > 1:
            raise ValueError(f"the lane maps of an atom must span one warp, not {sorted(lanes)} lanes")

    def __repr__(self) -> str:
        return f"Atom({self.kind} {self.shape_name}, {self.a.format} x {self.b.format})"

    @property
    def m(self) -> int:
        return self.a.rows

    @property
    def n(self) -> int:
        return self.b.rows

    @property
    def k(self) -> int:
        return self.a.k

    @property
    def shape_name(self) -> str:
        return f"m{self.m}n{self.n}k{self.k}"

    @property
    def lanes(self) -> int:
        return self.c.lanes
