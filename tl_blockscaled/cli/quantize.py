"""Quantize a model's linear layers and experts, one tensor at a time, and save it for other tools to load."""

import argparse
import warnings
from collections import ChainMap
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.architecture import Architecture
from ..checkpoints.calibrating import Calibration
from ..checkpoints.checkpoint import Origin
from ..checkpoints.choosing import choose_rotations, choose_weights
from ..checkpoints.engines import UnsharedScales
from ..checkpoints.entry import layer_of
from ..checkpoints.errors import first_line, require
from ..checkpoints.flavors import SQUARE_ROWS, check_holds_rotations, check_pair, needs_input_scale
from ..checkpoints.model import build_model
from ..checkpoints.quantizing import Quantizing
from ..checkpoints.savable import Savable
from ..checkpoints.schemes import GPT_OSS, PACKINGS
from ..formats import FP8_BLOCK, Format, Quantizer, get_format
from ..formats.quantizer import BLOCK_ROWS
from ..nn.batches import Batch
from ..nn.feedback import best_rule
from ..nn.model import METHODS, calibrated_rule
from ..nn.module import activation_format
from ..nn.progress import drawn_progress
from ..nn.roles import Why, describe
from ..nn.rotation import ROTATION_SIZES
from . import _shared

_PAST_TENSES = {"calibrate": "calibrated", "distill": "distilled"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _shared.add_source(parser)
    _shared.add_output(parser)
    add = parser.add_argument
    add("--weights", type=str.lower, choices=PACKINGS, default="nvfp4", help="(default: %(default)s)")
    add(
        "--activations",
        type=str.lower,
        choices=[*PACKINGS, "none"],
        default="none",
        help="(default: %(default)s)",
    )
    add("--rule", type=str.lower, help="how to choose scales (default: search, where the format has it)")
    add(
        "--group-size",
        type=_shared.group_size,
        metavar="{32,64,128,row}",
        help="of int4 and uint4 (default: the largest that fits)",
    )
    add(
        "--block-rows",
        type=int,
        choices=BLOCK_ROWS,
        help="rows that share each scale (default: 128 for fp8_block, as engines expect, and otherwise 1)",
    )
    add("--include", action="append", default=[], metavar="PATTERN", help="only such layers, as in '*.mlp.*'")
    add("--exclude", action="append", default=[], metavar="PATTERN", help="leave such layers unquantized")
    add(
        "--separate-scales",
        action="store_true",
        help="do not share a tensor scale among layers that engines fuse",
    )
    add(
        "--rotation",
        type=int,
        choices=ROTATION_SIZES,
        help="rotate runs of this many input features by Hadamard's matrix, which helps mxfp4",
    )
    add("--calibrate", type=Path, metavar="TEXT_FILE", help="round to suit this text; loads the whole model")
    add(
        "--method",
        type=str.lower,
        choices=METHODS,
        help="distill fits the model's outputs on that text, and takes far longer (default: calibrate)",
    )
    add(
        "--generated-tokens",
        type=_count,
        metavar="N",
        help="of the model's own text, for distill (default: twice the samples', and at most 16384)",
    )
    add("--samples", type=_shared.positive, default=16, help="pieces of that text (default: %(default)s)")
    add("--sample-tokens", type=_shared.positive, default=512, help="tokens in each (default: %(default)s)")
    add("--device", default="cpu", help="where to compute (default: %(default)s)")
    _shared.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    format = get_format(arguments.weights, arguments.group_size)
    device = _shared.usable_device(arguments.device)
    activations = None if arguments.activations == "none" else arguments.activations
    block_rows = arguments.block_rows or (SQUARE_ROWS if format == FP8_BLOCK else 1)
    rule = format.resolve_rule(arguments.rule or best_rule(format, block_rows))
    if arguments.method and not arguments.calibrate:
        raise ValueError(f"--method {arguments.method} needs sample text; add --calibrate TEXT_FILE")
    if arguments.generated_tokens is not None and arguments.method != "distill":
        raise ValueError("--generated-tokens is for --method distill; add that, or leave it out")
    if arguments.calibrate:
        rule = calibrated_rule(format, arguments.rule, block_rows)
    rule = Quantizer(format, rule, block_rows=block_rows).rule
    tokens = activation_format(activations)
    check_pair(arguments.flavor, (format, tokens))
    if arguments.rotation:
        check_holds_rotations(arguments.flavor)
    is_fixed = needs_input_scale(arguments.flavor, tokens, format)
    if is_fixed and not arguments.calibrate:
        raise ValueError(
            f"{activations} activations need a scale from sample text; add --calibrate TEXT_FILE"
        )
    origin = _shared.read_source(arguments, *filter(None, [arguments.calibrate]))
    architecture = Architecture.if_known(origin.config)
    choice = choose_weights(
        origin,
        architecture,
        format,
        arguments.group_size,
        arguments.include,
        arguments.exclude,
        arguments.flavor,
        tokens,
    )
    rotations = choose_rotations(choice, architecture, arguments.rotation)
    tensors: Any = Quantizing(
        origin, choice, rule, not arguments.separate_scales, device, block_rows, rotations
    )
    if arguments.calibrate:
        tensors = ChainMap(_calibrated(tensors, architecture, tokens, is_fixed, device, arguments), tensors)
    model = Savable.from_origin(tensors, origin)
    model.architecture, model.is_gpt_oss = architecture, choice.is_gpt_oss
    with warnings.catch_warnings(action="ignore", category=UnsharedScales):
        report = _shared.write_output(model, origin, activations, arguments)
    report |= {
        "flavor": GPT_OSS if choice.is_gpt_oss else arguments.flavor,
        "rule": _PAST_TENSES[arguments.method or "calibrate"] if arguments.calibrate else rule,
        "rotation": arguments.rotation,
        "left_unquantized": [name for name, why in choice.left.items() if why is Why.PART_BLOCK],
        "left": {name: why.value for name, why in choice.left.items()},
        "chosen_by": "names" if architecture is None else "architecture",
    }
    lines = _shared.written_lines(report)
    lines += [f"Left {line}" for line in describe({layer_of(name): why for name, why in choice.left.items()})]
    if origin.config and architecture is None and not arguments.include:
        lines.append(
            "Layers were chosen by their names alone: transformers is missing, or cannot build this model"
        )
    _shared.show(report, lines, arguments)


def _calibrated(
    plain: Quantizing,
    architecture: Architecture | None,
    activations: Format | None,
    is_fixed: bool,
    device: torch.device,
    arguments: argparse.Namespace,
) -> Any:
    try:
        text = arguments.calibrate.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{str(arguments.calibrate)!r} is not UTF-8 text: {error}") from None
    require("transformers").logging.disable_progress_bar()
    # Most CPUs multiply 16-bit floats slowly.
    model = build_model(plain.origin, device, torch.float32 if device.type == "cpu" else None, None)
    assert architecture is not None
    batches = _samples(plain.origin, text, model, arguments)
    calibration = Calibration(model, architecture, plain)
    distills = arguments.method == "distill"
    with drawn_progress(*(("Distilling", "step") if distills else ("Calibrating", "layer"))) as progress:
        return calibration.run(batches, activations, is_fixed, progress, distills, arguments.generated_tokens)


def _count(text: str) -> int:
    return 0 if text == "0" else _shared.positive(text)


def _samples(origin: Origin, text: str, model: torch.nn.Module, arguments: argparse.Namespace) -> list[Batch]:
    """Tokenizes the text, and takes evenly spaced pieces of it."""
    transformers, described = require("transformers"), vars(model)["config"]
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            origin.folder, config=described, trust_remote_code=False
        )
    except Exception as error:  # Each kind of tokenizer fails in its own way.
        raise ValueError(
            f"no tokenizer can be loaded from {str(origin.folder)!r}: {first_line(error)}"
        ) from error
    ids = torch.tensor([tokenizer(text, verbose=False).input_ids], device=next(model.parameters()).device)
    if not text.strip() or not ids.numel():
        raise ValueError(f"{str(arguments.calibrate)!r} gives no tokens to calibrate on")
    length = min(
        arguments.sample_tokens, getattr(described, "max_position_embeddings", arguments.sample_tokens)
    )
    pieces = ids.split(length, dim=1)
    if ids.numel() < arguments.samples * length:
        warnings.warn(
            f"the text has {ids.numel()} tokens, fewer than {arguments.samples} x {length}", stacklevel=1
        )
    chosen = pieces[:: max(1, len(pieces) // arguments.samples)][: arguments.samples]
    if described.is_encoder_decoder:
        return [{"input_ids": piece, "decoder_input_ids": piece} for piece in chosen]
    return list(chosen)
