"""Compile a model's kernels for a named GPU, into a bundle or the cache. Needs no GPU."""

import argparse
import os
from pathlib import Path

import torch

from ..backends import tuning
from ..backends.gemm import backend_for
from ..formats import FORMATS
from ..ops.layer_spec import LayerSpec, moe_recipes
from ..ops.operands import FLOAT_DTYPES
from ..runtime import Recipe, Target, bundle, entries, target_of, workers
from ..runtime.gpus import GPUS, target_named
from ..specs.operands import dtype_name
from ..toolchain import cache
from ._cases import parse_shape
from ._layers import Needs
from ._shared import add_json, group_size, positive, show, size_text

_DTYPES = [dtype_name(dtype) for dtype in FLOAT_DTYPES]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", nargs="?", help="a model's folder or config.json, or a model on Hugging Face")
    add("--revision", help="a branch, tag or commit of that model")
    add("--gpu", "--arch", help=f"{', '.join(GPUS)}, or ARCH:SMS as in sm_120a:170 (default: this machine's)")
    add("--output", "-o", type=Path, metavar="FOLDER", help="a bundle to make or add to (default: the cache)")
    add("--weights", type=str.lower, choices=FORMATS, help="for an unquantized model (default: nvfp4)")
    add("--group-size", type=group_size, metavar="{32,64,128,row}", help="of int4 and uint4")
    add("--rule", type=str.lower, help="as quantize_model will get it")
    add("--filter", action="append", metavar="PATTERN", help="as quantize_model will get it")
    add(
        "--activations", type=str.lower, choices=[*FORMATS, "none"], help="(default: a checkpoint's, or none)"
    )
    add("--fused", action="store_true", help="also build what the model calls after fuse_model")
    add("--dtype", type=str.lower, choices=_DTYPES, help="the model's (default: its config's, or bfloat16)")
    add(
        "--shape",
        type=parse_shape,
        action="append",
        default=[],
        metavar="N,K",
        help="a layer, beside any model's",
    )
    add("--bias", action="store_true", help="those layers have one")
    add("--kernel", action="append", default=[], metavar="WORD", help="a kernel that an error has named")
    add("--jobs", type=positive, help="kernels to build at once (default: one for each core)")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    if not (arguments.source or arguments.shape or arguments.kernel):
        raise ValueError("there is nothing to build; name a model, a --shape or a --kernel")
    if arguments.fused and not arguments.source:
        raise ValueError("--fused is for a model; name one, or give the joined layer's own --shape")
    if arguments.jobs:
        os.environ[workers.JOBS] = str(arguments.jobs)
    recipes = [*map(Recipe.from_word, arguments.kernel)]
    layers: list[LayerSpec] = []
    if arguments.source or arguments.shape:
        needs = Needs(arguments, target := _target(arguments.gpu))
        layers = list(needs.layers)
        recipes += [*needs.quantizers, *(each for layer in layers for each in layer.recipes(target))]
        recipes += [each for spec in needs.mixtures for each in moe_recipes(target, spec)]
    if not arguments.output and not cache.is_enabled():
        raise ValueError("TileLang's cache is turned off, so nothing would be kept; give --output")
    folder = arguments.output or cache.folders()[0]
    folder.mkdir(parents=True, exist_ok=True)

    recipes = list(dict.fromkeys(recipes))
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


def _target(name: str | None) -> Target:
    if name is not None:
        return target_named(name)
    if not torch.cuda.is_available():
        raise RuntimeError(f"this machine has no GPU, so name one with --gpu: {', '.join(GPUS)}, or ARCH:SMS")
    return target_of(torch.device("cuda", torch.cuda.current_device()))
