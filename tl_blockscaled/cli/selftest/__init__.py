"""Check every instruction and kernel family on this GPU, and print a report to paste into a bug report."""

import argparse
import importlib.metadata
import os
import platform
import textwrap
import time
from collections.abc import Iterator
from dataclasses import asdict

import torch

from ...nn.progress import progress_bar
from ...toolchain import ARCHS, arch_of_device, get_arch
from ...toolchain.clang import find_clang
from ...toolchain.nvcc import find_nvcc
from ...toolchain.tools import import_tilelang
from .._shared import Report, add_json, positive, show, usable_device
from .check import Place

_EMULATED_BY_DEFAULT = "sm_120a"
_MOST_JOBS = 16
_GPU_BYTES_PER_JOB = 3 << 29
"""A CUDA context, and the largest check's tensors."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add(
        "--emulate",
        choices=ARCHS,
        help=f"check that architecture's kernels in emulation (default on the CPU: {_EMULATED_BY_DEFAULT})",
    )
    add("--only", nargs="+", metavar="TEXT", help="run the checks whose names contain any of these")
    add("--jobs", type=positive, help="processes that compile and run (default: one for each core)")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    import_tilelang()
    from .runner import results, timed
    from .table import checks_for

    start, place = time.perf_counter(), _place(arguments)
    checks, versions = checks_for(place), _versions(place)
    names = [name for name in checks if any(text in name for text in arguments.only or [""])]
    if not names:
        raise ValueError(
            f"no check has {' or '.join(arguments.only)} in its name; there are: {'; '.join(checks)}"
        )
    found = {}
    with progress_bar("Checking", "check", len(names)) as bar:
        for result in results(place, names, min(arguments.jobs or _default_jobs(place), len(names))):
            found[result.name] = result
            bar.update()
    outcomes = [asdict(timed(place, checks[name], found[name])) for name in names]
    report = {"place": str(place), "versions": versions, "checks": outcomes}
    show(report, _lines(report, time.perf_counter() - start), arguments)
    if failed := [each["name"] for each in outcomes if not each["passed"]]:
        raise RuntimeError(
            f"{len(failed)} of {len(names)} checks failed; repeat one with --only '{failed[0]}'"
        )


def _place(arguments: argparse.Namespace) -> Place:
    device = usable_device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return Place(arguments.emulate or _EMULATED_BY_DEFAULT, device, emulated=True)
    device = torch.device("cuda", device.index or 0)
    try:
        own = arch_of_device(device)
    except RuntimeError as error:
        raise RuntimeError(f"{error}. To check the kernels in emulation, add --device cpu") from None
    return Place(arguments.emulate or own, device, emulated=arguments.emulate is not None)


def _default_jobs(place: Place) -> int:
    jobs = min(len(os.sched_getaffinity(0)), _MOST_JOBS)
    if place.device.type == "cuda":
        jobs = min(jobs, torch.cuda.mem_get_info(place.device)[0] // _GPU_BYTES_PER_JOB)
    return max(jobs, 1)


def _versions(place: Place) -> dict[str, str]:
    versions = {name: _installed(name) for name in ("tl_blockscaled", "tilelang")}
    versions |= {"torch": torch.__version__, "Python": platform.python_version()}
    if place.device.type == "cuda" and get_arch(place.arch).is_amd:
        versions["compiler"] = find_clang(place.arch).banner
    elif place.device.type == "cuda":
        versions["nvcc"] = ".".join(map(str, find_nvcc(arch_of_device(place.device)).version))
    return versions | {"on": platform.platform()}


def _installed(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _lines(report: Report, seconds: float) -> Iterator[str]:
    checks = report["checks"]
    yield f"Self-test of {report['place']}"
    yield ", ".join(f"{name} {version}" for name, version in report["versions"].items()) + "\n"
    width = max(len(check["name"]) for check in checks)
    for check in checks:
        if check["passed"]:
            yield f"ok      {check['name']:{width}}  {check['detail']}".rstrip()
        else:
            yield f"FAILED  {check['name']}\n{textwrap.indent(check['detail'], ' ' * 10)}"
    yield f"\n{sum(check['passed'] for check in checks)} of {len(checks)} checks passed, in {seconds:.0f} s"
