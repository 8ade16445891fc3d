"""Everyone who multiplies bfloat16 activations by the same NVFP4 weights, each with its own heuristics."""

import contextlib
import importlib.util
import json
from collections.abc import Callable, Sequence

import torch

import tl_blockscaled as bs

from .timing import copies_for

Multiply = Callable[[torch.Tensor, int], torch.Tensor]
"""Activations times the nth copy of the weights."""

Contender = Callable[[bs.QuantizedTensor, Sequence[int]], Multiply]
"""Does its once-per-weight work, knowing which M will come."""


def random_weights(n: int, k: int) -> bs.QuantizedTensor:
    torch.manual_seed(0)
    return bs.quantize(torch.randn(n, k, device="cuda") * 0.02, "nvfp4")


def _clones(w: bs.QuantizedTensor) -> list[bs.QuantizedTensor]:
    parts = w.scale_bytes(), w.format, w.tensor_scale
    return [bs.QuantizedTensor.from_parts(w.codes.clone(), *parts) for _ in range(copies_for(w.codes.nbytes))]


def ours(w: bs.QuantizedTensor, ms: Sequence[int]) -> Multiply:
    weights = [bs.prepare(clone) for clone in _clones(w)]
    return lambda x, index: bs.linear(x, weights[index % len(weights)])


def unprepared(w: bs.QuantizedTensor, ms: Sequence[int]) -> Multiply:
    weights = _clones(w)
    return lambda x, index: bs.linear(x, weights[index % len(weights)])


def cublas(w: bs.QuantizedTensor, ms: Sequence[int]) -> Multiply:
    dense = bs.dequantize(w, torch.bfloat16)
    weights = [dense.clone() for _ in range(copies_for(dense.nbytes))]
    return lambda x, index: x @ weights[index % len(weights)].T


def humming(w: bs.QuantizedTensor, ms: Sequence[int]) -> Multiply:
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    scheme = {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
    layer = HummingLayer(
        shape_n=w.shape[0],
        shape_k=w.shape[1],
        weight_config=scheme,
        input_config={"dtype": "bfloat16"},
        torch_dtype=torch.bfloat16,
    ).cuda()
    stored = {
        "weight": w.codes.view(torch.int32),
        "weight_scale": w.scale_bytes().view(torch.float8_e4m3fn),
        "weight_scale_2": w.tensor_scale.view(1),
    }
    layer.load_from_tensors({name: part.clone() for name, part in stored.items()})
    layer.transform()
    # It compiles every row of its table, so leave out the ranges of M that are not timed.
    table = get_heuristics_config(layer.humming_config)
    tuning = json.dumps([row for row in table if any(row[0] < m <= row[1] for m in ms)])
    shared = {"weight_scale_2": layer.weight_scale_2, "locks": layer.locks, "tuning_config": tuning}
    weights = [
        {"weight": layer.weight.data.clone(), "weight_scale": layer.weight_scale.data.clone(), **shared}
        for _ in range(copies_for(w.codes.nbytes))
    ]
    return lambda x, index: humming_forward(layer.humming_config, inputs=x, **weights[index % len(weights)])


def gemlite(w: bs.QuantizedTensor, ms: Sequence[int]) -> Multiply:
    from gemlite.helper import A16W4_NVFP

    maker = A16W4_NVFP(device=str(w.device), dtype=torch.bfloat16)
    layers = [
        maker.from_packed_weights(clone.codes, scales=clone.scale_bytes(), meta_scale=1 / w.tensor_scale)
        for clone in _clones(w)
    ]
    return lambda x, index: layers[index % len(layers)](x)


CONTENDERS: dict[str, Contender] = {
    each.__name__: each for each in (ours, unprepared, cublas, humming, gemlite)
}


def installed() -> list[str]:
    return [
        name for name in CONTENDERS if name not in ("humming", "gemlite") or importlib.util.find_spec(name)
    ]


def fill_caches(name: str, n: int, k: int, ms: Sequence[int]) -> None:
    """Runs in a process of its own, so that everyone compiles at once. Failures show again when timed."""
    with contextlib.suppress(Exception):
        multiply = CONTENDERS[name](random_weights(n, k), ms)
        for m in ms:
            multiply(torch.zeros(m, k, device="cuda", dtype=torch.bfloat16), 0)
        torch.cuda.synchronize()
