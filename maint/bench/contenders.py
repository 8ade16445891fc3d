"""Everyone who multiplies the same operands, each with its own heuristics."""

import contextlib
import importlib.util
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

import tl_blockscaled as bs
from tl_blockscaled.cli._cases import Case, values
from tl_blockscaled.formats import FloatScale, pack_codes
from tl_blockscaled.ops import timing
from tl_blockscaled.ops.arguments import GemmArguments
from tl_blockscaled.ops.call import Pin, run_gemm
from tl_blockscaled.ops.operands import Activations, activation_kind
from tl_blockscaled.ops.prepare import lay_out
from tl_blockscaled.runtime import target_of
from tl_blockscaled.tiling.decoding import SHARED_ROWS

Bind = Callable[[Activations], timing.Call]
"""From activations, their product with the nth copy of the weights."""

Contender = Callable[[Case, bs.QuantizedTensor, Sequence[int]], Bind | None]
"""Does its once-per-weight work, knowing which M will come. None if it has no kernel for the case."""

_MX = {"group_size": 32, "scale_dtype": "float8e8m0"}
_HUMMING_WEIGHTS: dict[str, dict[str, Any]] = {
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "mxfp4": {"dtype": "float4e2m1", **_MX},
    "mxfp6_e2m3": {"dtype": "float6e2m3", **_MX},
    "mxfp6_e3m2": {"dtype": "float6e3m2", **_MX},
    "mxfp8": {"dtype": "float8e4m3", **_MX},
    "mxfp8_e5m2": {"dtype": "float8e5m2", **_MX},
    "fp8": {"dtype": "float8e4m3"},
    "fp8_block": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": SHARED_ROWS},
    "int4": {"dtype": "int4", "group_size": 128},
    "uint4": {"dtype": "uint4", "group_size": 128, "has_zero_point": True},
}
_HUMMING_INPUTS = {"bf16": "bfloat16", "fp8": "float8e4m3"}


def _prepared(case: Case, w: bs.QuantizedTensor) -> list[bs.QuantizedTensor]:
    """As `prepare` leaves them, without its kernels for the M that are not timed."""
    return timing.clones(lay_out(w, activation_kind(case.activations), case.round_weights))


def _linear(case: Case, weights: Sequence[bs.QuantizedTensor]) -> Bind:
    fast = case.fast_accumulation
    return lambda a: lambda index: bs.linear(a, weights[index % len(weights)], fast_accumulation=fast)


def ours(case: Case, w: bs.QuantizedTensor, ms: Sequence[int]) -> Bind:
    return _linear(case, _prepared(case, w))


def unprepared(case: Case, w: bs.QuantizedTensor, ms: Sequence[int]) -> Bind:
    return _linear(case, timing.clones(w))


def serial(case: Case, w: bs.QuantizedTensor, ms: Sequence[int]) -> Bind:
    """Ours without dependent launch."""
    weights, target = _prepared(case, w), replace(target_of(w.device), dependent_launch=False)

    def bind(a: Activations) -> timing.Call:
        given = GemmArguments(a, w, None, torch.bfloat16, fast_accumulation=case.fast_accumulation)
        return lambda index: run_gemm(given._replace(w=weights[index % len(weights)]), Pin(target))

    return bind


def cublas(case: Case, w: bs.QuantizedTensor, ms: Sequence[int]) -> Bind:
    """In bfloat16, whatever the case."""
    dense = bs.dequantize(w, torch.bfloat16)
    weights = [dense.clone() for _ in range(timing.copies_for(dense.nbytes))]

    def bind(a: Activations) -> timing.Call:
        x = values(a).bfloat16()
        return lambda index: x @ weights[index % len(weights)].T

    return bind


def scaled_mm(case: Case, w: bs.QuantizedTensor, ms: Sequence[int]) -> Bind | None:
    """PyTorch's FP8 matmul, with a scale for each row or block. Its scales are laid out beforehand."""
    if case.weights != case.activations or w.format not in (bs.FP8, bs.FP8_BLOCK):
        return None
    weights = [clone.codes.view(torch.float8_e4m3fn).T for clone in timing.clones(w)]
    w_scales = w.scale_values()[:: 1 if w.format.per_row else SHARED_ROWS].contiguous().T
    options: dict[str, Any] = {"out_dtype": torch.bfloat16, "use_fast_accum": case.fast_accumulation}

    def bind(a: Activations) -> timing.Call:
        assert isinstance(a, bs.QuantizedTensor)
        # With block scales it takes whole fours of rows.
        rows = (0, 0, 0, 0 if w.format.per_row else -a.rows % 4)
        x = torch.nn.functional.pad(a.codes, rows).view(torch.float8_e4m3fn)
        scales = torch.nn.functional.pad(a.scale_values(), rows)
        scales = scales if w.format.per_row else scales.T.contiguous().T
        return lambda n: torch._scaled_mm(x, weights[n % len(weights)], scales, w_scales, **options)[: a.rows]

    return bind


