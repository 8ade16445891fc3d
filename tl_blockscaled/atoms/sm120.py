"""SM120's block-scaled `mma.sync`. Every lane map starts with the lane's quad, which picks one of 8 rows."""

from ..formats import NVFP4
from ..layouts import Digit
from .atom import Atom, AtomOperand
from .lanes import LaneMap

_QUAD = Digit("row", 1, 8)
_SCALE_WORD = (Digit("col", 1, 4),)

NVFP4_M16N8K64 = Atom(
    kind="mxf4nvf4",
    archs=("sm_120a", "sm_121a"),
    a=AtomOperand(
        NVFP4,
        codes=LaneMap(
            lane=(_QUAD, Digit("col", 8, 4)),
            element=(Digit("col", 32, 2), Digit("row", 8, 2), Digit("col", 1, 8)),
        ),
        scales=LaneMap(lane=(_QUAD, Digit("row", 16, 2), Digit("row", 8, 2)), element=_SCALE_WORD),
        lanes_per_thread_id=2,
    ),
    b=AtomOperand(
        NVFP4,
        codes=LaneMap(lane=(_QUAD, Digit("col", 8, 4)), element=(Digit("col", 32, 2), Digit("col", 1, 8))),
        scales=LaneMap(lane=(_QUAD, Digit("row", 8, 4)), element=_SCALE_WORD),
        lanes_per_thread_id=1,
    ),
    c=LaneMap(lane=(_QUAD, Digit("col", 2, 4)), element=(Digit("row", 8, 2), Digit("col", 1, 2))),
)
