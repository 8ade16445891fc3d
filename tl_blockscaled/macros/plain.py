"""Gives a bfloat16 operand the calls of a quantized one, so that a kernel's source serves both."""

from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout
from tvm.tirx import IntImm

from ..layouts import Index
from ..tiling import Tile, TileOperand
from ..toolchain.targets import VECTOR_BYTES
from .buffers import describe, named
from .fragments import TensorScale
from .operand import Operand, SharedOperand, static_k

_DTYPE = "bfloat16"
_VECTOR = VECTOR_BYTES // 2


def alloc_slabs(name: str, tile: TileOperand, stages: tuple[int, ...] = ()) -> Any:
    """Allocates a tile of bfloat16 in shared memory, laid out as wgmma reads it."""
    slabs = named(name, T.alloc_shared((*stages, tile.rows, tile.k), _DTYPE))
    T.annotate_layout({slabs: make_swizzled_layout(slabs)})
    return slabs


def plain_or_quantized(name: str, side: TileOperand, tile: Tile) -> Operand:
    return (Operand if side.atom.decoded else PlainOperand)(name, side, tile)


class PlainOperand(Operand):
    def codes(self, rows: Index, k: int) -> Any:
        """Gives the type of the parameter that takes the matrix."""
        if static_k(k) % _VECTOR:
            raise ValueError(f"{_DTYPE} rows must be a multiple of {_VECTOR} long, not {k}; pad them")
        return T.Tensor((rows, k), _DTYPE)

    def scales(self, rows: Index, k: int) -> Any:
        """Gives the type of a parameter that is never read, and takes None."""
        return T.Tensor((1,), "uint8")

    def alloc_stages(self, *stages: int) -> "SharedPlainOperand":
        return SharedPlainOperand(self, stages)


class SharedPlainOperand(SharedOperand):
    def __init__(self, operand: Operand, stages: tuple[int, ...]) -> None:
        self.operand, self.codes = operand, alloc_slabs(f"{operand.name}_shared", operand.tile, stages)

    def expect(self, codes: Any, scales: Any, block: Index, k_tile: Index) -> None:
        self.is_loaded = True

    def quantize(self, tile: Any, rule: str | None = None, tensor_scale: TensorScale = None) -> None:
        """Rounds `tile` to bfloat16."""
        self._check_tile(tile)
        if rule is not None or tensor_scale is not None:
            raise ValueError(f"operand {self.operand.name} is {_DTYPE}; leave rule and tensor_scale out")
        self.is_loaded = True
        for call in (T.sync_threads(), T.copy(tile, self.codes), T.fence_proxy_async(), T.sync_threads()):
            T.evaluate(call)

    def _copies(self, codes: Any, scales: Any, block: Index, k_tile: Index) -> list[tuple[Any, Any]]:
        tile, name = self.operand.tile, self.operand.name
        if codes.dtype != _DTYPE or len(codes.shape) != 2 or not isinstance(codes.shape[1], IntImm):
            raise TypeError(f"declare {codes.name} as mma.{name}.codes(rows, k), not {describe(codes)}")
        return [(codes[block * tile.rows, k_tile * tile.k], self.codes)]

    def _k_of(self, codes: Any) -> int:
        return int(codes.shape[1])

    def _value(self, row: Index, k: Index) -> Any:
        return self.codes[row, k]
