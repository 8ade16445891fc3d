"""Tells vLLM which method each layer gets. It keeps vLLM's own matching of names, and its KV cache."""

import re
from pathlib import Path
from typing import Any, Self

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from ...checkpoints.claims import read_claims
from ...checkpoints.files import CONFIG
from ...checkpoints.kv_cache import read_kv_cache
from ...checkpoints.schemes import COMPRESSED_TENSORS, MODELOPT
from ...checkpoints.settings import Settings
from ...checkpoints.transforms import rotates_inputs
from ...ops.operands import FLOAT_DTYPES
from . import NAME
from .experts import BlockScaledMoEMethod
from .linear import BlockScaledLinearMethod
from .storage import Storage

_USUAL_JOINS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
"""Some of vLLM's models join these without saying so."""


class ServingConfig(CompressedTensorsConfig):
    """Each value of `target_scheme_map` holds a `Storage`."""

    def get_name(self) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        settings = Settings(Path(CONFIG), config)
        is_modelopt = settings.section("quantization").raw("quant_algo")
        claims = read_claims([settings.section("quantization") if is_modelopt else settings], {})
        flavor = claims[0].flavor if claims else None
        if flavor not in (COMPRESSED_TENSORS, MODELOPT):
            raise ValueError(
                f"--quantization {NAME} serves weights that compressed-tensors or ModelOpt has quantized, "
                f"and this checkpoint's are {flavor or 'unquantized'}; write one with `tl-blockscaled "
                f"{'convert' if flavor else 'quantize'} MODEL FOLDER`"
            )
        if rotates_inputs(settings):
            raise ValueError(
                f"--quantization {NAME} does not rotate layers' inputs, as this transform_config "
                "asks; read it with load_model, or quantize without --rotation"
            )
        read = _of_modelopt if flavor == MODELOPT else _of_compressed_tensors
        storages, ignored = read(settings.section("quantization") if is_modelopt else settings)
        cache = read_kv_cache([settings])
        return cls(
            target_scheme_map={target: {"storage": storage} for target, storage in storages.items()},
            ignore=ignored,
            quant_format=flavor,
            kv_cache_scheme=cache and cache.scheme,
            config=config,
            total_num_heads=config.get("total_num_heads"),
            total_num_kv_heads=config.get("total_num_kv_heads"),
        )

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, LinearBase | ParallelLMHead):
            if storage := self._storage_of_linear(layer, prefix):
                return BlockScaledLinearMethod(storage, prefix)
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            leaves = filter(
                None, (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
            )
            storage = self._storage_of(layer, [f"{prefix}.0.{leaf}" for leaf in leaves])
            return storage and BlockScaledMoEMethod(storage, prefix, layer.moe_config)
        if isinstance(layer, VocabParallelEmbedding):
            if self._storage_of(layer, [prefix]):
                raise ValueError(f"{prefix}: quantized embeddings are not served; leave them unquantized")
            return None
        return super().get_quant_method(layer, prefix)

    def _storage_of_linear(self, layer: Any, prefix: str) -> Storage | None:
        """A config may name a joined layer's parts, or the whole, as Phi-3's files hold it."""
        leaf = prefix.rpartition(".")[2]
        shards = (_USUAL_JOINS | self.packed_modules_mapping).get(leaf, [leaf])
        names = [prefix.removesuffix(leaf) + shard for shard in shards]
        if any(name in self.ignore or name in self.target_scheme_map for name in names):
            return self._storage_of(layer, names)
        # vLLM would take the first part's for all.
        if len({self._storage_of(layer, [name]) for name in names} - {None}) > 1:
            raise _mixed(names)
        return self._storage_of(layer, [prefix])

    def _storage_of(self, layer: Any, names: list[str]) -> Storage | None:
        found = {(self.get_scheme_dict(layer, name) or {}).get("storage") for name in names}
        if len(found) > 1:
            raise _mixed(names)
        return found.pop()


def _mixed(names: list[str]) -> ValueError:
    return ValueError(f"vLLM joins {', '.join(names)}, so they must all be quantized in the same way")


def _of_compressed_tensors(config: Settings) -> tuple[dict[str, Storage], list[str]]:
    groups = (group for _, group in config.section("config_groups").sections() if group.section("weights"))
    storages = {
        target: Storage.of_group(group.values, config.raw("format"))
        for group in groups
        for target in group.names("targets")
    }
    return storages, config.names("ignore")


def _of_modelopt(config: Settings) -> tuple[dict[str, Storage], list[str]]:
    is_mixed = config.word("quant_algo") == "mixed_precision"
    modules = config.section("quantized_layers").sections() if is_mixed else ()
    storages = {
        target: Storage.of_algorithm(settings.values)
        for module, settings in modules
        for target in _targets_within(module)
    }
    excluded = config.names("exclude_modules") + config.names("ignore")
    ignored = [target for module in excluded for target in _targets_within(module)]
    return storages or {"Linear": Storage.of_algorithm(config.values)}, ignored


def _targets_within(module: str) -> list[str]:
    """ModelOpt names a module, with wildcards, and means whatever is inside it too."""
    pattern = ".*".join(map(re.escape, module.split("*")))
    return [module, rf"re:(.*\.)?{pattern}(\..*)?$"]
