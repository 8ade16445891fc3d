import re

import pytest

from tests.authored import pipelined_gemm
from tests.oracles import sm120
from tests.roles import named_by_role
from tl_blockscaled import NVFP4
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.testing import SourceError, lower, parse_issues
from tl_blockscaled.testing._syntax import parse_expression
from tl_blockscaled.testing._values import evaluate
from tl_blockscaled.tiling import Tile

TILE = Tile(find_atom("sm_120a", NVFP4, NVFP4), shape=(128, 128, 128))


@pytest.fixture(scope="module")
def source():
    source = named_by_role(lower(pipelined_gemm(TILE, n=256, k=384), "sm_120a").source)
    assert parse_issues(source) == TILE.issues()
    return source


def mutate(source, pattern, replacement):
    mutant, count = re.subn(pattern, replacement, source, count=1)
    assert count == 1
    return mutant


SELECTOR = r"static_cast<uint16_t>\(\d\)"
ONE = r"static_cast<uint16_t>\(1\)"
ZERO = r"static_cast<uint16_t>\(0\)"
FAULTS = {
    "thread ids swapped": (rf"({ZERO})(, {SELECTOR}, )({ONE})\);", r"\3\2\1);"),
    "byte id": (rf"{ZERO}(, {SELECTOR}\);)", r"1\1"),
    "scale word": (r"&\(A_WORDS0\[0\]\)", "&(A_WORDS0[1])"),
    "scale of the other step": (r"&\(B_WORDS0\[0\]\)", "&(B_WORDS1[0])"),
    "scale address": (r"(A_WORDS0\[0\] = .*?)\] &", r"\1 + 1] &"),
    "scale address in one lane": (r"(B_WORDS0\[0\] = .*?)\] &", r"\1 + (threadIdx.x == 200)] &"),
    "code registers": (r"B_REGS0 \+ 2\)", "B_REGS0 + 4)"),
    "ldmatrix address": (r"(ldmatrix.*)\]\)\), \(&", r"\1 ^ 16])), (&"),
    "accumulator": (r"ACC \+ 4\)(.*)ACC \+ 4\)", r"ACC + 8)\1ACC + 8)"),
    "lost MMA": (r"tl::sm120_mma_sync_blockscaled.*", ""),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_source_fails_both_checks(source, fault):
    issues = parse_issues(mutate(source, *FAULTS[fault]))
    assert issues != TILE.issues()
    with pytest.raises(sm120.WrongOperand):
        sm120.check_issues(issues, TILE.shape)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"A_WORDS0\[1\] = .*", "", r"line \d+: A_WORDS0\[1\] is read, but .* not loaded"),
        (r"(A_WORDS0\[0\] = .*)A_SCALES", r"\1B_SCALES", "B_SCALES supplies both"),
        (r"(A_WORDS0\[1\] = .*?)\] &", r"\1 + (STEP == 2)] &", "differ between turns 0 and 2"),
        (r"(A_WORDS0\[0\] = .*?)\] &", r"\1 + m] &", "m is unknown; give it as values={'m': ...}"),
        (r"(A_WORDS0\[0\] = .*?)\] &", r"\1 + )] &", r"found '\)'"),
        (r"(A_WORDS0\[0\] = .*?)\] &", r"\1 + rand()] &", "cannot evaluate the call 'rand'"),
        (r"(A_WORDS0\[0\] = .*?)\] &", r"\1 / 0] &", "divides by zero"),
        (r"(A_WORDS0\[0\] = .*?)\] &", r"\1 + 08] &", "found '08'"),
        (r"(A_WORDS0\[0\] = .*?)\] &", r"\1 + min(1)] &", "cannot evaluate the call 'min'"),
        (r"(A_WORDS0\[0\] = .*?)\] &", r"uint own = own;\n\1 + own] &", "refers to itself"),
        (r"(A_WORDS0\[0\] = .*?)\] &", r"int two[2];\n\1 + two[2]] &", "two has no item 2"),
        (r"(A_WORDS0\[0\] = .*?)\] &", r"int two[2];\n\1 + two] &", "found an array"),
        (r"(tl::ptx_ldmatrix.*)\);", r"\1, 0);", "ldmatrix takes 2 arguments, not 3"),
        (r"STEP < 3", "STEP < 1000000000", "too long to follow"),
        (r"ACC \+ 4\)", "ACC + 8)", r"adds to ACC\[4\] and writes ACC\[8\]"),
        (ZERO, "threadIdx.x", "a selector differs between threads"),
        (r"(tl::ptx_ldmatrix.*)", r"if (threadIdx.x < 200) {\n\1\n}", "only part of a warp"),
        (r"for \(int STEP.*", "while (1) {", "cannot follow this kind of block"),
        (r"STEP < 3", "STEP < 0", "runs no block-scaled MMA"),
        (r"__launch_bounds__", "", "found 0 kernels"),
        (r"\}\s*$", "", "ends inside its kernel"),
    ],
)
def test_source_that_cannot_be_followed_is_an_error(source, pattern, replacement, message):
    with pytest.raises(SourceError, match=message):
        parse_issues(mutate(source, pattern, replacement))


def test_named_and_given_values_are_followed(source):
    renamed = mutate(source, r"(A_WORDS0\[0\] = .*?)\] &", r"int shift = (m - 7);\n\1 + shift] &")
    assert parse_issues(renamed, {"m": 7}) == TILE.issues()
    assert parse_issues(renamed, {"m": 8}) != TILE.issues()


def test_a_prim_func_has_to_be_lowered_first():
    with pytest.raises(TypeError, match=r"lower\(func, arch\), not PrimFunc"):
        parse_issues(pipelined_gemm(TILE, n=128, k=128))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1 + 2 * 3 << 1", 14),
        ("20 - 5 - 3", 12),
        ("6 & 3 == 3", 0),
        ("-7 / 2", -3),
        ("-7 % 2", -1),
        ("(1 < 2) + (2 < 3)", 2),
        ("0 ? 1 : 0 ? 2 : 3", 3),
        ("(int)0x100000005", 5),
        ("(int64_t)1 << 40", 2**40),
        ("static_cast<uint16_t>(-1)", 65535),
        ("min(4, max(2, 3))", 3),
    ],
)
def test_expressions_follow_the_rules_of_c(text, value):
    assert evaluate(parse_expression(text), {}.get) == value
