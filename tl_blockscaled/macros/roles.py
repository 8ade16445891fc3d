"""Keeps TileLang's warp specialisation from breaking a product.

It splits a block at its first pipelined loop, and runs all that comes before on the loading threads too.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import tilelang.language as T
from tilelang.language.eager.builder import Builder
from tvm import tirx
from tvm.script.ir_builder import IRBuilder

_PRODUCT = "read_stage"


def product() -> Any:
    """A context that makes one statement of a product's reads: they share one wait, and one release."""
    frames = list(IRBuilder.current().frames)
    loops = [place for place, frame in enumerate(frames) if hasattr(frame, "doms")]
    before = (statement for frame in frames[: loops[-1]] for statement in frame.stmts)
    if next(_landmarks(before), None) == _PRODUCT:
        T.annotate_pass_configs(
            {**(Builder.current().func_pass_configs or {}), "tl.disable_warp_specialized": True}
        )
    return T.ws_op(_PRODUCT)


@contextmanager
def reading() -> Iterator[None]:
    """Like `product`, and it ends on the fence that must lie between those reads and TMA's next write."""
    with product():
        yield
        T.evaluate(T.fence_proxy_async())


def _landmarks(statements: Iterable[Any]) -> Iterator[str]:
    """The pipelined loops and the products, in order. A loop of one turn is simplified away."""
    for each in statements:
        if isinstance(each, tirx.For) and "num_stages" in each.annotations and str(each.extent) != "1":
            yield "pipeline"
        elif isinstance(each, tirx.AttrStmt) and getattr(each.value, "value", None) == _PRODUCT:
            yield _PRODUCT
        else:
            parts = (getattr(each, name, None) for name in ("body", "then_case", "else_case"))
            yield from _landmarks([*getattr(each, "seq", ()), *(part for part in parts if part is not None)])
