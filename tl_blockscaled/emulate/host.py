"""Runs TileLang's host function, so that arguments meet the checks that they would on a GPU."""

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..toolchain import get_arch
from .errors import NoModel
from .program import Program, Tree
from .tensor_map import encode_tensor_map


@dataclass(frozen=True)
class Call:
    """A kernel's name, and its arguments followed by its launch's sizes. A tensor map is bytes."""

    name: str
    values: Sequence[Any]


@dataclass
class _Slot:
    """Where the host function has a tensor map written."""

    content: bytes = b""


def _quotient(a: Any, b: Any) -> Any:
    return a / b if isinstance(a, float) else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _cast(dtype: str, value: Any) -> Any:
    if "float" in dtype:
        return torch.tensor(value, dtype=torch.float64).to(getattr(torch, dtype)).item()
    if dtype == "bool":
        return bool(value)
    least, count = _integers(dtype)
    return (int(value) - least) % count + least


def _integers(dtype: str) -> tuple[int, int]:
    """The least value of an integer type, and how many it has."""
    count = 2 ** int(dtype.partition("int")[2])
    return 0 if dtype.startswith("u") else -count // 2, count


def _check_fits(name: str, dtype: str, value: Any) -> None:
    """TileLang's host function would drop the high bits."""
    if isinstance(value, int) and "int" in dtype and _cast(dtype, value) != value:
        least, count = _integers(dtype)
        raise ValueError(
            f"{name} is {dtype}, from {least:,} to {least + count - 1:,}, and cannot be {value:,}"
        )


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name.lower())
        for name in ("Add", "Sub", "Mul", "EQ", "NE", "LT", "LE", "GT", "GE")
    },
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Div": _quotient,
    "Mod": lambda a, b: a - b * _quotient(a, b),
    "Min": min,
    "Max": max,
    "Not": operator.not_,
    "Cast": _cast,
    "BufferLoad": operator.getitem,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "sqrt": math.sqrt,
    "isnullptr": operator.not_,
    "reinterpret": lambda null: null,
    "tvm_struct_get": lambda structs, index, member: structs[index][member],
    "tvm_stack_alloca": lambda *_: _Slot(),
    "Array": lambda *items: items,
    **dict.fromkeys(("SeqStmt", "Evaluate", "AttrStmt", "DeclBuffer", "ret"), lambda *_: None),
}

# The members that tvm_struct_get numbers, and the type indices of TVM's calling convention.
_DATA, _SHAPE, _STRIDES, _NDIM, _TYPE_CODE = range(1, 6)
_BITS, _LANES, _BYTE_OFFSET, _DEVICE_ID, _DEVICE_TYPE = range(6, 11)
_TYPE_INDEX, _VALUE = 13, 15
_NONE, _INT, _BOOL, _FLOAT, _TENSOR = 0, 1, 2, 3, 7
_CUDA, _ROCM = 2, 10


def _argument(value: Any, address: int, device_type: int) -> dict[int, Any]:
    if isinstance(value, torch.Tensor):
        import tvm_ffi

        dtype = tvm_ffi.convert(value.dtype)
        tensor = {_DATA: address, _SHAPE: value.shape, _STRIDES: value.stride(), _NDIM: value.ndim}
        tensor |= {_TYPE_CODE: dtype.type_code, _BITS: dtype.bits, _LANES: dtype.lanes}
        return {
            _TYPE_INDEX: _TENSOR,
            _VALUE: [tensor | {_BYTE_OFFSET: 0, _DEVICE_ID: 0, _DEVICE_TYPE: device_type}],
        }
    for kind, index in ((type(None), _NONE), (bool, _BOOL), (int, _INT), (float, _FLOAT)):
        if isinstance(value, kind):
            return {_TYPE_INDEX: index, _VALUE: value}
    raise TypeError(f"a kernel takes tensors, numbers and None, not {type(value).__name__}")


@dataclass
class _Host:
    variables: dict[int, Any]
    calls: list[Call] = field(default_factory=list)

    def run(self, tree: Tree) -> Any:
        match tree:
            case ["Var", number]:
                return self.variables[number]
            case ["Bind" | "Let", ["Var", number], value, *body]:
                self.variables[number] = self.run(value)
                return self.run(body[0]) if body else None
            case ["Select" | "if_then_else" | "IfThenElse", condition, then, otherwise]:
                return self.run(then if self.run(condition) else otherwise)
            case ["And", a, b]:
                return self.run(a) and self.run(b)
            case ["Or", a, b]:
                return self.run(a) or self.run(b)
            case ["For", ["Var", number], first, extent, body]:
                for step in range(self.run(extent)):
                    self.variables[number] = self.run(first) + step
                    self.run(body)
            case ["AssertStmt", condition, error, message]:
                if not self.run(condition):
                    raise getattr(builtins, error, RuntimeError)("".join(self.run(message)))
            case ["tvm_call_packed", name, *arguments]:
                return self._call(name, [self.run(each) for each in arguments])
            case [kind, *parts]:
                if kind not in _FUNCTIONS:
                    raise NoModel.of(f"{kind} outside T.Kernel")
                return _FUNCTIONS[kind](*map(self.run, parts))
            case _:
                return tree

    def _call(self, name: str, values: list[Any]) -> int:
        if name == "__tvm_tensormap_create_tiled":
            values[0].content = encode_tensor_map(*values[1:])
        elif name != "__tvm_set_device":
            self.calls.append(
                Call(name, [each.content if isinstance(each, _Slot) else each for each in values])
            )
        return 0


def calls_of(program: Program, arguments: Sequence[Any], addresses: Sequence[int]) -> list[Call]:
    """The launches that these arguments lead to, given each tensor's address."""
    for each in zip(program.parameter_names, program.parameter_dtypes, arguments, strict=True):
        _check_fits(*each)
    device_type = _ROCM if get_arch(program.arch).is_amd else _CUDA
    values = [_argument(*each, device_type) for each in zip(arguments, addresses, strict=True)]
    # Parameters 1 and 2 of a host function are its arguments and their count.
    host = _Host({1: values, 2: len(arguments)})
    host.run(program.host)
    return host.calls
