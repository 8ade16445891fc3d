"""Print the source, PTX or assembly of the GEMM for a shape. Needs no GPU."""

import argparse
from dataclasses import asdict

import torch

from ..formats import FORMATS, get_format
from ..ops.compiled import compile_gemm
from ..toolchain import ARCHS
from ._shared import add_json, group_size, positive, show

_HOME = "sm_120a"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--n", type=positive, required=True, help="rows of the weights")
    add("--k", type=positive, required=True, help="their columns")
    add("--m", type=positive, help="tokens (default: one kernel for any number)")
    add("--weights", type=str.lower, choices=FORMATS, default="nvfp4", help="(default: %(default)s)")
    add("--group-size", type=group_size, metavar="{32,64,128,row}", help="of int4 and uint4")
    add(
        "--activations", default="nvfp4", metavar="KIND", help="bf16, fp16 or a format (default: %(default)s)"
    )
    add("--arch", type=str.lower, help=f"{', '.join(ARCHS)} (default: this GPU's, or else {_HOME})")
    add(
        "--emit",
        type=str.lower,
        choices=("source", "ptx", "sass", "assembly"),
        default="source",
        help="(default: %(default)s)",
    )
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    arch = arguments.arch or (None if torch.cuda.is_available() else _HOME)
    weights = get_format(arguments.weights, arguments.group_size)
    gemm = compile_gemm(arguments.n, arguments.k, arguments.m, arguments.activations, weights, arch)
    text = getattr(gemm, arguments.emit)
    report = {key: getattr(arguments, key) for key in ("m", "n", "k", "weights", "activations")}
    report |= {"arch": gemm.arch, "resources": asdict(gemm.resources), arguments.emit: text}
    show(report, [text], arguments)
