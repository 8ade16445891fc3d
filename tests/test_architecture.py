"""The rules of docs/architecture.md that import-linter cannot state."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tl_blockscaled

PACKAGE = Path(tl_blockscaled.__file__).parent

EXPLAINING = """
import sys, torch, tl_blockscaled as bs
from tl_blockscaled.toolchain import ARCHS
x = torch.ones(5, 256, dtype=torch.bfloat16)
for arch in ARCHS:
    for format in ("nvfp4", "mxfp8", "int4"):
        w = bs.quantize(torch.ones(4, 64, 256), format)
        for a in (x, x.float(), bs.quantize(x, format)):
            bs.explain(a, w[0], arch=arch, gate=bs.swiglu, out_format="mxfp4")
            bs.explain(a, w, arch=arch, counts=[1, 1, 1, 2])
print(*sorted({name.partition(".")[0] for name in sys.modules}))
"""


def imports_among(package):
    """Maps each module to the package's modules that it imports, even inside a function."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        home = name if path.stem == "__init__" else name.rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), home)
                found = (f"{base}.{each.name}" for each in node.names)
                graph[name] |= {each if each in paths else base for each in found} & paths.keys()
    return graph


def test_no_files_import_in_a_circle():
    graph = imports_among(PACKAGE)
    assert "tl_blockscaled.ops.autograd" in graph["tl_blockscaled.ops.linear"]
    graphlib.TopologicalSorter(graph).prepare()


def test_a_circle_through_a_function_would_be_found(tmp_path):
    (tmp_path / "a.py").write_text("from . import b")
    (tmp_path / "b.py").write_text("def f():\n    from .a import b")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_among(tmp_path)).prepare()


def test_explain_imports_neither_tilelang_nor_tvm():
    modules = subprocess.check_output([sys.executable, "-c", EXPLAINING], text=True).split()
    assert "tl_blockscaled" in modules
    assert not {"tilelang", "tvm", "tvm_ffi"} & set(modules)


def test_ops_name_no_gpu_and_no_tile_class():
    names = re.compile(r"(?i:hopper|sm_?\d|gfx|amd|nvidia|wgmma)|Tile\b")
    sources = {path.name: path.read_text(encoding="utf-8") for path in (PACKAGE / "ops").glob("*.py")}
    assert "linear.py" in sources
    assert {name: found for name, text in sources.items() if (found := names.findall(text))} == {}
