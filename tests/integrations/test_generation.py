"""`quantized_cache` beside transformers' own cache."""

import copy
import os
import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AttentionInterface, CompileConfig, DynamicCache, Gemma4ForCausalLM, Gemma4TextConfig
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

import tl_blockscaled as bs
from maint.tiny_models import tiny_model
from tests.checkpoints.helpers import relative_error
from tl_blockscaled.integrations import attending

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

EVERYTHING = bool(os.environ.get("TL_BLOCKSCALED_TEST_ALL"))
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": GROUPED,
    "mistral": {"sliding_window": 20, "head_dim": 64},
    "gemma3_text": SLIDING,
    "gemma4_text": {},
    "llama4_text": {"attention_chunk_size": 8, "moe_layers": []},
    "gpt2": {},
    "jamba": {},
    "llava": {},
}
IDS = torch.randint(2, 60, (3, 40), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(40) >= torch.tensor([[0], [21], [39]])).long()


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Lists the name of each op that the attention function calls, with the shape of its q."""
    listed = []
    for name in ("attention", "decode_attention"):

        def op(q, *others, name=name, **options):
            listed.append((name, tuple(q.shape)))
            return getattr(bs, name)(q, *others, **options)

        monkeypatch.setattr(attending, name, op)
    return listed


def sharing_gemma():
    """Its last two layers read the keys and values of the first two."""
    sizes = {"vocab_size": 64, "vocab_size_per_layer_input": 64, "hidden_size": 64, "intermediate_size": 64}
    layers = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": SLIDING["layer_types"] * 2}
    config = Gemma4TextConfig(**sizes, **layers, **GROUPED, sliding_window=7, head_dim=32, global_head_dim=96)
    model = Gemma4ForCausalLM(config).eval()
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight /= 6
    return model


def generate(model, cache, ids=IDS, mask=MASK, tokens=12, **options):
    options |= {"max_new_tokens": tokens, "eos_token_id": None, "return_dict_in_generate": True}
    return model.generate(ids, attention_mask=mask, past_key_values=cache, output_logits=True, **options)


def check_logits(model, found, mask, most):
    """Compares each step's with those of the sequence alone, with no padding and no cache."""
    logits = torch.stack(found.logits, 1)
    for own, sequence, real in zip(logits, found.sequences, mask, strict=True):
        expected = model(sequence[None, (real == 0).sum() : -1], use_cache=False).logits[0, -len(own) :]
        assert 0 < relative_error(own[1:], expected[1:]) < most


@pytest.mark.parametrize("max_cache_len", [None, 2300])
@pytest.mark.parametrize("seed", range(100 if EVERYTHING else 4))
def test_any_history_attends_as_with_the_usual_cache(max_cache_len, seed):
    """Both formats hold these keys and values exactly, so only a misplaced token makes a difference."""
    draw = random.Random(seed)
    window, batch, records = draw.choice([None, 2, 16, 37]), draw.randint(1, 3), draw.random() < 0.6
    model = tiny_model("mistral", sliding_window=window, **GROUPED)
    options = {"rule": "search", "max_cache_len": max_cache_len, "centre_keys": False}
    ours = bs.quantized_cache(model, ["nvfp4", "mxfp8"][seed % 2], **options)
    caches = ours, DynamicCache(config=model.config)
    create_mask = create_causal_mask if window is None else create_sliding_window_causal_mask
    real, module = torch.zeros(batch, 0, dtype=torch.bool), model.model.layers[0].self_attn
    for cache in caches if records else ():
        cache.activate_past_recording()
    for _ in range(25):
        tokens = draw.choice([1, 1, 1, 3, 17, 32, 33, 90])
        real = torch.cat((real, torch.rand(len(real), tokens) > draw.choice([0, 0, 0, 0, 0, 0.4])), 1)
        q = torch.randn(2, len(real), 4, tokens, 32) / 3
        k, v = torch.tensor([-4, -1.5, 0, 0.5, 2, 3])[torch.randint(6, (2, 2, len(real), 2, tokens, 32))]
        k[..., ::16], v[..., ::16] = 6, -6
        results = []
        for cache in caches:
            mask = create_mask(model.config, q[0, :, 0], real, cache)
            attend = AttentionInterface()["tl_blockscaled"]
            outs = [attend(module, q[n], *cache.update(k[n], v[n], n), mask)[0] for n in range(2)]
            results.append(torch.stack(outs)[:, real[:, -tokens:]])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)

        change, count = draw.choice(["crop", "reorder", "repeat", "select", "copy"]), draw.randrange(tokens)
        order = torch.randint(len(real), (len(real) if change == "reorder" else draw.randint(1, 3),))
        if change == "crop" and (records or window is None):
            real = real[:, : real.shape[1] - count]
            for cache in caches:
                cache.crop(-count)
        elif change in ("reorder", "select"):
            real = real[order]
            for cache in caches:
                (cache.reorder_cache if change == "reorder" else cache.batch_select_indices)(order)
        elif change == "repeat" and len(real) < 3:
            real = real.repeat_interleave(2, 0)
            for cache in caches:
                cache.batch_repeat_interleave(2)
        elif change == "copy":
            caches = copy.deepcopy(caches)
        assert caches[0].get_seq_length() == real.shape[1]


