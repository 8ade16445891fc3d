"""Compile a model's kernels for a named GPU, into a bundle or the cache. Needs no GPU."""

import argparse
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from ..backends import tuning
from ..backends.gemm import backend_for, repacks
from ..checkpoints.architecture import Architecture, class_and_config
from ..checkpoints.claims import without_quantization
from ..checkpoints.files import QUANTIZATION_CONFIGS, find, locate_config
from ..checkpoints.model import load_model
from ..checkpoints.settings import Settings
from ..formats import FORMATS, get_format
from ..nn.linear import Linear
from ..nn.model import quantize_model
from ..ops.layer_spec import LayerSpec, quantizer_recipes
from ..ops.operands import FLOAT_DTYPES
from ..ops.repacked import possible_decodings
from ..runtime import Recipe, Target, bundle, entries, target_of, workers
from ..runtime.gpus import GPUS, target_named
from ..specs.operands import dtype_name
from ..toolchain import cache
from ._shared import add_json, group_size, positive, show, size_text

_DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", nargs="?", help="a model's folder or config.json, or a model on Hugging Face")
    add("--revision", help="a branch, tag or commit of that model")
    add("--gpu", "--arch", help=f"{', '.join(GPUS)}, or ARCH:SMS as in sm_120a:170 (default: this machine's)")
    add("--output", "-o", type=Path, metavar="FOLDER", help="a bundle to make or add to (default: the cache)")
    add("--weights", type=str.lower, choices=FORMATS, help="for an unquantized model (default: nvfp4)")
    add("--group-size", type=group_size, metavar="{32,64,128,row}", help="int4's")
    add("--rule", type=str.lower, help="as quantize_model will get it")
    add("--filter", action="append", metavar="PATTERN", help="as quantize_model will get it")
    add(
        "--activations", type=str.lower, choices=[*FORMATS, "none"], help="(default: a checkpoint's, or none)"
    )
    add("--dtype", type=str.lower, choices=_DTYPES, help="the model's (default: its config's, or bfloat16)")
    add(
        "--shape", type=_shape, action="append", default=[], metavar="N,K", help="a layer, beside any model's"
    )
    add("--bias", action="store_true", help="those layers have one")
    add("--kernel", action="append", default=[], metavar="WORD", help="a kernel that an error has named")
    add("--jobs", type=positive, help="kernels to build at once (default: one for each core)")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    if not (arguments.source or arguments.shape or arguments.kernel):
        raise ValueError("there is nothing to build; name a model, a --shape or a --kernel")
    if arguments.jobs:
        os.environ[workers.JOBS] = str(arguments.jobs)
    recipes = [*map(Recipe.from_word, arguments.kernel)]
    layers: list[LayerSpec] = []
    if arguments.source or arguments.shape:
        target = _target(arguments.gpu)
        for layer, is_from_float in _layers(arguments):
            layers += _as_stored(layer, target)
            if is_from_float:
                rule = layer.weights.resolve_rule(arguments.rule)
                recipes += quantizer_recipes(target, layer.weights, rule, layer.dtype, layer.k)
        if not layers:
            raise ValueError(f"{arguments.source} has no quantized linear layer, so it calls no kernel")
    if not arguments.output and not cache.is_enabled():
        raise ValueError("TileLang's cache is turned off, so nothing would be kept; give --output")
    folder = arguments.output or cache.folders()[0]
    folder.mkdir(parents=True, exist_ok=True)

    recipes = list(dict.fromkeys((*recipes, *(each for layer in layers for each in layer.recipes(target)))))
    for recipe, files in zip(recipes, entries(recipes), strict=True):
        if cache.find_entry(recipe.key, [folder]) != files:
            cache.write_entry(recipe.key, folder, files)
    if arguments.output:
        # The same tiles must be chosen where the bundle is used.
        for backend in (backend_for(layer.gemm, target) for layer in layers):
            for m, config in tuning.remembered(backend).items():
                tuning.remember(backend, m, config, {}, folder / bundle.TUNING)
        bundle.write_manifest(folder, (recipe.target for recipe in recipes))

    gpus = sorted({str(recipe.target) for recipe in recipes})
    nbytes = sum((folder / f"{recipe.key}.zip").stat().st_size for recipe in recipes)
    lines = [f"{folder} has {len(recipes)} kernels for {' and '.join(gpus)}: {size_text(nbytes)}"]
    lines += [f"Name it in {bundle.VARIABLE} where the model runs."] * bool(arguments.output)
    show({"output": str(folder), "gpus": gpus, "kernels": len(recipes), "bytes": nbytes}, lines, arguments)


