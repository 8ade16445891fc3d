"""How a checkpoint asks engines to quantize the KV cache. A save passes it on, and nothing applies it."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch

from .schemes import MODELOPT
from .settings import Settings

_FP8 = "FP8"
_FP8_SCHEME = {"dynamic": False, "num_bits": 8, "type": "float"}
_SCALE = re.compile(r"(.*?)(?:\.[kv]_proj)?\.([kv])_scale")


@dataclass(frozen=True)
class KvCache:
    """The request in each tool's words. A field is None where that tool has no words for it."""

    algorithm: str | None
    """ModelOpt's `kv_cache_quant_algo`."""
    scheme: dict[str, Any] | None
    """compressed-tensors' `kv_cache_scheme`."""

    def scheme_for(self, flavor: str) -> dict[str, Any] | str | None:
        """The `kv_cache_scheme` of config.json."""
        if flavor != MODELOPT:
            return self.scheme
        return _FP8_SCHEME if self.algorithm == _FP8 else self.algorithm


def read_kv_cache(configs: list[Settings]) -> KvCache | None:
    for config in configs:
        inner = config.section("quantization") or config
        said = inner.raw("kv_cache_scheme") or inner.raw("kv_cache_quant_algo")
        if isinstance(said, dict):
            scheme = Settings(config.file, said)
            kind = scheme.word("type"), scheme.get("num_bits", 8), scheme.word("strategy", "tensor")
            is_fp8 = kind == ("float", 8, "tensor") and not scheme.raw("dynamic")
            return KvCache(_FP8 if is_fp8 else None, {"strategy": "tensor", "symmetric": True} | said)
        if isinstance(said, str) and (algorithm := said.strip().upper()) not in ("", "NONE"):
            if algorithm == _FP8:
                return KvCache(_FP8, _FP8_SCHEME | {"strategy": "tensor", "symmetric": True})
            # A mix needs its list of layers too.
            return KvCache(None if inner.raw("kv_cache_quantized_layers") else algorithm, None)
    return None


def as_flavor_stores(
    flavor: str, name: str, tensor: torch.Tensor, names: Container[str]
) -> tuple[str, torch.Tensor]:
    """ModelOpt keeps the cache's scales with the projections, and compressed-tensors with the attention."""
    if not (scale := _SCALE.fullmatch(name)) or tensor.numel() != 1:
        return name, tensor
    attention, which = scale.groups()
    if f"{attention}.{which}_proj.weight" not in names:
        return name, tensor
    owner = f"{attention}.{which}_proj" if flavor == MODELOPT else attention
    if (renamed := f"{owner}.{which}_scale") in names:
        return name, tensor
    return renamed, tensor.reshape(() if flavor == MODELOPT else (1,))
