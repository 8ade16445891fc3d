"""A recipe names a kernel without importing its factory, so that planning and running need no TileLang."""

import base64
import json
import platform
import threading
import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..toolchain.cache import key_of, source_digest
from .target import Target
from .values import brief, decode, encode, own_name

PACKAGE = Path(__file__).parents[1]
SOURCE = source_digest(PACKAGE)
"""This stands for the package's source as it was imported, so any edit gives every recipe a new key."""

_IMPORTING = threading.Lock()


@dataclass(frozen=True)
class Recipe:
    factory: str
    """This names a function in `kernels`, as "gemm.block:block_gemm" does."""
    arguments: tuple[Hashable, ...]
    target: Target

    def __str__(self) -> str:
        arguments = (brief(each) for each in self.arguments if each not in (None, self.target))
        return f"{self.factory.partition(':')[2]} of {'; '.join(arguments)}, for {self.target}"

    @cached_property
    def text(self) -> str:
        return json.dumps(encode(self), separators=(",", ":"))

    @property
    def inputs(self) -> list[str]:
        """Lists all that decides the kernel but the compiler, which a machine that runs it need not have."""
        return [self.text, SOURCE, platform.machine()]

    @property
    def key(self) -> str:
        return key_of(self.inputs)

    @property
    def word(self) -> str:
        """Gives the recipe as one word for a command line."""
        return base64.urlsafe_b64encode(zlib.compress(self.text.encode(), 9)).decode()

    @staticmethod
    def from_word(word: str) -> "Recipe":
        try:
            recipe = decode(json.loads(zlib.decompress(base64.urlsafe_b64decode(word))))
        except (zlib.error, AttributeError, ImportError, KeyError, TypeError, ValueError):
            recipe = None
        if not isinstance(recipe, Recipe):
            raise ValueError(
                f"{word!r:.24}... names no kernel of this release; copy the whole word from the error, and "
                "build with the release that gave it"
            )
        return recipe

    def trace(self) -> Any:
        """Gives the `T.prim_func`."""
        return find_factory(self.factory)(*self.arguments)


def find_factory(name: str) -> Callable[..., Any]:
    # Threads that import different modules of one package at once can deadlock.
    with _IMPORTING:
        return own_name(f"kernels.{name}")
