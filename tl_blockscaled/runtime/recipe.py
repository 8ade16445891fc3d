"""A recipe names a kernel without importing its factory, so that planning needs no TileLang."""

import pkgutil
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

from .target import Target

_IMPORTING = threading.Lock()


@dataclass(frozen=True)
class Recipe:
    factory: str
    """This names a function in `kernels`, as "gemm.block:block_gemm" does."""
    arguments: tuple[Hashable, ...]
    target: Target

    def trace(self) -> Any:
        """Gives the `T.prim_func`."""
        # Threads that import different modules of one package at once can deadlock.
        with _IMPORTING:
            factory = pkgutil.resolve_name(f"tl_blockscaled.kernels.{self.factory}")
        return factory(*self.arguments)


@cache
def load(recipe: Recipe) -> Callable[..., None]:
    """Builds the kernel, or finds it on disk. A process does that once for each recipe."""
    return recipe.target.build(recipe.trace())


def load_all(recipes: Iterable[Recipe]) -> None:
    # Most of a build is the compiler, which runs outside the interpreter.
    with ThreadPoolExecutor() as pool:
        list(pool.map(load, recipes))
