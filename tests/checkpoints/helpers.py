"""The fixtures that maint/make_checkpoints.py makes, and ways to damage a copy of one."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tl_blockscaled as bs

FIXTURES = Path(__file__).parent / "fixtures"
TOKENS = torch.arange(8)[None]
LAYER = "model.layers.0.self_attn.k_proj"


def expected(fixture):
    return {name: torch.tensor(array) for name, array in np.load(FIXTURES / fixture / "expected.npz").items()}


def copy_of(fixture, tmp_path):
    return shutil.copytree(FIXTURES / fixture, tmp_path / fixture, ignore=shutil.ignore_patterns("*.npz"))


def read_json(file):
    return json.loads(file.read_text())


def write(folder, tensors, quantization=None):
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    if quantization is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    return folder


@contextmanager
def editing(file):
    """The dict in a JSON or safetensors file, written back afterwards."""
    if file.suffix == ".json":
        yield (values := json.loads(file.read_text()))
        file.write_text(json.dumps(values))
    else:
        yield (tensors := {name: tensor.clone() for name, tensor in load_file(file).items()})
        save_file(tensors, file)


def bytes_of(value):
    """Everything that a tensor is, in a form that `==` compares."""
    if isinstance(value, bs.QuantizedTensor):
        parts = (value.codes, value.scale_bytes(), value.tensor_scale)
        return value.format, value.shape, [part if part is None else bytes_of(part) for part in parts]
    return value.dtype, value.shape, value.contiguous().flatten().view(torch.uint8).numpy().tobytes()


def contents(tensors):
    return {name: bytes_of(value) for name, value in tensors.items()}


def files_in(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def refusal(source, *words):
    with pytest.raises(bs.CheckpointError) as caught:
        bs.load(source)
    message = str(caught.value)
    assert [word for word in words if word not in message] == [], message
    return message


def quantized_names(tensors):
    return [name for name, value in tensors.items() if isinstance(value, bs.QuantizedTensor)]


def tiny_llama(**overrides):
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = LlamaConfig(
        **sizes | overrides, num_hidden_layers=2, num_key_value_heads=1, initializer_range=0.1
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def relative_error(actual, wanted):
    return ((actual.double() - wanted.double()).norm() / wanted.double().norm()).item()
