"""Rewrite a quantized checkpoint as compressed-tensors or ModelOpt, with the same values."""

import argparse

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.savable import AUTO, as_savable
from ._shared import add_json, add_output, add_source, read_source, show, write_output, written_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add_output(parser)
    parser.add_argument(
        "--activations",
        type=str.lower,
        default=AUTO,
        metavar="FORMAT",
        help="a format or none (default: the source's)",
    )
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    origin = read_source(arguments)
    activations = None if arguments.activations == "none" else arguments.activations
    report = write_output(as_savable(Checkpoint(origin, "cpu")), origin, activations, arguments)
    show(report, written_lines(report), arguments)
