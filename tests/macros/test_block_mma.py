import re

import pytest
import tilelang.language as T

from tests.roles import named_by_role
from tl_blockscaled import NVFP4
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma
from tl_blockscaled.testing import lower, parse_issues
from tl_blockscaled.tiling import Tile

TILE = Tile(find_atom("sm_120a", NVFP4, NVFP4), shape=(32, 32, 256), warps=(2, 2))


def multiply(mma, a, b, acc):
    mma(a, b, acc)


def kernel(body=multiply, threads=TILE.threads, scales_k=512, codes_dtype="uint8", load=True):
    mma = BlockMma(TILE)

    @T.prim_func
    def main(
        A: T.Tensor((32, 256), codes_dtype),
        SFA: mma.a.scales(32, scales_k),
        B: mma.b.codes(32, 512),
        SFB: mma.b.scales(32, 512),
        row_max: T.Tensor((32,), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            a, b, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            largest = T.alloc_fragment((32,), "float32")
            for ko in T.Pipelined(2, num_stages=2):
                a.load(A, SFA, 0, ko)
                if load:
                    b.load(B, SFB, 0, ko)
                body(mma, a, b, acc)
            T.reduce_max(acc, largest, dim=1)
            T.copy(largest, row_max)

    return main


@pytest.fixture(scope="module")
def source():
    return lower(kernel(), "sm_120a").source


def test_the_accumulator_can_be_reduced_like_any_fragment(source):
    assert parse_issues(source) == TILE.issues()
    assert re.search(r"AllReduce.*row_max\[", source, re.DOTALL)


def test_registers_are_fetched_two_steps_ahead_and_the_stage_is_freed_early(source):
    pattern = r"ldmatrix.*A_REGS(\d)|sync_blockscaled.*A_REGS(\d)|(fence(?=_proxy)|arrive(?=\(\)))"
    events = re.findall(pattern, named_by_role(source))
    trace = " ".join(f"L{load}" if load else f"M{mma}" if mma else other for load, mma, other in events)
    assert trace == "L0 L1 M0 M0 L0 M1 M1 L1 M0 M0 fence arrive M1 M1"


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        ({"threads": 256}, ValueError, r"threads=128\), not 256"),
        ({"scales_k": 256}, TypeError, r"declare SFA as mma.a.scales\(rows, k\)"),
        ({"codes_dtype": "int8"}, TypeError, r"declare A as mma.a.codes\(rows, k\)"),
        ({"load": False}, ValueError, "operand b is multiplied before its `load`"),
        ({"body": lambda mma, a, b, acc: mma(b, a, acc)}, TypeError, r"mma.a.alloc_shared\(\)"),
        (
            {"body": lambda mma, a, b, acc: mma(a, b, T.alloc_fragment((32, 32), "float32"))},
            TypeError,
            r"alloc_accumulator\(\)",
        ),
    ],
)
def test_misuse_fails_while_tracing(misuse, error, message):
    with pytest.raises(error, match=message):
        kernel(**misuse)


def test_k_is_an_int_or_dynamic():
    assert str(BlockMma(TILE).a.codes(32, 64 * T.dynamic("k")).shape[1]) == "k * 32"
    with pytest.raises(ValueError, match=r"positive int or a dynamic size, not 64\.0"):
        BlockMma(TILE).a.codes(32, 64.0)
