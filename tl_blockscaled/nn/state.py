"""A quantized weight in a `state_dict`. People have saved these keys, so they can never change.

weight_<format>       uint8 [N, K * bits / 8], padded to whole blocks: `weight_nvfp4`, `weight_int4`, ...
weight_scales         [N, K / block], row-major: uint8, or floats for int4 and fp8
weight_tensor_scale   float32 [] or [N], if there is one. It multiplies.
"""

from collections.abc import Mapping

import torch

from ..formats import FORMATS
from ..tensor import QuantizedTensor

_SCALES, _TENSOR_SCALE = "weight_scales", "weight_tensor_scale"
_CODES = {name: f"weight_{name}" for name in FORMATS}

WEIGHT_KEYS = frozenset((*_CODES.values(), _SCALES, _TENSOR_SCALE, "weight"))
"""Every key that `read_weight` has an answer to."""


def weight_state(w: QuantizedTensor) -> dict[str, torch.Tensor]:
    state = {_CODES[w.format.name]: w.codes.contiguous(), _SCALES: w.scale_bytes().contiguous()}
    if w.tensor_scale is not None:
        # Layers may share one, and safetensors refuses shared memory.
        state[_TENSOR_SCALE] = w.tensor_scale.clone()
    return state


def required_keys(w: QuantizedTensor) -> tuple[str, str]:
    return _CODES[w.format.name], _SCALES


def read_weight(state: Mapping[str, torch.Tensor], like: QuantizedTensor) -> QuantizedTensor:
    """The weight in `state`, which must have the format and shape of `like`. It owns its memory."""
    format = like.format
    if "weight" in state:
        raise ValueError("the state holds unquantized weights; load it before quantizing the model")
    for name, key in _CODES.items():
        if key in state and name != format.name:
            raise ValueError(f"the state holds {name} and the layer {format}; quantize the model to {name}")
    if missing := [key for key in required_keys(like) if key not in state]:
        raise ValueError(f"the state holds only part of the weight: it lacks {' and '.join(missing)}")
    codes, scales = (state[key].clone() for key in required_keys(like))
    tensor_scale = state[_TENSOR_SCALE].clone() if _TENSOR_SCALE in state else None
    return QuantizedTensor.from_parts(codes, scales, format.name, tensor_scale, like.shape, format.group_size)
