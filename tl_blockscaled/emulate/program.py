"""A lowered `T.prim_func` as plain data, which can be kept on disk and run without lowering it again."""

import json
import re
from dataclasses import asdict, dataclass
from typing import Any

from ..toolchain import Lowered, lower, lowering
from ..toolchain.cache import cached
from ..toolchain.lowering import PrimFunc, name_of
from .errors import NoModel
from .sources import fingerprint

Tree = Any
"""A constant, or a list of a node's kind and its parts."""


@dataclass(frozen=True)
class Entry:
    """One `__global__` function."""

    name: str
    parameter_dtypes: list[str]
    launch_parameters: list[str]
    cluster: list[int]


@dataclass(frozen=True)
class Program:
    name: str
    source: str
    entries: list[Entry]
    parameter_names: list[str]
    parameter_dtypes: list[str]
    arch: str
    host: Tree
    """TileLang's host function, which checks arguments, describes tensors to TMA and launches."""

    def blocks_per_sm(self, entry: Entry) -> int:
        bounds = re.search(rf"__launch_bounds__\(\d+, (\d+)\) {entry.name}\(", self.source)
        return int(bounds[1]) if bounds else 1

    def shared_buffers(self, entry: Entry) -> list[tuple[str, int]]:
        """The names and offsets of what lies in dynamic shared memory."""
        body = re.split(rf"\b{entry.name}\(", self.source)[-1].partition("\n}")[0]
        carved = re.findall(r"void\* (\w+) = \(\(void\*\)\(\(char\*\)\w+ \+ (\d+)\)\);", body)
        whole = [(name, 0) for name in re.findall(r"extern __shared__ .* (\w+)\[\];", body)]
        return [(name, int(offset)) for name, offset in carved] or whole


def program_of(func: PrimFunc, arch: str) -> Program:
    ours = fingerprint(), lowering.FINGERPRINT
    inputs = ["emulated program", *ours, name_of(func), arch, func.script(show_meta=True)]
    files = cached(
        inputs, lambda: {"program": json.dumps(asdict(_describe(func, lower(func, arch)))).encode()}
    )
    fields = json.loads(files["program"])
    return Program(**fields | {"entries": [Entry(**each) for each in fields["entries"]]})


def _describe(func: PrimFunc, lowered: Lowered) -> Program:
    entries = [
        Entry(
            launch.name,
            [str(parameter.dtype) for parameter in kernel.params],
            [str(tag) for tag in kernel.attrs["tirx.kernel_launch_params"]],
            list(launch.cluster),
        )
        for launch, kernel in zip(lowered.launches, lowered.device_mod.functions.values(), strict=True)
    ]
    names = [
        str(func.buffer_map[each].name if each in func.buffer_map else each.name) for each in func.params
    ]
    (host,) = lowered.host_mod.functions.values()
    variables = {parameter: number for number, parameter in enumerate(host.params)}
    dtypes, tree = [str(each.dtype) for each in func.params], _tree(host.body, variables)
    return Program(name_of(func), lowered.source, entries, names, dtypes, lowered.arch, tree)


_PARTS = {
    "Bind": ("var", "value"),
    "AssertStmt": ("condition", "error_kind", "message_parts"),
    "IfThenElse": ("condition", "then_case", "else_case"),
    "For": ("loop_var", "min", "extent", "body"),
    "SeqStmt": ("seq",),
    "Evaluate": ("value",),
    "AttrStmt": ("body",),
    "DeclBuffer": (),
    "Select": ("condition", "true_value", "false_value"),
    "Let": ("var", "value", "body"),
    "Not": ("a",),
}


def _tree(node: Any, variables: dict[Any, int]) -> Tree:
    def trees(nodes: Any) -> list[Tree]:
        return [_tree(each, variables) for each in nodes]

    kind = type(node).__name__
    if node is None:
        return None
    if kind in ("IntImm", "FloatImm", "StringImm"):
        return node.value
    if kind in ("Var", "SizeVar"):
        return ["Var", variables.setdefault(node, len(variables))]
    if kind == "Array":
        return ["Array", *trees(node)]
    if kind == "Cast":
        return ["Cast", str(node.dtype), _tree(node.value, variables)]
    if kind == "BufferLoad":
        return ["BufferLoad", *trees([node.buffer.data, *node.indices])]
    if kind == "Call":
        return [str(node.op.name).rpartition(".")[2], *trees(node.args)]
    if kind in _PARTS:
        return [kind, *trees(getattr(node, part) for part in _PARTS[kind])]
    if hasattr(node, "b"):
        return [kind, *trees([node.a, node.b])]
    raise NoModel.of(f"{kind} outside T.Kernel")
