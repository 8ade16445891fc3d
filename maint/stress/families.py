"""Lists what is stressed. A family is an op with its formats and its sizes other than M."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import tl_blockscaled as bs
from tl_blockscaled.formats import get_format

from . import calls
from .calls import Call, Draw
from .comparisons import Result, Results, exactly, in_norm, listed, within

_SUMS = partial(within, 5e-5)
_FP8_SUMS = partial(within, 2e-3)
"""FP8 tensor cores keep about 13 bits of a sum."""
_ROUNDED_SUMS = partial(within, 2e-2)
"""This allows two steps of bfloat16."""
_QUANTIZED_SUMS = partial(in_norm, 2e-2)


class Family(NamedTuple):
    make_call: Callable[[Draw], Call]
    compare: Callable[[Result, Result], None] = exactly
    sizes: tuple[int, ...] = (3, 130, 2100)
    """These values of M lead to different kernels. The last is the largest that a case draws."""

    def check(self, actual: Results, seed: int, m: int) -> None:
        expected = self.make_call(Draw(seed, m))()
        for ours, theirs in zip(listed(actual), listed(expected), strict=True):
            assert ours.shape == theirs.shape, f"the shape is {ours.shape}, and the CPU's {theirs.shape}"
            self.compare(ours.cpu(), theirs)


def _training(recipe: str, **options: Any) -> Family:
    # The weight's gradient has kernels of its own for each 128 tokens.
    return Family(partial(calls.training_step, recipe, 144, 272, **options), _ROUNDED_SUMS, (3, 250))


def _attention(format: str, size: int) -> Family:
    return Family(partial(calls.attention, format, size), _QUANTIZED_SUMS, (3, 130, 400))


def _decoding(*arguments: Any, **options: Any) -> Family:
    return Family(partial(calls.decoding, *arguments, **options), _ROUNDED_SUMS)


def _linear(tokens: str, weights: str, n: int, k: int, op: Any = bs.linear, prepared: bool = True) -> Family:
    compare = _FP8_SUMS if tokens.startswith("fp8") else _SUMS
    return Family(partial(calls.linear, op, tokens, weights, n, k, prepared=prepared), compare)


def _quantizer(format: Any, k: int, op: Any = bs.quantize, **options: Any) -> Family:
    return Family(partial(calls.quantize, op, format, k, **options))


FAMILIES = {
    "attention nvfp4": _attention("nvfp4", 128),
    "attention mxfp8": _attention("mxfp8", 56),
    "TrainingLinear nvfp4": _training("nvfp4"),
    "TrainingLinear mxfp8": _training("mxfp8"),
    "moe bf16 x mxfp4": Family(partial(calls.moe, None, "mxfp4", 72, 416), _ROUNDED_SUMS),
    "moe mxfp8 x nvfp4": Family(partial(calls.moe, "mxfp8", "nvfp4", 96, 416), _QUANTIZED_SUMS),
    "linear nvfp4 x nvfp4, unprepared": _linear("nvfp4", "nvfp4", 33, 464, prepared=False),
    "linear bf16 x mxfp8, unprepared": _linear("bf16", "mxfp8", 72, 416, prepared=False),
    "linear bf16 x nvfp4": _linear("bf16", "nvfp4", 264, 1344),
    "linear bf16 x mxfp6_e2m3": _linear("bf16", "mxfp6_e2m3", 264, 1344),
    "linear bf16 x uint4": _linear("bf16", "uint4", 264, 1300),
    "linear fp8 x mxfp4": _linear("fp8", "mxfp4", 264, 1344),
    "linear fp8 x int4": _linear("fp8", "int4", 264, 1344),
    "linear fp8 x fp8": _linear("fp8", "fp8", 264, 1344),
    "linear fp8_block x fp8_block": _linear("fp8_block", "fp8_block", 264, 1300),
    "gated_linear bf16 x mxfp4": _linear("bf16", "mxfp4", 144, 416, bs.gated_linear),
    "grouped_linear bf16 x nvfp4": Family(partial(calls.grouped_linear, "nvfp4", 144, 416), _SUMS),
    "TrainingLinear qat uint4": _training("qat", weights="uint4"),
    "KVCache nvfp4": _decoding("nvfp4", 16, 128, 1, torch.bfloat16, torch.int32),
    "KVCache mxfp8, NHD": _decoding("mxfp8", 5, 64, 3, torch.float16, torch.int64, order="NHD"),
    "KVCache nvfp4, interleaved, ceil": _decoding(
        *("nvfp4", 32, 256, 2, torch.bfloat16, torch.int64),
        k_scale=0.02,
        v_scale=3.0,
        rule="ceil",
        interleave_v_scales=True,
    ),
    "quantize_both nvfp4, stochastic, rotated": _quantizer(
        "nvfp4", 168, bs.quantize_both, rounding="stochastic", rotate=True
    ),
    "quantize_both nvfp4 16x16 and mxfp8": _quantizer(
        "nvfp4", 141, bs.quantize_both, block_rows=16, transposed="mxfp8"
    ),
    "quantize uint4 rows, shared, transposed": _quantizer(
        bs.Quantizer(get_format("uint4", "row"), block_rows=32, transposed=True), 141
    ),
    "quantize nvfp4": _quantizer("nvfp4", 464),
    "quantize nvfp4, stochastic": _quantizer("nvfp4", 464, rounding="stochastic"),
    "quantize nvfp4 16x16": _quantizer("nvfp4", 464, block_rows=16),
    "quantize mxfp4, transposed": _quantizer(bs.Quantizer("mxfp4", transposed=True), 136),
    "quantize mxfp6_e3m2": _quantizer("mxfp6_e3m2", 261),
    "quantize mxfp8, given scales": Family(partial(calls.quantize_with_scales, bs.MXFP8, 416)),
    "quantize fp8": _quantizer("fp8", 1040),
    "quantize fp8, transposed": Family(partial(calls.quantize_columns, "fp8", 1100)),
    "quantize fp8_block 128x128": _quantizer("fp8_block", 1304, block_rows=128),
    "quantize uint4": _quantizer("uint4", 464),
    "quantize_per_token nvfp4": _quantizer("nvfp4", 464, bs.quantize_per_token),
    "hadamard_quantize mxfp8": Family(
        partial(calls.quantize, bs.hadamard_quantize, "mxfp8", 1024, size=128), _QUANTIZED_SUMS
    ),
    "rms_norm_quantize mxfp8": Family(partial(calls.rms_norm_quantize, "mxfp8", 1024), _QUANTIZED_SUMS),
    "silu_mul_quantize mxfp8": Family(partial(calls.silu_mul_quantize, "mxfp8", 1024), _QUANTIZED_SUMS),
    "dequantize int4": Family(partial(calls.dequantize, "int4", 464)),
    "dequantize uint4": Family(partial(calls.dequantize, "uint4", 464)),
}
"""Those whose kernels take longest to build come first, so that all workers finish together."""
