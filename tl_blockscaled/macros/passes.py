"""Steers TileLang's own passes, which add barriers, guards and warp specialisation to a kernel.

Warp specialisation needs most care. It splits a block into loading and multiplying threads at the first
pipelined loop, and runs all that comes before that loop on the loading threads too.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import tilelang.language as T
from tilelang.jit.exceptions import JITNoBuilderError
from tilelang.language.eager.builder import Builder
from tvm import tirx
from tvm.script.ir_builder import IRBuilder

from .team import current_role

OWN_SYNCHRONISATION = {
    "tl.disable_thread_storage_sync": True,
    "tl.disable_warp_specialized": True,
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_shared_memory_reuse": True,
    "tl.disable_loop_unswitching": True,
}
"""These are the pass configs of a kernel that places its own barriers and guards its own tails."""

OWN_ROLES = {"tl.disable_warp_specialized": True, "tl.disable_shared_memory_reuse": True}
"""These are for a kernel that deals out its own roles, and leaves guards and other barriers to TileLang."""

OWN_GUARDS = {"tl.disable_safe_memory_legalize": True}
"""These are for a kernel that guards its own edges. TileLang's guards are branches, which delay loads."""

Release = Callable[[], None] | None
"""A kernel that keeps its own stages gives this function, which frees the stage that was read."""

_PRODUCT = "read_stage"


def product() -> Any:
    """Makes one statement of a product's reads, so that they share one wait and one release.

    If a product comes before the kernel's first pipelined loop, the block must not be split.
    """
    if current_role():
        return nullcontext()
    frames = list(IRBuilder.current().frames)
    loops = [place for place, frame in enumerate(frames) if hasattr(frame, "doms")]
    before = (statement for frame in frames[: loops[-1]] for statement in frame.stmts)
    if next(_landmarks(before), None) == _PRODUCT:
        keep_one_role()
    return T.ws_op(_PRODUCT)


def traces_bodies(what: str) -> bool:
    """Tells whether kernels are being traced. An eager `tilelang.jit` first looks for the shapes alone."""
    if Builder.current() is None:
        # By this error, `tilelang.jit` knows a function of the eager style.
        raise JITNoBuilderError(f"call {what} inside a T.prim_func or a tilelang.jit function")
    return not Builder.current().skip_kernel_ctx()


def keep_one_role() -> None:
    """Keeps TileLang from splitting the block, for work that goes by the threads' indices."""
    add_pass_configs({"tl.disable_warp_specialized": True})


def add_pass_configs(configs: dict[str, Any]) -> None:
    T.annotate_pass_configs({**(Builder.current().func_pass_configs or {}), **configs})


@contextmanager
def reading(release: Release = None) -> Iterator[None]:
    """Ends a product's reads with the fence that must lie between them and TMA's next write.

    A kernel that keeps its own stages gives their `release`. Otherwise TileLang places it.
    """
    with product() if release is None else nullcontext():
        yield
        T.evaluate(T.fence_proxy_async())
        if release is not None:
            release()


def _landmarks(statements: Iterable[Any]) -> Iterator[str]:
    """Lists the pipelined loops and the products in order. A loop of one turn is simplified away."""
    for each in statements:
        if isinstance(each, tirx.For) and "num_stages" in each.annotations and str(each.extent) != "1":
            yield "pipeline"
        elif isinstance(each, tirx.AttrStmt) and getattr(each.value, "value", None) == _PRODUCT:
            yield _PRODUCT
        else:
            parts = (getattr(each, name, None) for name in ("body", "then_case", "else_case"))
            yield from _landmarks([*getattr(each, "seq", ()), *(part for part in parts if part is not None)])
