import re

from tests.authored import pipelined_gemm
from tests.roles import named_by_role, renamed
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.testing import lower
from tl_blockscaled.tiling import Tile


def test_roles_are_found_whatever_the_variables_are_called():
    tile = Tile(find_atom("sm_120a", "nvfp4", "nvfp4"), (64, 64, 128))
    source = lower(pipelined_gemm(tile, 64, 512), "sm_120a").source
    declared = re.findall(r"\b(?:u?int|float|void\*) (\w+)(?:\[| =)", source)
    others = {name: f"v{number}" for number, name in enumerate(reversed(declared))}
    expected = named_by_role(source)
    assert named_by_role(renamed(source, others)) == renamed(expected, others)
    assert re.search(r"ldmatrix.*B_CODES.*STEP.*B_REGS1", expected)
    assert re.search(r"A_WORDS0\[0\] = .*A_SCALES", expected)
