"""A sample of maint/sweep_families.py: each kind of model, and each way in which one has gone wrong."""

import pytest
import torch

from maint.sweep_families import sweep


@pytest.mark.parametrize(
    ("family", "weights", "dtype"),
    [
        ("llama", "int4", torch.bfloat16),
        ("gpt2", "nvfp4", torch.float32),
        ("bert", "mxfp4", torch.float32),
        ("nomic_bert", "nvfp4", torch.float32),
        ("qwen2_moe", "nvfp4", torch.float32),
        ("mixtral", "mxfp8", torch.float32),
        ("granitemoe", "int4", torch.float32),
        ("llama4_text", "nvfp4", torch.float32),
        ("llava", "nvfp4", torch.float32),
        ("t5", "nvfp4", torch.float32),
        ("whisper", "int4", torch.float32),
        ("mamba", "mxfp8", torch.float32),
        ("bamba", "nvfp4", torch.float32),
    ],
    ids=str,
)
def test_a_family_gives_its_twins_logits(family, weights, dtype, tmp_path):
    result = sweep(family, tmp_path, weights, dtype)
    assert result.layers
    assert result.faults == []
