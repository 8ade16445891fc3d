"""Finds the layers whose `weight` a model's own code reads, as Mamba's `dt_proj.weight @ x` does.

No sample input is at hand, so nothing is run. This walks the source of each `forward` and of what it calls,
and keeps for each variable the objects that it may hold. A read that it misses fails loudly, since no PyTorch
function takes a QuantizedTensor.
"""

import ast
import dis
import inspect
import linecache
import operator
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

Objects = list[Any]
Scope = dict[str, Objects]

_DESCRIPTIONS = ("dtype", "device", "shape", "ndim")
"""A quantized weight has these attributes of a tensor, so reading one does no harm."""
_INSPECTIONS = ("isinstance", "hasattr", "type")
_ITERATIONS = ("enumerate", "zip", "reversed", "list", "tuple", "iter")
_VIEWS = ("values", "items", "children", "named_children")
_EDITS = ("merge", "unmerge")
"""These methods are not followed. PEFT's `forward` calls them only for a layer that has been merged."""
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
}


def layers_read_by(model: torch.nn.Module) -> set[torch.nn.Module]:
    """Gives those that are read in inference, with the settings that the model's modules have now."""
    walk = _Walk()
    for module in model.modules():
        if module._modules:
            walk.call(module, [], {})
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            walk.call(hook, [[module]], {})
    return walk.read


class _Walk:
    def __init__(self) -> None:
        self.read: set[torch.nn.Module] = set()
        self._results: dict[object, Objects] = {}

    def call(self, callee: Any, args: list[Objects], kwargs: Scope) -> Objects:
        if isinstance(callee, torch.nn.Module):
            # A layer may read its own weight.
            is_followed = callee._modules or any(map(_modules_in, (*args, *kwargs.values())))
            callee, args = type(callee).forward if is_followed else None, [[callee], *args]
        elif isinstance(callee, MethodType):
            callee, args = callee.__func__, [[callee.__self__], *args]
        function = inspect.unwrap(callee) if isinstance(callee, FunctionType) else None
        # The fast paths of torch.nn step aside for a QuantizedTensor.
        if not isinstance(function, FunctionType) or str(function.__module__).startswith("torch."):
            return []
        code = function.__code__
        given = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False)) | kwargs
        scope = {name: modules for name, objects in given.items() if (modules := _modules_in(objects))}
        if not scope or function.__name__ in _EDITS:
            return []
        key = code, *((name, *map(id, modules)) for name, modules in scope.items())
        if key not in self._results:
            self._results[key] = []
            self._results[key] = _Body(self, function, scope).returned
        return self._results[key]


