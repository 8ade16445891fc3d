"""A quantized layer in a `state_dict`. People have saved these keys, so they can never change.

weight_<format>       uint8 [N, K * bits / 8], padded to whole blocks: `weight_nvfp4`, `weight_int4`, ...
weight_scales         [N, K / block], row-major: uint8 for NVFP4 and MX, and otherwise floats
weight_zero_points    uint8 [N, K / block], for uint4
weight_tensor_scale   float32 [] or [N], if there is one. It multiplies.
input_scale           float32 [], if there is one
pre_quant_scale       [K], if there is one
input_order           int64 [K], if there is one
input_rotation        float32 [size, size], if there is one

Experts have the weight's keys twice, with `gate_up` and `down` in the place of `weight` and with an axis of
experts first. They may also have `input_scale` and `hidden_scale`, both float32 [].
"""

from collections.abc import Mapping

import torch

from ..formats import FORMATS, unpack_codes
from ..formats.format import checked_name
from ..formats.parts import padding_code
from ..tensor import QuantizedTensor

WEIGHT, STACK_NAMES = "weight", ("gate_up", "down")
"""The attributes in which a `Linear` and `Experts` hold their weights."""

INPUT_SCALE, HIDDEN_SCALE = "input_scale", "hidden_scale"
PRE_QUANT_SCALE, INPUT_ORDER, INPUT_ROTATION = "pre_quant_scale", "input_order", "input_rotation"
INPUT_KEYS = (INPUT_SCALE, PRE_QUANT_SCALE, INPUT_ORDER, INPUT_ROTATION)
"""All that a `Linear` may hold for its input."""

_SCALES, _ZERO_POINTS, _TENSOR_SCALE = "scales", "zero_points", "tensor_scale"
_CODES_ENDINGS = tuple(f".{name}_{format}" for name in (WEIGHT, *STACK_NAMES) for format in FORMATS)


def is_codes_key(key: str) -> bool:
    """Says whether a key of a model's state holds the codes of one of its layers."""
    return key.endswith(_CODES_ENDINGS)


def possible_keys(name: str) -> list[str]:
    """Lists every key that a part of the weight called `name` could have, in any format."""
    return [f"{name}_{part}" for part in (*FORMATS, _SCALES, _ZERO_POINTS, _TENSOR_SCALE)]


def keys_of(name: str, w: QuantizedTensor) -> list[str]:
    others = [_ZERO_POINTS] * w.format.has_zero_points + [_TENSOR_SCALE] * (w.tensor_scale is not None)
    return [f"{name}_{part}" for part in (checked_name(w.format), _SCALES, *others)]


def weight_state(name: str, w: QuantizedTensor) -> dict[str, torch.Tensor]:
    """Copies every part. Were the codes shared, a later load would change them and not their scales."""
    parts = (w.codes, w._portable_scales(), w.zero_points(), w.tensor_scale)
    copies = [part.clone(memory_format=torch.contiguous_format) for part in parts if part is not None]
    return dict(zip(keys_of(name, w), copies, strict=True))


def read_weight(state: Mapping[str, torch.Tensor], name: str, like: QuantizedTensor) -> QuantizedTensor:
    """Gives a weight with the format and shape of `like`. It may share the memory of `state`."""
    format, tensor_scale_key = like.format, f"{name}_{_TENSOR_SCALE}"
    for other in FORMATS:
        if f"{name}_{other}" in state and other != format.name:
            raise ValueError(f"the state holds {other} and the layer {format}; quantize the model to {other}")
    required = [key for key in keys_of(name, like) if key != tensor_scale_key]
    if missing := [key for key in required if key not in state]:
        raise ValueError(f"the state holds only part of the weight: it lacks {' and '.join(missing)}")
    codes, scales = (state[key] for key in required[:2])
    w = QuantizedTensor.from_parts(
        codes,
        scales,
        format.name,
        state.get(tensor_scale_key),
        like.shape,
        format.group_size,
        state.get(f"{name}_{_ZERO_POINTS}"),
    )
    k = like.shape[-1]
    if k != format.padded(k) and not codes.is_meta:
        padding = unpack_codes(codes.view(torch.uint8), format.element.bits)[..., k:]
        if (padding != padding_code(format, w.scale_bytes())).any():
            raise ValueError(f"the state holds weights beyond this layer's {k} input features")
    return w
