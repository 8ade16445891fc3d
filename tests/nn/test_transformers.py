"""Tiny models: the decoding benchmark's logic, and what users do with a quantized model."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import FalconConfig, FalconForCausalLM

import tl_blockscaled as bs
from maint.bench import decode

TINY = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 96,
}


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_documented_loop_gives_the_tokens_of_generate_and_compiles_once(attention):
    torch.compiler.reset()
    model, backend = decode.random_llama(TINY, "cpu").float(), CompileCounterWithBackend("aot_eager")
    for parameter in model.parameters():
        parameter *= 5 if parameter.ndim == 2 else 1
    bs.quantize_model(model, filter="*").set_attn_implementation(attention)
    prompts, loop = torch.randint(3, 96, (2, 1, 4)), decode.documented_loop()
    wanted = [model.generate(each, max_new_tokens=6, eos_token_id=None)[:, 4:] for each in prompts]
    with torch.compiler.set_stance(force_backend=backend):
        found = [torch.cat(list(loop(bs.fuse_model(model), each, 6)), 1) for each in prompts]
    torch.testing.assert_close(found, wanted)
    assert len(torch.cat(wanted).unique()) > 3
    assert backend.frame_count == 1


def test_the_benchmark_tells_wrong_tokens_and_missed_goals(capsys):
    contender = decode.Contender(decode.CASES["fused"], decode.Job(TINY, "nvfp4", "cpu", 10))
    runs = {way: run() for way, run in contender.ways.items()}
    runs["generate"] = runs["generate"]._replace(tokens=torch.randint(96, (1, 10)))
    agreement = contender.agreement(runs)
    times = {"bf16": (2.0, 2.0), "fused": (1.0, 1.6)}
    results = {
        name: {"ms": dict(zip(runs, ms, strict=True)), "agreement": agreement} for name, ms in times.items()
    }
    assert decode.report(results)[1:] == [
        "fused, by generate, gives wrong tokens, so its time means nothing",
        "generate, static cache falls short of 1.5 times the speed of bf16",
    ]
    assert "| fused | generate, static cache | 1.600 | 1.25 | 1.00 |" in capsys.readouterr().out


def test_a_quantized_model_generates_and_trains_what_lies_below():
    model = decode.random_llama(TINY, "cpu").float()
    quantized, ids = bs.quantize_model(copy.deepcopy(model)), torch.tensor([[5, 17, 3, 9]])
    assert type(quantized.lm_head) is torch.nn.Linear
    for name, layer in quantized.named_modules():
        if isinstance(layer, bs.Linear):
            model.get_submodule(name).weight.copy_(bs.dequantize(layer.weight))
    results = []
    for each in (quantized, model):
        embeddings = each.get_input_embeddings().weight.requires_grad_()
        (gradient,) = torch.autograd.grad(each(ids, labels=ids).loss, embeddings)
        results.append((gradient, each.generate(ids, max_new_tokens=4, do_sample=False)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_falcons_subclass_of_linear_is_quantized_saved_and_loaded(tmp_path):
    config = FalconConfig(
        vocab_size=32, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, bias=True
    )
    model, ids = FalconForCausalLM(config).eval(), torch.tensor([[5, 17, 3]])
    quantized = bs.quantize_model(copy.deepcopy(model))
    bs.save(quantized, tmp_path / "falcon")
    for each in (quantized, bs.load_model(tmp_path / "falcon")):
        layers = {name: layer for name, layer in each.named_modules() if isinstance(layer, bs.Linear)}
        assert len(layers) == 4
        for name, layer in layers.items():
            model.get_submodule(name).weight.data = bs.dequantize(layer.weight)
        torch.testing.assert_close(each(ids).logits, model(ids).logits)


@pytest.mark.parametrize("others", [{}, {"lm_head": torch.nn.Linear(8, 8)}])
def test_another_subclass_is_left_out_by_name(others):
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(ValueError, match="Its Doubling layers are left out, as they have a forward of their"):
        bs.quantize_model(torch.nn.ModuleDict({"body": Doubling(8, 8), **others}))
