"""The proxy fences that TileLang leaves out, added just before the TIR is printed.

TMA and wgmma reach shared memory through the async proxy, and all else through the generic one. A barrier
alone does not order a generic access before an asynchronous one.
"""

from typing import Any

_SPECIALISED = "kWarpSpecializationScope"
_FENCE = "tl.fence_proxy_async"
_STATEMENTS = ["tirx.Evaluate", "tirx.BufferStore", "tirx.Bind"]


def mended(device_mod: Any) -> Any:
    from tilelang import tvm

    functions = {name: each.with_body(_mended(each.body)) for name, each in device_mod.functions.items()}
    return tvm.IRModule(functions, attrs=device_mod.attrs)


def _mended(body: Any) -> Any:
    nodes = _nodes(body)
    # A kernel that runs its own barriers is left as it was written.
    if any(getattr(node, "attr_key", None) == _SPECIALISED for node in nodes):
        body = _fence_releases(body)
    if any("wgmma" in name or "tma_store" in name for name in map(_called, nodes)):
        body = _fence_copies(body)
    return body


def _fence_releases(body: Any) -> Any:
    """Warp specialisation's consumers read a stage, and then release it for TMA to refill."""
    from tvm import tirx

    is_due = False

    def visit(statement: Any) -> Any:
        nonlocal is_due
        name = _called(statement)
        if name.endswith("ptx_arrive_barrier") and is_due:
            is_due = False
            return tirx.SeqStmt([_fence(), statement])
        if name == _FENCE:
            is_due = False
        elif "wgmma" not in name and "tma_" not in name:
            is_due = is_due or any(map(_is_in_shared_memory, _nodes(statement)))
        return None

    return tirx.stmt_functor.ir_transform(body, None, visit, _STATEMENTS)


def _fence_copies(body: Any) -> Any:
    """cp.async writes through the generic proxy."""
    from tvm import tirx

    def visit(statement: Any) -> Any:
        return tirx.SeqStmt([statement, _fence()]) if _called(statement).endswith("ptx_wait_group") else None

    return tirx.stmt_functor.ir_transform(body, None, visit, _STATEMENTS)


def _fence() -> Any:
    from tvm import ir, tirx

    return tirx.Evaluate(tirx.Call("handle", ir.Op.get(_FENCE), []))


def _called(node: Any) -> str:
    """The intrinsic that a statement calls, if it is such a statement."""
    from tvm import tirx

    return node.value.op.name if isinstance(node, tirx.Evaluate) and isinstance(node.value, tirx.Call) else ""


def _is_in_shared_memory(node: Any) -> bool:
    pointer = node.buffer.data if hasattr(node, "buffer") else node
    scope = getattr(getattr(pointer, "type_annotation", None), "storage_scope", None)
    return scope in ("shared", "shared.dyn")


def _nodes(statement: Any) -> list[Any]:
    from tvm import tirx

    nodes: list[Any] = []
    tirx.stmt_functor.post_order_visit(statement, nodes.append)
    return nodes
