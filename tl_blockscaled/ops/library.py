"""Registers ops as `torch.ops.tl_blockscaled.*`, so that torch.compile and torch.export can hold them.

An op is made from annotated functions that take quantized tensors as they are:

    _SCALE = Op("scale", _scale, fake=_empty_result)

    def scale(q: QuantizedTensor, by: float) -> torch.Tensor:
        return _SCALE(q, by) if needs_op(q, None) else _scale(q, by)

Eager calls go around it, since the dispatcher would cost them more than a small kernel takes.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, get_type_hints

import torch
from torch._C import _are_functorch_transforms_active
from torch.compiler import is_compiling
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..formats import Format
from ..formats.format import format_key, format_of_key
from ..tensor import QuantizedTensor, TensorScale, scale_layout
from .operands import Activations
from .repacked import RepackedTensor

_LIBRARY = torch.library.Library("tl_blockscaled", "DEF")

Changed = Annotated[torch.Tensor, "changed"]
"""An op writes to a parameter of this type. It may have one, and then returns nothing."""

_OPERAND, _FORMAT = "Tensor[] {0}, str {0}_form", "str {0}_key"
_SCHEMAS: dict[object, str] = {
    QuantizedTensor: _OPERAND,
    Activations: _OPERAND,
    Format: _FORMAT,
    torch.Tensor: "Tensor {0}",
    Changed: "Tensor(a!) {0}",
    torch.Tensor | None: "Tensor? {0}",
    torch.dtype: "ScalarType {0}",
    **{kind: f"{kind.__name__} {{0}}" for kind in (bool, int, float, str)},
    **{kind | None: f"{kind.__name__}? {{0}}" for kind in (float, str)},
    # As a plain int, each new value would be compiled anew.
    int | None: "SymInt? {0}",
}
_RESULTS: dict[object, str] = {torch.Tensor: "Tensor", list[torch.Tensor]: "Tensor[]", type(None): "()"}
_PLAIN = "plain"

Gradients = dict[str, torch.Tensor | None]


class Op:
    """Puts `run` behind the dispatcher. It takes positional arguments, and returns none of them.

    `fake` takes the same ones, checks them, and returns empty tensors like the results of `run`.

    `backward(grad, needed, *saved)` returns gradients by name, for the parameters named in `needed`. It gets
    the arguments named in `saves`, and is traced, so it must call ops and not the functions behind them.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        backward: Callable[..., Gradients] | None = None,
        saves: Sequence[str] = (),
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        hints = get_type_hints(run, include_extras=True)
        result = _RESULTS[hints.pop("return")]
        self._schemas = {parameter: _SCHEMAS[hint] for parameter, hint in hints.items()}
        parameters = ", ".join(schema.format(parameter) for parameter, schema in self._schemas.items())
        _LIBRARY.define(f"{name}({parameters}) -> {result}", tags=(torch.Tag.pt2_compliant_tag, *tags))
        self.overload = getattr(getattr(torch.ops, _LIBRARY.ns), name).default
        _LIBRARY.impl(name, lambda *flat: run(**self._rebuilt(flat)), "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, lambda *flat: fake(**self._rebuilt(flat)), lib=_LIBRARY)
        if backward is None:
            _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        else:
            self._register_backward(backward, saves)

    def __call__(self, *arguments: Any) -> Any:
        return self.overload(*self.flattened(*arguments))

    def flattened(self, *arguments: Any) -> list[Any]:
        """Gives the arguments of `overload`."""
        flat: list[Any] = []
        for (name, schema), argument in zip(self._schemas.items(), arguments, strict=True):
            if schema == _OPERAND:
                flat.extend(_flatten_operand(name, argument))
            else:
                flat.append(format_key(argument) if schema == _FORMAT else argument)
        return flat

    def _rebuilt(self, flat: Iterable[Any]) -> dict[str, Any]:
        values, arguments = iter(flat), {}
        for name, schema in self._schemas.items():
            value = next(values)
            if schema == _OPERAND:
                value = _unflatten_operand(value, next(values))
            arguments[name] = format_of_key(value) if schema == _FORMAT else value
        return arguments

    def _register_backward(self, backward: Callable[..., Gradients], saves: Sequence[str]) -> None:
        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            arguments = self._rebuilt(inputs)
            ctx.needed = {name for name, value in arguments.items() if getattr(value, "requires_grad", False)}
            ctx.parts = {
                name: len(_flatten_operand(name, arguments[name])[0])
                for name, schema in self._schemas.items()
                if schema == _OPERAND
            }
            leaves, ctx.structure = tree_flatten([arguments[name] for name in saves])
            ctx.constants = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
            ctx.save_for_backward(*(None if i in ctx.constants else leaf for i, leaf in enumerate(leaves)))

        def differentiate(ctx: Any, grad: Any) -> tuple[Any, ...]:
            leaves = [ctx.constants.get(i, leaf) for i, leaf in enumerate(ctx.saved_tensors)]
            gradients = backward(grad, ctx.needed, *tree_unflatten(leaves, ctx.structure))
            flat: list[Any] = []
            for name in self._schemas:
                # Only a plain operand, which has one part, has a gradient.
                gradient = gradients.get(name)
                flat.extend(([gradient] * ctx.parts[name], None) if name in ctx.parts else (gradient,))
            return tuple(flat)

        torch.library.register_autograd(self.overload, differentiate, setup_context=save, lib=_LIBRARY)


def needs_op(x: Any, emulate: str | None) -> bool:
    """Tells whether a call on `x` must go through its registered op.

    A trace needs that. So does a kernel under `torch.func`, whose tensors have no memory until the
    dispatcher unwraps them.
    """
    if is_compiling():
        return True
    return _are_functorch_transforms_active() and (emulate is not None or x.device.type != "cpu")


def tensor_or_number(scale: TensorScale) -> tuple[torch.Tensor | None, float | None]:
    """An op takes a tensor scale as two arguments, since a schema has no unions."""
    return (None, float(scale)) if isinstance(scale, int | float) else (scale, None)


def joined_scale(tensor: torch.Tensor | None, number: float | None) -> TensorScale:
    """Undoes `tensor_or_number`."""
    return number if tensor is None else tensor


def empty_parts(
    x: torch.Tensor, format: Format, tensor_scale: torch.Tensor | None, **_: object
) -> list[torch.Tensor]:
    """Gives empty tensors like the parts of `x` once it is quantized."""
    *leading, k = x.shape
    scale_count = scale_layout(format).size((math.prod(leading), format.blocks(k)))
    parts = [
        x.new_empty((*leading, format.code_bytes(k)), dtype=torch.uint8),
        x.new_empty((scale_count,), dtype=format.scale.dtype),
    ]
    if format.has_tensor_scale:
        is_scalar = tensor_scale is None or tensor_scale.numel() == 1
        parts.append(x.new_empty(() if is_scalar else leading, dtype=torch.float32))
    return parts


def _flatten_operand(name: str, operand: Activations) -> tuple[list[torch.Tensor], str]:
    if isinstance(operand, QuantizedTensor):
        return operand._flatten()
    if not isinstance(operand, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor or a QuantizedTensor, not {type(operand).__name__}")
    return [operand], _PLAIN


def _unflatten_operand(parts: list[torch.Tensor], form: str) -> Activations:
    if form == _PLAIN:
        return parts[0]
    return (RepackedTensor if form.startswith(RepackedTensor.FORM) else QuantizedTensor)._unflatten(
        parts, form
    )
