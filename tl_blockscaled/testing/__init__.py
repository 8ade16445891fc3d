"""Checks on generated code that need no GPU."""

from ..toolchain import lower
from ._syntax import SourceError
from .issues import parse_issues
from .sass import count_opcodes, main_loop

__all__ = ["SourceError", "count_opcodes", "lower", "main_loop", "parse_issues"]
