"""A quantized layer in a `state_dict`. People have saved these keys, so they can never change.

weight_<format>       uint8 [N, K * bits / 8], padded to whole blocks: `weight_nvfp4`, `weight_int4`, ...
weight_scales         [N, K / block], row-major: uint8 for NVFP4 and MX, and otherwise floats
weight_zero_points    uint8 [N, K / block], for uint4
weight_tensor_scale   float32 [] or [N], if there is one. It multiplies.
input_scale           float32 [], if there is one
pre_quant_scale       [K], if there is one
input_order           int64 [K], if there is one
input_rotation        float32 [size, size], if there is one

Experts have those keys twice, with `gate_up` and `down` in the place of `weight` and with an axis of experts
first. They may also have `input_scale` and `hidden_scale`, both float32 [].
"""

from collections.abc import Mapping

import torch

from ..formats import FORMATS, unpack_codes
from ..formats.format import checked_name
from ..formats.parts import padding_code
from ..tensor import QuantizedTensor

INPUT_SCALE, PRE_QUANT_SCALE, INPUT_ORDER = "input_scale", "pre_quant_scale", "input_order"
INPUT_ROTATION = "input_rotation"
INPUT_KEYS = (INPUT_SCALE, PRE_QUANT_SCALE, INPUT_ORDER, INPUT_ROTATION)
HIDDEN_SCALE = "hidden_scale"
STACK_NAMES = ("gate_up", "down")

_SCALES, _ZERO_POINTS, _TENSOR_SCALE = "weight_scales", "weight_zero_points", "weight_tensor_scale"


def codes_key(format: str) -> str:
    return f"weight_{format}"


def stack_key(stack: str, key: str) -> str:
    """What one of the experts' stacks has for a layer's key."""
    return stack + key.removeprefix("weight")


def is_codes_key(key: str) -> bool:
    """Whether a key of a model's state holds the codes of one of its layers."""
    return key.endswith(_CODES_ENDINGS)


_CODES_ENDINGS = tuple(f".{weight}_{format}" for weight in ("weight", *STACK_NAMES) for format in FORMATS)

WEIGHT_KEYS = frozenset((*map(codes_key, FORMATS), _SCALES, _ZERO_POINTS, _TENSOR_SCALE, "weight"))
"""Every key that `read_weight` has an answer to."""
STACK_KEYS = frozenset(stack_key(stack, key) for stack in STACK_NAMES for key in WEIGHT_KEYS)
EXPERTS_KEYS = STACK_KEYS | {INPUT_SCALE, HIDDEN_SCALE, *(f"{stack}_bias" for stack in STACK_NAMES)}


def weight_state(w: QuantizedTensor) -> dict[str, torch.Tensor]:
    """Copies, all of them. Were the codes shared, a later load would change them and not their scales."""
    parts = (w.codes, w._portable_scales(), w.zero_points(), w.tensor_scale)
    copies = [part.clone(memory_format=torch.contiguous_format) for part in parts if part is not None]
    return dict(zip(keys_of(w), copies, strict=True))


def keys_of(w: QuantizedTensor) -> tuple[str, ...]:
    others = [_ZERO_POINTS] * w.format.has_zero_points + [_TENSOR_SCALE] * (w.tensor_scale is not None)
    return codes_key(checked_name(w.format)), _SCALES, *others


def checked_order(order: torch.Tensor, k: int) -> torch.Tensor:
    if not isinstance(order, torch.Tensor) or order.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"{INPUT_ORDER} is a tensor of int32 or int64, not {getattr(order, 'dtype', order)!r}"
        )
    every = torch.arange(k, device=order.device)
    if order.shape != every.shape or not (order.is_meta or (order.sort().values == every).all()):
        raise ValueError(f"{INPUT_ORDER} must name each of the {k} input features once")
    return order.long()


def read_weight(state: Mapping[str, torch.Tensor], like: QuantizedTensor) -> QuantizedTensor:
    """The weight in `state`, which must have the format and shape of `like`. It may share its memory."""
    format, required = like.format, [key for key in keys_of(like) if key != _TENSOR_SCALE]
    if "weight" in state:
        raise ValueError("the state holds unquantized weights; load it before quantizing the model")
    for name in FORMATS:
        if codes_key(name) in state and name != format.name:
            raise ValueError(f"the state holds {name} and the layer {format}; quantize the model to {name}")
    if missing := [key for key in required if key not in state]:
        raise ValueError(f"the state holds only part of the weight: it lacks {' and '.join(missing)}")
    codes, scales = (state[key] for key in required[:2])
    w = QuantizedTensor.from_parts(
        codes,
        scales,
        format.name,
        state.get(_TENSOR_SCALE),
        like.shape,
        format.group_size,
        state.get(_ZERO_POINTS),
    )
    k = like.shape[-1]
    if k != format.padded(k) and not codes.is_meta:
        padding = unpack_codes(codes.view(torch.uint8), format.element.bits)[..., k:]
        if (padding != padding_code(format, w.scale_bytes())).any():
            raise ValueError(f"the state holds weights beyond this layer's {k} input features")
    return w
