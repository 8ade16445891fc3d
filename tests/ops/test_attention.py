"""Prefill attention beside exact attention in float64, on the twin, in emulation and on a GPU."""

import math
import os
import random
from dataclasses import dataclass, replace

import pytest
import torch
from torch.autograd import forward_ad

import tl_blockscaled as bs
from tl_blockscaled.backends.attention import plan_attention
from tl_blockscaled.ops.attention import ATTENTION
from tl_blockscaled.runtime import target_of
from tl_blockscaled.specs.attention import AttentionShape, AttentionSpec

EVERYTHING = bool(os.environ.get("TL_BLOCKSCALED_TEST_ALL"))
LEAST_COSINE = {"nvfp4": 0.98, "mxfp8": 0.998}
MOST_ERROR = {"nvfp4": 0.13, "mxfp8": 0.035}
"""This bounds the relative norm of what quantizing alone does to Gaussians."""


@dataclass(frozen=True)
class Route:
    """Tests give CPU tensors and get CPU tensors back."""

    format: str
    size: int
    device: str = "cpu"
    emulate: str | None = None

    def __call__(self, q, k, v, **options):
        given = (on_device(each, self.device) for each in (q, k, v))
        results = bs.attention(*given, format=self.format, emulate=self.emulate, return_lse=True, **options)
        return [each.cpu() for each in results]

    def normal(self, *shape):
        return torch.randn(*shape, self.size).bfloat16()

    def __str__(self):
        return f"{self.format}-{self.size}-{self.device}-{self.emulate or 'twin'}"


def on_device(x, device):
    """Keeps the strides and the offset, which `to` would not."""
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
    return whole.to(device).as_strided(x.shape, x.stride(), x.storage_offset())


KINDS = [(format, size) for format in LEAST_COSINE for size in (64, 128)]
KERNELS = [
    *(Route(*kind, emulate="sm_120a") for kind in (KINDS if EVERYTHING else KINDS[:1])),
    *(pytest.param(Route(*kind, "cuda", "sm_120a"), marks=pytest.mark.gpu) for kind in KINDS),
]
on_kernels = pytest.mark.parametrize("route", KERNELS, ids=str)
everywhere = pytest.mark.parametrize("route", [*(Route(*kind) for kind in KINDS), *KERNELS], ids=str)


def exact(q, k, v, causal=False, scale=None):
    q, k, v = (each.double() for each in (q, k, v))
    if q.ndim > 2:
        k, v = (each.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    queries, keys = scores.shape[-2:]
    if causal:
        seen = torch.ones(queries, keys, dtype=torch.bool).tril((keys - queries) * (causal == "bottom_right"))
        scores = scores.masked_fill(~seen, -math.inf)
    return scores.softmax(-1).nan_to_num(0.0) @ v, scores.logsumexp(-1)


def cosine(actual, expected):
    return torch.cosine_similarity(actual.double().flatten(), expected.double().flatten(), 0, 1e-300).item()


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.mark.parametrize("causal", [True, "top_left", "bottom_right"])
def test_the_oracle_is_pytorchs(causal):
    from torch.nn.attention.bias import causal_lower_right

    q, (k, v) = torch.randn(2, 4, 5, 8).double(), torch.randn(2, 2, 2, 9, 8).double()
    mask = {"attn_mask": causal_lower_right(5, 9)} if causal == "bottom_right" else {"is_causal": True}
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **mask)
    torch.testing.assert_close(exact(q, k, v, causal)[0], expected)


@everywhere
@pytest.mark.parametrize("causal", [False, True, "bottom_right"])
def test_gaussians_keep_their_cosine_and_their_slope(route, causal):
    q, k, v = route.normal(1, 4, 200), route.normal(1, 2, 300), route.normal(1, 2, 300)
    (out, lse), (expected, expected_lse) = route(q, k, v, causal=causal), exact(q, k, v, causal)
    assert (out.shape, out.dtype, lse.dtype) == (q.shape, q.dtype, torch.float32)
    assert cosine(out, expected) >= LEAST_COSINE[route.format]
    assert 0.98 <= (out * expected).sum() / expected.square().sum() <= 1.001
    assert (lse - expected_lse).abs().mean() < MOST_ERROR[route.format] / 4


