"""Each example checks its kernel against PyTorch."""

import ast
import inspect
import itertools
import runpy
from pathlib import Path

import pytest
import torch

from tests.macros.places import GPU, SM120, place_of
from tests.switch import RUN_ALL
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import Schedule
from tl_blockscaled.testing import lower, parse_issues
from tl_blockscaled.tiling import Tile
from tl_blockscaled.toolchain import compile_kernel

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


CANNOT = [("08_lora_rope.py", "gfx950"), ("08_lora_rope.py", "gfx1201")]
FAMILIES = ("sm_90a", "sm_100a", "sm_80", "gfx950", "gfx1201")
OTHERS = [each for each in itertools.product(EXAMPLES, FAMILIES) if each not in CANNOT]
SAMPLE = [("03", "sm_90a"), ("09", "sm_90a"), ("09", "gfx950"), ("10", "sm_90a"), ("11", "gfx1201")]
SAMPLE += [("03", "sm_100a")]


@pytest.mark.parametrize(
    ("name", "arch"), [each for each in OTHERS if RUN_ALL or (each[0][:2], each[1]) in SAMPLE]
)
def test_the_same_source_serves_every_family(name, arch, capsys):
    check(name, arch, capsys)


@pytest.mark.parametrize(("name", "arch"), CANNOT)
def test_an_example_that_cannot_run_says_why(name, arch, capsys):
    with pytest.raises(SystemExit, match="cannot run on AMD, where"):
        check(name, arch, capsys)


def test_the_persistent_gemm_takes_at_most_forty_lines():
    assert len(inspect.getsourcelines(runpy.run_path(str(FOLDER / "09_pipeline.py"))["gelu_gemm"])[0]) <= 40


@pytest.mark.parametrize(("a", "w", "m"), [("nvfp4", "nvfp4", 128), ("mxfp8", "mxfp8", 64)])
def test_the_default_tile_and_schedule_fit_together_where_tiles_are_few(a, w, m):
    """A cluster's sums would leave these tiles no room for their stages."""
    tile = Tile.default(find_atom("sm_90a", a, w, prepared=True), m)
    schedule = Schedule.default(tile, (m, 2048, 4096), 132)
    assert schedule.kind == "stream_k"
    # Tracing refuses a kernel that does not fit.
    runpy.run_path(str(FOLDER / "09_pipeline.py"))["gelu_gemm"](tile, schedule, 2048, 4096)


@pytest.mark.parametrize("counts", [[10, 0, 60], [0] * 37 + [10, 0, 60]])
def test_the_gathering_gemm_follows_the_contract(counts):
    tile = Tile.default(find_atom("sm_120a", "mxfp4", "mxfp4"), 32)
    kernel = runpy.run_path(str(FOLDER / "10_gather.py"))["gathering_gemm"](
        tile, Schedule.persistent(4), len(counts), 160, 384
    )[0]
    values = {"M": 70, "Counts": counts, "count_words": len(counts)}
    assert parse_issues(lower(kernel, "sm_120a"), values) == tile.issues()


def test_attention_keeps_p_in_registers_and_follows_both_contracts():
    atom = find_atom("sm_120a", "nvfp4", "nvfp4")
    func = runpy.run_path(str(FOLDER / "11_attention.py"))["attention"](
        atom, Schedule.per_tile(), (1, 2), 256, 128
    )
    first, second = (Tile(atom, shape, (4, 1)) for shape in ((64, 64, 128), (64, 128, 64)))
    kernel = compile_kernel(func, "sm_120a")
    assert parse_issues(kernel, {"blockIdx.x": 3}) == first.issues() + second.issues(a_in_registers=True)
    assert kernel.resources.spill_bytes == 0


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
    assert len(text.splitlines()) <= (110 if "attention" in name else 80)
    assert kernel.end_lineno - kernel.lineno < 50
    assert not [node for node in ast.walk(kernel) if isinstance(node, ast.Mod | ast.FloorDiv)]
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_")]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            public = __import__(node.module, fromlist=["__all__"]).__all__
            assert {alias.name for alias in node.names} <= set(public)
