import os
import random
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

import tl_blockscaled as bs
from tests.oracles import kv_cache as oracle
from tl_blockscaled.backends.kv_cache import plan_decode
from tl_blockscaled.runtime import target_of
from tl_blockscaled.specs.kv_cache import DecodeSpec
from tl_blockscaled.toolchain import ARCHS, compile_kernel

EVERYTHING = bool(os.environ.get("TL_BLOCKSCALED_TEST_ALL"))


class Model(NamedTuple):
    """Each has kernels of its own."""

    format: str
    page_size: int
    kv_heads: int
    group: int
    head_dim: int
    tokens: int = 1
    dtype: torch.dtype = torch.bfloat16
    indices: torch.dtype = torch.int32
    order: str = "HND"
    interleaved: bool = False


USUAL = Model("nvfp4", 16, 2, 4, 128)
ODD = Model("mxfp8", 5, 3, 7, 64, 3, torch.float16, torch.int64, "NHD")
WIDE = Model("nvfp4", 32, 2, 1, 256, 2, order="NHD", interleaved=True)
CROWDED = Model("mxfp8", 128, 1, 9, 256, dtype=torch.float16)
"""It spills, as the docs say."""
OTHERS = [
    Model("mxfp8", 16, 2, 4, 128),
    CROWDED,
    Model("nvfp4", 1, 1, 33, 64),
    Model("nvfp4", 4, 2, 4, 128, 4, torch.float32, interleaved=True),
    Model("nvfp4", 48, 2, 4, 128, 3, interleaved=True),
]
GPU = {"marks": pytest.mark.gpu}
PLACES = [("cpu", None), ("cpu", "sm_90a"), pytest.param("cuda", None, **GPU)]
MODELS_AND_PLACES = [
    *((model, "cpu", None) for model in (USUAL, ODD, WIDE, *OTHERS)),
    (USUAL, "cpu", "sm_90a"),
    *((model, "cpu", "sm_120a") for model in (ODD, WIDE, *OTHERS * EVERYTHING)),
    *(pytest.param(model, "cuda", None, **GPU) for model in (USUAL, ODD, WIDE, *OTHERS)),
]


