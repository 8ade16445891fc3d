"""Each example checks its kernel against PyTorch."""

import ast
import runpy
from pathlib import Path

import pytest
import torch

from tests.macros.places import GPU, HOPPER, SM120, place_of
from tl_blockscaled.testing import lower

FOLDER = Path(__file__).parent.parent / "examples"
EXAMPLES = sorted(path.name for path in FOLDER.glob("[0-9][0-9]_*.py"))


def check(name, emulate, capsys):
    torch.manual_seed(0)
    place = place_of(emulate)
    runpy.run_path(str(FOLDER / name))["main"](place)
    assert f"PyTorch on {place}\n" in capsys.readouterr().out


@pytest.mark.parametrize("emulate", [SM120, GPU])
@pytest.mark.parametrize("name", EXAMPLES)
def test_it_matches_pytorch(name, emulate, capsys):
    check(name, emulate, capsys)


@pytest.mark.parametrize("emulate", [HOPPER])
def test_the_same_source_serves_hopper(emulate, capsys):
    check("03_gemm.py", emulate, capsys)


def test_the_gemm_uses_wgmma_on_hopper():
    example = runpy.run_path(str(FOLDER / "03_gemm.py"))
    source = lower(example["gemm"](example["tile_for"]("sm_90a"), 4096, 8192, 8192), "sm_90a").source
    assert source.count("tl::wgmma_rs<") == 32
    assert "mma_sync" not in source


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_is_short_and_public_and_its_kernel_computes_no_lane(name):
    text = (FOLDER / name).read_text(encoding="utf-8")
    nodes = list(ast.walk(ast.parse(text)))
    (kernel,) = (node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "kernel")
    assert len(text.splitlines()) <= 80
    assert kernel.end_lineno - kernel.lineno < 50
    assert not [node for node in ast.walk(kernel) if isinstance(node, ast.Mod | ast.FloorDiv)]
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_")]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            public = __import__(node.module, fromlist=["__all__"]).__all__
            assert {alias.name for alias in node.names} <= set(public)
