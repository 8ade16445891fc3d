"""Draws the operands of each op. Each function takes a `Draw` last, and gives a call with no arguments."""

import math
import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

import tl_blockscaled as bs
from tl_blockscaled.integers import ceil_div, round_up
from tl_blockscaled.ops import training_products
from tl_blockscaled.ops.operands import activation_kind
from tl_blockscaled.ops.prepare import lay_out
from tl_blockscaled.ops.repacked import RepackedTensor

from .comparisons import Results

Call = Callable[[], Results]

_EXPERTS, _TOP_K = 3, 2
_NAN_BYTE = 0x7F
"""This is NaN as a scale of NVFP4, and as an element of MXFP8."""


class Draw:
    """Makes the operands of a call with `m` rows. They depend on the seed alone, whatever the device."""

    def __init__(self, seed: int, m: int, device: str = "cpu", emulate: str | None = None) -> None:
        self.m, self.device, self.emulate = m, device, emulate
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator).bfloat16()

    def integers(self, least: int, end: int, *shape: int) -> torch.Tensor:
        return torch.randint(least, end, shape, generator=self.generator).to(self.device)

    def rows(self, k: int) -> torch.Tensor:
        """Gives [m, k] on the device, at a random offset and stride."""
        offset, step = self.random.choice([(0, 1), (0, 1), (8, 1), (1, 1), (0, 2)])
        wide = self.normal(self.m, offset + k * step) * 2.0 ** self.random.randint(-4, 4)
        return wide.to(self.device)[:, offset::step]

    def quantized_rows(self, k: int, format: str) -> bs.QuantizedTensor:
        return bs.quantize(self.rows(k).cpu(), format).to(self.device)

    def weights(self, format: str, *shape: int) -> bs.QuantizedTensor:
        return bs.quantize(self.normal(*shape) / math.sqrt(shape[-1]), format).to(self.device)

    def laid_out(self, w: bs.QuantizedTensor, tokens: str = "bf16") -> bs.QuantizedTensor:
        """Does what `prepare` does, but compiles no kernels for other values of M."""
        kind = activation_kind(tokens)
        return RepackedTensor(w, kind) if self.emulate == "sm_90a" else lay_out(w, kind)

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Call:
        return partial(op, *args, emulate=self.emulate, **kwargs)


def quantize(op: Callable[..., Any], format: Any, k: int, draw: Draw, **options: Any) -> Call:
    """This serves each quantizer that takes one tensor."""
    if options.get("rounding") == "stochastic":
        options["seed"] = draw.random.getrandbits(62)
    return draw.call(op, draw.rows(k), format, **options)


def quantize_with_scales(format: bs.Format, k: int, draw: Draw) -> Call:
    scales = 2.0 ** (draw.integers(0, 8, draw.m, format.blocks(k)).cpu() - 6)
    return draw.call(bs.quantize, draw.rows(k), format, block_scales=scales.to(draw.device))


def quantize_columns(format: str, k: int, draw: Draw) -> Call:
    """A cluster of blocks takes these, since they have one scale each and their lines are aligned."""
    x = draw.normal(k, round_up(draw.m, 8)).to(draw.device)
    return draw.call(bs.quantize, x, bs.Quantizer(format, transposed=True))


def dequantize(format: str, k: int, draw: Draw) -> Call:
    return draw.call(bs.dequantize, draw.quantized_rows(k, format))


def rms_norm_quantize(format: str, k: int, draw: Draw) -> Call:
    return draw.call(bs.rms_norm_quantize, draw.rows(k), draw.normal(k).to(draw.device), format)


def silu_mul_quantize(format: str, k: int, draw: Draw) -> Call:
    return draw.call(bs.silu_mul_quantize, *draw.rows(2 * k).chunk(2, -1), format)


def linear(
    op: Callable[..., Any], tokens: str, format: str, n: int, k: int, draw: Draw, prepared: bool = True
) -> Call:
    a = draw.rows(k) if tokens == "bf16" else draw.quantized_rows(k, tokens)
    w = draw.weights(format, n, k)
    return draw.call(op, a, draw.laid_out(w, tokens) if prepared else w, out_dtype=torch.float32)


