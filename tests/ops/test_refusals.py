"""Every op refuses the same mistake with the same exception, and in the same words."""

import pytest
import torch

import tl_blockscaled as bs

X, HEADS = torch.ones(4, 64), torch.ones(4, 1, 64)
W, STACK = bs.quantize(torch.ones(64, 64), "mxfp4"), bs.quantize(torch.ones(2, 64, 64), "mxfp4")
DOWN, CACHE = bs.quantize(torch.ones(2, 64, 32), "mxfp4"), bs.KVCache(1, 16, 1, 64, "nvfp4")
SLOTS, TABLE = torch.arange(4), torch.zeros(4, 1, dtype=torch.int64)


def append(k, v, slots, format, emulate=None):
    return bs.KVCache(1, 16, 1, 64, format).append(k, v, slots, emulate=emulate)


def training_step(input, weights, emulate=None):
    return bs.TrainingLinear(64, 8, recipe="qat", weights=weights, emulate=emulate)(input)


QUANTIZING, FUSED = {"x": X, "format": "nvfp4"}, {"a": X, "out_format": "nvfp4"}
OPS = {
    bs.quantize: QUANTIZING,
    bs.quantize_both: QUANTIZING,
    bs.quantize_per_token: QUANTIZING,
    bs.hadamard_quantize: QUANTIZING,
    bs.rms_norm_quantize: {**QUANTIZING, "weight": X[0], "residual": X},
    bs.silu_mul_quantize: {"gate": X, "up": X, "format": "nvfp4"},
    bs.linear: {**FUSED, "w": W, "bias": X[0], "residual": X},
    bs.gated_linear: {**FUSED, "gate_up": W, "bias": X[0]},
    bs.grouped_linear: {**FUSED, "experts": STACK, "counts": TABLE[:2, 0], "bias": X[:2]},
    bs.moe: {
        **{"x": X, "gate_up": STACK, "down": DOWN, "expert_ids": TABLE, "expert_weights": X[:, :1]},
        **{"gate_up_bias": X[:2], "down_bias": X[:2], "activations": "nvfp4"},
    },
    bs.attention: {"q": HEADS, "k": HEADS, "v": HEADS, "format": "nvfp4"},
    append: {"k": HEADS, "v": HEADS, "slots": SLOTS, "format": "nvfp4"},
    bs.decode_attention: {"q": HEADS, "cache": CACHE, "page_table": TABLE, "lengths": SLOTS},
    training_step: {"input": X, "weights": "nvfp4"},
}
"""Each has arguments that it takes."""


def each_argument(is_chosen):
    cases = [(op, name) for op, given in OPS.items() for name, value in given.items() if is_chosen(value)]
    return pytest.mark.parametrize(("op", "name"), cases, ids=lambda each: getattr(each, "__name__", each))


def refuses(op, kind, message, **change):
    with pytest.raises(kind, match=message):
        op(**OPS[op] | change)


@pytest.mark.parametrize("op", OPS)
def test_an_unknown_architecture_even_with_no_rows(op):
    op(**OPS[op])
    empty = {name: each[:0] for name, each in OPS[op].items() if torch.is_tensor(each) and len(each) == 4}
    for change in ({}, empty):
        refuses(op, ValueError, "sm_7.* sm_120a", emulate="sm_7", **change)


@each_argument(lambda value: torch.is_tensor(value) and value.is_floating_point())
def test_floats_of_another_type(op, name):
    wanted = "torch.bfloat16, torch.float16 or torch.float32, not torch.float64"
    refuses(op, TypeError, wanted, **{name: OPS[op][name].double()})
    refuses(op, TypeError, "a torch.Tensor.*, not list", **{name: [1.0]})


@each_argument(lambda value: torch.is_tensor(value) and not value.is_floating_point())
def test_indices_of_another_type(op, name):
    wanted = f"{name} must be torch.int32 or torch.int64, not torch.int16"
    refuses(op, TypeError, wanted, **{name: OPS[op][name].short()})


@each_argument(torch.is_tensor)
def test_a_sparse_tensor(op, name):
    refuses(op, TypeError, "a dense tensor, not a sparse or nested one", **{name: OPS[op][name].to_sparse()})


@each_argument(torch.is_tensor)
def test_a_tensor_on_another_device_or_of_another_shape(op, name):
    value = OPS[op][name]
    if OPS[op] is QUANTIZING:
        refuses(op, ValueError, "needs an axis", **{name: value[0, 0]})
        return
    wanted = r"(is|are) on (meta|cpu) and .* on (meta|cpu); move one with \.to\(device\)"
    refuses(op, ValueError, wanted, **{name: value.to("meta")})
    refuses(op, ValueError, r"\(3,", **{name: value.new_ones(3, 3, 3, 3)})


@each_argument(lambda value: isinstance(value, str))
def test_an_unknown_format(op, name):
    refuses(op, ValueError, "unknown format 'nf4'; choose from nvfp4, ", **{name: "nf4"})
    refuses(op, TypeError, "a format is a name such as 'nvfp4' or a Format, not 4", **{name: 4})


@each_argument(lambda value: isinstance(value, bs.QuantizedTensor))
def test_weights_that_are_not_quantized(op, name):
    refuses(op, TypeError, "must be a QuantizedTensor, not Tensor", **{name: bs.dequantize(OPS[op][name])})


@pytest.mark.parametrize("op", [bs.attention, append])
def test_a_format_that_attention_lacks(op):
    refuses(op, ValueError, "format must be 'nvfp4' or 'mxfp8', not mxfp4", format="mxfp4")


@pytest.mark.parametrize("op", [bs.attention, bs.decode_attention])
def test_a_scale_of_the_scores_that_is_no_finite_number(op):
    refuses(op, TypeError, "scale must be a number or None, not Tensor", scale=torch.ones(()))
    for scale in ("nan", "inf", "-inf"):
        refuses(op, ValueError, f"scale must be finite, not {scale}", scale=float(scale))
