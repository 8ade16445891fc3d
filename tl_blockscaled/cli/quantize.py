"""Quantize a model's linear layers, one tensor at a time, and save it for other tools to load."""

import argparse
import warnings
from pathlib import Path

import torch

from ..checkpoints.checkpoint import Origin
from ..checkpoints.entry import layer_of
from ..checkpoints.errors import first_line, require
from ..checkpoints.flavors import check_pair, fills_blocks, needs_input_scale
from ..checkpoints.model import build_model
from ..checkpoints.quantizing import Quantizing, choose_weights, fitting_format
from ..checkpoints.saving import Model, UnsharedScales, as_model
from ..checkpoints.schemes import PACKINGS
from ..formats import Format, get_format
from ..nn.linear import activation_format
from ..nn.model import quantize_model
from . import _shared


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
        help="int4's (default: the largest that fits)",
    )
    add("--include", action="append", default=[], metavar="PATTERN", help="only such layers, as in '*.mlp.*'")
    add("--exclude", action="append", default=[], metavar="PATTERN", help="leave such layers unquantized")
    add(
        "--separate-scales",
        action="store_true",
        help="do not share a tensor scale among layers that engines fuse",
    )
    add("--calibrate", type=Path, metavar="TEXT_FILE", help="round to suit this text; loads the whole model")
    add("--samples", type=_shared.positive, default=16, help="pieces of that text (default: %(default)s)")
    add("--sample-tokens", type=_shared.positive, default=512, help="tokens in each (default: %(default)s)")
    add("--device", default="cpu", help="where to compute (default: %(default)s)")
    _shared.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    format, device = (
        get_format(arguments.weights, arguments.group_size),
        _shared.usable_device(arguments.device),
    )
    activations = None if arguments.activations == "none" else arguments.activations
    rule = format.resolve_rule(arguments.rule or ("search" if "search" in format.rules else None))
    check_pair(arguments.flavor, (format, activation_format(activations)))
    if (
        needs_input_scale(arguments.flavor, activation_format(activations), format)
        and not arguments.calibrate
    ):
        raise ValueError(
            f"{activations} activations need a scale from sample text; add --calibrate TEXT_FILE"
        )
    origin = _shared.read_source(arguments)
    widths = {
        name: origin.entries[name].shape[1]
        for name in choose_weights(origin, arguments.include, arguments.exclude)
    }
    format = fitting_format(format, arguments.group_size, set(widths.values()))
    names = [name for name, k in widths.items() if fills_blocks(format, k)]
    left = [name for name, k in widths.items() if not fills_blocks(format, k)]
    if not names:
        raise ValueError(
            f"no layer's K is a whole number of {format} blocks; {left[0]!r} has {widths[left[0]]}"
        )
    if arguments.calibrate:
        model = _calibrated(origin, names, format, activations, device, arguments)
    else:
        tensors = Quantizing(origin, names, format, rule, not arguments.separate_scales, device)
        model = Model.from_origin(tensors, origin)
    with warnings.catch_warnings(action="ignore", category=UnsharedScales):
        report = _shared.write_output(model, origin, activations, arguments)
    report |= {"rule": "calibrated" if arguments.calibrate else rule, "left_unquantized": left}
    lines = _shared.written_lines(report)
    if left:
        lines.append(f"Left unquantized, as K is no whole number of blocks: {len(left)}, such as {left[0]!r}")
    _shared.show(report, lines, arguments)


def _calibrated(
    origin: Origin,
    names: list[str],
    format: Format,
    activations: str | None,
    device: torch.device,
    arguments: argparse.Namespace,
) -> Model:
    try:
        text = arguments.calibrate.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{str(arguments.calibrate)!r} is not UTF-8 text: {error}") from None
    require("transformers").logging.disable_progress_bar()
    model = build_model(origin, device, None, None)
    saved_dtype, batches = model.dtype, _samples(origin, text, model, arguments)
    # transformers may add a prefix to the names in a file.
    layers = {name for name, _ in model.named_modules()}
    prefix = "" if layer_of(names[0]) in layers else f"{model.base_model_prefix}."
    chosen = {prefix + layer_of(name) for name in names}
    if unknown := sorted(chosen - layers):
        raise ValueError(
            f"transformers has no layer {unknown[0]!r} to calibrate; leave it out with --exclude"
        )
    with _shared.progress_bar("Calibrating", "layer", len(names)) as bar:
        quantize_model(
            # Most CPUs multiply 16-bit floats slowly.
            model.float() if device.type == "cpu" else model,
            format,
            activations,
            arguments.rule,
            filter=lambda name, _: name in chosen,
            share_scales=not arguments.separate_scales,
            calibration=batches,
            progress=lambda *_: bar.update(),
        )
    calibrated = as_model(model.to(saved_dtype))
    return Model.from_origin(calibrated.tensors, origin)


def _samples(
    origin: Origin, text: str, model: torch.nn.Module, arguments: argparse.Namespace
) -> list[torch.Tensor]:
    """Pieces from all through the text."""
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
    return list(pieces[:: max(1, len(pieces) // arguments.samples)][: arguments.samples])
