"""What a checkpoint's configs say of each layer."""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from ..formats import FORMATS, GroupSize
from .entry import layer_of
from .errors import fault
from .files import CONFIG, MODELOPT_CONFIG, QUANTIZATION_CONFIGS, find
from .schemes import (
    COMPRESSED_TENSORS,
    GPT_OSS,
    GPTQ,
    MODELOPT,
    MODELOPT_ALGORITHMS,
    PACKINGS,
    Scheme,
    quantization_arguments,
)
from .settings import Settings

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
"""Of config.json. The second is compressed-tensors' older name."""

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


def read_claims(folder: Path | None, embedded: Settings | None, tensors: Iterable[str]) -> list[Claims]:
    """A checkpoint may have several configs, and each must agree with its tensors.

    Where a config has just the name of a stored layer, it means that layer, and no pattern or class.
    """
    layers = {layer_of(name.removesuffix("_packed")) for name in tensors}
    configs = [embedded]
    if file := find(folder, CONFIG):
        model = Settings.read(file)
        configs += [
            part.section(key) for part in (model, model.section("text_config")) for key in QUANTIZATION_KEYS
        ]
    configs += [Settings.read(file) for name in QUANTIZATION_CONFIGS if (file := find(folder, name))]
    return [claims for config in configs if config and (claims := _parse(config, layers))]


def _parse(config: Settings, layers: Container[str]) -> Claims | None:
    method = config.word("quant_method").replace("_", "-")
    if config.file.name.lower() == MODELOPT_CONFIG or method.startswith(MODELOPT) or config.raw("quant_algo"):
        return _modelopt(config.section("quantization") or config, layers)
    if method == COMPRESSED_TENSORS or (not method and config.raw("config_groups")):
        return _compressed_tensors(config, layers)
    if method in (GPTQ, "auto-round", "intel/auto-round") or (not method and config.raw("bits")):
        return _gptq(config)
    if method == "mxfp4":
        rules = [*_excluded(config.names("modules_to_not_convert"), layers), (_anything, Scheme("mxfp4"))]
        return Claims(config.file, GPT_OSS, rules)
    raise fault(
        config.file,
        f"quant_method {method!r} is not supported; these are: compressed-tensors, modelopt, gptq, "
        "auto-round, mxfp4. Start from the unquantized model",
    )


def _modelopt(config: Settings, layers: Container[str]) -> Claims | None:
    def scheme(settings: Settings) -> Scheme:
        algorithm = settings.word("quant_algo").upper()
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
    if config.section("transform_config").raw("config_groups"):
        raise fault(config.file, "its transform_config rotates activations, which is not supported")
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
            _is_class(each[0], layers),
            each[0].startswith("re:"),
            each[0].title() != _EMBEDDING,
        )
    )
    rules: list[Rule] = [
        (_target(config, name, layers), None)
        for name in config.names("ignore")
        if not _is_class(name, layers)
    ]
    rules += [(_target(config, name, layers), scheme) for name, scheme in targets]
    return Claims(config.file, COMPRESSED_TENSORS, rules) if targets else None


def _group_scheme(group: Settings, usual_packing: str) -> Scheme:
    weights, activations = group.section("weights"), group.section("input_activations")
    name = _format_name(weights)
    for packing in (group.word("format"), usual_packing):
        if name in PACKINGS and packing not in (PACKINGS[name], *_LOOSE_PACKINGS):
            name = f"{name} in the format {packing!r}"
    return Scheme(name, _group_size(weights), _format_name(activations) if activations else None)


def _format_name(arguments: Settings) -> str:
    kind, bits = arguments.word("type", "int"), arguments.get("num_bits", 8)
    if not arguments.get("symmetric", True):
        return f"asymmetric {bits}-bit {kind!r}"
    for name in PACKINGS:
        ours = quantization_arguments(FORMATS[name], of_activations=False)
        sized = kind == "int" or FORMATS[name].group_size == _group_size(arguments)
        if (ours["type"], ours["num_bits"]) == (kind, bits) and sized:
            return name
    return f"{bits}-bit {kind!r}"


def _group_size(arguments: Settings) -> GroupSize:
    size = arguments.get("group_size", -1)
    return size if size > 0 else "row"


def _gptq(config: Settings) -> Claims:
    packing = " ".join(config.word(key) for key in ("packing_format", "checkpoint_format", "backend"))
    if other := re.search("awq|marlin|bitblas", packing):
        raise fault(config.file, f"weights packed for {other[0]} are not supported; export them for GPTQ")

    def scheme(overrides: Settings) -> Scheme | None:
        layer = Settings(config.file, config.without(*map(str.lower, overrides.values)) | overrides.values)
        if (weights := _auto_round_name(layer.word("data_type", "int"), layer.get("bits", 4))) is None:
            return None
        size = None if layer.raw("group_size") is None else _group_size(layer)
        activations = _auto_round_name(layer.word("act_data_type", "int"), layer.get("act_bits", 16))
        return Scheme(weights if layer.get("sym", True) else f"asymmetric {weights}", size, activations)

    def overridden() -> Iterator[Rule]:
        for name, overrides in config.section("extra_config").sections():
            yield _pattern(config, f"(?:{name})$"), scheme(overrides)
        for name, overrides in config.section("dynamic").sections():
            yield (
                _pattern(config, re.sub("^[+-]:", "", name)),
                None if name[:2] == "-:" else scheme(overrides),
            )

    return Claims(config.file, GPTQ, [*overridden(), (_anything, scheme(Settings(config.file, {})))])


def _auto_round_name(kind: str, bits: int) -> str | None:
    names = {"int": f"int{bits}", "mx_": f"mxfp{bits}", "nv_": f"nvfp{bits}"}
    return None if bits >= 16 else names.get(kind[:3], repr(kind))


def _anything(layer: str) -> bool:
    return True


def _is_class(target: str, layers: Container[str]) -> bool:
    if target in layers and target != _LINEAR:
        return False
    return (target[:1].isupper() and "." not in target) or target.title() in (_LINEAR, _EMBEDDING)


def _target(config: Settings, target: str, layers: Container[str]) -> Callable[[str], object]:
    if target.startswith("re:"):
        return _pattern(config, target.removeprefix("re:"))
    if not _is_class(target, layers):
        return target.__eq__
    return re.compile("embed").search if target.title() == _EMBEDDING else _anything


def _pattern(config: Settings, pattern: str) -> Callable[[str], object]:
    try:
        return re.compile(pattern).match
    except (re.error, OverflowError, RecursionError) as error:
        raise fault(config.file, f"{pattern!r} is no regular expression ({error})") from None


def _within(module: str, layers: Container[str]) -> Callable[[str], object]:
    """Matches a module, with wildcards, and whatever is inside it."""
    if module in layers:
        return module.__eq__
    return lambda layer: fnmatchcase(f".{layer}.", f"*.{module}.*")


def _excluded(modules: list[str], layers: Container[str]) -> list[Rule]:
    return [(_within(module, layers), None) for module in modules]
