"""Check a checkpoint, and list its tensors with their formats and sizes."""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator

from ..checkpoints.checkpoint import read_origin
from ..formats import Format
from ..nn.progress import progress_bar
from ..nn.roles import any_number
from ._shared import Report, add_json, add_source, kind_name, show, size_text, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument(
        "--all", action="store_true", help="a line for each tensor, not for each kind of layer"
    )
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    origin = read_origin(arguments.source, arguments.revision)
    entries = origin.entries
    with progress_bar("Checking", "tensor", len(entries)) as bar:
        for entry in entries.values():
            # Some faults are in the values of scales.
            if entry.flavors or not entry.shape:
                entry.read()
            bar.update()
    tensors = {
        name: {
            "format": kind_name(entry).partition("/")[0],
            "group_size": entry.kind.group_size if isinstance(entry.kind, Format) else None,
            "activations": entry.activations,
            "shape": entry.shape,
            "bytes": entry.nbytes,
            "file": entry.file.name,
        }
        for name, entry in entries.items()
    }
    report = {
        "source": arguments.source,
        "flavors": sorted({entry.flavors[0] for entry in entries.values() if entry.flavors}),
        "files": [str(file) for file in origin.files],
        "parameters": sum(math.prod(entry.shape) for entry in entries.values()),
        "bytes": sum(entry.nbytes for entry in entries.values()),
        "tensors": tensors,
    }
    sizes = defaultdict(list)
    for name, entry in entries.items():
        pattern = name if arguments.all else any_number(name)
        shape = " x ".join(map(str, entry.shape)) or "scalar"
        sizes[pattern, kind_name(entry), entry.activations or "", shape].append(entry.nbytes)
    show(report, _lines(report, sizes), arguments)


def _lines(report: Report, sizes: dict[tuple[str, str, str, str], list[int]]) -> Iterator[str]:
    rows = [(*key, str(len(each)), size_text(sum(each))) for key, each in sizes.items()]
    yield from table([("tensor", "format", "activations", "shape", "count", "size"), *rows], left=3)
    bits = 8 * report["bytes"] / max(report["parameters"], 1)
    yield (
        f"\n{', '.join(report['flavors']) or 'Not quantized'}: {report['parameters']:,} parameters in "
        f"{size_text(report['bytes'])}, {bits:.2f} bits each"
    )
