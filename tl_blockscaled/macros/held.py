"""Turns a fragment of sums into the next product's operand, in registers where the lane maps allow it.

In `mma.sync`, the four lanes of a quad hold the same rows of C as of A. So only they need to trade codes.
"""

from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import tilelang.language as T
from tilelang.language.eager.builder import Builder
from tvm.tirx import Buffer

from ..atoms.amd import is_amd
from ..atoms.operand import REGISTER_BITS, REGISTER_BYTES
from ..formats import Quantizer
from ..integers import ceil_div
from ..tiling import Tile
from ..tiling.warps import WarpGrid
from . import codes as codecs
from . import quantize
from .bits import WARP_LANES, bits_of, elements_of, variable
from .buffers import alloc_words, describe, has_shape, named
from .fragments import TensorScale
from .opaque import laid_out
from .source import importing

_QUAD = 4
_ATOM_COLUMNS = 2 * _QUAD

_TILES: WeakKeyDictionary[Any, list[tuple[Any, Tile]]] = WeakKeyDictionary()
"""For each function that is being traced, this lists its accumulators with the tiles that lay them out."""


def note_tile(fragment: Any, tile: Tile) -> None:
    _TILES.setdefault(Builder.current(), []).append((fragment, tile))


def from_fragment(
    operand: Any, tile: Any, row_scales: TensorScale, quantizer: Quantizer | None, inputs: dict[str, Any]
) -> Any:
    """Does the work of `Operand.from_fragment`. `inputs` are the keywords for `SharedOperand.quantize`."""
    format, rows = operand.tile.format, operand.tile.stored_shape[0]
    is_vector = isinstance(row_scales, Buffer)
    if is_vector and not has_shape(row_scales, [rows]):
        raise TypeError(f"row_scales must be one value or a vector of {rows}, not {describe(row_scales)}")

    def scale_of(i: Any, _: Any = None) -> Any:
        scale = T.cast(row_scales[i] if is_vector else row_scales, "float32")
        # A scale that comes from a row's largest value is zero for a row of zeros, which any other suits.
        return T.Select(scale == 0, T.float32(1), scale)

    # A tensor scale is not divided out first, so that the bytes are those of `quantize`.
    is_tensor_scale = row_scales is not None and format is not None and format.has_tensor_scale
    divides = row_scales is not None and not is_tensor_scale
    is_transposed = quantizer is not None and quantizer.transposed

    def value_of(i: Any, j: Any) -> Any:
        return T.cast(tile[i, j], "float32") / scale_of(j if is_transposed else i) if divides else tile[i, j]

    is_plain = quantizer is None or quantizer.is_plain
    if (
        is_plain
        and inputs["seed"] is None
        and inputs["block_scales"] is None
        and _stays_in_registers(operand, tile)
    ):
        return HeldOperand(operand, value_of, scale_of if is_tensor_scale else None, quantizer)
    source, tensor_scale = tile, scale_of(0) if is_tensor_scale and not is_vector else None
    if divides:
        source = named("scaled", T.alloc_fragment(tile.shape, "float32"))
        with T.Parallel(*tile.shape) as index:
            T.buffer_store(source, value_of(*index), index)
    elif is_vector:
        tensor_scale = named("row_scales_shared", T.alloc_shared((rows,), "float32"))
        with T.Parallel(rows) as row:
            T.buffer_store(tensor_scale, scale_of(row), [row])
    shared = operand.alloc_shared()
    shared.quantize(source, quantizer, tensor_scale, **inputs)
    return shared


def _stays_in_registers(operand: Any, fragment: Any) -> bool:
    def has_whole_rows(tile: Tile) -> bool:
        is_mma_sync = not (tile.by_warpgroups or is_amd(tile.atom))
        return is_mma_sync and tile.warps == (operand.whole_tile.warps[0], 1)

    sources = (tile for known, tile in _TILES.get(Builder.current(), ()) if known.same_as(fragment))
    is_taken_as_it_is = operand.name == "a" and operand.tile.atom.decoded is None
    return is_taken_as_it_is and all(map(has_whole_rows, (operand.whole_tile, *sources)))


