"""Whatever is done to a checkpoint, it loads and can be dequantized, or gets one line that names a file.

FUZZ_ROUNDS sets how many seeds each test tries.
"""

import json
import os
import random

import pytest
import torch
from safetensors.torch import load_file, save

import tl_blockscaled as bs
from tests.checkpoints.helpers import FIXTURES, copy_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(block scales are NaN or Inf|are in activation order)")

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 20))
FOLDERS = sorted(folder.name for folder in FIXTURES.iterdir() if folder.is_dir())
OF_SAFETENSORS = [name for name in FOLDERS if name != "gguf"]
ODD_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    3,
    64,
    2**70,
    1.5,
    "",
    "x\n\0",
    "re:[",
    "x" * 999,
    [],
    [1],
    [[]],
    {},
    {"a": 1},
]
DTYPES = [
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.bool,
    torch.float16,
    torch.float32,
    torch.float64,
]
DTYPES += [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.uint16]


def fuzz(folder, pattern, damage, rounds=ROUNDS):
    """`damage` takes a file and a source of randomness, and gives the file's new bytes."""
    refused = 0
    for seed in range(rounds):
        rng = random.Random(f"{folder.name} {seed}")
        file = rng.choice(sorted(folder.glob(pattern)))
        whole = file.read_bytes()
        file.write_bytes(damage(file, rng))
        message = outcome(folder, seed)
        assert message is None or (str(folder) in message and message.isprintable()), (seed, message)
        refused += message is not None
        file.write_bytes(whole)
    return refused


def outcome(folder, seed):
    try:
        for value in bs.load(folder).values():
            if isinstance(value, bs.QuantizedTensor):
                bs.dequantize(value)
    except bs.CheckpointError as error:
        return str(error)
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise
    return None


def damage_bytes(file, rng):
    data = bytearray(file.read_bytes())
    # Headers are where a wrong byte can mislead a reader.
    at = rng.randrange(rng.choice([min(len(data), 500), min(len(data), 3000), len(data)]))
    match rng.randrange(4):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + rng.randint(1, 9)]
        case 2:
            data[at] ^= 1 << rng.randrange(8)
        case 3:
            data[at : at + 8] = rng.choice([b"\xff" * 8, bytes(8), rng.randbytes(8)])
    return data


def damage_json(file, rng):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    config = json.loads(file.read_text())
    section = (
        {"quantization_config": config["quantization_config"]} if "quantization_config" in config else config
    )
    node, key = rng.choice(list(places(section)))
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice(ODD_VALUES)
    return json.dumps(config | section).encode()


def damage_tensors(file, rng):
    stored = load_file(file)
    for _ in range(rng.randint(1, 2)):
        tensor = stored.pop(
            name := rng.choice(sorted(name for name in stored if "proj" in name or "padded" in name))
        )
        shape = [rng.choice([0, 1, 2, 16, 32]) for _ in range(rng.randrange(4))]
        shape, dtype = rng.choice(
            [(shape, tensor.dtype), (tensor.shape, rng.choice(DTYPES)), (tensor.shape, tensor.dtype)]
        )
        noise = torch.tensor(
            list(rng.randbytes(torch.Size(shape).numel() * dtype.itemsize + 8)), dtype=torch.uint8
        )
        if rng.random() < 0.9:
            suffix = rng.choice(["_scale", "_packed", "_blocks", "_zero_point"]) if rng.random() < 0.1 else ""
            stored[name + suffix] = noise.view(dtype)[: torch.Size(shape).numel()].view(shape)
    return save(stored)


@pytest.mark.parametrize("fixture", FOLDERS)
def test_damaged_bytes(fixture, tmp_path):
    assert fuzz(copy_of(fixture, tmp_path), "*", damage_bytes, ROUNDS * (10 if fixture == "gguf" else 1))


@pytest.mark.parametrize("fixture", [name for name in OF_SAFETENSORS if name != "comfyui"])
def test_odd_values_in_configs(fixture, tmp_path):
    assert fuzz(copy_of(fixture, tmp_path), "*.json", damage_json)


@pytest.mark.parametrize("fixture", OF_SAFETENSORS)
@pytest.mark.parametrize("with_config", [True, False])
def test_odd_tensors(fixture, with_config, tmp_path):
    folder = copy_of(fixture, tmp_path)
    for file in [] if with_config else folder.glob("*.json"):
        file.unlink()
    assert fuzz(
        folder, "model-00001-*.safetensors" if fixture == "ct_nvfp4" else "*.safetensors", damage_tensors
    )
