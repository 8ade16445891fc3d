"""Finds what a model will ask of a GPU, by quantizing or loading it on the meta device."""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from ..backends.gemm import repacks
from ..checkpoints.architecture import Architecture, class_and_config
from ..checkpoints.claims import without_quantization
from ..checkpoints.files import QUANTIZATION_CONFIGS, find, locate_config
from ..checkpoints.model import load_model
from ..checkpoints.settings import Settings
from ..formats import Format, get_format
from ..fusion import fuse_model
from ..fusion.joined import wholes_in
from ..nn.experts import Experts
from ..nn.float_layers import matrix_of
from ..nn.linear import Linear
from ..nn.model import quantize_model
from ..ops.layer_spec import LayerSpec, quantizer_recipes
from ..ops.repacked import possible_decodings
from ..runtime import Recipe, Target
from ..specs.moe import MoeSpec
from ..tiling.decoding import Decoding

_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


class Needs:
    """Holds the layers and experts that the arguments of `build` describe, and their weights' quantizers."""

    def __init__(self, arguments: argparse.Namespace, target: Target) -> None:
        self.layers: dict[LayerSpec, None] = {}
        self.mixtures: dict[MoeSpec, None] = {}
        self.quantizers: list[Recipe] = []
        self._arguments, self._target = arguments, target
        self._dtype = arguments.dtype and getattr(torch, arguments.dtype)
        if arguments.shape:
            layers = (torch.nn.Linear(k, n, arguments.bias, "meta") for n, k in arguments.shape)
            self._add_unquantized(torch.nn.ModuleList(layers), "*", self._dtype or torch.bfloat16)
        if arguments.source:
            self._add_model()
        if not (self.layers or self.mixtures):
            raise ValueError(
                f"{arguments.source} has no quantized linear layer or experts, so there is nothing to build"
            )

    def _add_model(self) -> None:
        arguments = self._arguments
        file = locate_config(arguments.source, arguments.revision)
        if file.suffix.lower() != ".json":
            raise ValueError(f"{file} is no config; name a model's folder, or give each layer's --shape")
        settings = Settings.read(file)
        has_own_file = any(find(file.parent, name) for name in QUANTIZATION_CONFIGS)
        if without_quantization(settings) == settings.values and not has_own_file:
            model_class, config = class_and_config(settings)
            dtype = self._dtype or config.dtype or torch.bfloat16
            self._add_unquantized(model := Architecture(model_class, config).model, arguments.filter, dtype)
            self._add_fused(model, dtype)
            return
        for option in ("weights", "group_size", "rule", "filter"):
            if getattr(arguments, option) is not None and not arguments.shape:
                flag = f"--{option.replace('_', '-')}"
                raise ValueError(f"{arguments.source} is quantized already; leave {flag} out")
        source = file.parent if arguments.source.lower().endswith(".json") else arguments.source
        activations = {None: "auto", "none": None}.get(arguments.activations, arguments.activations)
        model = load_model(source, "meta", self._dtype, activations=activations, revision=arguments.revision)
        self._add_experts(model, model.dtype)
        for _, layer in _quantized_layers(model):
            self._add_layer(layer._spec(model.dtype))
        self._add_fused(model, model.dtype)

    def _add_unquantized(self, model: torch.nn.Module, filter: Any, dtype: torch.dtype) -> None:
        arguments, plain = self._arguments, dict(model.to(dtype).named_modules())
        format = get_format(arguments.weights or "nvfp4", arguments.group_size)
        activations = None if arguments.activations == "none" else arguments.activations
        with warnings.catch_warnings(action="ignore"):
            quantize_model(model, format, activations, arguments.rule, filter=filter)
        for experts in self._add_experts(model, dtype):
            for width in (experts.hidden_size, experts.intermediate_size):
                # An expert's matrices are rows, or else a transposed view.
                square, format = torch.empty(width, width, dtype=dtype, device="meta"), experts.down.format
                for matrix in (square, square.T):
                    self.quantizers += quantizer_recipes(
                        self._target, matrix, format, format.resolve_rule(arguments.rule)
                    )
        for name, layer in _quantized_layers(model):
            self._add_layer(layer._spec(dtype))
            format = layer.weight.format
            rule = format.resolve_rule(arguments.rule)
            self.quantizers += quantizer_recipes(self._target, matrix_of(plain[name]), format, rule)

    def _add_fused(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        """The layers' own kernels stay listed, as only real input scales tell whether they are joined."""
        if self._arguments.fused and any(_quantized_layers(model)):
            for whole in wholes_in(fuse_model(model)):
                self._add_layer(spec := whole._spec(dtype))
                # A hook or an adapter on a gated MLP takes the gate out of the kernel.
                self._add_layer(spec._replace(gate=None))

    def _add_experts(self, model: Any, dtype: torch.dtype) -> list[Experts]:
        """Routers give their weights in the model's type or in float32."""
        found = [each for each in model.modules() if isinstance(each, Experts)]
        for experts, weight_type in product(found, (dtype, torch.float32)):
            spec = experts._spec(dtype, _top_k(model.config), weight_type)
            for storages in product(
                *(self._storages(w.format, experts.activations) for w in (experts.gate_up, experts.down))
            ):
                gate_up, down = (
                    replace(gemm, storage=each)
                    for gemm, each in zip((spec.gate_up, spec.down), storages, strict=True)
                )
                self.mixtures[spec._replace(gate_up=gate_up, down=down)] = None
        return found

    def _add_layer(self, layer: LayerSpec) -> None:
        for storage in self._storages(layer.weights, layer.activations):
            self.layers[layer._replace(storage=storage)] = None

    def _storages(self, weights: Format, activations: Format | None) -> list[Decoding | None]:
        """How weights are repacked depends on their values, so a layer may take several sets of kernels."""
        is_repacked = repacks(weights, self._target)
        return [*possible_decodings(weights, activations or torch.bfloat16)] if is_repacked else [None]


def _top_k(config: Any) -> int:
    settings = config.get_text_config().to_dict()
    for name in _TOP_K_NAMES:
        if isinstance(settings.get(name), int):
            return settings[name]
    raise ValueError(
        f"the config does not say how many experts a token takes; it has none of {', '.join(_TOP_K_NAMES)}"
    )


def _quantized_layers(model: torch.nn.Module) -> Iterator[tuple[str, Linear]]:
    return ((name, layer) for name, layer in model.named_modules() if isinstance(layer, Linear))