def _shape(text: str) -> tuple[int, int]:
    n, comma, k = text.lower().replace("x", ",").partition(",")
    if not comma:
        raise argparse.ArgumentTypeError(f"{text!r} is not a weight's rows and columns, such as 1024,4096")
    return positive(n.strip()), positive(k.strip())


def _target(name: str | None) -> Target:
    if name is not None:
        return target_named(name)
    if not torch.cuda.is_available():
        raise RuntimeError(f"this machine has no GPU, so name one with --gpu: {', '.join(GPUS)}, or ARCH:SMS")
    return target_of(torch.device("cuda", torch.cuda.current_device()))


def _layers(arguments: argparse.Namespace) -> set[tuple[LayerSpec, bool]]:
    """Quantizes or loads the model on the meta device. Tells of each layer whether a GPU will quantize it."""
    dtype, models = _DTYPES.get(arguments.dtype), []
    if arguments.shape:
        with torch.device("meta"):
            plain = torch.nn.ModuleList(torch.nn.Linear(k, n, arguments.bias) for n, k in arguments.shape)
        models.append(
            (_quantized(plain, "*", dtype or torch.bfloat16, arguments), dtype or torch.bfloat16, True)
        )
    if arguments.source:
        models.append(_model(arguments, dtype))
    return {
        (layer._spec(dtype), is_from_float)
        for model, dtype, is_from_float in models
        for layer in model.modules()
        if isinstance(layer, Linear)
    }


def _model(
    arguments: argparse.Namespace, dtype: torch.dtype | None
) -> tuple[torch.nn.Module, torch.dtype, bool]:
    file = locate_config(arguments.source, arguments.revision)
    if file.suffix.lower() != ".json":
        raise ValueError(f"{file} is no model's config; name a model's folder, or give each layer's --shape")
    settings = Settings.read(file)
    if without_quantization(settings) == settings.values and not any(
        find(file.parent, name) for name in QUANTIZATION_CONFIGS
    ):
        model_class, config = class_and_config(settings)
        dtype, model = dtype or config.dtype or torch.bfloat16, Architecture(model_class, config).model
        return _quantized(model, arguments.filter, dtype, arguments), dtype, True
    for option in ("weights", "group_size", "rule", "filter"):
        if getattr(arguments, option) is not None and not arguments.shape:
            raise ValueError(
                f"{arguments.source} is quantized already; leave --{option.replace('_', '-')} out"
            )
    source = file.parent if arguments.source.lower().endswith(".json") else arguments.source
    activations = {None: "auto", "none": None}.get(arguments.activations, arguments.activations)
    model = load_model(source, "meta", dtype, activations=activations, revision=arguments.revision)
    return model, model.dtype, False


def _quantized(
    model: torch.nn.Module, filter: str | list[str] | None, dtype: torch.dtype, arguments: argparse.Namespace
) -> torch.nn.Module:
    format = get_format(arguments.weights or "nvfp4", arguments.group_size)
    activations = None if arguments.activations == "none" else arguments.activations
    with warnings.catch_warnings(action="ignore"):
        return quantize_model(model.to(dtype), format, activations, arguments.rule, filter=filter)


def _as_stored(layer: LayerSpec, target: Target) -> Iterator[LayerSpec]:
    """How MXFP4 is repacked depends on its values, so a layer may take more than one set of kernels."""
    if not repacks(layer.weights, target):
        yield layer
        return
    for decoding in possible_decodings(layer.weights, layer.activations or torch.bfloat16):
        yield layer._replace(storage=decoding)
