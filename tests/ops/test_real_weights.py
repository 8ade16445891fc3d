"""A whole model's weights against torchao. The first run downloads the model, about 270 MB."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import tl_blockscaled as bs
from maint.capture_layers import MODEL


def test_every_projection_has_torchaos_nvfp4_bytes():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.prototype.mx_formats.utils import to_blocked

    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name: weight for name, weight in tensors.items() if name.endswith("_proj.weight")}
    assert len(weights) == 210
    for name, weight in weights.items():
        tensor_scale = per_tensor_amax_to_scale(weight.abs().max())
        theirs, ours = (
            NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=tensor_scale),
            bs.quantize(weight, "nvfp4"),
        )
        assert torch.equal(ours.tensor_scale, tensor_scale), name
        assert torch.equal(ours.codes, theirs.qdata.view(torch.uint8)), name
        assert torch.equal(ours.scale_bytes(), theirs.scale.view(torch.uint8)), name
        assert torch.equal(ours.scales, to_blocked(theirs.scale).view(torch.uint8).flatten()), name