def grouped_linear(format: str, n: int, k: int, draw: Draw) -> Call:
    x, w = draw.rows(k), bs.stack([draw.weights(format, n, k).cpu() for _ in range(_EXPERTS)])
    ends = sorted(draw.random.choice([0, draw.m, draw.random.randint(0, draw.m)]) for _ in range(_EXPERTS))
    counts = torch.tensor([0, *ends]).diff().to(draw.device)
    return draw.call(bs.grouped_linear, x, draw.laid_out(w.to(draw.device)), counts, out_dtype=torch.float32)


def moe(activations: str | None, format: str, hidden: int, k: int, draw: Draw) -> Call:
    """Some of its ids name no expert."""
    x, shapes = draw.rows(k), ((2 * hidden, k), (k, hidden))
    stacks = [draw.laid_out(draw.weights(format, _EXPERTS, *each), activations or "bf16") for each in shapes]
    routes = draw.integers(-1, _EXPERTS + 1, draw.m, _TOP_K), draw.normal(draw.m, _TOP_K).to(draw.device)
    return draw.call(bs.moe, x, *stacks, *routes, activations=activations, out_dtype=torch.float32)


def decoding(
    format: str,
    page_size: int,
    size: int,
    tokens: int,
    dtype: torch.dtype,
    indices: torch.dtype,
    draw: Draw,
    **options: Any,
) -> Call:
    """Appends `m` keys and values to shuffled pages, and attends to them for sequences that share them.

    Two more tokens have slots just outside the cache. The call gives the cache's bytes too.
    """
    heads, group, sequences, count = 2, 3, 3, ceil_div(draw.m, page_size)
    pages = torch.randperm(count, generator=draw.generator)
    inside = (pages[:, None] * page_size + torch.arange(page_size)).flatten()[: draw.m]
    slots = torch.cat([inside, torch.tensor([-1, count * page_size])]).to(draw.device, indices)
    k, v = draw.normal(len(slots), 2, heads, size).to(draw.device, dtype).unbind(1)
    q = draw.normal(sequences, tokens, heads * group, size).to(draw.device, dtype)
    table = pages.repeat(sequences, 1).to(draw.device, indices)
    lengths = draw.integers(1, draw.m + 1, sequences).to(indices)
    window = draw.random.choice([None, draw.random.randint(1, draw.m)])
    make_cache = partial(bs.KVCache, count, page_size, heads, size, format, **options)
    cache_bytes = make_cache(device="meta").nbytes

    def call() -> Results:
        data = torch.empty(cache_bytes, dtype=torch.uint8, device=draw.device).fill_(_NAN_BYTE)
        cache = make_cache(data=data)
        cache.append(k, v, slots, emulate=draw.emulate)
        return data, bs.decode_attention(q, cache, table, lengths, window=window, emulate=draw.emulate)

    return call


def attention(format: str, size: int, draw: Draw) -> Call:
    """Only SM120 has these kernels, so Hopper runs them with software for the instructions that it lacks."""
    keys, causal = 16 + draw.random.randint(0, 2 * draw.m), draw.random.choice([False, True, "bottom_right"])
    q = draw.normal(2, draw.m, 2, size).to(draw.device).transpose(1, 2)
    k, v = draw.normal(2, 2, 1, keys, size).to(draw.device)
    emulate = None if (draw.device, draw.emulate) == ("cpu", None) else "sm_120a"
    return partial(bs.attention, q, k, v, causal=causal, format=format, emulate=emulate)


def training_step(recipe: str, n: int, k: int, draw: Draw, **options: Any) -> Call:
    """The call gives the output and both gradients. It repeats only under `fixed_training_seed`."""
    layer = bs.TrainingLinear(k, n, False, "meta", recipe=recipe, emulate=draw.emulate, **options)
    layer.weight = torch.nn.Parameter(draw.normal(n, k).to(draw.device))
    x, grad = (draw.normal(draw.m, width).to(draw.device) for width in (k, n))

    def call() -> Results:
        y = layer(leaf := x.detach().requires_grad_())
        return y.detach(), *torch.autograd.grad(y, (leaf, layer.weight), grad)

    return call


def fixed_training_seed() -> AbstractContextManager[Any]:
    """A step draws its seeds on its device, where they would differ from the CPU's and between threads."""
    return patch.object(training_products, "_seed", lambda device: torch.full((1,), 7, device=device))
