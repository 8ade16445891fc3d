"""Emits gfx1201's chained e4m3 engine: small layers in one kernel, with shared memory between them."""

from typing import Any

import tilelang.language as T
import torch
from tvm.tirx import IntImm

from ...atoms import LaneMap, find_atom
from ...atoms.amd import RDNA4
from ...atoms.operand import REGISTER_BYTES
from ...formats import E4M3
from ...layouts import CHAIN_PREPARED, CHAIN_STORED, Digit, Index
from .. import assembly, codes, instructions
from ..assembly import Registers
from ..bits import span, variable
from ..buffers import alloc_words, check_buffer, check_matrix, check_threads, describe, named
from ..pieces import pack_pair
from ..source import importing

FRAGMENT = LaneMap(
    lane=(Digit("row", 1, 8), Digit("col", 2, 4)),
    element=(Digit("col", 8, 2), Digit("row", 8, 2), Digit("col", 16, 2), Digit("col", 1, 2)),
)
"""The engine deals 16 tokens by 32 bytes of an image to its lanes like this, and not as the WMMA does."""

_ATOM = find_atom(RDNA4, "e4m3", "e4m3")
_SLAB_K = CHAIN_STORED.tile[1]
_SIGNS = 0x80008000


class ChainMma:
    """Runs small e4m3 layers one after the other on gfx1201, with shared memory between them.

    Each layer, or phase, computes `weights @ image.T` for a block's `tokens` tokens, 16 to a wave. An image
    is a layer's input in shared memory, with a row for each token. Weights and images are e4m3 bytes in uint8
    buffers. Use it inside `T.Kernel(..., threads=chain.threads)`, in all threads.
    """

    def __init__(self, tokens: int = 16) -> None:
        _check_multiple("tokens", tokens, _ATOM.n)
        self.tokens, self.threads = tokens, tokens // _ATOM.n * _ATOM.lanes
        self._accumulators: list[Any] = []

    @staticmethod
    def weights(rows: int, k: int) -> Any:
        """Gives the parameter type for one phase's weights, in `CHAIN_STORED` or `CHAIN_PREPARED`."""
        return T.Tensor((_weight_bytes(rows, k),), "uint8")

    def prepare(self, stored: Any, rows: int, k: int, prepared: Any = None) -> Any:
        """Reorders a phase's weights into `prepared`, by default a new buffer in shared memory."""
        if prepared is None:
            prepared = named("weights_shared", T.alloc_shared((_weight_bytes(rows, k),), "uint8"))
        for buffer in (stored, prepared):
            _check_weights(buffer, rows, k)
        with T.Parallel(rows * k) as offset:
            index = CHAIN_PREPARED.index(offset, (rows, k))
            T.buffer_store(prepared, stored[CHAIN_STORED.offset(index, (rows, k))], [offset])
        T.evaluate(T.sync_threads())
        return prepared

    def alloc_image(self, width: int) -> Any:
        """Allocates a [tokens, width] buffer of zeros in shared memory. `T.copy` fills it."""
        _check_multiple("width", width, _SLAB_K)
        image = named("image", T.alloc_shared((self.tokens, width), "uint8"))
        T.evaluate(T.clear(image))
        return image

    def alloc_accumulator(self, rows: int) -> Any:
        """Allocates a float32 local of zeros, for a phase with `rows` output channels."""
        _check_multiple("rows", rows, _ATOM.m)
        check_threads("this ChainMma", self.threads)
        acc = named("acc", T.alloc_local((rows // _ATOM.m * _ATOM.c.elements,), "float32"))
        with assembly.declare_mma(_ATOM):
            T.evaluate(T.clear(acc))
        self._accumulators.append(acc)
        return acc

    def step(self, prepared: Any, image: Any, acc: Any, chunk: Index) -> None:
        """Adds the product of one chunk of 16 along K: one WMMA for every 16 rows."""
        rows = self._rows_of(acc)
        shape = rows, self._k_of(prepared, image, rows)
        if isinstance(chunk, int) and not 0 <= chunk < shape[1] // _ATOM.k:
            raise ValueError(f"{prepared.name} has the chunks 0 to {shape[1] // _ATOM.k - 1}, not {chunk}")
        a, b = (alloc_words(name, _ATOM.a.registers) for name in ("a_local", "b_local"))
        row, k = _ATOM.a.position(self._lane, 0)
        k += chunk * _ATOM.k
        _load_words(b, lambda byte: image[self._first_token + row, span(k + byte, REGISTER_BYTES)])
        for tile in range(rows // _ATOM.m):
            first = CHAIN_PREPARED.offset((tile * _ATOM.m + row, k), shape)
            _load_words(a, lambda byte, first=first: prepared[span(first + byte, REGISTER_BYTES)])
            assembly.emit_mma(_ATOM, Registers(a), Registers(b), Registers(acc, tile * _ATOM.c.elements))

    def __call__(self, prepared: Any, image: Any, acc: Any, round_steps: bool = False) -> None:
        """Adds a whole phase, in steps of 32 along K. `round_steps` rounds the sums to float16 after each."""
        with T.serial(self._k_of(prepared, image, self._rows_of(acc)) // _SLAB_K) as slab:
            for chunk in range(_SLAB_K // _ATOM.k):
                self.step(prepared, image, acc, slab * (_SLAB_K // _ATOM.k) + chunk)
            if round_steps:
                with T.unroll(acc.shape[0]) as n:
                    T.buffer_store(acc, T.cast(T.cast(acc[n], "float16"), "float32"), [n])

    def activate(self, acc: Any) -> None:
        """Rounds the sums to float16, and applies `cubic_gelu` to them."""
        self._rows_of(acc)
        with T.unroll(acc.shape[0] // 2) as pair:
            result = cubic_gelu(pack_pair("float16", acc[2 * pair], acc[2 * pair + 1]))
            for half, value in enumerate(codes.widen("float16", result)):
                T.buffer_store(acc, value, [2 * pair + half])

    def stage(self, acc: Any, image: Any) -> None:
        """Writes the sums to `image` as the next phase's input, and zeroes the rest of it.

        They are rounded to float16, and then saturated to e4m3.
        """
        rows, width = self._rows_of(acc), self._width_of(image)
        if rows > width:
            raise ValueError(f"{rows} output channels do not fit in {image.name}, which is {width} wide")
        T.evaluate(T.sync_threads())
        with importing(codes.SOURCE):
            for first in range(0, width // _ATOM.m * _ATOM.c.elements, REGISTER_BYTES):
                token, channel = self._position(first)
                word = T.uint32(0)
                if first < int(acc.shape[0]):
                    sums = (T.cast(acc[first + n], "float16") for n in range(REGISTER_BYTES))
                    (word,) = codes.encode_words(E4M3, [T.cast(each, "float32") for each in sums], RDNA4)
                T.buffer_store(
                    image, T.reinterpret(variable(word), "uint8x4"), [token, span(channel, REGISTER_BYTES)]
                )
        T.evaluate(T.sync_threads())

    def store(self, acc: Any, out: Any, token: Index = 0) -> None:
        """Writes the sums to a [tokens, channels] matrix of any dtype, from row `token` on."""
        self._rows_of(acc)
        check_matrix(out)
        with T.unroll(acc.shape[0]) as n:
            row, channel = self._position(n)
            T.buffer_store(out, T.cast(acc[n], out.dtype), [token + row, channel])

    def read_fragment(self, image: Any, slab: Index = 0) -> Any:
        """Reads a lane's share of one slab of `image`, which is 32 bytes of each of its wave's tokens.

        It gives a uint32 local, in the order of `FRAGMENT`.
        """
        registers = alloc_words("fragment", FRAGMENT.elements // REGISTER_BYTES)
        places = self._fragment_places(image, slab)
        for n, word in enumerate(codes.join_fields([T.cast(image[each], "uint32") for each in places], 8)):
            T.buffer_store(registers, word, [n])
        return registers

    def write_fragment(self, registers: Any, image: Any, slab: Index = 0) -> None:
        """Writes registers back to the places in `image` that `read_fragment` reads."""
        T.evaluate(T.sync_threads())
        for n, place in enumerate(self._fragment_places(image, slab)):
            byte = registers[n // REGISTER_BYTES] >> 8 * (n % REGISTER_BYTES)
            T.buffer_store(image, T.cast(byte, "uint8"), list(place))
        T.evaluate(T.sync_threads())

    @property
    def _lane(self) -> Any:
        return T.get_thread_binding() % _ATOM.lanes

    @property
    def _first_token(self) -> Any:
        return T.get_thread_binding() // _ATOM.lanes * _ATOM.n

    def _position(self, n: Index) -> tuple[Index, Index]:
        """Gives the token and the channel of item `n` of an accumulator."""
        channel, token = _ATOM.c.position(self._lane, n % _ATOM.c.elements)
        return self._first_token + token, n // _ATOM.c.elements * _ATOM.m + channel

    def _fragment_places(self, image: Any, slab: Index) -> list[tuple[Index, Index]]:
        if isinstance(slab, int) and not 0 <= slab < self._width_of(image) // _SLAB_K:
            raise ValueError(f"{image.name} is {self._width_of(image)} wide, and has no slab {slab}")
        places = (FRAGMENT.position(self._lane, n) for n in range(FRAGMENT.elements))
        return [(self._first_token + row, slab * _SLAB_K + k) for row, k in places]

    def _rows_of(self, acc: Any) -> int:
        if not any(own.same_as(acc) for own in self._accumulators):
            raise TypeError("the accumulator must come from this chain.alloc_accumulator(rows)")
        return int(acc.shape[0]) // _ATOM.c.elements * _ATOM.m

    def _width_of(self, image: Any) -> int:
        check_matrix(image, "uint8")
        if not image.scope().startswith("shared") or int(image.shape[0]) != self.tokens:
            raise TypeError(f"{image.name} must come from this chain.alloc_image(width)")
        return int(image.shape[1])

    def _k_of(self, prepared: Any, image: Any, rows: int) -> int:
        check_buffer(prepared)
        k = int(prepared.shape[-1]) // rows
        if k % _SLAB_K or not 0 < k <= self._width_of(image):
            raise ValueError(
                f"{prepared.name} is {describe(prepared)}, which is not the accumulator's {rows} rows by a "
                f"multiple of {_SLAB_K} up to the {self._width_of(image)} of {image.name}"
            )
        _check_weights(prepared, rows, k)
        return k


def cubic_gelu(pair: Any) -> Any:
    """Computes `x * (0.5 + y * (0.412109375 - 0.0810546875 * |y|))`, where `y` is `x` clamped to [-2, 2].

    It takes and gives two float16 in a uint32. Each of its two FMAs and its product rounds once.
    """
    half = torch.float16
    with importing(instructions.SOURCE):
        x = variable(pair)
    minus_magnitude = variable(instructions.max_pairs(x | T.uint32(_SIGNS), _both(-2), half))
    y = minus_magnitude ^ ~x & T.uint32(_SIGNS)
    slope = instructions.fma_pairs(_both(0.0810546875), minus_magnitude, _both(0.412109375), half)
    return variable(instructions.multiply_pairs(x, instructions.fma_pairs(y, slope, _both(0.5), half), half))


def _both(value: float) -> Any:
    return codes.repeated(int(torch.tensor(value, dtype=torch.float16, device="cpu").view(torch.uint16)), 16)


def _load_words(registers: Any, four_bytes: Any) -> None:
    for n in range(int(registers.shape[0])):
        T.buffer_store(registers, T.reinterpret(four_bytes(n * REGISTER_BYTES), "uint32"), [n])


def _weight_bytes(rows: int, k: int) -> int:
    _check_multiple("rows", rows, _ATOM.m)
    _check_multiple("k", k, _SLAB_K)
    return rows * k


def _check_weights(buffer: Any, rows: int, k: int) -> None:
    check_buffer(buffer)
    size, shape = _weight_bytes(rows, k), buffer.shape
    if (
        buffer.dtype != "uint8"
        or len(shape) != 1
        or not isinstance(shape[0], IntImm)
        or int(shape[0]) != size
    ):
        raise TypeError(f"declare {buffer.name} as chain.weights({rows}, {k}), not {describe(buffer)}")


def _check_multiple(name: str, value: int, unit: int) -> None:
    if not isinstance(value, int) or value <= 0 or value % unit:
        raise ValueError(f"{name} must be a positive multiple of {unit}, not {value!r}; pad with zeros")
