import copy

import numpy as np
import pytest
import torch

import tl_blockscaled as bs
from tests.oracles.kv_cache import parts_of, values_at
from tests.oracles.quantizer import quantized_values

PLACES = [
    pytest.param("cpu", None, id="cpu"),
    pytest.param("cpu", "sm_120a", id="sm_120a"),
    pytest.param("cuda", None, id="gpu", marks=pytest.mark.gpu),
]
CACHES = {
    "nvfp4": ((16, 2, 128, "nvfp4"), {"k_scale": 0.03, "v_scale": 4.0}, torch.bfloat16),
    "mxfp8-odd": ((3, 3, 64, "mxfp8"), {"order": "NHD"}, torch.float16),
    "interleaved": ((8, 2, 256, "nvfp4"), {"order": "NHD", "interleave_v_scales": True}, torch.float32),
}


def layout_of(options):
    return {"order": options.get("order", "HND"), "interleaved": options.get("interleave_v_scales", False)}


def varied(tokens, heads, dim):
    """Its scales differ by token and by block."""
    return torch.randn(tokens, heads, dim) * 2 ** torch.randn(tokens, heads, dim // 16).repeat_interleave(
        16, -1
    )


def test_a_page_has_the_parts_of_vllms():
    cache = bs.KVCache(2, 16, 8, 128, "nvfp4")
    cache.append(torch.full((1, 8, 128), 6.0), torch.full((1, 8, 128), -12.0), torch.tensor([16]))
    assert cache.data.shape == (2, 18432)
    assert cache.data[1, [0, 8192, 9216, 17408]].tolist() == [0x77, 0x38, 0xFF, 0x40]
    assert cache.data[1, [64, 1024, 8192 + 8, 8192 + 128]].tolist() == [0, 0x77, 0, 0x38]
    assert not cache.data[0].any()


