"""Defines the atom, which describes one multiply-accumulate instruction."""

from dataclasses import dataclass

from ..formats import Scale
from .lanes import LaneMap
from .operand import AtomOperand


@dataclass(frozen=True, repr=False)
class Atom:
    """Describes one tensor-core instruction, which computes `c += a @ b.T` with any block scales applied.

    Get one from `find_atom`. `a` is [m, k] and `b` is [n, k]. Each of them says which lane of a warp holds
    which element, and `c` says the same of the [m, n] sums.
    """

    kind: str
    """This is the instruction's variant as its instruction set spells it, or else "plain"."""
    instruction: str
    """This is its whole name in assembly."""
    archs: tuple[str, ...]
    a: AtomOperand
    b: AtomOperand
    c: LaneMap
    accumulator: str = "float32"
    """The sums have this dtype."""

    def __post_init__(self) -> None:
        if self.c.shape != (self.a.rows, self.b.rows) or self.a.k != self.b.k:
            raise ValueError(
                f"A {self.a.codes.shape} times B {self.b.codes.shape} transposed is not C {self.c.shape}"
            )
        if len({side.scale_count for side in self._scaled_sides}) > 1:
            raise ValueError(f"A has {self.a.scale_count} scales in a row, and B {self.b.scale_count}")
        maps = [self.a.codes, self.b.codes, self.c]
        maps += [side.scales for side in self._scaled_sides]
        if len(lanes := {lane_map.lanes for lane_map in maps}) > 1:
            raise ValueError(f"the lane maps of an atom must span one warp, not {sorted(lanes)} lanes")

    def __repr__(self) -> str:
        return f"Atom({self.kind} {self.shape_name}, {self.a.name} x {self.b.name})"

    @property
    def name(self) -> str:
        """Gives an identifier that no other instruction has."""
        return f"{self.kind}_{self.shape_name}_{self.a.name}_{self.b.name}"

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
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def shape_name(self) -> str:
        return f"m{self.m}n{self.n}k{self.k}"

    @property
    def lanes(self) -> int:
        return self.c.lanes

    @property
    def is_scaled(self) -> bool:
        return bool(self._scaled_sides)

    @property
    def scale_count(self) -> int:
        """Counts the scales along K in each row of A and of B."""
        return max(self.a.scale_count, self.b.scale_count)

    @property
    def scale_type(self) -> Scale | None:
        return self._scaled_sides[0].format.scale if self.is_scaled else None

    @property
    def _scaled_sides(self) -> list[AtomOperand]:
        """On AMD, one operand may have scales and the other none."""
        return [side for side in (self.a, self.b) if side.scaling]
