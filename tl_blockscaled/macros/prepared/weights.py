"""Declares and stages weights that are repacked into strips."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tilelang.language as T
import torch

from ...layouts import Index
from ...layouts.strips import RECORD_K, STRIP_ROWS
from ...reference.strips import strips_of
from ...tensor import QuantizedTensor
from ...tiling.prepared import StripOperand
from ..buffers import check_buffer, describe, multiple_of, named, simplified
from ..loads import Axes, Window, axes_of
from ..operand import Operand, SharedOperand
from ..pieces import StoredMatrix
from ..storage import Storage
from ..swizzled import start_box

_LONGEST_BOX = 256


class PreparedWeights(Operand):
    """Declares weights as strips. Those hold the scales too, so the second parameter takes None."""

    tile: StripOperand

    def codes(self, rows: Axes, k: Index) -> Any:
        *leading, last = axes_of(rows)
        if self.storage != Storage():
            raise ValueError("prepared weights lie in strips; leave the Storage out, or `prepared`")
        if multiple_of(last) % STRIP_ROWS:
            # Such matrices share strips, so `batch` cannot pick one.
            leading, last = [], math.prod(axes_of(rows))
        strips, records, words = self.tile.decoding.strips.shape(last, k)
        return T.Tensor((*leading, simplified(strips), simplified(records), words), "uint32")

    def scales(self, rows: Axes, k: Index) -> Any:
        return T.Tensor((1,), "uint8")

    def arguments(self, x: QuantizedTensor | torch.Tensor) -> tuple[torch.Tensor, None]:
        self._check_kind(x)
        assert isinstance(x, QuantizedTensor)
        decoding, own = self.tile.decoding, getattr(x, "decoding", None)
        is_ready = own is not None and own.strips == decoding.strips and not own.folded
        strips = x.strips if is_ready else strips_of(x, decoding.strips, decoding.is_fp8)  # type: ignore[attr-defined]
        is_one_matrix = x.ndim == 2 or x.shape[-2] % STRIP_ROWS
        return strips if is_one_matrix else strips.unflatten(0, (*x.shape[:-2], -1)), None

    def matrix_of(self, codes: Any, scales: Any) -> StoredMatrix:
        check_buffer(codes)
        *leading, records, words = map(simplified, codes.shape)
        if codes.dtype != "uint32" or not leading or words != self.tile.decoding.strips.record_words:
            raise TypeError(f"declare {codes.name} as mma.{self.name}.codes(rows, k), not {describe(codes)}")
        return StoredMatrix(self.tile, math.prod(leading) * STRIP_ROWS, records * RECORD_K, None)

    def stored_axes(self, codes: Any) -> tuple[Index, ...]:
        return *codes.shape[:-3], codes.shape[-3] * STRIP_ROWS


class SharedStrips(SharedOperand):
    release_previous: Callable[[], None]
    """The pipeline sets this. A product calls it once no wgmma reads the stage before."""

    def __init__(self, operand: Operand, stages: tuple[int, ...]) -> None:
        super().__init__(operand, stages)
        if not stages:
            _refuse("go only through the stages of a Pipeline")
        assert isinstance(operand.tile, StripOperand)
        shape = operand.tile.decoding.strips.shape(*operand.tile.stored_shape)
        self.codes = named(f"{operand.name}_strips", T.alloc_shared((*stages, *shape), "uint32"))

    @classmethod
    def goes_by_tma(cls, window: Window) -> bool:
        if window.corner is None or not window.starts_on_a_tile or window.end is not None:
            _refuse("are loaded in whole tiles, with no gather, pages, first_row, rows or k")
        return True

    def start_load(self, barrier: Any, window: Window) -> None:
        assert window.corner is not None
        (*batch, row), codes = window.corner, window.codes
        if not batch and len(codes.shape) > 3:
            codes = T.Tensor((math.prod(codes.shape[:-2]), *codes.shape[-2:]), "uint32", codes.data)
        staged = in_boxes(self.codes)
        first = in_boxes(codes)[*batch, row // STRIP_ROWS, window.k_tile * staged.shape[-2], 0]
        start_box(barrier, first, staged, self.stage)

    def _store(
        self, row: Index, k: Index, words: Sequence[Any], scales: Sequence[Any], kept: Any = True
    ) -> None:
        _refuse("cannot be quantized in a kernel")

    def _value(self, row: Index, k: Index) -> Any:
        _refuse("can only be multiplied")


def in_boxes(strips: Any) -> Any:
    """Views [..., records, words] as TMA can take it: its boxes are at most 256 long."""
    *leading, records, words = strips.shape
    return strips if words <= _LONGEST_BOX else T.view(strips, (*leading, 2 * records, words // 2))


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"prepared weights {what}; use an atom that is found without prepared=True")
