"""Checks on generated code and on its results that need no GPU."""

from ..toolchain import lower
from ._syntax import SourceError
from .drawing import draw
from .issues import parse_issues
from .mismatch import assert_matches
from .operands import distinct_operands
from .picture import Picture
from .place import Place
from .sass import count_opcodes, main_loop

__all__ = [
    "Picture",
    "Place",
    "SourceError",
    "assert_matches",
    "count_opcodes",
    "distinct_operands",
    "draw",
    "lower",
    "main_loop",
    "parse_issues",
]
