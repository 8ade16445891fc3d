"""Traces code into a function that is thrown away, to learn what the real one will need."""

import math
from collections.abc import Callable
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script.builder import prim_func

from ...integers import round_up

_ALIGNMENT = 1024


def rehearse(emit: Callable[[], None]) -> Any:
    with IRBuilder() as builder, prim_func():
        emit()
    return builder.get()


def nodes_of(statement: Any) -> list[Any]:
    nodes: list[Any] = []
    tirx.stmt_functor.post_order_visit(statement, nodes.append)
    return nodes


def shared_bytes(func: Any) -> int:
    """Counts the shared memory that a function allocates, with each buffer on the widest boundary."""
    buffers = (each for node in nodes_of(func.body) for each in getattr(node, "alloc_buffers", ()))
    shared = (each for each in buffers if each.scope() in ("shared", "shared.dyn"))
    return sum(
        round_up(math.prod(map(int, each.shape)) * each.dtype.bits // 8, _ALIGNMENT) for each in shared
    )
