"""The size limits of docs/formats.md. The tensors are broadcast, so only a late refusal would take memory."""

from functools import partial

import pytest
import torch

import tl_blockscaled as bs

LIMIT = 2_147_418_112
OVER = LIMIT + 32
REFUSAL = f"is at most {LIMIT:,}, not {OVER:,}; reshape or split"

W = bs.quantize(torch.ones(64, 64), "mxfp4")
QUANTIZERS = {
    "quantize": lambda x, **place: bs.quantize(x, "mxfp4", **place),
    "per_token": bs.quantize_per_token,
    "silu_mul": lambda x, **place: bs.silu_mul_quantize(x, x, "mxfp4", **place),
    "rms_norm": lambda x, **place: bs.rms_norm_quantize(x, x[0], "mxfp4", **place),
    "stochastic": lambda x, **place: bs.quantize(x, "nvfp4", rounding="stochastic", block_rows=16, **place),
    "given scales": lambda x, **place: bs.quantize(x, "mxfp4", block_scales=1.0, **place),
    "transposed": lambda x, **place: bs.quantize(x.T, bs.Quantizer("mxfp4", transposed=True), **place),
    "both": lambda x, **place: bs.quantize_both(x, "nvfp4", rotate=True, **place),
    "hadamard": lambda x, **place: bs.hadamard_quantize(x, "mxfp4", **place),
}
PRODUCTS = {
    "linear": lambda x, **place: bs.linear(x, W, **place),
    "epilogue": lambda x, **place: bs.linear(x, W, epilogue=torch.relu, out_format="fp8", **place),
    "gated": lambda x, **place: bs.gated_linear(x, W, **place),
    "grouped": lambda x, **place: bs.grouped_linear(x, bs.stack([W, W]), [1, 1], **place),
    "chained": lambda x, **place: bs.chained_linear(x, W, W, **place),
}
OPS = QUANTIZERS | PRODUCTS
everywhere = pytest.mark.parametrize("emulate", [None, "sm_120a", "sm_90a", "gfx950"])


