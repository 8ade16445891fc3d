"""Checks on generated code that need no GPU."""

from ..toolchain import lower
from ._syntax import SourceError
from .drawing import draw
from .issues import parse_issues
from .picture import Picture
from .sass import count_opcodes, main_loop

__all__ = ["Picture", "SourceError", "count_opcodes", "draw", "lower", "main_loop", "parse_issues"]
