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


def test_the_benchmark_decodes_as_transformers_does_and_compiles_a_layer_once():
    torch.compiler.reset()
    model, backend = decode.random_llama(TINY, "cpu"), CompileCounterWithBackend("eager")
    models = {"bf16": model, **decode.quantized_copies(model, "nvfp4")}
    assert [isinstance(each.lm_head, bs.Linear) for each in models.values()] == [False, False, True]
    wanted = model(torch.tensor([[5, 17, 3]])).logits[:, -1:].float()
    decoders = {name: decode.Decoder(each, 8, backend) for name, each in models.items()}
    assert max(decode.logit_errors(decoders).values()) < 0.03
    assert (decoders["bf16"].logits_after([5, 17, 3]) - wanted).norm() < 0.01 * wanted.norm()
    # One start, and a layer and a finish of each kind.
    assert backend.frame_count == 5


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
