"""Declares A or B of a `BlockMma`, and says what all tiles of one in shared memory have in common."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import tilelang.language as T
import torch
from tvm.ir import PrimExpr

from ..atoms.operand import REGISTER_BYTES
from ..formats import Quantizer
from ..integers import ceil_div
from ..layouts import Index
from ..tensor import QuantizedTensor, aligned
from ..tiling import Tile, TileOperand
from ..toolchain.targets import VECTOR_BYTES
from . import codes as codecs
from . import held, passes
from .bits import bits_of, elements_of
from .buffers import alloc_words, check_buffer, describe, has_shape, is_equal, is_like, simplified
from .fragments import BlockScales, TensorScale, for_each_piece, quantize_tile, tile_shape
from .loads import Axes, Loads, Window, axes_of
from .pieces import StoredMatrix
from .source import importing
from .stochastic import Seed
from .storage import Storage
from .team import current_team


@dataclass(frozen=True)
class Operand:
    """Declares the kernel parameters of A or B, and allocates its tiles. `mma.a` and `mma.b` are such."""

    name: str
    tile: TileOperand
    whole_tile: Tile
    kind: type["SharedOperand"] = field(repr=False)
    storage: Storage = field(default_factory=Storage)
    _declared: list[StoredMatrix] = field(default_factory=list, compare=False, repr=False)
    """A parameter's shape does not tell whose it is, nor how many rows column-major codes have."""

    def codes(self, rows: Axes, k: Index) -> Any:
        """Gives the type of the parameter that takes `QuantizedTensor.codes`, or a plain matrix.

        `rows` may be a tuple with leading axes, such as (batch, heads, tokens). Any size may be dynamic.
        """
        matrix, leading = self._matrix(rows, k), axes_of(rows)[:-1]
        self._declared.append(matrix)
        if self.storage.order == "row_major":
            return T.Tensor((*axes_of(rows), matrix.codes_shape[1]), matrix.codes_dtype)
        if leading:
            raise ValueError(f"column-major codes are one matrix, so rows cannot be {rows}")
        return T.Tensor(matrix.codes_shape, matrix.codes_dtype)

    def scales(self, rows: Axes, k: Index) -> Any:
        """Gives the type of the parameter that takes `QuantizedTensor.scales`.

        An operand with no block scales has this parameter too, and is passed None for it.
        """
        return self._matrix(rows, k).scales_type()

    def arguments(self, x: QuantizedTensor | torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Gives the values to pass for `codes` and `scales`. Call it on the host.

        It may copy or repack `x`, so call it once for weights and keep the result.
        """
        self._check_kind(x)
        if isinstance(x, QuantizedTensor):
            scales = self.storage.scales_of(x) if self.tile.reads_scales else None
            return aligned(self.storage.codes_of(x)), scales
        return aligned(x if self.storage.order == "row_major" else x.T).detach(), None

    def alloc_shared(self) -> "SharedOperand":
        """Allocates shared memory for one tile of codes and scales. Call it inside `T.Kernel`."""
        return self.alloc_stages()

    def alloc_stages(self, *stages: int) -> "SharedOperand":
        """Allocates the tile. A count adds a leading axis of stages, which the kernel pipelines itself."""
        return self.kind(self, stages)

    def from_fragment(
        self,
        tile: Any,
        row_scales: TensorScale = None,
        *,
        rule: str | Quantizer | None = None,
        seed: Seed = None,
        block_scales: BlockScales = None,
        origin: tuple[Index, Index] = (0, 0),
    ) -> "SharedOperand | held.HeldOperand":
        """Quantizes a fragment of floats, and gives it as this operand of a product.

        Each row is divided by its one of `row_scales` first, so multiply the product's rows by those
        afterwards. They are one value, or a vector that may be a fragment. The operand stays in registers
        where the lanes' layouts allow, and otherwise passes through shared memory. The keywords are those of
        `SharedOperand.quantize`.
        """
        inputs = {"seed": seed, "block_scales": block_scales, "origin": origin}
        return held.from_fragment(self, tile, row_scales, self.quantizer_for(tile, rule), inputs)

    @property
    def arch(self) -> str:
        return self.whole_tile.atom.archs[0]

    def matrix_of(self, codes: Any, scales: Any) -> StoredMatrix:
        """Describes the matrix that two parameters hold, and refuses any that are not this operand's."""
        check_buffer(codes)
        fitting = [each for each in self._candidates(codes) if codes.dtype == each.codes_dtype]
        if not fitting:
            raise TypeError(f"declare {codes.name} as mma.{self.name}.codes(rows, k), not {describe(codes)}")
        for matrix in fitting:
            if not self.tile.reads_scales or _are_scales_of(matrix, scales):
                return matrix
        raise TypeError(
            f"declare {scales.name} as mma.{self.name}.scales(rows, k) with the rows and k of {codes.name}, "
            f"not {describe(scales)}"
        )

    def has_declared(self, rows: Index) -> bool:
        return any(is_equal(each.rows, rows) for each in self._declared)

    def stored_axes(self, codes: Any) -> tuple[Index, ...]:
        """Gives the leading axes of a parameter, and then its rows."""
        return tuple(codes.shape[:-1])

    def check_tile(self, tile: Any, transposed: bool = False) -> None:
        if tile_shape(tile)[:: -1 if transposed else 1] != (shape := self.tile.stored_shape):
            sides = "a K of {} by {} columns" if self.tile.atom.transposed else "{} rows by a K of {}"
            raise ValueError(
                f"operand {self.name} is {sides.format(*shape)}, and {tile.name} is {list(tile.shape)}; "
                f"give the two the same shape{', but transposed' * transposed}"
            )

    def quantizer_for(self, tile: Any, rule: str | Quantizer | None) -> Quantizer | None:
        """Says how `tile` becomes this operand. For a plain one it is only rounded."""
        format = self.tile.format
        if format is None and rule is not None:
            raise ValueError(
                f"operand {self.name} is {self.tile.atom.type.dtype}; leave rule and tensor_scale out"
            )
        if format is not None and format.per_row:
            raise ValueError(f"a tile holds only part of a row, which has one scale in {format}; use mxfp8")
        quantizer = Quantizer.of(format, rule) if format else None
        self.check_tile(tile, quantizer is not None and quantizer.transposed)
        return quantizer

    def _candidates(self, codes: Any) -> list[StoredMatrix]:
        if self.storage.order == "col_major":
            return [each for each in self._declared if has_shape(codes, each.codes_shape)]
        if len(codes.shape) < 2:
            return []
        format, (*rows, items) = self.tile.format, map(simplified, codes.shape)
        if format and not format.per_row and isinstance(items, int) and items % format.block_bytes:
            raise ValueError(f"rows of {codes.name} must be whole {format} blocks, not {items} bytes")
        return [self._matrix(rows, simplified(items * 8 // self.tile.stored_bits) if format else items)]

    def _matrix(self, rows: Axes, k: Index) -> StoredMatrix:
        if not isinstance(k, PrimExpr) and (not isinstance(k, int) or k <= 0):
            raise ValueError(f"k must be a positive int or a dynamic size, not {k!r}")
        format, count = self.tile.format, math.prod(axes_of(rows))
        if format is None:
            return StoredMatrix(self.tile, count, k, None, self.storage.order)
        layout = self.storage.layout_of(format)
        return StoredMatrix(self.tile, count, simplified(format.padded(k)), layout, self.storage.order)

    def _check_kind(self, x: Any) -> None:
        wanted = self.tile.format or getattr(torch, self.tile.atom.type.dtype)
        given = x.format.for_kernels if isinstance(x, QuantizedTensor) else getattr(x, "dtype", x)
        if given != wanted:
            raise TypeError(f"operand {self.name} takes {wanted!r}, not {given!r}")


class SharedOperand(Loads):
    """Holds one tile of codes and scales in shared memory. `Operand.alloc_shared` gives one.

    All threads call its methods together. If it is loaded in a `T.Pipelined` loop, it gets a copy for each
    stage.
    """

    operand: Operand
    codes: Any
    scales: Any = None
    is_loaded = False
    """This tells whether any `load` or `quantize` has been traced."""
    stage: tuple[Index, ...] = ()
    """If a kernel keeps its own stages, this is the one in use."""
    read_asynchronously = False
    """It is set where the tensor cores read the tile, and see what threads wrote only after a fence."""

    def __init__(self, operand: Operand, stages: tuple[int, ...]) -> None:
        self.operand, self._stages = operand, stages

    def at(self, stage: Index) -> Self:
        """Selects `stage` among the stages that the kernel keeps."""
        self.stage = (stage,)
        return self

    def quantize(
        self,
        tile: Any,
        rule: str | Quantizer | None = None,
        tensor_scale: TensorScale = None,
        *,
        seed: Seed = None,
        block_scales: BlockScales = None,
        origin: tuple[Index, Index] = (0, 0),
    ) -> None:
        """Fills the tile from a fragment or shared buffer of floats, in place of a `load`.

        NVFP4's `tensor_scale` is a value, by default one, or a vector with one for each row of the tile.
        `rule` may be a `Quantizer`, which may need a `seed` or `block_scales`. Its random bits are those of a
        matrix that has this tile at `origin`.
        """
        operand, type = self.operand, self.operand.tile.atom.type
        self._check_own()
        quantizer = operand.quantizer_for(tile, rule)
        self.expect(None)

        def store(words: Any, scale: Any, row: Index, k: Index, kept: Any) -> None:
            with importing(codecs.SOURCE):
                self._store(row, k, elements_of(words), [scale], kept)

        if quantizer is not None:
            inputs = {"seed": seed, "block_scales": block_scales, "origin": origin}
            quantize_tile(quantizer, operand.arch, tile, store, tensor_scale, **inputs)
        elif all(each is None for each in (tensor_scale, seed, block_scales)):
            self._round(tile)
        else:
            raise ValueError(f"operand {operand.name} is {type.dtype}; leave rule and tensor_scale out")
        self._publish()

    def dequantize(self, tile: Any) -> None:
        """Fills a fragment or shared tile of floats with element x block scale."""
        self.operand.check_tile(tile)
        self.check_loaded()
        with self._reading(), importing(codecs.SOURCE), T.Parallel(*tile.shape) as index:
            T.buffer_store(tile, T.cast(self._value(*index), tile.dtype), index)

    def expect(self, window: Window | None) -> None:
        """Tells the threads that multiply what was loaded. `window` is None unless it came as a box."""
        self.is_loaded = True

    @classmethod
    def goes_by_tma(cls, window: Window) -> bool:
        return False

    def start_load(self, barrier: Any, window: Window) -> None:
        """Starts a load by TMA, which arrives at `barrier`. One whole warp of producers calls it."""
        raise NotImplementedError

    def carry(self, window: Window, thread: Index, threads: int) -> None:
        """Starts any other load, by `threads` producers. Some of it may still be on its way, by cp.async."""
        self._pass_through_registers(window, thread, threads)

    def check_loaded(self) -> None:
        if not self.is_loaded:
            raise ValueError(f"operand {self.operand.name} is multiplied before its `load` or `quantize`")

    def _take(self, window: Window) -> None:
        self._check_own()
        passes.keep_one_role()
        team = current_team()
        # One statement, so that `T.Pipelined` keeps the barriers with the copy.
        with importing(codecs.SOURCE):
            team.sync()
            self._pass_through_registers(window, team.thread, team.threads)
            self._publish()
        self.expect(None)

    def _round(self, tile: Any) -> None:
        """Stages a tile of floats as a plain operand."""
        type = self.operand.tile.atom.type

        def store(values: Any, row: Index, k: Index, kept: Any) -> None:
            codes = [bits_of(T.cast(value, type.dtype)) for value in elements_of(values)]
            self._store(row, k, codecs.join_fields(codes, type.bits), [], kept)

        for_each_piece(tile, store)

    def _check_own(self) -> None:
        if self._stages:
            raise ValueError(
                f"the pipeline fills operand {self.operand.name} of a stage, so load it in the `load` macro; "
                "for any other tile, use alloc_shared()"
            )

    def _publish(self) -> None:
        if self.read_asynchronously:
            T.evaluate(T.fence_proxy_async())
        current_team().sync()

    def _pass_through_registers(
        self, window: Window, thread: Index, threads: int, loop: Any = T.serial
    ) -> None:
        with self._each_piece(window.matrix, thread, threads, loop) as (_, row, k):
            piece, (source, real) = self._alloc_held(1), window.row_of(row)
            window.matrix.fetch(window.flat_codes, window.scales, source, window.column + k, piece, 0)
            self._store(row, k, *window.matrix.fetched(window.column + k, piece, 0, real, window.end))

    @contextmanager
    def _each_piece(
        self, matrix: StoredMatrix, thread: Index, threads: int, loop: Any
    ) -> Iterator[tuple[Index, Index, Index]]:
        """Loops over this thread's pieces, and yields where each is held, its row and its first k."""
        with importing(codecs.SOURCE), loop(ceil_div(self.operand.tile.pieces, threads)) as lap:
            # Spare threads repeat the first pieces. In a branch, they could miss a barrier of TileLang's.
            yield lap * self._held_words, *matrix.place(lap * threads + thread)

    def _alloc_held(self, laps: int) -> Any:
        return alloc_words(f"{self.operand.name}_held", laps * self._held_words)

    @property
    def _held_words(self) -> int:
        """Counts the words that hold one piece, with a whole vector for its scales if it has any."""
        tile = self.operand.tile
        return tile.piece_words + (VECTOR_BYTES // REGISTER_BYTES if tile.piece_scales else 0)

    def _reading(self) -> AbstractContextManager[Any]:
        return passes.reading()

    @abstractmethod
    def _store(
        self, row: Index, k: Index, words: Sequence[Any], scales: Sequence[Any], kept: Any = True
    ) -> None:
        """Stages the packed codes from [row, k] on, and the scale of each block that they reach into."""

    @abstractmethod
    def _value(self, row: Index, k: Index) -> Any:
        """Gives a staged element times its block scale."""


class StagedCodes:
    """Indexes the stage that a tile had selected, as if it were a matrix of its own."""

    def __init__(self, shared: SharedOperand, column: Callable[[Index], Index] = lambda item: item) -> None:
        self._buffer, self._stage, self._column = shared.codes, shared.stage, column
        self.dtype = self._buffer.dtype

    def __getitem__(self, index: tuple[Index, Index]) -> Any:
        return self._buffer[*self._stage, index[0], self._column(index[1])]


def _are_scales_of(matrix: StoredMatrix, scales: Any) -> bool:
    check_buffer(scales)
    wanted = matrix.scales_type()
    # The size that follows from a dynamic row of bytes is too tangled for the prover.
    return is_like(scales, wanted) if isinstance(matrix.k, int) else scales.dtype == wanted.dtype
