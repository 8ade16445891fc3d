"""What a checkpoint's configs say of each layer."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..formats import FORMATS, FP8_BLOCK, MXFP8, GroupSize
from .entry import layer_of
from .errors import fault
from .files import CONFIG, MODELOPT_CONFIG, QUANTIZATION_CONFIGS, find
from .mlx import MLX_FORMATS, is_mlx_weight
from .patterns import Patterns
from .schemes import (
    AWQ,
    COMPRESSED_TENSORS,
    DEEPSEEK,
    GPT_OSS,
    GPTQ,
    MLX,
    MODELOPT,
    MODELOPT_ALGORITHMS,
    PACKINGS,
    Scheme,
    ZeroPoints,
    quantization_arguments,
)
from .settings import Settings
from .stored import Stored

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
"""The keys of config.json that describe quantization. The second is compressed-tensors' older name."""
MLX_KEY = "quantization"

_LINEAR, _EMBEDDING = "Linear", "Embedding"
_LOOSE_PACKINGS = ("", "mixed-precision", "naive-quantized", "int-quantized")

Rule = tuple[Callable[[str], object], Scheme | None]


@dataclass(frozen=True)
class Claims:
    file: Path
    flavor: str
    rules: list[Rule]
    """The first that matches a layer's name gives its scheme, or None if it is not quantized."""

    def scheme_of(self, layer: str) -> Scheme | None:
        scheme = next((scheme for matches, scheme in self.rules if matches(layer)), None)
        return replace(scheme, said_by=self.file.name) if scheme else None


def read_configs(folder: Path | None, embedded: Settings | None) -> list[Settings]:
    """Reads every description of how a checkpoint is quantized.

    `embedded` is the one in a file's metadata.
    """
    configs = [embedded]
    if file := find(folder, CONFIG):
        model = Settings.read(file)
        configs += [
            part.section(key) for part in (model, model.section("text_config")) for key in QUANTIZATION_KEYS
        ]
        configs.append(mlx_section(model))
    configs += [Settings.read(file) for name in QUANTIZATION_CONFIGS if (file := find(folder, name))]
    return [config for config in configs if config]


def mlx_section(model: Settings) -> Settings | None:
    """Gives MLX's section of a config. Other models use a key of that name for their own purposes."""
    values = model.raw(MLX_KEY)
    is_mlx = isinstance(values, dict) and all(map(model.section(MLX_KEY).raw, ("bits", "group_size")))
    return model.section(MLX_KEY) if is_mlx else None


def without_quantization(config: Settings) -> dict[str, Any]:
    values = config.without(*QUANTIZATION_KEYS, *([MLX_KEY] if mlx_section(config) else []))
    if isinstance(values.get("text_config"), dict):
        values["text_config"] = config.section("text_config").without(*QUANTIZATION_KEYS)
    return values


def read_claims(configs: list[Settings], tensors: Mapping[str, Stored]) -> list[Claims]:
    """A checkpoint may have several configs, and each must agree with its tensors.

    Where a config has just the name of a stored layer, it means that layer, and no pattern or class.
    """
    layers = {layer_of(name.removesuffix("_packed")) for name in tensors}
    # MLX's affine config has only keys that GPTQ's has too.
    is_mlx = any(is_mlx_weight(tensor, tensors) for tensor in tensors.values())
    return [claims for config in configs if (claims := _parse(config, layers, is_mlx))]


def _parse(config: Settings, layers: Container[str], is_mlx: bool) -> Claims | None:
    method = config.word("quant_method").replace("_", "-")
    if config.file.name.lower() == MODELOPT_CONFIG or method.startswith(MODELOPT) or config.raw("quant_algo"):
        return _modelopt(config.section("quantization") or config, layers)
    if method == COMPRESSED_TENSORS or (not method and config.raw("config_groups")):
        return _compressed_tensors(config, layers)
    if not method and config.raw("bits") and (is_mlx or config.raw("mode")):
        return _mlx(config)
    if method == AWQ or (not method and config.raw("zero_point") is not None):
        return _awq(config, layers)
    if method in (GPTQ, "auto-round", "intel/auto-round") or (not method and config.raw("bits")):
        return _gptq(config)
    if method == "mxfp4":
        rules = [*_excluded(config.names("modules_to_not_convert"), layers), (_anything, Scheme("mxfp4"))]
        return Claims(config.file, GPT_OSS, rules)
    if method in (DEEPSEEK, "mxfp8"):
        return _fp8(config, layers)
    if not method and (config.raw("load_in_4bit") or config.raw("load_in_8bit")):
        method = "bitsandbytes"
    raise fault(
        config.file,
        f"quant_method {method!r} is not supported; these are: compressed-tensors, modelopt, gptq, "
        "auto-round, awq, fp8, mxfp8, mxfp4. Start from the unquantized model",
    )


