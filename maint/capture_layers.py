"""Saves a few of a real model's projections with the activations they see, for a GPU machine with no network.

python -m maint.capture_layers layers.safetensors
TL_BLOCKSCALED_TEST_LAYERS=layers.safetensors pytest tests/ops/test_real_layers.py
"""

import argparse
from functools import partial
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = ("0.self_attn.q_proj", "15.self_attn.k_proj", "20.mlp.gate_proj", "11.mlp.down_proj")
"""The model has four shapes of projection, and these are one of each."""
TOKENS = 300


def capture() -> dict[str, torch.Tensor]:
    """Gives bfloat16 tensors named "<layer>.weight" and "<layer>.input"."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tensors = {}

    def keep(name: str, layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        tensors[f"{name}.weight"] = layer.get_parameter("weight").detach().bfloat16()
        tensors[f"{name}.input"] = inputs[0][0].bfloat16()

    for name in LAYERS:
        model.get_submodule(f"model.layers.{name}").register_forward_pre_hook(partial(keep, name))
    ids = AutoTokenizer.from_pretrained(MODEL)(topics["assignment"], return_tensors="pt").input_ids
    with torch.no_grad():
        model.model(ids[:, :TOKENS])
    return tensors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output")
    output = parser.parse_args().output
    save_file(capture(), output)
