"""Finds, in the source of a module's `forward`, the layers that it calls on one and the same tensor."""

import ast
import inspect
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

import torch

from ..nn.linear import Linear
from .overriding import own_class

_DESCRIPTIONS = ("shape", "size", "dtype", "device", "ndim", "dim")
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)


def layers_with_one_input(module: torch.nn.Module) -> list[list[str]]:
    """Groups the names of quantized layers that are always called together, on one unchanged tensor."""
    layers = frozenset(name for name, child in module._modules.items() if type(child) is Linear)
    code = getattr(inspect.unwrap(own_class(module).forward), "__code__", None) if len(layers) > 1 else None
    return _groups_in(code, layers) if code else []


@lru_cache(maxsize=256)
def _groups_in(code: CodeType, layers: frozenset[str]) -> list[list[str]]:
    try:
        source = inspect.getsource(code)
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return []
    function = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    if function is None or not code.co_argcount:
        return []
    names = {f"{code.co_varnames[0]}.{name}": name for name in layers}
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
    called: dict[ast.AST, str] = {call: name for call in calls if (name := names.get(ast.unparse(call.func)))}
    # A layer that is also called elsewhere would there multiply by its fellows' weights for nothing.
    sites = Counter(called.values())
    groups = ([name for name in run if sites[name] == 1] for run in _runs(function.body, called))
    return [group for group in groups if len(group) > 1]


def _runs(block: list[ast.stmt], called: dict[ast.AST, str]) -> Iterator[list[str]]:
    """A run of calls on a variable ends at any other use of it, and at anything that is done in place."""
    runs: dict[str, list[str]] = {}

    def visit(node: ast.AST, is_certain: bool) -> Iterator[list[str]]:
        match node:
            case ast.Call(args=[ast.Name(id=variable)], keywords=[]) if node in called:
                if is_certain:
                    runs.setdefault(variable, []).append(called[node])
            case ast.Attribute(value=ast.Name(), attr=name) if name in _DESCRIPTIONS:
                pass
            case ast.Name(id=variable):
                yield runs.pop(variable, [])
            case _:
                parts = (
                    [node.value, *node.targets]
                    if isinstance(node, ast.Assign)
                    else ast.iter_child_nodes(node)
                )
                for part in parts:
                    yield from visit(part, is_certain and not isinstance(node, _CONDITIONAL))
                # Another name may stand for the same tensor.
                while runs and _works_in_place(node):
                    yield runs.popitem()[1]

    for statement in block:
        yield from visit(statement, isinstance(statement, _SIMPLE))
        if isinstance(statement, ast.If | ast.With):
            yield from _runs(statement.body, called)
            yield from _runs(getattr(statement, "orelse", []), called)
    yield from runs.values()


def _works_in_place(node: ast.AST) -> bool:
    match node:
        case ast.AugAssign() | ast.Subscript(ctx=ast.Store()) | ast.keyword(arg="out" | "inplace"):
            return True
        case ast.Attribute(attr=name):
            return name.endswith("_") and not name.endswith("__")
    return False