def _mlx(config: Settings) -> Claims:
    """MLX holds a layer to its own entry. Without one, the layer is what its tensors' shapes say."""
    rules: list[Rule] = []
    for layer, values in config.values.items():
        if isinstance(values, dict):
            mode = config.section(layer).word("mode", "affine")
            rules.append((layer.__eq__, Scheme(mode if mode in MLX_FORMATS else f"MLX {mode!r}")))
    mode = config.word("mode")
    usual = Scheme(mode if mode in MLX_FORMATS else "mxfp4", others=tuple(MLX_FORMATS))
    return Claims(config.file, MLX, [*rules, (_anything, usual)])


def _fp8(config: Settings, layers: Container[str]) -> Claims:
    block = _block(config, "weight_block_size")
    is_blocked = block or config.word("quant_method") == "mxfp8"
    tokens = FP8_BLOCK if block and block[1] % FP8_BLOCK.block_size == 0 else MXFP8
    scheme = Scheme.of_fp8_blocks(block, tokens.name) if is_blocked else Scheme("fp8", None, "fp8")
    excluded = config.names("modules_to_not_convert") + config.names("ignored_layers")
    return Claims(config.file, DEEPSEEK, [*_excluded(excluded, layers), (_anything, scheme)])


def _block(config: Settings, key: str) -> tuple[int, int] | None:
    sizes: list[Any] = config.get(key, [])
    if sizes and (len(sizes) != 2 or not all(type(size) is int and 0 < size < 2**31 for size in sizes)):
        raise fault(config.file, f"{key!r} must be two positive integers, not {sizes!r:.60}")
    return (sizes[0], sizes[1]) if sizes else None


def _modelopt(config: Settings, layers: Container[str]) -> Claims | None:
    def scheme(settings: Settings) -> Scheme:
        algorithm = settings.word("quant_algo").upper()
        if algorithm == "FP8_PB_WO":
            return Scheme.of_fp8_blocks((128, 128), None)
        weights, activations = MODELOPT_ALGORITHMS.get(algorithm, (f"quant_algo {algorithm!r}", None))
        return Scheme(
            weights, None if weights == "fp8" else settings.get("group_size", 0) or None, activations
        )

    # Without one, only the KV cache is quantized.
    if not (algorithm := config.word("quant_algo")):
        return None
    rules = _excluded(config.names("exclude_modules") + config.names("ignore"), layers)
    if algorithm == "mixed_precision":
        rules += [
            (_within(name, layers), scheme(each))
            for name, each in config.section("quantized_layers").sections()
        ]
    else:
        rules.append((_anything, scheme(config)))
    return Claims(config.file, MODELOPT, rules)


def _compressed_tensors(config: Settings, layers: Container[str]) -> Claims | None:
    if (sparsity := config.section("sparsity_config").word("format", "dense")) != "dense":
        raise fault(
            config.file, f"its sparsity_config stores weights as {sparsity!r}, which is not supported"
        )
    targets = [
        (target, _group_scheme(group, config.word("format")))
        for _, group in config.section("config_groups").sections()
        if group.section("weights")
        for target in group.names("targets")
    ]
    # A name goes before a pattern, and a pattern before a class.
    targets.sort(
        key=lambda each: (
            is_class(each[0], layers),
            each[0].startswith("re:"),
            each[0].title() != _EMBEDDING,
        )
    )
    patterns = Patterns(config.file)
    rules: list[Rule] = [
        (matcher_of(patterns, name, layers), None)
        for name in config.names("ignore")
        if not is_class(name, layers)
    ]
    rules += [(matcher_of(patterns, name, layers), scheme) for name, scheme in targets]
    return Claims(config.file, COMPRESSED_TENSORS, rules) if targets else None


def _group_scheme(group: Settings, usual_packing: str) -> Scheme:
    weights, activations = group.section("weights"), group.section("input_activations")
    name = _format_name(weights)
    tokens = _format_name(activations) if activations else None
    if name == FP8_BLOCK.name:
        return Scheme.of_fp8_blocks((1, FP8_BLOCK.block_size), tokens)
    if name == "fp8" and weights.word("strategy") == "block":
        known = tokens if tokens in (None, *FORMATS) else MXFP8.name
        return Scheme.of_fp8_blocks(_block(weights, "block_structure"), known)
    for packing in (group.word("format"), usual_packing):
        if name in PACKINGS and packing not in (PACKINGS[name], *_LOOSE_PACKINGS):
            name = f"{name} in the format {packing!r}"
    return Scheme(name, _group_size(weights), tokens)


