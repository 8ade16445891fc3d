"""Lets a kernel write or read a quantized matrix in global memory, tile by tile."""

from dataclasses import replace
from typing import Any

import tilelang.language as T
import torch
from tvm.tirx import PrimExpr

from .. import tensor
from ..formats import Format, Quantizer
from ..layouts import Index
from ..tiling.walk import PIECE
from ..toolchain import get_arch
from . import codes as codecs
from .bits import WARP_LANES, variable
from .buffers import check_buffer, describe, is_like
from .fragments import (
    BlockScales,
    TensorScale,
    encode_piece,
    quantize_tile,
    scale_of_block,
    tile_shape,
    zero_past,
)
from .source import importing
from .stochastic import Seed
from .stores import (
    read_element,
    scale_code,
    scale_dtype,
    scale_offset,
    store_words,
    stored_scale,
    zero_scales,
)
from .team import current_role, current_team


class QuantizedMatrix:
    """Lets a kernel write or read a quantized matrix in global memory, a tile at a time.

    The matrix has `shape`, whose sizes may be dynamic, and lies as a `QuantizedTensor` does. Its bytes are
    those that `tl_blockscaled.quantize` gives. Make it outside the kernel, for the `arch` that the kernel
    will be built for.

    `format` may be a `Quantizer`. If that transposes, then `shape`, tiles and their places are those of the
    input, and `rows` and `k` are those of the transpose that is stored.
    """

    def __init__(
        self,
        format: str | Format | Quantizer,
        shape: tuple[Index, Index],
        arch: str,
        rule: str | Quantizer | None = None,
    ) -> None:
        if len(shape) != 2:
            raise ValueError(
                f"shape must be (rows, columns), with any batch counted in the rows, not {shape!r}"
            )
        self.quantizer, self.arch = Quantizer.of(format, rule), get_arch(arch).name
        self.format, self.rule = self.quantizer.format, self.quantizer.rule
        self.rows, self.k = self.quantizer.oriented(*shape)
        if not isinstance(self.k, PrimExpr) and (not isinstance(self.k, int) or self.k <= 0):
            raise ValueError(f"k must be a positive int or dynamic, not {self.k!r}")
        if self.format.per_row and not isinstance(self.k, int):
            raise ValueError(f"{self.format} has one scale for a row, so its length cannot be dynamic")
        self._layout = tensor.scale_layout(self.format)
        self._scales_shape = (self.rows, self.format.blocks(self.k))

    def codes(self) -> Any:
        """Gives the type of the parameter that takes `QuantizedTensor.codes`."""
        return T.Tensor((self.rows, self.format.code_bytes(self.k)), "uint8")

    def scales(self) -> Any:
        """Gives the type of the parameter that takes `QuantizedTensor.scales`."""
        return T.Tensor((self._layout.size(self._scales_shape),), scale_dtype(self.format))

    def empty(
        self,
        device: torch.device | str,
        tensor_scale: tensor.TensorScale = None,
        rows: int | None = None,
        columns: int | None = None,
    ) -> tensor.QuantizedTensor:
        """Allocates a tensor for the kernel to fill. Call it on the host, with each size that is dynamic."""
        own = self.quantizer.oriented(self.rows, self.k)
        sizes = {"rows": own[0] if rows is None else rows, "columns": own[1] if columns is None else columns}
        for name, size in sizes.items():
            if not isinstance(size, int):
                raise ValueError(
                    f"the {name} of this matrix are dynamic, {size}; pass their number as {name}="
                )
        return empty_quantized(self.format, self.quantizer.oriented(*sizes.values()), device, tensor_scale)

    def quantize(
        self,
        tile: Any,
        codes: Any,
        scales: Any,
        row: Index,
        col: Index,
        tensor_scale: TensorScale = None,
        *,
        seed: Seed = None,
        block_scales: BlockScales = None,
    ) -> None:
        """Quantizes a fragment or shared tile of floats, and stores it from [row, col] on, neither negative.

        All threads call it together. What lies past the matrix is left out, and the tiles at its edges zero
        the padding of the scales. NVFP4's `tensor_scale` is a value, by default one, or a vector with one for
        each stored row. A `Quantizer` may need an integer `seed`, or `block_scales`, which is a value or a
        matrix with a float for each block.
        """
        if (role := current_role()) and role.has_experts:
            raise ValueError(
                "a QuantizedMatrix stores whole tiles, which would overwrite other experts' rows; use an "
                "Output, or store floats where job.has_row and job.has_column hold"
            )
        self._check_whole_row(tile)
        self._check_parameters(codes, scales)
        oriented = self.quantizer.oriented
        top, left = oriented(row, col)

        def store(words: Any, scale: Any, down: Index, across: Index, kept: Any) -> None:
            self._store(words, scale, codes, scales, top + down, left + across, kept)

        inputs = {"seed": seed, "block_scales": block_scales, "shape": oriented(self.rows, self.k)}
        quantize_tile(self._by_blocks, self.arch, tile, store, tensor_scale, origin=(row, col), **inputs)
        self._zero_padding(scales, top, left, oriented(*tile_shape(tile)))

    def dequantize(self, codes: Any, scales: Any, row: Index, col: Index, tile: Any) -> None:
        """Fills a fragment or shared tile with element x block scale from [row, col] on, and zeros beyond."""
        self._check_parameters(codes, scales)
        with importing(codecs.SOURCE), T.Parallel(*tile_shape(tile)) as (down, across):
            line, position = self.quantizer.oriented(row + down, col + across)
            i, k = variable(T.min(line, self.rows - 1)), variable(T.min(position, self.k - 1))
            stored = scales[self._scale_offset(i, k // self._block)]
            code = variable(scale_code(self.format, stored))
            element = read_element(self.format.element, codes, i, k)
            if self.format.has_zero_points:
                element -= codecs.decode_zero_point(code)
            value = element * codecs.decode_scale(self.format.scale, code)
            inside = (line < self.rows) & (position < self.k)
            T.buffer_store(tile, T.cast(T.Select(inside, value, T.float32(0)), tile.dtype), [down, across])

    def store_piece(
        self,
        values: Any,
        codes: Any,
        scales: Any,
        row: Index,
        col: Index,
        tensor_scale: Any,
        kept: Any,
        *,
        seed: Seed = None,
        block_scales: BlockScales = None,
    ) -> None:
        """Stores a thread's float32 local of 16 values, which it overwrites, from [row, col] on if `kept`.

        The place is in the stored matrix. Where a block is longer, adjacent lanes hold the rest of it, and
        the whole warp must get here.
        """
        quantizer = self._by_blocks
        zero_past(values, col, self.k, self._block)
        given = scale_of_block(quantizer, block_scales, (row, col), (self.rows, self.k))
        inputs = {"seed": seed, "place": (row, col), "block_scale": given}
        words, scale = encode_piece(quantizer, None, self.arch, values, tensor_scale, **inputs)
        self._store(words, scale, codes, scales, row, col, kept)

    @T.inline
    def _store(
        self, words: Any, scale: Any, codes: Any, scales: Any, row: Index, col: Index, kept: Any
    ) -> None:
        if kept and row < self.rows and col < self.format.padded(self.k):
            store_words(words, codes, row, col // PIECE)
            if col % self._block == 0:
                scales[self._scale_offset(row, col // self._block)] = stored_scale(self.format, scale)

    @T.inline
    def _zero_padding(self, scales: Any, row: Index, col: Index, shape: tuple[int, int]) -> None:
        """Zeroes the padding of the scales below and beside a tile, if it is at the matrix's edge."""
        rows, blocks = self._scales_shape
        all_rows, all_blocks = self._layout.padded_shape(self._scales_shape)
        share = variable(T.get_thread_binding()), current_team().threads
        first, is_last = col // self._block, col + shape[1] >= self.k
        if max(self._layout.tile) > 1 and row < rows and col < self.k:
            if row + shape[0] >= rows:
                end = T.Select(is_last, all_blocks, first + shape[1] // self._block)
                zero_scales(scales, self._scales_shape, rows, all_rows, first, end, *share)
            if is_last:
                bottom = T.min(row + shape[0], rows)
                zero_scales(scales, self._scales_shape, row, bottom, blocks, all_blocks, *share)

    @property
    def _block(self) -> int:
        """Counts the elements that share a scale. Lanes share a row as if it were a power of two long."""
        return self.format.block_size or max(PIECE, 1 << (self.k - 1).bit_length())

    @property
    def _by_blocks(self) -> Quantizer:
        return replace(self.quantizer, format=replace(self.format, block_size=self._block))

    def _scale_offset(self, row: Index, block: Index) -> Index:
        return scale_offset(self._layout, (T.cast(row, "int64"), block), self._scales_shape)

    def _check_whole_row(self, tile: Any) -> None:
        length = self.quantizer.oriented(*tile_shape(tile))[1]
        if self.format.per_row and length != self._block:
            raise ValueError(
                f"{self.format} has one scale for a row of {self.k}, so {tile.name} must be {self._block} "
                f"{'tall' if self.quantizer.transposed else 'wide'} to hold it all, not {length}"
            )
        if self.format.per_row and (self.k % PIECE or self.k > WARP_LANES * PIECE):
            raise ValueError(
                f"one warp quantizes a row of {self.format}, so k must be a multiple of {PIECE} up to "
                f"{WARP_LANES * PIECE}, not {self.k}; store floats and call quantize, or use mxfp8"
            )

    def _check_parameters(self, codes: Any, scales: Any) -> None:
        for given, method in ((codes, self.codes), (scales, self.scales)):
            check_buffer(given)
            if not is_like(given, wanted := method()):
                raise TypeError(
                    f"declare {given.name} as this matrix's {method.__name__}(), which is "
                    f"{describe(wanted)}, not {describe(given)}"
                )


def empty_quantized(
    format: Format, shape: tuple[int, int], device: torch.device | str, tensor_scale: tensor.TensorScale
) -> tensor.QuantizedTensor:
    format.check_tensor_scale(tensor_scale)
    rows, k = shape
    codes = torch.empty((rows, format.code_bytes(k)), dtype=torch.uint8, device=device)
    size = tensor.scale_layout(format).size((rows, format.blocks(k)))
    scales = torch.empty(size, dtype=format.scale.dtype, device=device)
    checked = tensor.as_tensor_scale(tensor_scale, shape, codes.device)
    return tensor.QuantizedTensor(codes, scales, format, shape, checked)