@pytest.mark.parametrize("family", MODELS)
def test_a_padded_batch_generates_as_each_sequence_alone(family, calls):
    model = sharing_gemma() if family == "gemma4_text" else tiny_model(family, **MODELS[family])
    found = generate(model, bs.quantized_cache(model, "mxfp8"), tokens=20)
    check_logits(model, found, MASK, 0.08)
    # No window says what a chunk does, so such layers dequantize their keys.
    assert {name for name, _ in calls} == (set() if family == "llama4_text" else {"decode_attention"})


@pytest.mark.parametrize(
    ("device", "emulate"),
    [("cpu", None), *[("cpu", "sm_120a")] * EVERYTHING, pytest.param("cuda", None, marks=pytest.mark.gpu)],
)
def test_every_new_token_reads_four_bit_pages(device, emulate, calls):
    model = tiny_model("gemma3_text", head_dim=64, **GROUPED, **SLIDING).to(device)
    cache = bs.quantized_cache(model, emulate=emulate)
    found = generate(model, cache, IDS.to(device), MASK.to(device), num_beams=1)
    check_logits(model, found, MASK, 0.2)
    assert calls == [("decode_attention", (3, 1, 4, 64))] * 2 * 11


def test_memory_is_that_of_the_format_and_of_the_window():
    model = tiny_model("gemma3_text", head_dim=64, **SLIDING)
    generate(model, cache := bs.quantized_cache(model), IDS.repeat(1, 20), None, tokens=30)
    # Each token has 2 heads of keys and of values, in 32 bytes of codes and 4 of scales.
    sliding, full = (layer.pages.nbytes / (3 * 4 * 36) for layer in cache.layers)
    assert sliding <= 3 * 16
    assert 829 <= full < 829 * 1.15


