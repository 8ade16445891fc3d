"""Finds a recipe's kernel in a bundle or in the cache, and otherwise has it built."""

import json
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Future, as_completed
from functools import cache as once

from tqdm import tqdm

from ..toolchain import Kernel, cache
from ..toolchain.cache import Files
from ..toolchain.tools import MissingTool
from . import bundle, workers
from .recipe import Recipe

_ENTRIES: dict[Recipe, Future[Files]] = {}
"""Each of these has been found or built, or is being built."""


@once
def load(recipe: Recipe) -> Callable[..., None]:
    """Gives the kernel, ready to call. A process does this once for each recipe."""
    if recipe.target.emulated:
        # This is the recipe as a worker would get it, so emulation tests that way too.
        return recipe.target.build(Recipe.from_word(recipe.word).trace())
    kernel = Kernel(*entries([recipe]))
    kernel.load()
    return kernel


def load_all(recipes: Iterable[Recipe]) -> list[Callable[..., None]]:
    """Those that are missing are built in parallel."""
    recipes = list(recipes)
    entries(recipe for recipe in recipes if not recipe.target.emulated)
    return list(map(load, recipes))


def entries(recipes: Iterable[Recipe]) -> list[Files]:
    """Gives the files of each. While any are being built, a terminal shows a progress bar."""
    futures = {recipe: _request(recipe) for recipe in recipes}
    if waiting := [future for future in futures.values() if not future.done()]:
        with tqdm(
            desc="Building kernels",
            total=len(waiting),
            unit="kernel",
            leave=False,
            disable=None,
            file=sys.stderr,
        ) as bar:
            for future in as_completed(waiting):
                bar.update()
                if future.exception():
                    break
    # An error is not kept waiting for the other builds.
    for recipe, future in futures.items():
        if future.done() and isinstance(error := future.exception(), MissingTool):
            raise MissingTool(_miss(recipe, error)) from None
        if future.done():
            future.result()
    found = [future.result() for future in futures.values()]
    for files in found:
        for warning in json.loads(files.pop("report", "{}")).get("warnings", ()):
            warnings.warn(warning, stacklevel=2)
    return found


def start(recipes: Iterable[Recipe]) -> bool:
    """Starts to build those that are missing, and tells whether any were. Errors wait until one is loaded."""
    return not all([_request(recipe).done() for recipe in recipes])


def _request(recipe: Recipe) -> Future[Files]:
    future = _ENTRIES.get(recipe)
    if future is None or (future.done() and future.exception()):
        future, folders = Future(), [*bundle.bundles(), *(cache.folders() if cache.is_enabled() else ())]
        if files := cache.find_entry(recipe.key, folders):
            future.set_result(files)
        else:
            try:
                future = workers.submit(recipe)
            except MissingTool as error:
                future.set_exception(error)
        _ENTRIES[recipe] = future
    return future


def _miss(recipe: Recipe, error: MissingTool) -> str:
    folders = bundle.bundles()
    output = ["--output", str(folders[0])] if folders else []
    unsuited = filter(None, (bundle.why_unsuited(folder, recipe.target) for folder in folders))
    return "\n".join(
        (
            f"the kernel {recipe} is in neither the cache nor a bundle, and cannot be built here.",
            *unsuited,
            f"`tl-blockscaled build MODEL --gpu {recipe.target}` builds a model's kernels. This builds it:",
            f"    {shlex.join(['tl-blockscaled', 'build', *output, '--kernel', recipe.word])}",
            f"It cannot be built here because {error}",
        )
    )


def _forget_builds() -> None:
    """A forked process would wait for ever for those that its parent had begun."""
    for recipe, future in list(_ENTRIES.items()):
        if not future.done():
            del _ENTRIES[recipe]


os.register_at_fork(after_in_child=_forget_builds)