@pytest.mark.parametrize(("device", "emulate"), PLACES)
@pytest.mark.parametrize("name", CACHES)
def test_append_fills_its_slots_and_no_other_byte(name, device, emulate):
    sizes, options, dtype = CACHES[name]
    cache, (page_size, heads, dim, format) = bs.KVCache(9, *sizes, device, **options), sizes
    cache.data.fill_(0xA5)
    slots = torch.randperm(9 * page_size)[:23]
    slots[[0, 5, 9, 22]] = torch.tensor([-1, 9 * page_size, 2**40 + 1, -(2**32)])
    # They are slices of one projection, as a model makes them.
    joined = varied(23, 3 * heads, dim).to(device, dtype)
    k, v = joined[:, heads : 2 * heads], joined[:, 2 * heads :]
    cache.append(k, v, slots.to(device), emulate=emulate)

    kept = (slots >= 0) & (slots < 9 * page_size)
    untouched = np.ones(cache.data.shape, bool)
    for half, (x, scale) in enumerate(((k, cache.k_scale), (v, cache.v_scale))):
        expected = quantized_values(x.cpu()[kept].flatten(0, 1), bs.Quantizer(format), scale) * scale
        stored = values_at(cache, slots[kept].tolist(), half, **layout_of(options))
        assert np.array_equal(stored.flatten(0, 1), expected)
        read = cache.read(slots.to(device))[half].cpu()
        assert torch.equal(read[kept], stored.float())
        assert not read[~kept].any()
        for slot in slots[kept].tolist():
            for places in parts_of(cache, slot, half, **layout_of(options)):
                untouched[slot // page_size, places] = False
    assert (cache.data.cpu().numpy()[untouched] == 0xA5).all()


@pytest.mark.parametrize(("device", "emulate"), PLACES)
def test_one_token_at_a_time_gives_the_bytes_of_all_at_once(device, emulate):
    sizes, options, dtype = CACHES["nvfp4"]
    whole, single = (bs.KVCache(3, *sizes, device, **options) for _ in range(2))
    k, v, slots = *varied(40, 2, 128).to(device, dtype).split(20), torch.randperm(48)[:20].to(device)
    k[3, 1, 17] = torch.nan
    whole.append(k, v, slots, emulate=emulate)
    for n in range(20):
        single.append(k[n : n + 1], v[n : n + 1], slots[n : n + 1], emulate=emulate)
    assert torch.equal(whole.data, single.data)
    assert whole.read(slots)[0].isnan().nonzero().tolist() == [[3, 1, d] for d in range(16, 32)]


@pytest.mark.parametrize("order", ["HND", "NHD"])
@pytest.mark.parametrize("dim", [64, 128])
def test_interleaved_scales_lie_as_sm100s_readers_take_them(order, dim):
    plain, mixed = (
        bs.KVCache(1, 8, 3, dim, "nvfp4", order=order, interleave_v_scales=b) for b in (False, True)
    )
    for cache in (plain, mixed):
        torch.manual_seed(0)
        cache.append(varied(8, 3, dim), varied(8, 3, dim), torch.arange(8))
    assert not torch.equal(plain.data, mixed.data)
    assert torch.equal(
        values_at(plain, range(8), 1, order=order),
        values_at(mixed, range(8), 1, order=order, interleaved=True),
    )


def test_it_writes_to_an_engines_memory_and_a_copy_does_not():
    memory = torch.zeros(4, 2, 16, 1, 36, dtype=torch.uint8)
    cache, x = bs.KVCache(4, 16, 1, 64, "nvfp4", data=memory), torch.ones(1, 1, 64)
    copy.deepcopy(cache).append(x, x, torch.tensor([0]))
    cache.to("cpu").append(x, x, torch.tensor([33], dtype=torch.int32))
    assert memory.flatten(1).any(1).tolist() == [False, False, True, False]
    assert cache.read(torch.tensor([[33], [0]]), torch.bfloat16)[1].shape == (2, 1, 1, 64)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"format": "mxfp4"}, ValueError, "'nvfp4' or 'mxfp8'"),
        ({"head_dim": 96}, ValueError, "head_dim"),
        ({"pages": 0}, ValueError, "pages must be at least 1"),
        ({"pages": 2**31}, ValueError, "pages is at most"),
        ({"page_size": 16.0}, TypeError, "page_size"),
        ({"page_size": 2**24}, ValueError, "size in bytes is at most"),
        ({"order": "hnd"}, ValueError, "order"),
        ({"page_size": 6, "interleave_v_scales": True}, ValueError, "interleave_v_scales"),
        ({"k_scale": 0.0}, ValueError, "k_scale"),
        ({"v_scale": torch.ones(2)}, TypeError, "v_scale"),
        ({"format": "mxfp8", "v_scale": 2.0}, ValueError, "no tensor scale"),
        ({"rule": "even"}, ValueError, "no scale rule"),
        ({"data": torch.zeros(5, dtype=torch.uint8)}, ValueError, "data must hold 4 pages of 2304"),
        ({"data": torch.zeros(4, 2304)}, TypeError, "torch.uint8"),
        ({"data": torch.zeros(2304, 4, dtype=torch.uint8).T}, ValueError, "contiguous"),
    ],
)
def test_a_wrong_cache_is_refused_by_name(changes, error, words):
    with pytest.raises(error, match=words):
        bs.KVCache(
            **{"pages": 4, "page_size": 16, "kv_heads": 2, "head_dim": 64, "format": "nvfp4"} | changes
        )


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"k": torch.ones(3, 2, 128)}, ValueError, "k must be"),
        ({"v": torch.ones(2, 2, 64)}, ValueError, "v must be"),
        ({"v": torch.ones(3, 2, 64, dtype=torch.int32)}, TypeError, "v must be"),
        ({"k": torch.ones(3, 2, 64, device="meta")}, ValueError, "k is on meta"),
        ({"slots": torch.zeros(3)}, TypeError, "slots must be torch.int32"),
        ({"slots": [0, 1, 2]}, TypeError, "slots must be a torch.Tensor"),
        ({"slots": torch.arange(3)[None]}, ValueError, "slots must be"),
    ],
)
def test_a_wrong_append_is_refused_and_changes_nothing(changes, error, words):
    cache, x = bs.KVCache(4, 16, 2, 64, "nvfp4"), torch.ones(3, 2, 64)
    with pytest.raises(error, match=words):
        cache.append(**{"k": x, "v": x, "slots": torch.arange(3)} | changes)
    assert not cache.data.any()