class _Body:
    """Follows one call of a function, and notes what it returns."""

    def __init__(self, walk: _Walk, function: FunctionType, scope: Scope) -> None:
        self._walk, self._function, self._scope = walk, function, scope
        self.returned: Objects = []
        for statement in _statements(function):
            self._visit(statement)

    def _visit(self, node: ast.AST) -> Objects:
        """Follows `node`, and gives the objects that it may stand for if it is an expression."""
        match node:
            case ast.Name(id=name):
                is_global = name not in self._function.__code__.co_varnames
                return self._scope.get(name, [self._function.__globals__.get(name)] if is_global else [])
            case ast.Constant(value=value):
                return [value]
            case ast.Attribute(value=ast.Attribute(attr="weight"), attr=name) if name in _DESCRIPTIONS:
                return []
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr=name):
                return self._inherited(name)
            case ast.Attribute(value=owner, attr=name):
                return [found for each in self._visit(owner) for found in self._attribute(each, name)]
            case ast.Subscript(value=container, slice=index):
                self._visit(index)
                return [found for each in self._visit(container) for found in _indexed(each, index)]
            case ast.Call():
                return self._call(node)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return [[found for item in items for found in self._visit(item)]]
            case ast.Assign(targets=targets, value=value):
                objects = self._visit(value)
                for target in targets:
                    self._bind(target, objects)
            case (
                ast.NamedExpr(target=target, value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                self._bind(target, objects := self._visit(value))
                return objects
            case ast.Return(value=ast.expr() as value):
                self.returned += self._visit(value)
            case ast.If() | ast.IfExp():
                return self._branches(node)
            case ast.For(target=target, iter=source) | ast.comprehension(target=target, iter=source):
                self._bind(target, [item for each in self._visit(source) for item in _items(each)])
                self._visit_parts(node)
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                for generator in node.generators:
                    self._visit(generator)
                self._visit_parts(node)
            case _:
                self._visit_parts(node)
        return []

    def _visit_parts(self, node: ast.AST) -> None:
        for part in ast.iter_child_nodes(node):
            self._visit(part)

    def _bind(self, target: ast.expr, objects: Objects) -> None:
        if isinstance(target, ast.Name):
            known = (*self._scope.get(target.id, ()), *objects)
            self._scope[target.id] = list(
                {id(each): each for each in known if not _is_setting(each)}.values()
            )
        elif isinstance(target, ast.Tuple | ast.List):
            unpacked = [
                item for each in objects for item in (each if isinstance(each, list | tuple) else [each])
            ]
            for part in target.elts:
                self._bind(part, unpacked)
        else:
            self._visit(target)

    def _attribute(self, owner: Any, name: str) -> Objects:
        if isinstance(owner, torch.nn.Module):
            if name == "weight":
                self._walk.read.add(owner)
            if name == "training":
                return [False]
            if name in owner._modules:
                return [owner._modules[name]]
        found = inspect.getattr_static(owner, name, None)
        if isinstance(found, property):
            return self._walk.call(found.fget, [[owner]], {})
        if isinstance(found, staticmethod):
            return [found.__func__]
        if isinstance(found, FunctionType) and inspect.getattr_static(type(owner), name, None) is found:
            # It may be handed to something else that calls it.
            self._walk.call(found := MethodType(found, owner), [], {})
        return [] if found is None else [found]

    def _inherited(self, name: str) -> Objects:
        selves = self._scope.get(next(iter(self._function.__code__.co_varnames), ""), [])
        found = ((vars(kind).get(name), each) for each in selves for kind in type(each).__mro__)
        return [MethodType(method, each) for method, each in found if isinstance(method, FunctionType)]

    def _call(self, node: ast.Call) -> Objects:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        if name in _INSPECTIONS:
            return []
        if isinstance(node.func, ast.Attribute) and node.func.attr in _VIEWS:
            return self._visit(node.func.value)
        args = [self._visit(each) for each in node.args]
        kwargs = {each.arg or "": self._visit(each.value) for each in node.keywords}
        if name in _ITERATIONS:
            return [each for objects in args for each in objects]
        if name == "getattr" and len(args) > 1:
            if names := [each for each in args[1] if isinstance(each, str)]:
                return [found for owner in args[0] for found in self._attribute(owner, names[0])]
            return [child for owner in _modules_in(args[0]) for child in owner.children()]
        return [found for callee in self._visit(node.func) for found in self._walk.call(callee, args, kwargs)]

    def _branches(self, node: ast.If | ast.IfExp) -> Objects:
        self._visit(node.test)
        truth = self._truth(node.test)
        taken = [
            branch for branch, when in ((node.body, True), (node.orelse, False)) if truth in (None, when)
        ]
        parts = [part for branch in taken for part in (branch if isinstance(branch, list) else [branch])]
        return [found for part in parts for found in self._visit(part)]

    def _truth(self, test: ast.expr) -> bool | None:
        """Evaluates a condition that settings alone decide, such as Bloom's `slow_but_exact`.

        Any other is None.
        """
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return None if (truth := self._truth(operand)) is None else not truth
            case ast.BoolOp(op=op, values=values):
                truths, decisive = list(map(self._truth, values)), isinstance(op, ast.Or)
                return decisive if decisive in truths else None if None in truths else not decisive
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _COMPARISONS:
                a, b = self._setting(left), self._setting(right)
                return _COMPARISONS[type(op)](a, b) if a is not None and type(a) is type(b) else None
        return None if (value := self._setting(test)) is None else bool(value)

    def _setting(self, node: ast.expr) -> Any:
        """Gives the value of a constant, or of a chain of attributes such as `self.config.rescale_every`."""
        if isinstance(node, ast.Constant):
            return node.value
        path: list[str] = []
        while isinstance(node, ast.Attribute):
            path, node = [node.attr, *path], node.value
        owners = self._scope.get(node.id, []) if isinstance(node, ast.Name) else []
        if len(owners) != 1:
            return None
        value = owners[0]
        for name in path:
            value = False if name == "training" else inspect.getattr_static(value, name, None)
        return value if _is_setting(value) else None


def _is_setting(value: Any) -> bool:
    return isinstance(value, bool | int | float | str)


def _modules_in(objects: Objects) -> list[torch.nn.Module]:
    return [each for each in objects if isinstance(each, torch.nn.Module)]


def _items(container: Any) -> Objects:
    if isinstance(container, torch.nn.Module):
        return list(container._modules.values())
    if isinstance(container, dict):
        return list(container.values())
    return list(container) if isinstance(container, list | tuple) else []


def _indexed(container: Any, index: ast.expr) -> Objects:
    items = _items(container)
    if isinstance(index, ast.Slice):
        return [items]
    try:
        key = ast.literal_eval(index)
        # A list here may hold all that its items could be, so positions in it mean nothing.
        return items if isinstance(container, list | tuple) or not items else [container[key]]
    except (ValueError, TypeError, LookupError):
        return items


def _statements(function: FunctionType) -> list[ast.stmt]:
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _bodies(source).get((code.co_name, code.co_firstlineno)) or _attribute_chains(code)


@lru_cache(maxsize=16)
def _bodies(source: str) -> dict[tuple[str, int], list[ast.stmt]]:
    """Gives the statements of each function in a file, by its name and its first line."""
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:
        return {}
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    return {
        (each.name, min((line.lineno for line in each.decorator_list), default=each.lineno)): each.body
        for each in functions
    }


def _attribute_chains(code: CodeType) -> list[ast.stmt]:
    """Finds each `self.a.b` in the bytecode of a function that has no source, as at a prompt."""

    def chains() -> Iterator[ast.expr]:
        chain: ast.expr | None = None
        for step in dis.get_instructions(code):
            if chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chain = ast.Attribute(chain, step.argval)
                continue
            if chain:
                yield chain
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            chain = ast.Name(names[-1]) if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF" else None

    return [ast.Expr(chain) for chain in chains()]