@everywhere
@pytest.mark.parametrize("keys", [1, 127, 129, 300])
def test_equal_scores_give_the_quantized_one_and_the_log_of_the_keys(route, keys):
    k, v = route.normal(1, keys), torch.ones(1, keys, route.size).bfloat16()
    out, lse = route(torch.zeros_like(route.normal(1, 3)), k, v)
    # A sixth rounds to 11/64 in e4m3, and six of those are 33/32.
    assert out.unique().tolist() == [1.03125 if route.format == "nvfp4" else 1.0]
    torch.testing.assert_close(lse, torch.full((1, 3), math.log(keys)))


@everywhere
@pytest.mark.parametrize("offset", [1, 4])
def test_each_tile_and_head_of_queries_may_have_its_own_offset(route, offset):
    q = route.normal(2, 2, 300) + offset * route.normal(2, 2, 3).repeat_interleave(128, 2)[:, :, :300]
    k, v = route.normal(2, 1, 200) + offset * route.normal(2, 1, 1), route.normal(2, 1, 200)
    (out, lse), (expected, expected_lse) = route(q, k, v), exact(q, k, v)
    for tile, wanted in zip(
        out.flatten(0, 1).split(128, 1), expected.flatten(0, 1).split(128, 1), strict=True
    ):
        assert min(map(cosine, tile, wanted)) >= LEAST_COSINE[route.format] - 0.004
    assert cosine(out, expected) >= LEAST_COSINE[route.format]
    assert (lse - expected_lse).abs().mean() < MOST_ERROR[route.format]


@everywhere
@pytest.mark.parametrize(
    ("queries", "keys", "causal"),
    [
        *((keys, keys, False) for keys in (1, 127, 129, 260)),
        (260, 260, True),
        (130, 260, True),
        (70, 260, "bottom_right"),
    ],
)
def test_a_dominant_key_gives_its_row_of_v(route, queries, keys, causal):
    k = route.normal(1, keys).sign()
    # Both formats hold these values, and every block has a six.
    v = torch.tensor([-4, -2, -1.5, -0.5, 0, 1, 3])[torch.randint(7, k.shape)].bfloat16()
    v[:, ::16] = 6
    chosen = torch.arange(queries) + (keys - queries) * (causal == "bottom_right")
    chosen = chosen if causal else torch.randperm(keys)
    out, _ = route(k[:, chosen], k, v, causal=causal, scale=1.0)
    torch.testing.assert_close(out, v[:, chosen], rtol=0, atol=1e-3)


@everywhere
@pytest.mark.parametrize(("queries", "keys"), [(70, 200), (300, 140)])
@pytest.mark.parametrize("causal", [True, "bottom_right"])
def test_a_query_sees_its_keys_and_no_others(route, queries, keys, causal):
    q, k, v = torch.zeros_like(route.normal(1, queries)), route.normal(1, keys), route.normal(1, keys)
    (out, lse), (expected, expected_lse) = route(q, k, v, causal=causal), exact(q, k, v, causal)
    torch.testing.assert_close(lse, expected_lse.float())
    assert error(out, expected) < MOST_ERROR[route.format]
    assert not out[expected_lse.isinf()].any()


@everywhere
def test_keys_that_no_query_sees_may_hold_anything(route):
    q, k, v = (route.normal(1, tokens) for tokens in (50, 140, 140))
    expected, _ = route(q, k[:, :50], v[:, :50], causal=True)
    k[:, 50:], v[:, 50:] = 1e30, math.nan
    assert torch.equal(route(q, k, v, causal=True)[0], expected)


