"""Stores what users store, with one release of the library, for every later one to open.

    PYTHONPATH=CHECKOUT python maint/make_stored.py tests/checkpoints/stored/COMMIT

The folder is never made again. `outputs.safetensors` has what each model gave in that release.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

import tl_blockscaled as bs

TOKENS = torch.arange(1, 9)[None]
FORMATS = ("nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2", "fp8", "int4")

_BLOCKS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = _BLOCKS | {"vocab_size": 16, "num_key_value_heads": 1, "initializer_range": 0.2}


def llama() -> Any:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TEXT))


def qwen2_moe() -> Any:
    """Its `shared_expert_gate` is an nn.Linear."""
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 32}
    config = transformers.Qwen2MoeConfig(**_TEXT, **sizes, num_experts=2, num_experts_per_tok=1)
    return transformers.Qwen2MoeForCausalLM(config)


def gemma4() -> Any:
    """Its router is an nn.Linear."""
    heads = {"head_dim": 16, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
    return transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**_TEXT, **heads, **experts))


def llava() -> Any:
    vision = transformers.CLIPVisionConfig(**_BLOCKS, image_size=4, patch_size=2)
    text = transformers.LlamaConfig(**_TEXT)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=15, vision_feature_layer=-1
    )
    return transformers.LlavaForConditionalGeneration(config)


def gpt2_classifier() -> Any:
    sizes = {"vocab_size": 16, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.2)
    return transformers.GPT2ForSequenceClassification(config)


MODELS = {"qwen2_moe": qwen2_moe, "gemma4": gemma4, "llava": llava, "gpt2_classifier": gpt2_classifier}


def mlp() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(40, 32), torch.nn.GELU(), torch.nn.Linear(32, 8, bias=False))


@torch.no_grad()
def output_of(model: Any) -> torch.Tensor:
    if isinstance(model, torch.nn.Sequential):
        return model(torch.arange(120.0).view(3, 40).sin())
    if model.config.model_type == "llava":
        ids, image = torch.cat([torch.full((1, 4), 15), TOKENS], 1), torch.arange(48.0).sin().view(1, 3, 4, 4)
        return model.eval()(ids, pixel_values=image).logits
    return model.eval()(TOKENS).logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    (folder := parser.parse_args().folder).mkdir(parents=True)
    torch.manual_seed(0)
    outputs = {}
    for name, make in MODELS.items():
        model = bs.quantize_model(make())
        outputs[name] = output_of(model)
        torch.save(model.state_dict(), folder / f"{name}.state.pt")
        bs.save(model, folder / name)
    for flavor, weights, activations in [
        ("compressed-tensors", "int4", None),
        ("modelopt", "nvfp4", "nvfp4"),
        ("modelopt", "fp8", "fp8"),
    ]:
        size = 32 if weights == "int4" else None
        model = bs.quantize_model(llama(), weights, activations, group_size=size, calibration=[TOKENS])
        outputs[f"llama_{weights}"] = output_of(model)
        bs.save(model, folder / f"llama_{weights}", flavor, shard_bytes=8000)
    layers = {format: bs.quantize_model(mlp(), format) for format in FORMATS}
    layers["calibrated"] = bs.quantize_model(mlp(), activations="nvfp4", calibration=[torch.randn(64, 40)])
    outputs |= {f"mlp_{name}": output_of(model) for name, model in layers.items()}
    torch.save(layers, folder / "mlp.pickle.pt")
    torch.save({name: model.state_dict() for name, model in layers.items()}, folder / "mlp.state.pt")
    tensors = {
        "w.weight": bs.quantize(torch.randn(8, 32), "nvfp4"),
        "experts": bs.quantize(torch.randn(2, 4, 32), "mxfp4"),
    }
    outputs |= {name: bs.dequantize(value) for name, value in tensors.items()}
    bs.save(tensors, folder / "tensors.safetensors")
    torch.save(tensors, folder / "tensors.pickle.pt")
    save_file(outputs, folder / "outputs.safetensors")


if __name__ == "__main__":
    main()