def _as_humming_stores(w: bs.QuantizedTensor) -> dict[str, torch.Tensor]:
    if w.format == bs.FP8_BLOCK:
        scales = w.scale_values()[::SHARED_ROWS]
    elif isinstance(w.format.scale, FloatScale):
        scales = w.scale_values().bfloat16()
    else:
        scales = w.scale_bytes().view(torch.float8_e4m3fn if w.format == bs.NVFP4 else torch.float8_e8m0fnu)
    stored = {"weight": w.codes.view(torch.int32), "weight_scale": scales}
    if w.tensor_scale is not None:
        stored["weight_scale_2"] = w.tensor_scale.expand(*w.shape[:-2], 1)
    if (zero_points := w.zero_points()) is not None:
        stored["zero_point"] = pack_codes(zero_points.T, 4).contiguous().view(torch.int32).T.contiguous()
    return stored


def humming_layer(w: bs.QuantizedTensor, activations: str) -> Any:
    """Gives Humming's layer for a matrix, or for a stack of experts."""
    from humming.layer import HummingLayer

    layer = HummingLayer(
        shape_n=w.shape[-2],
        shape_k=w.shape[-1],
        weight_config=dict(_HUMMING_WEIGHTS[w.format.name]),
        input_config={"dtype": _HUMMING_INPUTS[activations]},
        torch_dtype=torch.bfloat16,
        # Its tiles must divide the weights, as they do not at 2880.
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        **({"num_experts": w.shape[0]} if w.ndim == 3 else {}),
    ).cuda()
    layer.load_from_tensors({name: part.clone() for name, part in _as_humming_stores(w).items()})
    layer.transform()
    return layer


def humming(case: Case, w: bs.QuantizedTensor, ms: Sequence[int]) -> Bind | None:
    if case.weights not in _HUMMING_WEIGHTS or case.activations not in _HUMMING_INPUTS or case.round_weights:
        return None
    from humming.forward import humming_forward
    from humming.tune import get_heuristics_config

    layer = humming_layer(w, case.activations)
    # It compiles every row of its table, so leave out the ranges of M that are not timed.
    table = [
        row for row in get_heuristics_config(layer.humming_config) if any(row[0] < m <= row[1] for m in ms)
    ]
    shared = {name: getattr(layer, name, None) for name in ("weight_scale_2", "zero_point", "locks")}
    shared["tuning_config"] = json.dumps(table)
    weights = [
        {"weight": layer.weight.data.clone(), "weight_scale": layer.weight_scale.data.clone(), **shared}
        for _ in range(timing.copies_for(w.codes.nbytes))
    ]

    def bind(a: Activations) -> timing.Call:
        inputs = {"inputs": a}
        if isinstance(a, bs.QuantizedTensor):
            inputs = {"inputs": a.codes.view(torch.float8_e4m3fn), "input_scale": a.scale_values()}
        return lambda index: humming_forward(layer.humming_config, **inputs, **weights[index % len(weights)])

    return bind


def gemlite(case: Case, w: bs.QuantizedTensor, ms: Sequence[int]) -> Bind | None:
    if case != Case("nvfp4", "bf16"):
        return None
    from gemlite.helper import A16W4_NVFP

    maker = A16W4_NVFP(device=str(w.device), dtype=torch.bfloat16)
    layers = [
        maker.from_packed_weights(clone.codes, scales=clone.scale_bytes(), meta_scale=1 / w.tensor_scale)
        for clone in timing.clones(w)
    ]
    return lambda a: lambda index: layers[index % len(layers)](a)


OURS: dict[str, Contender] = {each.__name__: each for each in (ours, serial, unprepared)}
CONTENDERS = OURS | {each.__name__: each for each in (cublas, scaled_mm, humming, gemlite)}


def installed() -> list[str]:
    peers = (name for name in ("humming", "gemlite") if importlib.util.find_spec(name))
    return ["ours", "cublas", "scaled_mm", *peers]


def fill_caches(name: str, case: Case, n: int, k: int, ms: Sequence[int]) -> None:
    """Runs in a process of its own, so that everyone compiles at once. Failures show again when timed."""
    with contextlib.suppress(Exception):
        if bind := CONTENDERS[name](case, case.random_weights(n, k), ms):
            for m in ms:
                bind(case.random_activations(m, k))(0)
        torch.cuda.synchronize()
    torch.cuda.empty_cache()
