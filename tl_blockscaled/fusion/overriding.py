"""Gives a module other methods by a subclass, so that it keeps its identity, its hooks and its name."""

from functools import cache
from types import MethodType
from typing import Any

import torch


class Override:
    """A subclass defines methods, and may call the module's own with `super()`."""

    _fusion: Any
    """What those methods need to know of the module."""

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        # pickle finds a class by its name, which this one has only borrowed.
        return _blank, type(self).__bases__, self.__getstate__()


def override(module: torch.nn.Module, kind: type, fusion: object = None) -> None:
    """`kind` is a subclass of `Override`."""
    base: type = type(module)
    vars(module)["_fusion"] = fusion
    _change_class(module, _subclass(kind, base))


def own_class(module: torch.nn.Module) -> Any:
    """Gives the class that the module had before any `override`."""
    return type(module).__bases__[1] if isinstance(module, Override) else type(module)


def restore_class(module: torch.nn.Module) -> None:
    if isinstance(module, Override):
        del vars(module)["_fusion"]
        _change_class(module, own_class(module))


def _change_class(module: torch.nn.Module, kind: Any) -> None:
    module.__class__ = kind
    # accelerate keeps the bound `forward` that it wraps, and puts it on the module when its hook is removed.
    for name in {"_old_forward", "forward"} & vars(module).keys():
        if isinstance(vars(module)[name], MethodType):
            vars(module)[name] = MethodType(kind.forward, module)


@cache
def _subclass(kind: type, base: type) -> type:
    # transformers and accelerate know modules by their classes' names.
    return type(base.__name__, (kind, base), {"__module__": base.__module__})


def _blank(kind: type, base: type) -> object:
    return object.__new__(_subclass(kind, base))