@everywhere
@pytest.mark.parametrize("exponent", [-40, 40])
def test_powers_of_two_change_no_bit(route, exponent):
    (q, k, v), factor = route.normal(3, 1, 130), 2.0**exponent
    by_channel = torch.logspace(-31, 32, 64, base=2).repeat(route.size // 64).bfloat16()
    assert torch.equal(route(q * factor, k / factor, v * by_channel)[0], route(q, k, v)[0] * by_channel)


@everywhere
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_only_the_rows_that_see_it(route, poison):
    q, k, v = route.normal(3, 1, 200)
    expected, _ = exact(q, k, v, True)
    q[0, 7, 3], k[0, 190, 5], v[0, 140, 9] = poison, poison, poison
    out, _ = route(q, k, v, causal=True)
    spoiled = torch.zeros_like(out, dtype=torch.bool)
    spoiled[0, 7], spoiled[0, 190:], spoiled[0, 128:, 9] = True, True, True
    assert torch.equal(out.isnan(), spoiled)
    assert cosine(out[~spoiled], expected[~spoiled]) >= LEAST_COSINE[route.format]


@everywhere
def test_strided_inputs_give_the_same_bits_and_are_not_changed(route):
    fused = torch.randn(2, 70, 5, 2 * route.size + 1).bfloat16()
    q, k = fused[:, :, :4, 1::2].transpose(1, 2), fused[:, :, 4:, 1 : route.size + 1].transpose(1, 2)
    v = torch.randn(1, 1, route.size, 70).bfloat16().mT
    given = [on_device(each, route.device) for each in (q, k, v)]
    before = [each.clone() for each in given]
    out = bs.attention(*given, format=route.format, emulate=route.emulate)
    assert all(map(torch.equal, given, before))
    assert torch.equal(out.cpu(), route(q.contiguous(), k.contiguous(), v.repeat(2, 1, 1, 1))[0])


def check_against_twin(route, q, k, v, **options):
    (out, lse), (twin, twin_lse) = route(q, k, v, **options), Route(route.format, 0)(q, k, v, **options)
    # Sums in another order move a value across a boundary of its rounding now and then.
    assert error(out, twin) < 0.1 * MOST_ERROR[route.format]
    assert (lse - twin_lse).nan_to_num(0.0).abs().mean() < 2e-3
    assert torch.equal(lse.isfinite(), twin_lse.isfinite())


@on_kernels
@pytest.mark.parametrize("seed", range(12 if EVERYTHING else 2))
def test_the_kernels_match_the_twin(route, seed, monkeypatch):
    empty, draw = torch.empty, random.Random(seed)

    def poisoned(*shape, **options):
        made = empty(*shape, **options)
        made.view(-1).view(torch.uint8).fill_(0xFF)
        return made

    batch, kv_heads, group = draw.randint(1, 2), draw.randint(1, 2), draw.choice([1, 3])
    queries, keys = (draw.choice([2, 17, 128, 129, draw.randint(2, 400)]) for _ in range(2))
    q = route.normal(batch, kv_heads * group, queries)[..., : draw.randint(route.size - 40, route.size)]
    k, v = route.normal(2, batch, kv_heads, keys) * torch.rand(keys, 1).add(0.5).bfloat16() + 1
    options = {"causal": draw.choice([False, True, "bottom_right"]), "scale": draw.choice([None, 0.2, -0.1])}
    monkeypatch.setattr(torch, "empty", poisoned)
    check_against_twin(route, q, k[..., : q.shape[-1]], v, **options)


@on_kernels
def test_many_keys_are_surveyed_in_runs_of_several_tiles(route):
    k, v = route.normal(2, 1, 2200) + torch.linspace(0, 2, 2200)[:, None].bfloat16()
    check_against_twin(route, route.normal(1, 20), k, v * torch.logspace(0, 3, 2200)[:, None].bfloat16())


@pytest.mark.parametrize("route", KERNELS if EVERYTHING else [KERNELS[0], KERNELS[-1]], ids=str)
def test_many_queries_take_several_launches(route):
    queries, keys, device = 33 * 128 + 5, 200, torch.device(route.device)
    q = route.normal(1, 1, queries) + route.normal(34).repeat_interleave(128, 0)[:queries]
    k, v = route.normal(2, 1, 1, keys)
    spec = AttentionSpec(getattr(bs, route.format.upper()), q.dtype, route.size, route.size)
    target = replace(target_of(device, route.emulate), sm_count=1)
    plan = plan_attention(target, spec, AttentionShape(1, 1, 1, queries, keys, keys - queries), False)
    assert sum("prefill_kernel" in recipe.factory for recipe in plan.recipes) == 2
    out, _ = plan.bind(device)(*(each.to(device) for each in (q, k, v)), 0.1)
    expected, _ = exact(q, k, v, "bottom_right", 0.1)
    assert cosine(out.cpu(), expected) >= LEAST_COSINE[route.format]


def test_memory_grows_with_the_tokens_and_not_with_their_square():
    def allocated(tokens):
        spec, target = (
            AttentionSpec(bs.NVFP4, torch.bfloat16, 128, 128),
            target_of(torch.device("cpu"), "sm_120a"),
        )
        plan = plan_attention(target, spec, AttentionShape(1, 40, 40, tokens, tokens, tokens), False)
        requests = [[plan._values[slot] for slot in step.takes] for step in plan.steps]
        return sum(
            math.prod(each[0]) * each[2].itemsize for each in requests if isinstance(each[-1], torch.dtype)
        )

    inputs = 3 * 40 * 32768 * 128 * 2
    assert inputs / 3 < allocated(32768) < inputs
    assert allocated(8 * 32768) <= 8 * allocated(32768)


OTHER_HEADS = [
    ("nvfp4", torch.float16, 256, 256),
    ("mxfp8", torch.bfloat16, 256, 256),
    ("mxfp8", torch.float32, 80, 33),
    ("nvfp4", torch.bfloat16, 192, 128),
]


@pytest.mark.parametrize(
    ("device", "emulate"),
    [
        ("cpu", None),
        *[("cpu", "sm_121a")] * EVERYTHING,
        pytest.param("cuda", "sm_120a", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(("format", "dtype", "size", "value_size"), OTHER_HEADS)
def test_other_heads_and_dtypes(device, emulate, format, dtype, size, value_size):
    q, k, v = (
        torch.randn(shape).to(dtype) for shape in ((2, 140, size), (1, 270, size), (1, 270, value_size))
    )
    out, _ = Route(format, size, device, emulate)(q, k, v, causal="bottom_right")
    assert (out.shape, out.dtype) == ((2, 140, value_size), dtype)
    assert cosine(out, exact(q, k, v, "bottom_right")[0]) >= LEAST_COSINE[format]


@pytest.mark.parametrize(
    ("q", "kv"),
    [
        ((40, 32), (50, 32)),
        ((4, 40, 32), (2, 50, 32)),
        ((2, 3, 4, 40, 32), (1, 3, 1, 50, 32)),
        ((1, 2, 9, 32), (3, 2, 50, 32)),
    ],
)
def test_it_takes_the_shapes_of_pytorch(q, kv):
    q, (k, v) = torch.randn(q), torch.randn(2, *kv)
    out, expected = bs.attention(q, k, v, format="mxfp8"), exact(q, k, v)[0]
    assert out.shape == expected.shape == bs.attention(*(each.to("meta") for each in (q, k, v))).shape
    assert cosine(out, expected) >= 0.998


@pytest.mark.parametrize("emulate", [None, "sm_120a"])
@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys"), [(0, 2, 3, 4), (1, 0, 3, 4), (1, 2, 0, 4), (1, 2, 3, 0)]
)
def test_empty_inputs_give_zeros(emulate, batch, heads, queries, keys):
    q, k = torch.ones(batch, heads, queries, 8), torch.ones(batch, heads, keys, 8)
    out, lse = bs.attention(q, k, k, return_lse=True, emulate=emulate)
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, torch.full(q.shape[:-1], -math.inf))


def test_autocast_and_the_default_dtype_change_nothing():
    q, k, v = torch.randn(3, 2, 40, 32)
    expected = bs.attention(q, k, v)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            assert torch.equal(bs.attention(q, k, v), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_it_compiles_whole_and_passes_opcheck():
    def layer(q, k, v):
        out, lse = bs.attention(q * 2, k, v, causal="bottom_right", format="mxfp8", return_lse=True)
        return out + lse[..., None] + bs.attention(q, k, v, causal=True)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (20, 31):
        q, (k, v) = torch.randn(2, 4, tokens, 32), torch.randn(2, 2, 2, 50, 32)
        assert torch.equal(compiled(q, k, v), layer(q, k, v))
    arguments = ATTENTION.flattened(q, k, v, "top_left", 0.3, bs.NVFP4, True, None)
    torch.library.opcheck(ATTENTION.overload, tuple(arguments))


@pytest.mark.gpu
def test_it_replays_in_a_cuda_graph():
    q, k, v = torch.randn(3, 2, 200, 64, device="cuda").bfloat16()
    bs.attention(q, k, v, emulate="sm_120a")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = bs.attention(q, k, v, emulate="sm_120a")
    k.normal_()
    graph.replay()
    assert torch.equal(out, bs.attention(q, k, v, emulate="sm_120a"))


def test_a_gradient_is_refused():
    q, k, v = torch.randn(3, 2, 5, 16)
    wanting = k.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="no gradient, and k asks"):
        bs.attention(q, wanting, v)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no gradient, and v asks"):
        bs.attention(q, k, forward_ad.make_dual(v, q))
    with torch.no_grad():
        assert torch.equal(bs.attention(q, wanting, v), bs.attention(q, k, v))


def ones(*shape, **options):
    return torch.ones((), **options).expand(shape)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a torch.Tensor, not list"),
        ({"q": ones(2, 4, 5, 16, dtype=torch.float64)}, TypeError, "q must be torch.bfloat16"),
        ({"v": ones(2, 2, 7, 16).half()}, TypeError, "v must be torch.float32 like q"),
        ({"k": ones(2, 2, 7, 16).to_sparse()}, TypeError, "k must be a dense tensor"),
        ({"k": ones(2, 2, 7, 16, device="meta")}, ValueError, "k is on meta and q on cpu"),
        ({"q": ones(4, 5, 16)}, ValueError, "same number of axes"),
        ({"k": ones(2, 2, 7, 32)}, ValueError, "same head size"),
        ({"v": ones(2, 2, 7, 257)}, ValueError, "from 1 to 256"),
        ({"v": ones(2, 2, 8, 16)}, ValueError, "same heads and tokens"),
        ({"q": ones(2, 3, 5, 16)}, ValueError, "must divide those of q"),
        ({"q": ones(3, 4, 5, 16)}, ValueError, "must be equal, or 1"),
        ({"q": ones(2, 4, 2**29, 16)}, ValueError, r"queries \+ keys\) is at most"),
        ({"causal": "lower"}, ValueError, "causal must be False, True"),
        ({"causal": ones(5, 7)}, ValueError, "causal must be False, True"),
        ({"scale": ones()}, TypeError, "scale must be a number"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"format": "mxfp4"}, ValueError, "'nvfp4' or 'mxfp8', not mxfp4"),
        ({"emulate": "sm_90a"}, ValueError, "sm_120a and sm_121a, and none for sm_90a"),
        ({"emulate": "gfx950", "format": "mxfp8"}, ValueError, "none for gfx950"),
    ],
)
def test_bad_input_is_refused_by_name(changes, kind, message):
    with pytest.raises(kind, match=message):
        bs.attention(**{"q": ones(2, 4, 5, 16), "k": ones(2, 2, 7, 16), "v": ones(2, 2, 7, 16)} | changes)