def broadcast(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.ones((), dtype=dtype, device=device).expand(shape)


@everywhere
@pytest.mark.parametrize("op", OPS)
def test_too_many_rows(op, emulate):
    with pytest.raises(ValueError, match=REFUSAL):
        OPS[op](broadcast(OVER, 64), emulate=emulate)


@everywhere
@pytest.mark.parametrize("op", QUANTIZERS)
def test_too_long_a_row(op, emulate):
    with pytest.raises(ValueError, match=f"K {REFUSAL}"):
        OPS[op](broadcast(1, OVER), emulate=emulate)


@pytest.mark.parametrize("extent", "mnk")
def test_too_large_a_gemm_is_not_compiled(extent):
    with pytest.raises(ValueError, match=f"{extent.upper()} {REFUSAL}"):
        bs.compile_gemm(**{"m": 64, "n": 64, "k": 64, extent: OVER}, arch="sm_120a")


def moe(device, emulate, tokens=1, experts=1, hidden=64, intermediate=32, has_gradient=False, **options):
    ones = partial(broadcast, device=device)
    gate_up, down = (
        bs.QuantizedTensor(ones(experts, n, k // 2, dtype=torch.uint8), ones(1), bs.MXFP4, (experts, n, k))
        for n, k in ((2 * intermediate, hidden), (hidden, intermediate))
    )
    x, routes = ones(tokens, hidden), (ones(tokens, 2, dtype=torch.int32), ones(tokens, 2))
    return bs.moe(x.requires_grad_(has_gradient), gate_up, down, *routes, emulate=emulate, **options)


def attention(device, emulate, batch=(1,), queries=1, keys=1):
    """The batch's two axes cannot be joined without a copy."""
    q, k = broadcast(2, 1, 1, 1, 8, device=device).clone(), broadcast(1, 1, 1, keys, 8, device=device)
    return bs.attention(q.expand(2, *batch, 1, queries, 8), k, k, emulate=emulate)


def append(device, emulate, tokens):
    k, slots = broadcast(tokens, 2, 64, device=device), broadcast(tokens, dtype=torch.int64, device=device)
    return bs.KVCache(1, 16, 2, 64, "nvfp4", device).append(k, k, slots, emulate=emulate)


def read(device, emulate, tokens):
    return bs.KVCache(1, 16, 2, 64, "nvfp4", device).read(broadcast(tokens, dtype=torch.int64, device=device))


def cache(device, emulate, pages=1, page_size=1):
    return bs.KVCache(pages, page_size, 1, 64, "nvfp4", device)


def decode(device, emulate, sequences=1, heads=1, pages=1, window=None):
    indices = partial(broadcast, dtype=torch.int32, device=device)
    q, table = broadcast(sequences, heads, 64, device=device), indices(sequences, pages)
    keys = bs.KVCache(1, 16, 1, 64, "nvfp4", device)
    return bs.decode_attention(q, keys, table, indices(sequences), window=window, emulate=emulate)


def training_step(device, emulate, tokens, recipe):
    layer = bs.TrainingLinear(16, 16, device=device, recipe=recipe, emulate=emulate)
    return layer(broadcast(tokens, 16, device=device))


def quantize_both(device, emulate, k):
    return bs.quantize_both(broadcast(1, k, device=device), "nvfp4", emulate=emulate)


NVFP4_TOKENS = partial(moe, activations="nvfp4")
GREATEST = {
    "moe's slots": (moe, "tokens", 2**28, "tokens x top k is at most 536,870,912"),
    "moe's gate_up": (partial(moe, intermediate=64), "experts", LIMIT // 128, "E x 2I is at most"),
    "moe's down": (partial(moe, hidden=128), "experts", LIMIT // 128, "E x H is at most"),
    "moe's tokens": (NVFP4_TOKENS, "hidden", 65_536, "H is at most 65,536, not 65,537; give input_scale"),
    "moe's hidden layer": (NVFP4_TOKENS, "intermediate", 65_536, "I is at most 65,536, .* hidden_scale"),
    "attention's queries": (
        attention,
        "queries",
        LIMIT // 2 - 128,
        r"heads x \(queries \+ keys\) is at most",
    ),
    "attention's keys": (partial(attention, batch=(2,)), "keys", LIMIT // 4 - 128, r"\+ keys\) is at most"),
    "pages": (cache, "pages", LIMIT, "pages is at most .*; use fewer pages"),
    "a page": (cache, "page_size", 2**30 // 72, "a page's size in bytes is at most 1,073,741,824"),
    "append": (append, "tokens", LIMIT // 2, "tokens x kv_heads is at most .*; pass fewer slots"),
    "decoding's table": (decode, "pages", 2**26, "keys in a row of page_table is at most 1,073,741,824"),
    "decoding's heads": (decode, "heads", LIMIT // 64, "H x D is at most"),
    "decoding's laps": (partial(decode, pages=84), "sequences", LIMIT // 16, r"96 \+ 2\) is at most"),
    "decoding's window": (
        partial(decode, pages=84, window=9),
        "sequences",
        LIMIT // 2,
        r"96 \+ 2\) is at most",
    ),
    "training": (partial(training_step, recipe="nvfp4"), "tokens", 2**29, "tokens is at most 536,870,912"),
    "qat": (partial(training_step, recipe="qat"), "tokens", 2**29, "tokens is at most 536,870,912"),
    "quantize_both": (quantize_both, "k", LIMIT, "K is at most"),
}
"""Each is a call, one of its sizes, the greatest that it takes, and its refusal of one more."""


@pytest.mark.parametrize("name", GREATEST)
def test_the_limit_is_the_stated_one_on_every_device(name):
    call, size, greatest, refusal = GREATEST[name]
    call("meta", None, **{size: greatest})
    for place in (("meta", None), ("cpu", None), ("cpu", "sm_120a")):
        with pytest.raises(ValueError, match=refusal):
            call(*place, **{size: greatest + 1})


def test_reading_and_a_gradient_are_refused_before_any_copy():
    with pytest.raises(ValueError, match="tokens x kv_heads is at most"):
        read("cpu", None, LIMIT // 2 + 1)
    with pytest.raises(ValueError, match="tokens x top k is at most"):
        moe("cpu", None, tokens=2**40, has_gradient=True)


def test_fixed_scales_lift_the_limit_on_a_token():
    assert NVFP4_TOKENS("meta", None, hidden=2**17, input_scale=1.0).shape == (1, 2**17)


def test_a_limit_puts_no_bound_on_an_exported_size():
    class Decoder(torch.nn.Module):
        def forward(self, q, table, lengths):
            keys.append(q, q, lengths)
            return bs.decode_attention(q, keys, table, lengths), bs.attention(q, q, q, scale=0.5)

    keys, batch = bs.KVCache(1, 16, 1, 64, "nvfp4"), {0: torch.export.Dim("batch")}
    arguments = torch.randn(3, 1, 64), torch.zeros(3, 1, dtype=torch.int64), torch.arange(3)
    program = torch.export.export(Decoder(), arguments, dynamic_shapes=[batch] * 3)
    assert not any(each.upper < 2**62 for each in program.range_constraints.values())
