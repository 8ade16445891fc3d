# mypy: disable-error-code="name-defined, valid-type"
"""Builds the kernels that get Q, K and V ready for prefill. They read [batch, heads, tokens, size] in place.

Each head's tokens are padded to whole tiles and its channels to `width`, and the heads are laid end to end.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import tilelang.language as T

from ...formats import Format, Quantizer
from ...formats.attention import TILE, UNIT_BINADES, score_rule
from ...formats.minifloat import FLOAT32_MANTISSA_BITS
from ...macros import QuantizedMatrix, variable
from ...macros.bits import as_bits, as_float, is_finite
from ...macros.passes import OWN_GUARDS

_THREADS = 256
_TOKENS_AT_ONCE = 8
_MEANS_AT_ONCE, _CHANNELS_AT_ONCE = 16, 32


class _Heads:
    """Describes an input with any strides."""

    def __init__(self, dtype: str) -> None:
        shape = tuple(map(T.dynamic, ("batch", "heads", "tokens", "size")))
        self.batch, self.heads, self.tokens, self.size = shape
        strides = tuple(T.dynamic(f"stride{axis}", "int64") for axis in range(len(shape)))
        self.type = T.StridedTensor(shape, strides, dtype)
        self.tiles = T.ceildiv(self.tokens, TILE)

    def reader(self, X: Any, head: Any) -> Callable[..., Any]:
        """Gives a function that reads a head's element less a mean, as float32, and zero past the edges."""
        index = variable(head // self.heads), variable(head % self.heads)

        def read(token: Any, channel: Any, mean: Any = 0) -> Any:
            place = *index, T.min(token, self.tokens - 1), T.min(channel, self.size - 1)
            value = variable(T.cast(X[*map(T.int64, place)], "float32"))
            return T.Select(T.And(token < self.tokens, channel < self.size), value - mean, T.float32(0))

        return read


def _finite(value: Any) -> Any:
    return T.Select(is_finite(T.abs(value)), value, T.float32(0))


def _unit(largest: Any) -> Any:
    """Gives the power of two by which values are divided, so that their `largest` suits the format."""
    binade = T.cast(as_bits(largest) >> FLOAT32_MANTISSA_BITS, "int32") - UNIT_BINADES
    return as_float(T.max(binade, 1) << FLOAT32_MANTISSA_BITS)


@T.macro
def _reduced(reduce: Any, tile: Any) -> Any:
    """Reduces a whole tile, and gives every thread the result."""
    columns, whole = T.alloc_fragment((tile.shape[1],), "float32"), T.alloc_fragment((1,), "float32")
    reduce(tile, columns, dim=0)
    reduce(columns, whole, dim=0)
    return variable(whole[0])


def survey_kernel(dtype: str, width: int) -> Any:
    """Finds each channel's sum and largest magnitude in each `run` of tokens. NaN and Inf count as zero."""
    x, all_heads, runs = _Heads(dtype), T.dynamic("all_heads"), T.dynamic("runs")

    @T.prim_func
    def survey_heads(
        X: x.type,
        run: T.int32,
        Sums: T.Tensor((all_heads, runs, width), "float32"),
        Peaks: T.Tensor((all_heads, runs, width), "float32"),
    ) -> None:
        T.annotate_pass_configs(OWN_GUARDS)
        with T.Kernel(all_heads * runs, threads=width) as block:
            total, peak = T.alloc_var("float32"), T.alloc_var("float32")
            head, own, channel = variable(block // runs), variable(block % runs), T.get_thread_binding()
            read = x.reader(X, head)
            total = 0
            peak = 0
            for lap in T.serial(run // _TOKENS_AT_ONCE):
                for i in T.unroll(_TOKENS_AT_ONCE):
                    value = _finite(read(own * run + lap * _TOKENS_AT_ONCE + i, channel))
                    total += value
                    peak = T.max(peak, T.abs(value))
            Sums[head, own, channel] = total
            Peaks[head, own, channel] = peak

    return survey_heads


def centring_kernel(format: Format, dtype: str, width: int, arch: str) -> Any:
    """Quantizes Q or K less the mean of each `span` of tokens. `Units` gets each tile's float factor."""
    x, rule = _Heads(dtype), score_rule(format)
    all_heads, spans, runs, tiles = map(T.dynamic, ("all_heads", "spans", "runs", "tiles"))
    matrix = QuantizedMatrix(format, (TILE * tiles, width), arch, rule)

    band = (TILE * _CHANNELS_AT_ONCE // width, width)

    def in_units(read: Callable[..., Any], first: Any, means: Any, inverse: Any, i: Any, j: Any) -> Any:
        return read(first + i, j, means[j]) * inverse

    @T.macro
    def find_unit(read: Callable[..., Any], first: Any, means: Any) -> Any:
        peaks = T.alloc_fragment(band, "float32")
        T.clear(peaks)
        for lap in T.serial(TILE // band[0]):
            for i, j in T.Parallel(*band):
                value = read(first + lap * band[0] + i, j, means[j])
                peaks[i, j] = T.max(peaks[i, j], T.abs(_finite(value)))
        return variable(_unit(_reduced(T.reduce_max, peaks)))

    @T.macro
    def quantize(exact: Callable[..., Any], Codes: Any, Scales: Any, top: Any) -> None:
        values = T.alloc_fragment(band, "float32")
        for lap in T.serial(TILE // band[0]):
            for i, j in T.Parallel(*band):
                values[i, j] = exact(lap * band[0] + i, j)
            matrix.quantize(values, Codes, Scales, top + lap * band[0], 0)

    @T.macro
    def find_gain(exact: Callable[..., Any], Codes: Any, Scales: Any, top: Any) -> Any:
        """The scales of least error shrink a tile a little, which would flatten the softmax."""
        rounded, energy, kept = (T.alloc_fragment(band, "float32") for _ in range(3))
        T.clear(energy)
        T.clear(kept)
        T.sync_threads()
        for lap in T.serial(TILE // band[0]):
            matrix.dequantize(Codes, Scales, top + lap * band[0], 0, rounded)
            for i, j in T.Parallel(*band):
                usable = T.Select(is_finite(T.abs(rounded[i, j])), exact(lap * band[0] + i, j), T.float32(0))
                energy[i, j] += usable * usable
                kept[i, j] += usable * _finite(rounded[i, j])
        above, below = _reduced(T.reduce_sum, energy), _reduced(T.reduce_sum, kept)
        return T.Select(below > 0, above / below, T.float32(1))

    @T.prim_func
    def quantize_centred(
        X: x.type,
        span: T.int32,
        Sums: T.Tensor((all_heads, spans, runs, width), "float32"),
        Means: T.Tensor((all_heads, spans, width), "float32"),
        Codes: matrix.codes(),
        Scales: matrix.scales(),
        Units: T.Tensor((tiles,), "float32"),
    ) -> None:
        T.annotate_pass_configs(OWN_GUARDS)
        with T.Kernel(tiles, threads=_THREADS) as tile:
            means, total = T.alloc_shared((width,), "float32"), T.alloc_var("float32")
            head, first = variable(tile // x.tiles), variable(tile % x.tiles * TILE)
            own, channel = variable(first // span), T.get_thread_binding()
            if channel < width:
                total = 0
                for run in T.serial(runs):
                    total += Sums[head, own, run, channel]
                means[channel] = total / T.cast(T.min(span, x.tokens - own * span), "float32")
                if first % span == 0:
                    Means[head, own, channel] = means[channel]
            read = x.reader(X, head)
            T.sync_threads()
            unit = find_unit(read, first, means)
            exact = partial(in_units, read, first, means, variable(1 / unit))
            quantize(exact, Codes, Scales, tile * TILE)
            gain = find_gain(exact, Codes, Scales, tile * TILE) if rule == "search" else 1
            if channel == 0:
                Units[tile] = unit * gain

    return quantize_centred


def transposing_kernel(format: Format, dtype: str, width: int, arch: str) -> Any:
    """Quantizes V along its tokens. `Units` gets each channel's float factor."""
    x, (all_heads, runs, tiles) = _Heads(dtype), map(T.dynamic, ("all_heads", "runs", "tiles"))
    matrix = QuantizedMatrix(Quantizer(format, transposed=True), (TILE * tiles, width * all_heads), arch)

    @T.prim_func
    def quantize_transposed(
        X: x.type,
        Peaks: T.Tensor((all_heads, runs, width), "float32"),
        Codes: matrix.codes(),
        Scales: matrix.scales(),
        Units: T.Tensor((all_heads, width), "float32"),
    ) -> None:
        T.annotate_pass_configs(OWN_GUARDS)
        with T.Kernel(all_heads * tiles, threads=_THREADS) as block:
            inverses, peak = T.alloc_shared((width,), "float32"), T.alloc_var("float32")
            values = T.alloc_fragment((TILE, _CHANNELS_AT_ONCE), "float32")
            head, first = variable(block // tiles), variable(block % tiles) * TILE
            channel = T.get_thread_binding()
            if channel < width:
                peak = 0
                for run in T.serial(runs):
                    peak = T.max(peak, Peaks[head, run, channel])
                inverses[channel] = 1 / _unit(peak)
                if first == 0:
                    Units[head, channel] = _unit(peak)
            read = x.reader(X, head)
            T.sync_threads()
            for lap in T.serial(width // _CHANNELS_AT_ONCE):
                left = lap * _CHANNELS_AT_ONCE
                for i, j in T.Parallel(TILE, _CHANNELS_AT_ONCE):
                    values[i, j] = read(first + i, left + j) * inverses[left + j]
                matrix.quantize(values, Codes, Scales, first, head * width + left)

    return quantize_transposed


def mean_scores_kernel(dtype: str, width: int) -> Any:
    """Multiplies the means of Q's tiles, from `first_tile` on, by K as it is centred but not yet rounded."""
    k = _Heads(dtype)
    names = "all_heads", "kv_heads", "query_tiles", "count", "key_tiles"
    all_heads, kv_heads, query_tiles, count, key_tiles = map(T.dynamic, names)
    batches = T.ceildiv(count, _MEANS_AT_ONCE)

    @T.prim_func
    def score_means(
        K: k.type,
        KeyMeans: T.Tensor((kv_heads, 1, width), "float32"),
        Means: T.Tensor((all_heads, query_tiles, width), "float32"),
        first_tile: T.int32,
        Scores: T.Tensor((all_heads, count, TILE * key_tiles), "float32"),
    ) -> None:
        T.annotate_pass_configs(OWN_GUARDS)
        with T.Kernel(all_heads * key_tiles * batches, threads=TILE) as block:
            # Each thread reads a row of its own, and the spare column spreads those over the banks.
            keys = T.alloc_shared((TILE, _CHANNELS_AT_ONCE + 1), "float32")
            means = T.alloc_shared((_CHANNELS_AT_ONCE, _MEANS_AT_ONCE), "float32")
            sums, own = T.alloc_local((_MEANS_AT_ONCE,), "float32"), T.get_thread_binding()
            head, first = variable(block // batches // key_tiles), variable(block % batches * _MEANS_AT_ONCE)
            key = variable(block // batches % key_tiles * TILE)
            kv_head = variable(head // (all_heads // kv_heads))
            read = k.reader(K, kv_head)
            T.clear(sums)
            for lap in T.serial(width // _CHANNELS_AT_ONCE):
                left = lap * _CHANNELS_AT_ONCE
                for i, j in T.Parallel(TILE, _CHANNELS_AT_ONCE):
                    keys[i, j] = read(key + i, left + j, KeyMeans[kv_head, 0, left + j])
                for j, i in T.Parallel(_CHANNELS_AT_ONCE, _MEANS_AT_ONCE):
                    means[j, i] = Means[head, first_tile + T.min(first + i, count - 1), left + j]
                for j in T.serial(_CHANNELS_AT_ONCE):
                    for i in T.unroll(_MEANS_AT_ONCE):
                        sums[i] += means[j, i] * keys[own, j]
            for i in T.unroll(_MEANS_AT_ONCE):
                if first + i < count:
                    Scores[head, first + i, key + own] = sums[i]

    return score_means
