"""What several subcommands take and print."""

import argparse
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.checkpoint import Origin, read_origin
from ..checkpoints.entry import Entry
from ..checkpoints.flavors import FLAVORS
from ..checkpoints.output import Output, Replace
from ..checkpoints.savable import Savable
from ..checkpoints.saving import write
from ..checkpoints.shards import SHARD_BYTES
from ..formats import Format, GroupSize
from ..nn.progress import progress_bar
from ..specs.operands import dtype_name

Report = dict[str, Any]

MEGABYTE = 10**6


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def group_size(text: str) -> GroupSize:
    return "row" if text.lower() == "row" else positive(text)


def usable_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (index.isdecimal() or name == kind)):
        raise ValueError(f"a device is cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise RuntimeError(f"PyTorch finds no GPU {name!r}; use --device cpu")
    return torch.device(name)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a safetensors or GGUF file, a folder, or a model on Hugging Face")
    parser.add_argument("--revision", help="a branch, tag or commit of that model")


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", help="a folder, or a .safetensors file")
    parser.add_argument(
        "--flavor", type=str.lower, choices=FLAVORS, default=FLAVORS[0], help="(default: %(default)s)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint that is there")
    parser.add_argument(
        "--shard-size",
        type=positive,
        default=SHARD_BYTES // MEGABYTE,
        metavar="MB",
        help="(default: %(default)s)",
    )


def read_source(arguments: argparse.Namespace, *other_inputs: Path) -> Origin:
    """Opens the source of a command, once it is clear that writing the output would lose nothing."""
    output = _output(arguments)
    origin = read_origin(arguments.source, arguments.revision)
    output.check_spares(origin, *other_inputs)
    output.check()
    if output.replace is Replace.NOTHING:
        output.files_to_keep(origin.companions)
    return origin


def _output(arguments: argparse.Namespace) -> Output:
    return Output.at(arguments.output, Replace.ANYTHING if arguments.overwrite else Replace.NOTHING)


def write_output(
    model: Savable, origin: Origin, activations: str | None, arguments: argparse.Namespace
) -> Report:
    shard_bytes = arguments.shard_size * MEGABYTE
    with progress_bar("Writing", "tensor", len(model.tensors)) as bar:
        written = write(model, _output(arguments), arguments.flavor, activations, shard_bytes, bar.update)
    return {
        "output": arguments.output,
        "flavor": arguments.flavor,
        "source_bytes": sum(entry.nbytes for entry in origin.entries.values()),
        "bytes": sum(entry.nbytes for entry in written.entries.values()),
        "quantized": Counter(kind_name(entry) for entry in written.entries.values() if entry.flavors),
    }


def written_lines(report: Report) -> list[str]:
    counts = ", ".join(f"{count} in {kind}" for kind, count in report["quantized"].items()) or "none"
    sizes = f"{size_text(report['bytes'])}, from {size_text(report['source_bytes'])}"
    return [f"Wrote {report['output']} as {report['flavor']}: {sizes}", f"Quantized weights: {counts}"]


def show(report: Report, lines: Iterable[str], arguments: argparse.Namespace) -> None:
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(lines))


def table(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """The first `left` columns are aligned left, and the rest right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{'<' if at < left else '>'}{widths[at]}}" for at, cell in enumerate(row)).rstrip()
        for row in rows
    ]


def printable(text: str) -> str:
    """Names come from files, and must not drive the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def size_text(nbytes: int) -> str:
    unit, name = next(
        (unit, name)
        for unit, name in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB"), (0, ""))
        if nbytes >= unit
    )
    return f"{nbytes / unit:.1f} {name}" if unit else f"{nbytes} B"


def kind_name(entry: Entry) -> str:
    if not isinstance(entry.kind, Format):
        return dtype_name(entry.kind)
    return entry.kind.name + (f"/{entry.kind.group_size}" if entry.kind.has_variants else "")
