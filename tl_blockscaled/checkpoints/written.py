"""What a save has written, and the configs that say so."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..nn.roles import Why, any_number, guess_from_name, is_stacked, left_by_name
from .architecture import TRANSPOSED_EXPERTS, Architecture
from .entry import layer_of
from .flavors import SQUARE_ROWS, Pair, modelopt_algorithm
from .kv_cache import KvCache
from .schemes import AWQ_ALGORITHM, GPT_OSS, MODELOPT, PACKINGS, quantization_arguments
from .transforms import WrittenRotations

HEAD = "lm_head"

_PRODUCER = {"name": "modelopt", "version": "0.49.0"}
"""Engines recognise ModelOpt's files by this producer."""


@dataclass
class Written:
    """Records each tensor by its name. Read the derived properties only once all have been recorded."""

    flavor: str
    model_type: str
    architecture: Architecture | None
    kv_cache: KvCache | None
    unquantized_layers: list[str]
    """Linear layers that are known of, though a tied one has no tensor."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    pairs: dict[str, Pair] = field(default_factory=dict)
    """The formats of each quantized tensor, and of its activations."""
    tensor_scales: dict[str, float] = field(default_factory=dict)
    smoothed: set[str] = field(default_factory=set)
    """The weights that have a pre_quant_scale."""
    reordered: set[str] = field(default_factory=set)
    """The weights that have an input_order."""
    in_squares: set[str] = field(default_factory=set)
    """The weights in fp8_block whose rows share their scales."""
    rotations: WrittenRotations = field(default_factory=WrittenRotations)

    @cached_property
    def plain_matrices(self) -> list[str]:
        matrices = (
            name for name, shape in self.shapes.items() if len(shape) == 2 and name.endswith(".weight")
        )
        return [name for name in matrices if name not in self.pairs]

    @cached_property
    def roles(self) -> dict[str, Why]:
        """Gives the role of each quantized layer that would be left by default, such as a router."""
        layers = {layer_of(name): self.shapes[name] for name in self.pairs if len(self.shapes[name]) == 2}
        return left_by_name(layers, self.shapes)

    def is_turned_stack(self, name: str, shape: Sequence[int]) -> bool:
        """Whether it is stored as ModelOpt stores Llama 4's and gpt-oss's experts."""
        is_stack = len(shape) == 3 and not name.endswith(".weight")
        return is_stack and self.flavor == MODELOPT and self.model_type in TRANSPOSED_EXPERTS

    def quantization_config(self) -> dict[str, Any]:
        """Gives the `quantization_config` of config.json."""
        if self.flavor == GPT_OSS:
            left = sorted(set(map(any_number, self._ignored)))
            return {"quant_method": "mxfp4", "modules_to_not_convert": left}
        weights = defaultdict(list)
        for name, pair in self.pairs.items():
            weights[*pair, name in self.in_squares, name in self.reordered].append(name)
        by_class = len(weights) == 1 and all(map(self._is_linear, self.pairs))
        groups = {
            f"group_{index}": {
                "targets": ["Linear"] if by_class else self._targets(names),
                "weights": quantization_arguments(format, of_activations=False)
                | ({"block_structure": [SQUARE_ROWS, format.block_size]} if is_square else {})
                | ({"actorder": "group"} if is_reordered else {}),
                "input_activations": activations and quantization_arguments(activations, of_activations=True),
                "format": PACKINGS[format.name],
            }
            for index, ((format, activations, is_square, is_reordered), names) in enumerate(weights.items())
        }
        config: dict[str, Any] = {
            "quant_method": self.flavor,
            "config_groups": groups,
            "ignore": self._ignored,
        }
        if self.kv_cache and (scheme := self.kv_cache.scheme_for(self.flavor)):
            config["kv_cache_scheme"] = scheme
        if self.flavor == MODELOPT:
            for group in groups.values():
                del group["format"]
            return config | self._modelopt_algorithms() | {"producer": _PRODUCER}
        packings = {PACKINGS[format.name] for format, *_ in weights}
        packing = packings.pop() if len(packings) == 1 else "mixed-precision"
        config |= self.rotations.config(self._layers_of)
        return config | {"format": packing, "quantization_status": "compressed"}

    def modelopt_config(self) -> dict[str, Any]:
        """Gives the contents of hf_quant_config.json."""
        rest = {
            "kv_cache_quant_algo": self.kv_cache and self.kv_cache.algorithm,
            "exclude_modules": self._ignored,
        }
        return {"producer": _PRODUCER, "quantization": self._modelopt_algorithms() | rest}

    def _is_linear(self, name: str) -> bool:
        """Whether the target "Linear" is sure to take it in."""
        layer = layer_of(name)
        is_special = self.roles.get(layer) in (Why.HEAD, Why.CLASSIFIER, Why.ROUTER)
        return name.endswith(".weight") and not is_special and guess_from_name(layer) is not Why.NO_LINEAR

    def _targets(self, names: list[str]) -> list[str]:
        """transformers takes a group for the experts' only if one of its patterns mentions them."""
        experts = [layer_of(name) for name in names if ".experts." in name and self.flavor != MODELOPT]
        return [*self._layers_of(names), *(f"re:{re.escape(first)}$" for first in experts[:1])]

    def _layers_of(self, names: list[str]) -> list[str]:
        """Gives both names of each layer, since engines match a file's names and transformers its own."""
        places = map(self.architecture.destination_of, names) if self.architecture else ()
        renamed = [place.layer for place in places if place and place.parameter.endswith(".weight")]
        return list(dict.fromkeys([*map(layer_of, names), *renamed]))

    @cached_property
    def _ignored(self) -> list[str]:
        left = self.architecture.survey.left if self.architecture else {}
        heads = [HEAD, *(name for name, why in left.items() if why is Why.HEAD)]
        quantized = self._layers_of(list(self.pairs))
        layers = {*self._layers_of(self.plain_matrices), *self.unquantized_layers, *heads}
        return sorted(layers.difference(quantized) | self._ignored_experts(quantized))

    def _ignored_experts(self, quantized: list[str]) -> set[str]:
        """vLLM asks of a stack under names that it does not have, such as "experts.0.gate_proj"."""
        stacks = (
            name for name, shape in self.shapes.items() if name not in self.pairs and is_stacked(name, shape)
        )
        modules = {found[0] for name in stacks if (found := re.match(r".*\.experts(?=\.)", name))}
        modules = {each for each in modules if not any(name.startswith(each) for name in quantized)}
        if self.flavor == MODELOPT:
            return {f"{module}*" for module in modules}
        if modules and not any(".experts." in name for name in quantized):
            return {r"re:.*\.experts\..*"}
        return {rf"re:{re.escape(module)}\..*" for module in modules}

    def _modelopt_algorithms(self) -> dict[str, Any]:
        def described(pair: Pair, is_smoothed: bool) -> dict[str, Any]:
            size = {} if pair[0].per_row else {"group_size": pair[0].block_size}
            if is_smoothed:
                return {"quant_algo": AWQ_ALGORITHM, **size, "has_zero_point": False, "pre_quant_scale": True}
            return {"quant_algo": modelopt_algorithm(pair), **size}

        if len(pairs := set(self.pairs.values())) == 1:
            return described(pairs.pop(), bool(self.smoothed))
        layers = {layer_of(name): described(pair, name in self.smoothed) for name, pair in self.pairs.items()}
        return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
