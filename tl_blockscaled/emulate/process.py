"""Runs a kernel's launches on the CPU, each in its own process, so that no fault reaches the caller's."""

import math
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..toolchain.targets import MAX_GRID, get_arch
from .errors import KernelFault, NoModel
from .host import Call, calls_of
from .memory import GlobalMemory
from .program import Program
from .report import Report, SharedLoads

_ARGUMENT_BYTES = 128
_DYNAMIC_SHARED = "tirx.use_dyn_shared_memory"
_SIZE_TAG = re.compile(f"Idx|cluster_dim|{_DYNAMIC_SHARED}")
"""The launch parameters that come with a value."""
_MAX_THREADS, _MAX_CLUSTER = 1024, 16
_QUOTED_CHARACTERS = 200


@dataclass(frozen=True)
class CpuKernel:
    program: Program
    executable: bytes

    def run(self, arguments: Sequence[Any], seed: int, timeout: float) -> Report:
        memory, report = GlobalMemory(arguments), Report()
        calls = calls_of(self.program, arguments, memory.addresses)
        tensors = list(zip(self.program.parameter_names, memory.addresses, memory.sizes, strict=True))
        with tempfile.TemporaryDirectory() as folder, open(Path(folder, "memory"), "w+b") as file:
            path = Path(folder, "kernel")
            path.write_bytes(self.executable)
            path.chmod(0o700)
            memory.save(file)
            common = [
                file.fileno(),
                len(memory.regions),
                *(each for region in memory.regions for each in region.pages),
            ]
            common += _buffers([tensor for tensor in tensors if tensor[2]])
            for call in calls:
                numbers = [*common, *self._launch(call, seed), max(1, round(1000 * timeout))]
                done = subprocess.run(
                    [path],
                    input=" ".join(map(str, numbers)),
                    stderr=subprocess.PIPE,
                    text=True,
                    pass_fds=[file.fileno()],
                )
                if done.returncode:
                    raise self._fault(call, seed, done)
                _add_findings(report, done.stderr)
            memory.restore(file)
        return report

    def _launch(self, call: Call, seed: int) -> Iterator[int]:
        """Gives the numbers of one launch, in the order in which runtime/main.h reads them."""
        names = [each.name for each in self.program.entries]
        if call.name not in names:
            raise NoModel.of(f"the host function {call.name}")
        entry = self.program.entries[number := names.index(call.name)]
        count = len(entry.parameter_dtypes)
        tags = [tag for tag in entry.launch_parameters if _SIZE_TAG.search(tag)]
        sizes = dict(zip(tags, call.values[count:], strict=True))
        grid, block = (
            [sizes.get(f"{index}.{axis}", 1) for axis in "xyz"] for index in ("blockIdx", "threadIdx")
        )
        if (
            not all(0 < size <= most for size, most in zip(grid, MAX_GRID, strict=True))
            or math.prod(block) > _MAX_THREADS
            or math.prod(entry.cluster) > _MAX_CLUSTER
            or any(size % part for size, part in zip(grid, entry.cluster, strict=True))
        ):
            shape = f"grid {grid}, cluster {entry.cluster} and block {block}"
            raise KernelFault(
                f"illegal operand: CUDA cannot launch {call.name} with {shape}",
                "illegal operand",
            )
        lanes = get_arch(self.program.arch).lanes
        yield from (number, lanes, seed % 2**64, *grid, *block, *entry.cluster)
        yield from (self.program.blocks_per_sm(entry), sizes.get(_DYNAMIC_SHARED, 0))
        yield from _buffers([(name, offset, 0) for name, offset in self.program.shared_buffers(entry)])
        yield count * _ARGUMENT_BYTES
        for dtype, value in zip(entry.parameter_dtypes, call.values, strict=False):
            yield from _argument_bytes(dtype, value).ljust(_ARGUMENT_BYTES, b"\0")

    def _fault(self, call: Call, seed: int, done: subprocess.CompletedProcess[str]) -> Exception:
        found = re.search(r"fault\t(.*?)\t(.*)", done.stderr, re.DOTALL)
        kind, message = found.groups() if found else ("crash", f"status {done.returncode}. {done.stderr}")
        if kind == "no model":
            return NoModel.of(message)
        lines = self.program.source.split("\n")
        numbers = sorted({int(each) for each in re.findall(r"\bline (\d+)", message)} - {0})
        quoted = (
            f"\n{each:5}: {lines[each - 1].strip()[:_QUOTED_CHARACTERS]}"
            for each in numbers
            if each <= len(lines)
        )
        return KernelFault(f"{kind} in {call.name} with seed {seed}: {message}{''.join(quoted)}", kind)


def _buffers(buffers: Sequence[tuple[str, int, int]]) -> Iterable[int]:
    yield len(buffers)
    for name, start, size in buffers:
        yield from (start, size, len(name.encode()), *name.encode())


def _argument_bytes(dtype: str, value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if "float" in dtype:
        return bytes(torch.tensor([value], dtype=getattr(torch, dtype)).view(torch.uint8).tolist())
    return (int(value or 0) % 2**64).to_bytes(8, "little")


def _add_findings(report: Report, text: str) -> None:
    for line in text.splitlines():
        match line.split("\t"):
            case ["loads", number, instruction, buffer, requests, conflicts]:
                report.shared_loads.append(
                    SharedLoads(int(number), instruction, buffer, int(requests), int(conflicts))
                )
            case ["unwritten", number, place]:
                report.unwritten_reads[int(number)] = place