def filled(model, lengths, device, width=None):
    """Gives q, a cache whose unused slots are NaN, a table of shuffled pages, and the lengths."""
    size, counts = model.page_size, [-(-length // model.page_size) for length in lengths]
    scales = {"k_scale": 0.02, "v_scale": 3.0} if model.format == "nvfp4" else {}
    layout = {"order": model.order, "interleave_v_scales": model.interleaved}
    cache = bs.KVCache(
        sum(counts) + 2, size, model.kv_heads, model.head_dim, model.format, **scales, **layout
    )
    cache.data.fill_(0x7F if model.format == "nvfp4" else 0xFF)
    free = torch.randperm(cache.pages)
    table = torch.full((len(lengths), width or max(counts) + 1), free[-1])
    for row, pages, length in zip(table, free[:-2].split(counts), lengths, strict=True):
        row[: len(pages)], keys = pages, torch.arange(length)
        shape = 2, length, model.kv_heads, model.head_dim // 16
        k, v = (torch.randn(*shape, 16) * 2 ** (0.7 * torch.randn(*shape, 1))).flatten(-2)
        cache.append(k, v, pages[keys // size] * size + keys % size)
    q = torch.randn(len(lengths), model.tokens, model.kv_heads * model.group, model.head_dim).squeeze(1)
    indices = (each.to(device, model.indices) for each in (table, torch.tensor(lengths)))
    return q.to(device, model.dtype), cache.to(device), *indices


def check(model, arguments, emulate, **options):
    actual = bs.decode_attention(*arguments, emulate=emulate, **options)
    expected = oracle.attention(*arguments, order=model.order, interleaved=model.interleaved, **options)
    assert (actual.shape, actual.dtype) == (arguments[0].shape, model.dtype)
    errors = (actual.cpu() - expected).norm(dim=-1)
    assert (errors <= 5e-3 * expected.norm(dim=-1)).all()
    return actual


@pytest.mark.parametrize(("model", "device", "emulate"), MODELS_AND_PLACES, ids=str)
def test_it_is_exact_attention_over_the_stored_values(model, device, emulate):
    size = model.page_size
    check(model, filled(model, [0, 1, size - 1, size + 1, 2, 300], device), emulate)
    arguments = filled(model, [1100, 0, 129, 16], device)
    check(model, arguments, emulate, scale=0.2)
    for window in (1, 37, 1030):
        check(model, arguments, emulate, window=window)


@pytest.mark.parametrize("window", [None, 2, 3000])
def test_the_twin_joins_the_chunks_of_a_long_sequence(window):
    """It takes 1,024 of these keys at a time, so the first token sees none of the last chunk."""
    model = Model("nvfp4", 16, 4, 2, 256, 3)
    check(model, filled(model, [2049, 3100], "cpu"), None, window=window)


@pytest.mark.parametrize(("device", "emulate"), PLACES)
def test_seeded_batches_with_shared_pages_and_windows(device, emulate):
    draw = random.Random(0)
    for _ in range(6):
        lengths = [
            draw.choice((0, draw.randrange(40), draw.randrange(300))) for _ in range(draw.randrange(1, 40))
        ]
        q, cache, table, lengths = filled(USUAL, lengths, device, width=draw.choice((19, 80)))
        source = draw.randrange(len(lengths))
        table[0], lengths[0] = table[source], draw.randint(0, lengths[source].item())
        check(USUAL, (q, cache, table, lengths), emulate, window=draw.choice((None, draw.randint(1, 200))))


@pytest.mark.parametrize(("device", "emulate"), PLACES[1:])
def test_every_count_of_blocks_gives_the_same_attention(device, emulate):
    q, cache, table, lengths = arguments = filled(USUAL, [4500, 0, 130, 700], device)
    expected = oracle.attention(*arguments)
    spec = DecodeSpec(cache.format, cache._layout, USUAL.group, q.dtype, table.dtype, lengths.dtype)
    target = target_of(q.device, emulate)
    plan = plan_decode(target, spec, q.shape, table.shape[1], 2**30)
    for sms in (*range(1, 12), 15, 23, 46):
        # Only the grid follows the count, so the kernels stay those of the real one.
        other = plan_decode(replace(target, sm_count=sms), spec, q.shape, table.shape[1], 2**30)
        other.steps = [
            step._replace(action=own.action) for step, own in zip(other.steps, plan.steps, strict=True)
        ]
        launch = other.bind(q.device)
        actual = launch(q, cache.data, cache.pages, table, lengths, 128**-0.5 * cache.k_scale, cache.v_scale)
        assert ((actual.cpu() - expected).norm(dim=-1) <= 5e-3 * expected.norm(dim=-1)).all(), sms


@pytest.mark.parametrize(("device", "emulate"), PLACES)
@pytest.mark.parametrize("scale", [30.0, -30.0, 0.0])
def test_scores_of_any_size_neither_overflow_nor_vanish(scale, device, emulate):
    check(USUAL, filled(USUAL, [1200, 40], device), emulate, scale=scale)


@pytest.mark.parametrize(("device", "emulate"), PLACES)
def test_queries_keep_their_range(device, emulate):
    q, *others = filled(USUAL, [200], device)
    q[0, 1], q[0, 2, 7], q[0, 3] = 0, 3000, q[0, 3] * 2.0**-40
    for power in (-80, 0, 80):
        check(USUAL, (q * 2.0**power, *others), emulate, scale=0.1 * 2.0**-power)


@pytest.mark.parametrize(("device", "emulate"), PLACES)
def test_many_faint_keys_count_beside_a_strong_one(device, emulate):
    """Each has 2^-22 of its weight, and they alone have values."""
    cache, slots = bs.KVCache(8, 16, 2, 128, "nvfp4", device), torch.arange(128, device=device)
    k, v = torch.zeros(2, 128, 2, 128, dtype=torch.bfloat16, device=device)
    k[::16, :, 0], v[slots % 16 > 0] = 6, 1.5
    cache.append(k, v, slots)
    q = torch.ones(1, 8, 128, dtype=torch.bfloat16, device=device)
    check(USUAL, (q, cache, slots[None, :8].int(), slots[-1:].int()), emulate, scale=2.55)


@pytest.mark.parametrize(
    ("model", "device", "emulate"),
    [each for each in MODELS_AND_PLACES if ODD in getattr(each, "values", each)],
)
def test_pages_and_lengths_out_of_range_are_left_out(model, device, emulate):
    q, cache, table, lengths = filled(model, [1100, 1100, 50, 50], device, width=220)
    table[0, [0, 3, 100, 219]] = torch.tensor([-1, cache.pages, 2**32 + 1, -(2**40)], device=device)
    table[2], lengths[1], lengths[3] = -1, 2**35, -(2**33) + 20
    actual = check(model, (q, cache, table, lengths), emulate)
    assert actual[:2].all(-1).any()
    assert not actual[2:].any()


@pytest.mark.parametrize(("device", "emulate"), PLACES)
def test_a_stored_nan_reaches_its_own_heads_alone(device, emulate):
    q, cache, table, lengths = filled(USUAL, [1200, 1200], device)
    k, v = torch.ones(2, 2, 2, 128, device=device)
    k[0, 1, 5] = v[1, 0, 40] = torch.nan
    cache.append(k.bfloat16(), v.bfloat16(), table[:, 50].long() * 16)
    expected = torch.zeros(2, 8, 128, dtype=torch.bool)
    expected[0, 4:] = expected[1, :4, 32:48] = True
    assert torch.equal(bs.decode_attention(q, cache, table, lengths, emulate=emulate).isnan().cpu(), expected)


@pytest.mark.parametrize(("device", "emulate"), PLACES)
def test_strided_arguments_give_the_same_bits(device, emulate):
    q, cache, table, lengths = filled(USUAL, [1100, 33], device)
    expected = bs.decode_attention(q, cache, table, lengths, emulate=emulate)
    table, lengths = table.repeat(1, 2)[:, : table.shape[1]], lengths.repeat_interleave(2)[::2]
    for view in (q.repeat(1, 2, 1)[:, 8:], q.mT.contiguous().mT, q.repeat(1, 1, 2).roll(1, -1)[..., 1:129]):
        assert torch.equal(bs.decode_attention(view, cache, table, lengths, emulate=emulate), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", **GPU)])
def test_a_compiled_step_appends_and_attends(device):
    q, cache, table, lengths = filled(USUAL, [20, 40], device)
    k, v = torch.randn(2, 2, 2, 128, device=device).bfloat16()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(lengths):
        cache.append(k, v, table.gather(1, lengths[:, None].long() // 16)[:, 0].long() * 16 + lengths % 16)
        return bs.decode_attention(q, cache, table, lengths + 1, window=30)

    actual, expected = step(lengths).cpu(), oracle.attention(q, cache, table, lengths + 1, window=30)
    assert (actual - expected).norm() < 5e-3 * expected.norm()


def test_a_compiled_call_takes_any_window():
    torch.compiler.reset()
    given = filled(USUAL, [20, 40], "cpu")
    call = torch.compile(lambda n: bs.decode_attention(*given, window=n), fullgraph=True, backend="aot_eager")
    for window in range(2, 40, 3):
        expected = oracle.attention(*given, window=window)
        assert (call(window) - expected).norm() < 5e-3 * expected.norm()


@pytest.mark.gpu
def test_a_graph_replays_with_longer_sequences():
    q, cache, table, longest = filled(USUAL, [5000, 3000, 20], "cuda")
    lengths, graph = torch.ones_like(longest), torch.cuda.CUDAGraph()
    bs.decode_attention(q, cache, table, lengths)
    with torch.cuda.graph(graph):
        out = bs.decode_attention(q, cache, table, lengths)
    for divisor in (100, 3, 1):
        lengths.copy_(longest // divisor)
        graph.replay()
        assert torch.equal(out, check(USUAL, (q, cache, table, lengths), None))


@pytest.mark.gpu
def test_a_cache_past_four_gib():
    q, small, table, lengths = filled(USUAL, [1500], "cuda")
    before = (5 << 30) // small.data.shape[1]
    cache = bs.KVCache(before + small.pages, 16, 2, 128, "nvfp4", "cuda", k_scale=0.02, v_scale=3.0)
    slots = torch.arange(small.pages * 16, device="cuda")
    k, v = torch.randn(2, len(slots), 2, 128, device="cuda").bfloat16()
    small.append(k, v, slots)
    cache.append(k, v, slots + before * 16)
    assert torch.equal(cache.data[before:], small.data)
    assert torch.equal(cache.read(slots + before * 16)[1], small.read(slots)[1])
    expected = check(USUAL, (q, small, table, lengths), None)
    assert torch.equal(bs.decode_attention(q, cache, table + before, lengths), expected)


NVIDIA = [name for name, arch in ARCHS.items() if not arch.is_amd]


@pytest.mark.parametrize(
    ("model", "arch"),
    [(USUAL, "sm_120a")]
    + [(USUAL, arch) for arch in NVIDIA] * EVERYTHING
    + [(model, arch) for model in (ODD, WIDE, *OTHERS) if model != CROWDED for arch in ("sm_90a", "sm_120a")]
    * EVERYTHING,
    ids=str,
)
def test_the_kernels_compile_without_spills(model, arch):
    q, cache, table, lengths = filled(model, [1], "cpu")
    spec = DecodeSpec(cache.format, cache._layout, model.group, q.dtype, table.dtype, lengths.dtype)
    recipes = plan_decode(target_of(q.device, arch), spec, q.shape, 2048, 2**30).recipes
    assert [compile_kernel(each.trace(), arch).resources.spill_bytes for each in recipes] == [0, 0]


def test_empty_calls_give_empty_or_zero_results():
    q, cache, table, lengths = filled(USUAL, [5], "cpu")
    assert bs.decode_attention(q[:0], cache, table[:0], lengths[:0], emulate="sm_90a").shape == (0, 8, 128)
    assert not bs.decode_attention(q, cache, table[:, :0], lengths, emulate="sm_90a").any()
    assert not bs.decode_attention(q, cache, table, torch.tensor([-(2**63)])).any()


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": torch.ones(2, 8, 64)}, ValueError, "q must be"),
        ({"q": torch.ones(8, 128)}, ValueError, "q must be"),
        ({"q": torch.ones(2, 7, 128)}, ValueError, "multiple of the cache's 2 kv_heads"),
        ({"q": torch.ones(2, 8, 128).double()}, TypeError, "q must be"),
        ({"q": torch.ones(2, 8, 128, device="meta")}, ValueError, "q is on meta"),
        ({"q": torch.ones(2, 8, 128, requires_grad=True)}, RuntimeError, "no gradient"),
        ({"q": torch.ones(128).expand(2, 2**28, 8, 128)}, ValueError, "is at most"),
        ({"cache": torch.ones(3)}, TypeError, "cache must be a KVCache"),
        ({"page_table": torch.zeros(3, 2).int()}, ValueError, "page_table must be .* B is 2, not"),
        ({"page_table": torch.zeros(2, 2)}, TypeError, "page_table must be"),
        ({"page_table": torch.zeros(1).int().expand(2, 2**27)}, ValueError, "page_table is at most"),
        ({"lengths": torch.zeros(2, 1).int()}, ValueError, "lengths must be"),
        ({"lengths": [1, 2]}, TypeError, "lengths must be a torch.Tensor"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": 4.0}, TypeError, "window must be an integer"),
        ({"emulate": "gfx950"}, ValueError, "decode_attention .* gfx950"),
    ],
)
def test_wrong_arguments_are_refused_by_name(changes, error, words):
    arguments = dict(zip(("q", "cache", "page_table", "lengths"), filled(USUAL, [5, 9], "cpu"), strict=True))
    with pytest.raises(error, match=words):
        bs.decode_attention(**arguments | changes)