def _format_name(arguments: Settings) -> str:
    kind, bits = arguments.word("type", "int"), arguments.get("num_bits", 8)
    is_symmetric = arguments.get("symmetric", True)
    for name in PACKINGS:
        ours = quantization_arguments(FORMATS[name], of_activations=False)
        sized = kind == "int" or FORMATS[name].group_size == _group_size(arguments)
        if (ours["type"], ours["num_bits"], ours["symmetric"]) == (kind, bits, is_symmetric) and sized:
            return name
    return f"{'' if is_symmetric else 'asymmetric '}{bits}-bit {kind!r}"


def _group_size(arguments: Settings) -> GroupSize:
    size = arguments.get("group_size", -1)
    return size if size > 0 else "row"


def _awq(config: Settings, layers: Container[str]) -> Claims:
    """The first of AWQ's tools had other names for the bits and the group size."""
    others = ("gemv", "gemv_fast", "llm-awq")
    for key, known, refused in (("version", "gemm", (*others, "marlin")), ("backend", "autoawq", others)):
        if (packing := config.word(key)) in refused:
            raise fault(config.file, f"AWQ with the {key} {packing!r} is not supported; only {known!r} is")
    bits, size = (
        config.get("bits", config.get("w_bit", 4)),
        config.get("group_size", config.get("q_group_size", 0)),
    )
    name = _integer_name(f"int{bits}", not config.get("zero_point", True))
    scheme = Scheme(name, "row" if size < 0 else size or None)
    return Claims(
        config.file, AWQ, [*_excluded(config.names("modules_to_not_convert"), layers), (_anything, scheme)]
    )


def _gptq(config: Settings) -> Claims:
    packing = " ".join(
        config.word(key) for key in ("packing_format", "checkpoint_format", "format", "backend")
    )
    if other := re.search("marlin|bitblas|gemv", packing):
        raise fault(config.file, f"weights packed for {other[0]} are not supported; export them for GPTQ")

    def scheme(overrides: Settings) -> Scheme | None:
        layer = Settings(config.file, config.without(*map(str.lower, overrides.values)) | overrides.values)
        if (weights := _auto_round_name(layer.word("data_type", "int"), layer.get("bits", 4))) is None:
            return None
        size = None if layer.raw("group_size") is None else _group_size(layer)
        activations = _auto_round_name(layer.word("act_data_type", "int"), layer.get("act_bits", 16))
        name = _integer_name(weights, layer.get("sym", True))
        return Scheme(name, size, activations, zero_points=_zero_points(config, packing))

    def overridden() -> Iterator[Rule]:
        patterns = Patterns(config.file)
        for name, overrides in config.section("extra_config").sections():
            yield patterns.matcher(f"(?:{name})$"), scheme(overrides)
        for name, overrides in config.section("dynamic").sections():
            yield (
                patterns.matcher(re.sub("^[+-]:", "", name)),
                None if name[:2] == "-:" else scheme(overrides),
            )

    flavor = AWQ if AWQ in packing else GPTQ
    return Claims(config.file, flavor, [*overridden(), (_anything, scheme(Settings(config.file, {})))])


def _integer_name(symmetric_name: str, is_symmetric: bool) -> str:
    if is_symmetric:
        return symmetric_name
    return "uint4" if symmetric_name == "int4" else f"asymmetric {symmetric_name}"


def _zero_points(config: Settings, packing: str) -> ZeroPoints | None:
    """GPTQ's second version and AutoRound's own packing keep them as they are."""
    is_auto_rounds = "auto_round" in packing and ("gptq" not in packing or "gptqmodel" in packing)
    if "gptq_v2" in packing or is_auto_rounds:
        return "as they are"
    meta = config.raw("meta")
    if isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer")).lower():
        return "less one in words"
    return "less one" if "gptq" in packing else None


def _auto_round_name(kind: str, bits: int) -> str | None:
    names = {"int": f"int{bits}", "mx_": f"mxfp{bits}", "nv_": f"nvfp{bits}"}
    return None if bits >= 16 else names.get(kind[:3], repr(kind))


def _anything(layer: str) -> bool:
    return True


def is_class(target: str, layers: Container[str]) -> bool:
    if target in layers and target != _LINEAR:
        return False
    return (target[:1].isupper() and "." not in target) or target.title() in (_LINEAR, _EMBEDDING)


def matcher_of(patterns: Patterns, target: str, layers: Container[str]) -> Callable[[str], object]:
    if target.startswith("re:"):
        return patterns.matcher(target.removeprefix("re:"))
    if not is_class(target, layers):
        return target.__eq__
    return re.compile("embed").search if target.title() == _EMBEDDING else _anything


def _within(module: str, layers: Container[str]) -> Callable[[str], object]:
    """Matches a module, with wildcards, and whatever is inside it."""
    if module in layers:
        return module.__eq__
    return lambda layer: fnmatchcase(f".{layer}.", f"*.{module}.*")


def _excluded(modules: list[str], layers: Container[str]) -> list[Rule]:
    return [(_within(module, layers), None) for module in modules]
