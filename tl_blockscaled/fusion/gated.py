"""Finds gated MLPs by running their `forward` on symbols, and makes gate, up and activation one kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from ..formula import Formula
from ..nn.linear import Linear
from ..nn.module import under_autocast
from .joined import Whole, join, joinable
from .overriding import Override, override

_INPUT, _OUTPUT = object(), object()
_SETTINGS = (bool, int, float, str, type(None))


class _Mlp(NamedTuple):
    """An MLP whose `forward` is `down(formula(gate(x), up(x)))`, while its attributes stay as in `read`."""

    gate: str
    whole: Whole
    down: str
    read: tuple[tuple[str, Any], ...]
    """Each attribute that `forward` read, with its value. The one kernel stands in for the modules here."""


class _GatedForward(Override):
    _fusion: _Mlp

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        mlp = self._fusion
        gate, whole = getattr(self, mlp.gate), mlp.whole
        if len(args) == 1 and not kwargs and whole.inputs_agree and _is_as_traced(self, mlp):
            x = under_autocast(args[0])
            hidden = gate._product_with(x, whole._weight_for(x), whole.joined_bias(), x.dtype, whole.gate)
            return getattr(self, mlp.down)(hidden)
        whole.sharing.open()
        try:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        finally:
            whole.sharing.close()


def fuse_gated(module: torch.nn.Module) -> bool:
    """Fuses the module if it is a gated MLP. Says whether it is fused now."""
    if isinstance(module, Override):
        return isinstance(module, _GatedForward)
    if sum(type(child) is Linear for child in module.children()) < 2:
        return False
    trace = _Trace(module)
    try:
        formula = Formula.trace(trace.hidden, 2)
    except Exception:  # Any other `forward` fails on the symbols, each in its own way.
        return False
    gate, up = trace.layers
    if not any(joinable(trace.layers)) or gate.out_features != up.out_features:
        return False
    # Each further reference to a child would be a guard that a compiled model checks on every call.
    name = next(name for name, child in trace.read.items() if child is gate)
    mlp = _Mlp(name, join(trace.layers, formula), trace.down, tuple(trace.read.items()))
    override(module, _GatedForward, mlp)
    return True


def _is_as_traced(module: Any, mlp: _Mlp) -> bool:
    """Says whether the one kernel still serves. An adapter or a hook on a child needs that child's output."""
    for name, value in mlp.read:
        if getattr(module, name) is not value or (isinstance(value, torch.nn.Module) and _is_watched(value)):
            return False
    return True


def _is_watched(module: Any) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks
    # accelerate's `forward` only brings the input to the device that the MLP's own has brought it to.
    is_patched = "forward" in module.__dict__ and "_hf_hook" not in module.__dict__
    return bool(hooks or module._backward_hooks or module._backward_pre_hooks or is_patched)


class _StandIn:
    """Takes the place of `self`, so that a `forward` can change nothing, and all that it reads is known."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        vars(self)["_StandIn__read"] = read

    def __getattr__(self, name: str) -> Any:
        return self.__read(name)

    def __setattr__(self, name: str, _: object) -> NoReturn:
        raise TypeError(f"it sets {name}")


class _Trace:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._symbols: list[Any] = []
        self._hidden: Any = None
        self.layers: list[Any] = []
        self.down = ""
        self.read: dict[str, Any] = {}

    def hidden(self, gate: Any, up: Any) -> Any:
        self._symbols = [gate, up]
        result = type(self._module).forward(_StandIn(self._attribute), _INPUT)
        if result is not _OUTPUT or len(self.layers) != 2:
            raise TypeError("it is no gated MLP")
        return self._hidden

    def _attribute(self, name: str) -> Any:
        if (child := self._module._modules.get(name)) is not None:
            return lambda x: self._call(name, child, x)
        self.read[name] = _setting(self._module, name)
        return self.read[name]

    def _call(self, name: str, child: torch.nn.Module, x: Any) -> Any:
        if self.down:
            raise TypeError("it goes on after the last layer")
        if x is not _INPUT and (isinstance(child, torch.nn.Linear) or child._modules):
            self.down, self._hidden = name, x
            return _OUTPUT
        self.read[name] = child
        if x is _INPUT:
            self.layers.append(child)
            return self._symbols[len(self.layers) - 1]
        return type(child).forward(_StandIn(lambda key: _fixed_setting(child, key)), x)


def _setting(module: torch.nn.Module, name: str) -> Any:
    value = vars(module)[name]
    if not isinstance(value, _SETTINGS) and not callable(value):
        raise TypeError(f"{name} may change unseen")
    return value


def _fixed_setting(activation: torch.nn.Module, name: str) -> Any:
    if name == "training":
        raise TypeError("it depends on the mode")
    return _setting(activation, name)
