"""Evaluates a C++ expression for many threads at once."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ._syntax import TYPE_BYTES, Expression, SourceError

WARP = 32

Integers = Any
"""One integer, or an array with one for each thread."""


@dataclass(frozen=True, eq=False)
class Pointer:
    buffer: str
    offset: Integers
    """In bytes."""
    element_bytes: int


@dataclass(frozen=True, eq=False)
class Loaded:
    """Whatever lies at `address`, less the bits that `mask` clears."""

    address: Pointer
    mask: Integers = -1


@dataclass(frozen=True, eq=False)
class Widened:
    """Four codes of `bits` from the bytes `address` to `end`, each `shift` bits up in a byte of its own."""

    address: Pointer
    end: Pointer
    bits: int
    shift: int = 0


class Computed:
    """A register that the kernel filled from other registers, and not from shared memory."""


Value = Integers | Pointer | Loaded | Widened

_UNARY: dict[str, Callable[..., Integers]] = {"-": operator.neg, "~": operator.invert, "!": np.logical_not}
_BINARY: dict[str, Callable[..., Integers]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: (a - np.fmod(a, b)) // b,  # C rounds towards zero.
    "%": np.fmod,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": np.logical_and,
    "||": np.logical_or,
}
_FUNCTIONS: dict[str, Callable[..., Integers]] = {"min": np.minimum, "max": np.maximum}


def evaluate(expression: Expression, look_up: Callable[[str], Value]) -> Value:
    operands = [evaluate(operand, look_up) for operand in expression.operands]
    match expression.kind, expression.text, operands:
        case "number", digits, _:
            return (int(digits, 0) + 2**63) % 2**64 - 2**63
        case "name", name, _:
            return look_up(name)
        case "cast", name, [Pointer() as pointer] if name.endswith("*"):
            return replace(pointer, element_bytes=TYPE_BYTES[name[:-1]])
        case "cast", name, [value] if name in TYPE_BYTES:
            narrow = f"{'u' if name.startswith('u') else 'i'}{TYPE_BYTES[name]}"
            return np.asarray(integers(value)).astype(narrow).astype(np.int64)
        case "index", _, [Pointer() as pointer, index]:
            return Loaded(_advance(pointer, index))
        case "index", _, [item, index] if callable(item):
            return sum(np.where(index == each, item(int(each)), 0) for each in np.unique(integers(index)))
        case "call", "__shfl_sync", [_, value, lane, _] if np.size(integers(value)) % WARP == 0:
            by_warp = np.reshape(integers(value), (-1, WARP))
            lanes = np.broadcast_to(integers(lane), by_warp.size).reshape(by_warp.shape)
            return np.take_along_axis(by_warp, lanes % WARP, 1).ravel()
        case "call", "tl::tl_shuffle_elect", []:
            return (integers(look_up("threadIdx.x")) % WARP == 0).astype(np.int64)
        case "call", "bs_tcgen05_address", [Pointer()]:
            return 0
        case "unary", "*", [Pointer() as pointer]:
            return Loaded(pointer)
        case "unary", "&", [Loaded(address)]:
            return address
        case "binary", "+", [Pointer() as pointer, index]:
            return _advance(pointer, index)
        case "binary", "&", [Loaded(address, mask), other]:
            return Loaded(address, mask & integers(other))
        case "call", "bs_widen4", [Pointer() as word, first]:
            return _widen(4, word, word, integers(first))
        case "call", "bs_widen6", [Pointer() as low, Pointer() as high, first] if low.buffer == high.buffer:
            return _widen(6, low, high, integers(first))
        case "binary", "<<", [Widened() as codes, shift]:
            return replace(codes, shift=codes.shift + constant(shift, "a shift of codes"))
        case "binary", "/" | "%", [_, divisor] if not np.all(integers(divisor)):
            raise SourceError("this divides by zero")
        case "select", _, _:
            return np.where(*map(integers, operands))
    function = {"unary": _UNARY, "binary": _BINARY, "call": _FUNCTIONS}.get(expression.kind, {})
    if expression.text not in function or (expression.kind == "call" and len(operands) != 2):
        raise SourceError(f"cannot evaluate the {expression.kind} {expression.text!r} on these operands")
    return np.asarray(function[expression.text](*map(integers, operands)), dtype=np.int64)


def integers(value: Value) -> Integers:
    if isinstance(value, Loaded | Widened):
        raise SourceError(f"an integer depends on the contents of {value.address.buffer}")
    if isinstance(value, Pointer):
        raise SourceError(f"expected an integer and found a pointer into {value.buffer}")
    if callable(value):
        raise SourceError("expected an integer and found an array")
    return value


def constant(value: Value, what: str) -> int:
    """`value`, which has to be the same in every thread."""
    each = np.ravel(integers(value))
    if (each != each[0]).any():
        raise SourceError(f"{what} differs between threads")
    return int(each[0])


def _advance(pointer: Pointer, elements: Value) -> Pointer:
    return replace(pointer, offset=pointer.offset + integers(elements) * pointer.element_bytes)


def _widen(bits: int, low: Pointer, high: Pointer, first: Integers) -> Widened:
    last = first + bits // 2 - 1
    end = np.where(last < 4, low.offset + last, high.offset + last - 4)
    return Widened(replace(low, offset=low.offset + first), replace(low, offset=end), bits)
