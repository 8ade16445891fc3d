"""Prints the SQNR of every format and rule on a real model's weights.

maint/run python -m maint.quality
"""

import math
from collections.abc import Sequence

import torch

import tl_blockscaled as bs
from tl_blockscaled.formats import FORMATS, Format

from .capture_layers import MODEL
from .tables import markdown


def projections() -> list[torch.Tensor]:
    """Gives the model's projection weights in order of name. The first call downloads about 270 MB."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return [tensors[name] for name in sorted(tensors) if name.endswith("_proj.weight")]


def sqnr(weights: Sequence[torch.Tensor], format: Format, rule: str) -> float:
    """Gives the sum of all squared weights over the sum of all squared errors, in dB."""
    signal = noise = 0.0
    for weight in weights:
        signal += weight.float().square().sum().item()
        noise += (bs.dequantize(bs.quantize(weight, format, rule)) - weight).square().sum().item()
    return 10 * math.log10(signal / noise)


def main() -> None:
    weights = projections()
    rules = dict.fromkeys(rule for format in FORMATS.values() for rule in format.rules)
    rows = [
        {"SQNR, dB": f"`{name}`"}
        | {
            f"`{rule}`": f"{sqnr(weights, format, rule):.2f}" if rule in format.rules else ""
            for rule in rules
        }
        for name, format in FORMATS.items()
    ]
    print(markdown(rows), end="")


if __name__ == "__main__":
    main()
