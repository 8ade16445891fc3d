"""Whatever is done to generated source, `parse_issues` answers with issues or with a `SourceError`."""

import random
import re

import pytest

from tests.authored import pipelined_gemm
from tests.switch import RUN_ALL
from tl_blockscaled import MXFP4, MXFP6_E2M3, NVFP4
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.kernels.sm120 import GemmConfig, gemm
from tl_blockscaled.testing import SourceError, lower, parse_issues
from tl_blockscaled.tiling import Tile

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MUTANTS = 5000 if RUN_ALL else 80
TOKEN = re.compile(r"\w+|\S")
STRANGERS = [*"(){}[],;*&/%-?", "", "0", "-1", "08", "9" * 30, "threadIdx.x", "min", "} else {", "²", "\n"]


def source_of(a, w):
    tile = Tile(find_atom("sm_120a", a, w), shape=(32, 16, 128), warps=(1, 1))
    return lower(gemm(GemmConfig(n=256, k=384, tile=tile, a=a, w=w)), "sm_120a").source


@pytest.fixture(scope="module")
def sources():
    on_sm100 = pipelined_gemm(Tile(find_atom("sm_100a", MXFP4, MXFP4), (16, 128, 256)), n=256, k=768)
    return source_of(NVFP4, NVFP4), source_of(MXFP6_E2M3, MXFP4), lower(on_sm100, "sm_100a").source


def mutant(source, rng):
    head, *lines = source[(start := source.rindex("__launch_bounds__")) :].splitlines()
    lines.insert(0, head)
    at, other = rng.randrange(len(lines)), rng.choice(lines)
    tokens = list(TOKEN.finditer(lines[at]))
    if not tokens or rng.random() < 0.2:
        lines[at] = rng.choice(["", other, f"{other}\n{lines[at]}", lines[at][: rng.randrange(80)]])
    else:
        old = rng.choice(tokens)
        new = rng.choice(rng.choice([STRANGERS, TOKEN.findall(other) or STRANGERS]))
        lines[at] = lines[at][: old.start()] + new + lines[at][old.end() :]
    return source[:start] + "\n".join(lines)


def test_mutants_give_issues_or_a_source_error(sources):
    refused = 0
    for seed in range(MUTANTS):
        try:
            parse_issues(mutant(sources[seed % len(sources)], random.Random(seed)))
        except SourceError:
            refused += 1
    assert 0 < refused < MUTANTS