class HeldOperand:
    """Holds in registers a lane's codes and scale words of A, for a whole tile."""

    def __init__(self, operand: Any, value_of: Any, scale_of: Any, quantizer: Quantizer | None) -> None:
        self.operand, self._quantizer = operand, quantizer
        side, tile = operand.tile, operand.whole_tile
        self._side, self._lane = side, T.get_thread_binding() % WARP_LANES
        self._grid = WarpGrid(tile.atom, (tile.m, tile.k, tile.atom.k), tile.warps)
        layout = T.Fragment((tile.m, tile.k), forward_fn=self._grid.c_owner)
        self._values = laid_out("a_values", layout, value_of)
        self._row_scales = scale_of and laid_out("a_row_scales", layout, scale_of)
        self._codes = [alloc_words(f"a_local{step}", side.registers) for step in range(tile.steps)]
        self._words: list[Any] = []
        scale_words = {}
        with importing(quantize.SOURCE):
            for atom, half in product(range(side.atoms), (0, 1)):
                pairs, scales = self._encode_row(atom, half)
                self._deal_row(atom, half, pairs)
                scale_words[atom, half] = codecs.join_fields(scales, 8)
        if side.has_scales:
            self._deal_scales(scale_words)

    def codes(self, step: int) -> Any:
        return self._codes[step]

    def words(self, step: int) -> Any:
        return self._words[self._side.first_block(step) // REGISTER_BYTES]

    def load(self, step: int) -> None:
        """Does nothing, since all steps are in registers."""

    def check_loaded(self) -> None:
        """Does nothing, since it is made loaded."""

    def _encode_row(self, atom: int, half: int) -> tuple[list[Any], list[Any]]:
        """Gives the lane's two codes of every eight columns, spaced as in a register, and the scales."""
        type, format, grid = self._side.atom.type, self._side.format, self._grid
        firsts = [grid.first_accumulator(atom, j) + 2 * half for j in range(self._side.k // _ATOM_COLUMNS)]
        values = [self._values[first + n] for first in firsts for n in (0, 1)]
        if format is None:
            codes, scales = [bits_of(T.cast(value, type.dtype)) for value in values], []
        else:
            given = T.float32(1) if self._row_scales is None else self._row_scales[firsts[0]]
            tensor_scale = quantize.hold_tensor_scale(given) if format.has_tensor_scale else None
            count = format.block_size // _QUAD
            blocks = [
                self._encode_block(values[n : n + count], tensor_scale) for n in range(0, len(values), count)
            ]
            codes, scales = [code for own, _ in blocks for code in own], [scale for _, scale in blocks]
        return [codes[n] | codes[n + 1] << type.slot_bits for n in range(0, len(codes), 2)], scales

    def _encode_block(self, values: list[Any], tensor_scale: Any) -> tuple[list[Any], Any]:
        """Gives the codes of the lane's quarter of a block, and the block's scale."""
        type, format, arch = self._side.atom.type, self._side.format, self.operand.arch
        block = named("block", T.alloc_local((len(values),), "float32"))
        words = alloc_words("words", ceil_div(len(values) * type.bits, REGISTER_BITS))
        for n, value in enumerate(values):
            T.buffer_store(block, value, [n])
        scale = quantize.quantize_block(format, self._quantizer, arch, block, tensor_scale, words)
        fields = (codecs.read_field(elements_of(words), n * type.bits, type.bits) for n in range(len(values)))
        return [(field & (1 << type.bits) - 1) << type.shift for field in fields], scale

    def _deal_row(self, atom: int, half: int, pairs: list[Any]) -> None:
        """Trades codes within a quad. Its nth lane needs the nth run of a row, whose pairs lie in several."""
        operand, own = self._side.atom, self._lane % _QUAD
        count, bits = operand.elements_per_register // 2, 2 * operand.type.slot_bits
        for run, word in enumerate(map(variable, codecs.join_fields(pairs, bits))):
            if count > 1:
                lanes = (self._lane - own + (own * count + n) % _QUAD for n in range(count))
                shift = T.cast(own * count // _QUAD * bits, "uint32")
                taken = [variable(T.shfl_sync(word, lane)) >> shift & (1 << bits) - 1 for lane in lanes]
                (word,) = codecs.join_fields(taken, bits)
            T.buffer_store(self._codes[run // 2], word, [atom * operand.registers + run % 2 * 2 + half])

    def _deal_scales(self, by_row: dict[tuple[int, int], list[Any]]) -> None:
        """Every lane of a quad knows the scales of all its rows, and keeps those that the MMA asks of it."""
        side = self._side
        row = side.atom.scales.position(self._lane, 0)[0]
        for group in range(len(by_row[0, 0])):
            self._words.append(alloc_words(f"sfa_local{group}", side.words))
            for word in range(side.words):
                first, *others = ((min(2 * word + n // 2, side.atoms - 1), n % 2) for n in range(_QUAD))
                value = by_row[first][group]
                for n, place in enumerate(others, 1):
                    value = T.Select(row // (side.atom.rows // 2) == n, by_row[place][group], value)
                T.buffer_store(self._words[-1], value, [word])