def test_beams_keep_their_own_keys():
    model = tiny_model("gemma3_text", **SLIDING)
    options = {"num_beams": 3, "num_return_sequences": 3, "output_scores": True, "length_penalty": 0.0}
    found = generate(model, bs.quantized_cache(model, "mxfp8"), IDS[:2], MASK[:2], **options)
    assert (found.beam_indices[:, 1:] != found.beam_indices[:, :-1]).any()
    for beam, sequence in enumerate(found.sequences):
        own = torch.stack(
            [logits[n] for logits, n in zip(found.logits, found.beam_indices[beam], strict=True)]
        )
        assert relative_error(own, model(sequence[None, 21 * (beam // 3) : -1]).logits[0, -12:]) < 0.08


def test_assisted_decoding_takes_back_its_wrong_guesses(calls):
    model, assistant = tiny_model("gemma3_text", **SLIDING), tiny_model("llama")
    assistant.generation_config.assistant_confidence_threshold = 0
    found = generate(
        model, cache := bs.quantized_cache(model, "mxfp8"), IDS[:1], None, assistant_model=assistant
    )
    check_logits(model, found, MASK[:1], 0.08)
    assert sum(shape[1] for _, shape in calls) > 2 * 2 * 12
    assert cache.get_seq_length() == 40 + 11


@pytest.mark.parametrize("prefill", [None, "mxfp8"])
def test_a_conversation_goes_on_in_the_same_cache(prefill, calls):
    model = tiny_model("llama", **GROUPED)
    cache = bs.quantized_cache(model, "mxfp8", prefill=prefill)
    ids = torch.cat((generate(model, cache, tokens=3).sequences, IDS), 1)
    mask = torch.nn.functional.pad(MASK, (0, 43), value=1)
    check_logits(model, generate(model, cache, ids, mask), mask, 0.08)
    prompts = [shape[1] for name, shape in calls if name == "attention"]
    assert prompts == ([40, 19, 1] * 2 + [41] * 6 if prefill else [])
    cache.reset()
    check_logits(model, generate(model, cache, IDS[:1], None), MASK[:1], 0.08)


@pytest.mark.parametrize(
    ("prefill", "least", "most"), [(None, 0, 1e-6), ("mxfp8", 1e-3, 0.08), ("nvfp4", 0.02, 0.2)]
)
def test_a_prompt_is_exact_unless_it_has_a_format(prefill, least, most):
    model = tiny_model("llama", **GROUPED)
    expected, cache = model(IDS).logits, bs.quantized_cache(model, prefill=prefill)
    assert least <= relative_error(model(IDS, past_key_values=cache).logits, expected) < most


@pytest.mark.parametrize("factor", [0.1, 1e4])
def test_keys_with_an_offset_and_values_of_any_size_lose_nothing(factor):
    model = tiny_model("gpt2")
    for block in model.transformer.h:
        block.attn.c_attn.bias[64:128] += 30 * torch.randn(64)
        for part in (block.attn.c_attn.weight.T, block.attn.c_attn.bias):
            part[128:] *= factor
        block.attn.c_proj.weight /= factor
    check_logits(model, generate(model, bs.quantized_cache(model)), MASK, 0.1)
    with pytest.raises(AssertionError):
        check_logits(model, generate(model, bs.quantized_cache(model, centre_keys=False)), MASK, 0.1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_step_with_a_fixed_cache_compiles_once_and_whole_and_replays(device):
    torch.compiler.reset()
    model = tiny_model("gemma3_text", head_dim=64, **GROUPED, **SLIDING).to(device)
    ids, backend = IDS.to(device), CompileCounterWithBackend("inductor" if EVERYTHING else "aot_eager")
    caches = bs.quantized_cache(model), bs.quantized_cache(model, max_cache_len=40)
    for cache in caches:
        model(ids[:, :10], past_key_values=cache)
    token, logits = ids[:, 10:11].clone(), torch.empty(3, 1, 64, device=device)

    @torch.compile(fullgraph=True, dynamic=False, backend=backend)
    def step():
        logits.copy_(model(token, past_key_values=caches[1]).logits)

    for at in range(10, 36):
        token.copy_(ids[:, at : at + 1])
        if at == 11 and device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            step = graph.replay
        step()
        assert relative_error(logits, model(token, past_key_values=caches[0]).logits) < 0.02
    assert backend.frame_count == 1
    caches[0].crop(0), caches[1].crop(-1)
    assert relative_error(model(token, past_key_values=caches[1]).logits, logits) < 0.02
    with pytest.raises(ValueError, match="max_cache_len of 40, and needs 41"):
        model(ids[:, :5], past_key_values=caches[1])
    if device == "cpu":
        model(ids[:, :4], past_key_values=caches[1])
        with pytest.raises(RuntimeError, match="past max_cache_len"):
            step()


def test_a_fixed_cache_keeps_its_tensors_and_its_compiled_step_through_a_reset():
    torch.compiler.reset()
    model, backend = tiny_model("gemma3_text", head_dim=64, **SLIDING), CompileCounterWithBackend("eager")
    cache, values = bs.quantized_cache(model, max_cache_len=40), model.model.layers[0].self_attn.v_proj
    step = torch.compile(lambda x: model(x, past_key_values=cache).logits, fullgraph=True, backend=backend)
    values.weight *= 100
    held = []
    for ids in IDS[:2, :30], IDS[1:, 5:14], IDS[::2, 20:]:
        # A new cache would take another tensor scale.
        values.weight *= 2
        cache.reset()
        model(ids[:, :-1], past_key_values=cache)
        assert relative_error(step(ids[:, -1:].clone()), model(ids, use_cache=False).logits[:, -1:]) < 0.2
        layer = cache.layers[0]
        held.append((layer.pages.data, layer.key_means, cache.get_seq_length()))
    assert all(first is last for first, last in zip(held[0], held[-1], strict=True))
    assert backend.frame_count == 1
    cache.reset()
    check_logits(model, generate(model, cache, IDS[:, :20], None), MASK[:1].expand(3, -1), 0.2)


def test_a_fixed_cache_is_reset_outside_the_inference_mode_that_filled_it():
    model = tiny_model("llama")
    cache = bs.quantized_cache(model, "mxfp8", max_cache_len=60)
    for _ in range(2):
        with torch.inference_mode():
            check_logits(model, generate(model, cache), MASK, 0.08)
        cache.reset()


def test_a_fixed_cache_serves_a_model_whose_first_layer_is_recurrent():
    model = tiny_model("recurrent_gemma", num_hidden_layers=3, block_types=["recurrent"] * 2 + ["attention"])
    growing, fixed = (bs.quantized_cache(model, "mxfp8", max_cache_len=size) for size in (None, 60))
    expected, found = (torch.stack(generate(model, each, IDS, None).logits) for each in (growing, fixed))
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("layer", [0, 1])
def test_a_fixed_cache_refuses_a_model_that_skips_a_layer(layer):
    model = tiny_model("llama")
    del model.model.layers[layer]
    with pytest.raises(ValueError, match="if the model skips layers"):
        generate(model, bs.quantized_cache(model, max_cache_len=60))


def test_a_cache_that_was_filled_in_inference_mode_goes_on_outside_it():
    model = tiny_model("llama")
    with torch.inference_mode():
        model(IDS[:, :-1], past_key_values=(cache := bs.quantized_cache(model, "mxfp8")))
    assert relative_error(model(IDS[:, -1:], past_key_values=cache).logits, model(IDS).logits[:, -1:]) < 0.08


def test_generate_compiles_the_steps_of_a_padded_batch():
    torch.compiler.reset()
    model, graphs = tiny_model("gemma3_text", **SLIDING), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    (config := CompileConfig(fullgraph=True, backend=backend, mode=None))._compile_all_devices = True
    found = generate(model, bs.quantized_cache(model, "mxfp8", max_cache_len=64), compile_config=config)
    check_logits(model, found, MASK, 0.08)
    assert len(graphs) == 1


def test_other_caches_work_as_before():
    model = tiny_model("gemma3_text", **SLIDING)
    expected = generate(model, None).logits
    bs.quantized_cache(model)
    assert all(map(torch.equal, generate(model, None).logits, expected))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"format": "mxfp4"}, "format must be 'nvfp4' or 'mxfp8', not mxfp4"),
        ("llama", {"prefill": "int4"}, "prefill must be"),
        ("llama", {"rule": "floor"}, "no scale rule 'floor'"),
        ("llama", {"max_cache_len": 0}, "max_cache_len must be at least 1"),
        ("llama", {"max_cache_len": 2**30 + 1}, "max_cache_len is at most 1,073,741,824"),
        ("llama4_text", {"max_cache_len": 8}, "attends in chunks"),
        ("llama", {"prefill": "mxfp8", "emulate": "sm_90a"}, "none for sm_90a"),
        ("gemma2", {}, "caps its scores"),
        ("gpt_oss", {}, "scaled_dot_product_attention cannot express"),
        ("deepseek_v3", {}, "latent attention"),
        ("bart", {}, "has an encoder"),
        ("falcon_h1", {}, "keeps a .* in its cache"),
    ],
)
def test_what_it_cannot_serve_is_refused_and_left_as_it_was(family, options, message):
    before = (model := tiny_model(family)).config._attn_implementation
    with pytest.raises(ValueError, match=message):
        bs.quantized_cache(model, **options)
    assert model.config._attn_implementation == before


def test_cross_attention_is_refused():
    model = tiny_model("llama")
    model.config.cross_attention_layers = [1]
    with pytest.raises(ValueError, match="has an encoder"):
        bs.quantized_cache(model)


def test_misuse_is_refused_and_loses_nothing():
    with pytest.raises(TypeError, match="a model of transformers, not Linear"):
        bs.quantized_cache(torch.nn.Linear(2, 2))
    model = tiny_model("mistral", sliding_window=20)
    model(IDS, attention_mask=MASK, past_key_values=(cache := bs.quantized_cache(model)))
    step = {"input_ids": IDS[:, :1], "attention_mask": torch.nn.functional.pad(MASK, (0, 1), value=1)}
    expected = model(**step, past_key_values=copy.deepcopy(cache)).logits

    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-5)
    with pytest.raises(ValueError, match="pass the attention_mask with every step"):
        model(IDS[:, :1], past_key_values=cache)
    with pytest.raises(ValueError, match="holds 3 sequences on cpu, and got 1"):
        model(IDS[:1, :1], past_key_values=cache)
    with pytest.raises(ValueError, match=r"takes a mask of torch\.bool"):
        model(IDS[:, :1], attention_mask=torch.zeros(3, 1, 1, 20), past_key_values=cache)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no gradient"):
        model(**step, past_key_values=cache)
    for other in ("sdpa", "eager"):
        model.set_attn_implementation(other)
        with pytest.raises(TypeError, match="only the attention function 'tl_blockscaled'"):
            model(**step, past_key_values=cache)
    model.set_attn_implementation("tl_blockscaled")
    assert torch.equal(model(**step, past_key_values=cache).logits, expected)
