"""Lets a kernel write or read a quantized matrix in global memory, tile by tile."""

from dataclasses import replace
from typing import Any

import tilelang.language as T
import torch

from .. import tensor
from ..formats import Format, get_format
from ..integers import round_up
from ..layouts import Index
from ..tiling.walk import PIECE
from ..toolchain import get_arch
from . import codes as codecs
from .bits import WARP_LANES, variable
from .buffers import check_buffer, describe, is_like
from .fragments import TensorScale, encode_piece, for_each_piece, read_elements, scale_of_row, tile_shape
from .operand import static_k
from .source import importing
from .stores import scale_code, scale_dtype, store_words, stored_scale, zero_scales


class QuantizedMatrix:
    """Describes a [rows, k] matrix in any format, as a `QuantizedTensor` holds it. `rows` may be dynamic.

    `rule` and the bytes that result are those of `quantize`. The kernel is to be built for `arch`.
    """

    def __init__(self, format: str | Format, shape: tuple[Index, int], arch: str, rule: str | None = None):
        self.format, self.arch = get_format(format), get_arch(arch).name
        self.rule = self.format.resolve_rule(rule)
        self.rows, self.k = shape[0], static_k(shape[1])
        self._layout = tensor.scale_layout(self.format)
        self._scales_shape = (self.rows, self.format.blocks(self.k))

    def codes(self) -> Any:
        """Gives the type of the parameter that takes `QuantizedTensor.codes`."""
        return T.Tensor((self.rows, self.format.code_bytes(self.k)), "uint8")

    def scales(self) -> Any:
        """Gives the type of the parameter that takes `QuantizedTensor.scales`."""
        return T.Tensor((self._layout.size(self._scales_shape),), scale_dtype(self.format))

    def empty(
        self, device: torch.device | str, tensor_scale: tensor.TensorScale = None, rows: int | None = None
    ) -> tensor.QuantizedTensor:
        """Allocates a tensor for the kernel to fill. Call it on the host, with `rows` if they are dynamic."""
        rows = self.rows if rows is None else rows
        if not isinstance(rows, int):
            raise ValueError(f"the rows of this matrix are dynamic, {rows}; pass their number as rows=")
        self.format.check_tensor_scale(tensor_scale)
        shape, size = (rows, self.k), self._layout.size((rows, self._scales_shape[1]))
        codes = torch.empty((rows, self.format.code_bytes(self.k)), dtype=torch.uint8, device=device)
        scales = torch.empty(size, dtype=self.format.scale.dtype, device=device)
        checked = tensor.as_tensor_scale(tensor_scale, shape, codes.device)
        return tensor.QuantizedTensor(codes, scales, self.format, shape, checked)

    def quantize(
        self, tile: Any, codes: Any, scales: Any, row: Index, col: Index, tensor_scale: TensorScale = None
    ) -> None:
        """Stores a fragment or shared tile of floats from [row, col] on. All threads call it together.

        What lies past the matrix is left out, and the tiles at its edges zero the padding of the scales.
        NVFP4's `tensor_scale` is a value, by default one, or a vector with one for each row of the matrix.
        """
        self._check_tile(tile, col)
        self._check_parameters(codes, scales)
        self.format.check_tensor_scale(tensor_scale)

        def visit(values: Any, down: Index, across: Index, kept: Any) -> None:
            row_scale = scale_of_row(tensor_scale, row + down, self.rows)
            self.store_piece(values, codes, scales, row + down, col + across, row_scale, kept)

        for_each_piece(tile, visit)
        self._zero_padding(scales, row, col, tile_shape(tile))

    @T.inline
    def _zero_padding(self, scales: Any, row: Index, col: Index, shape: tuple[int, int]) -> None:
        """Zeroes the padding of the scales below and beside a tile, if it is at the matrix's edge."""
        rows, blocks = self._scales_shape
        all_rows, all_blocks = self._layout.padded_shape(self._scales_shape)
        share = variable(T.get_thread_binding()), T.get_thread_extents()[0]
        first, is_last = col // self._block, col + shape[1] >= self.k
        if max(self._layout.tile) > 1 and row < rows and col < self.k:
            if row + shape[0] >= rows:
                end = T.Select(is_last, all_blocks, first + shape[1] // self._block)
                zero_scales(scales, self._scales_shape, rows, all_rows, first, end, *share)
            if is_last:
                bottom = T.min(row + shape[0], rows)
                zero_scales(scales, self._scales_shape, row, bottom, blocks, int(all_blocks), *share)

    def dequantize(self, codes: Any, scales: Any, row: Index, col: Index, tile: Any) -> None:
        """Fills a fragment or shared tile with element x block scale from [row, col] on, and zeros beyond."""
        self._check_parameters(codes, scales)
        with importing(codecs.SOURCE), T.Parallel(*tile_shape(tile)) as (down, across):
            i, k = T.min(row + down, self.rows - 1), T.min(col + across, self.k - 1)
            stored = scales[self._scale_offset(i, k // self._block)]
            scale = codecs.decode_scale(self.format.scale, variable(scale_code(self.format, stored)))
            value = read_elements(self.format.element, codes, i, k)[0] * scale
            inside = (row + down < self.rows) & (col + across < self.k)
            T.buffer_store(tile, T.cast(T.Select(inside, value, T.float32(0)), tile.dtype), [down, across])

    @property
    def _block(self) -> int:
        """Counts the elements that share a scale. Lanes share a row as if it were a power of two long."""
        return self.format.block_size or max(PIECE, 1 << (self.k - 1).bit_length())

    def _scale_offset(self, row: Index, block: Index) -> Index:
        return self._layout.offset((T.cast(row, "int64"), block), self._scales_shape)

    @T.inline
    def store_piece(
        self, values: Any, codes: Any, scales: Any, row: Index, col: Index, tensor_scale: Any, kept: Any
    ) -> None:
        """Stores a thread's float32 local of 16 values, which it overwrites, from [row, col] on if `kept`.

        Where a block is longer, adjacent lanes hold the rest of it, and the whole warp must get here.
        """
        format = replace(self.format, block_size=self._block)
        if self.k % self._block != 0:
            for i in T.unroll(PIECE):
                values[i] = T.Select(col + i < self.k, values[i], T.float32(0))
        words, scale = encode_piece(format, self.rule, self.arch, values, tensor_scale)
        if kept and row < self.rows and col < self.format.padded(self.k):
            store_words(words, codes, row, col // PIECE)
            if col % self._block == 0:
                scales[self._scale_offset(row, col // self._block)] = stored_scale(format, scale)

    def _check_tile(self, tile: Any, col: Index) -> None:
        columns = tile_shape(tile)[1]
        if self.format.per_row and columns != self._block:
            raise ValueError(
                f"{self.format} has one scale for a row of {self.k}, so {tile.name} must be {self._block} "
                f"wide to hold it all, not {tile.shape[1]}"
            )
        if self.format.per_row and (self.k % PIECE or self.k > WARP_LANES * PIECE):
            raise ValueError(
                f"one warp quantizes a row of {self.format}, so k must be a multiple of {PIECE} up to "
                f"{WARP_LANES * PIECE}, not {self.k}; store floats and call quantize, or use mxfp8"
            )
        if columns % self._block:
            raise ValueError(
                f"rows of {tile.name} must be whole {self.format} blocks of {self._block}, not {columns} "
                f"elements; make them {round_up(columns, self._block)} wide"
            )
        if isinstance(col, int) and col % self._block:
            raise ValueError(f"a tile must start on a {self.format} block of {self._block}, not at {col}")

    def _check_parameters(self, codes: Any, scales: Any) -> None:
        for given, method in ((codes, self.codes), (scales, self.scales)):
            check_buffer(given)
            if not is_like(given, wanted := method()):
                raise TypeError(
                    f"declare {given.name} as this matrix's {method.__name__}(), which is "
                    f"{describe(wanted)}, not {describe(given)}"
                )
