"""A sample of the checks, or all with TL_BLOCKSCALED_TEST_ALL=1."""

import json
import os
import re

import pytest
import torch

from tests.roles import planting
from tl_blockscaled import emulate
from tl_blockscaled.atoms import find_atoms
from tl_blockscaled.cli import main
from tl_blockscaled.cli.selftest import probes, runner, table
from tl_blockscaled.cli.selftest.check import Check, Place
from tl_blockscaled.ops.call import forget_launches
from tl_blockscaled.runtime import Target, load
from tl_blockscaled.toolchain import compile_kernel, lower

CPU = torch.device("cpu")
GEMM = "gemm nvfp4 x nvfp4 64x8x256, swapped, split K"
SAMPLE = ["atoms mxf4nvf4, mxfp4", "probe", "quantize mxfp4", GEMM]


def selftest(capsys, *arguments):
    status = main(["selftest", *arguments])
    return status, *capsys.readouterr()


@pytest.fixture
def plant(monkeypatch):
    """Edits the source of every kernel that is built from here on."""

    def plant(edit):
        def build(target, func):
            kernel = emulate.build(func, target.arch)
            return kernel.edited(edit)

        monkeypatch.setattr(Target, "build", build)
        forget_kernels()

    def forget_kernels():
        load.cache_clear()
        forget_launches()

    yield plant
    forget_kernels()


def test_it_passes_in_emulation_in_several_processes(capsys):
    only = [] if os.environ.get("TL_BLOCKSCALED_TEST_ALL") else ["--jobs", "2", "--only", *SAMPLE]
    status, out, _ = selftest(capsys, "--device", "cpu", *only)
    assert status == 0, out
    assert out.startswith("Self-test of sm_120a in emulation on the CPU, which says nothing of that hardware")
    assert re.search(rf"\nok +{GEMM} +exact\n", out)
    assert out.count("not settled; the emulator assumes") == 4
    assert re.search(r"\n(\d+) of \1 checks passed", out)


def test_it_passes_on_hopper_in_emulation(capsys):
    only = [] if os.environ.get("TL_BLOCKSCALED_TEST_ALL") else ["--only", "mxfp4 at M = 5,"]
    status, out, _ = selftest(capsys, "--device", "cpu", "--emulate", "sm_90a", "--json", *only)
    checks = json.loads(out)["checks"]
    assert (status, {check["passed"] for check in checks}) == (0, {True}), out
    assert any("small-M" in check["detail"] for check in checks)


@pytest.mark.parametrize(
    ("arch", "device"), [("sm_89", "cpu"), pytest.param("sm_80", "cuda", marks=pytest.mark.gpu)]
)
def test_it_passes_on_ampere_and_ada(capsys, arch, device):
    only = [] if os.environ.get("TL_BLOCKSCALED_TEST_ALL") else ["--only", "bf16 x nvfp4 at M = 5"]
    status, out, _ = selftest(capsys, "--device", device, "--emulate", arch, *only)
    assert status == 0, out
    assert re.search(r"\nok +linear bf16 x nvfp4 at M = 5 +small-M", out)


@pytest.mark.parametrize(("arch", "sample"), [("gfx950", "f8f6f4, mxfp4 first"), ("gfx1201", "chain")])
def test_it_passes_on_amd_in_emulation(capsys, arch, sample):
    only = [] if os.environ.get("TL_BLOCKSCALED_TEST_ALL") else ["--only", sample]
    status, out, _ = selftest(capsys, "--device", "cpu", "--emulate", arch, *only)
    assert status == 0, out
    assert out.startswith(f"Self-test of {arch} in emulation")


def test_it_passes_on_sm100_in_emulation(capsys):
    only = [] if os.environ.get("TL_BLOCKSCALED_TEST_ALL") else ["--only", "tcgen05 mxf4, mxfp4"]
    status, out, _ = selftest(capsys, "--device", "cpu", "--emulate", "sm_100a", *only)
    assert status == 0, out
    assert re.search(r"\nok +atoms tcgen05 mxf4, mxfp4 x mxfp4 +exact", out)


def test_an_sm100_gets_every_atom_and_tile_and_is_timed():
    checks = table.checks_for(Place("sm_103a", torch.device("cuda", 0), emulated=False))
    starts = ("atoms tcgen05", "gemm nvfp4", "gemm mx", "speed")
    assert [sum(name.startswith(start) for name in checks) for start in starts] == [3 + 25, 12 + 1, 4, 10]


@pytest.mark.gpu
def test_it_passes_on_the_gpu_and_times_beside_torch(capsys):
    status, out, _ = selftest(capsys)
    assert status == 0, out
    assert re.search(r"[\d.]+ us, \d+ TFLOP/s; torch's scaled_mm on \w+ x \w+ [\d.]+ us", out)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_wrong_scale_fails_and_is_named(capsys, plant, device):
    plant(planting(r"(B_WORDS0\[0\] = .*)\] & ", r"\1 ^ 4] & ", 1))
    status, out, error = selftest(capsys, "--device", device, "--emulate", "sm_120a", "--only", GEMM)
    assert status == 1
    assert f"FAILED  {GEMM}\n" in out
    assert "at M = 10, N = 198, K = 1088" in out
    assert "B's row 0 gets the scales of row 1, for k % 256 = 0..63" in out
    assert f"1 of 1 checks failed; repeat one with --only '{GEMM}'" in error


def test_a_wrong_selector_names_its_instruction(capsys, plant):
    plant(lambda source: source.replace('"h"(b_thread)', '"h"(short(b_thread ^ 1))', 1))
    status, out, _ = selftest(capsys, "--device", "cpu", "--only", "atoms mxf4nvf4, mxfp4")
    assert status == 1
    assert "kind::mxf4nvf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue8m0 gives a wrong product" in out


def test_a_conversion_in_the_other_order_fails(capsys, plant):
    plant(lambda source: source.replace("b0, %2, %1", "b0, %1, %2", 1))
    status, out, _ = selftest(capsys, "--device", "cpu", "--only", "conversion")
    assert status == 1
    assert "become the codes [13, 1, 4," in out


def test_an_error_fails_its_own_check_alone_and_that_is_not_timed(capsys, monkeypatch):
    def suite(place):
        yield Check("broken", lambda _: {}["key"], lambda _: "timed the broken one")
        yield Check("sound", lambda _: "found", lambda _: "timed")

    monkeypatch.setattr(table, "SUITES", ((("sm_120a",), suite),))
    status, out, _ = selftest(capsys, "--device", "cpu", "--jobs", "1")
    assert status == 1
    assert "FAILED  broken\n          KeyError: 'key'\nok      sound   timed; found\n\n1 of 2" in out


def test_a_check_with_no_answer_fails_and_the_rest_are_tried(monkeypatch):
    monkeypatch.setattr(runner, "_PATIENCE_SECONDS", 0.01)
    found = runner.results(Place("sm_120a", CPU, emulated=True), ["quantize fp8", GEMM], jobs=2)
    assert [(each.name, each.passed, "no answer" in each.detail) for each in found] == [
        ("quantize fp8", False, True),
        (GEMM, False, True),
    ]


def test_an_sm120_gets_every_atom_and_tile_and_is_timed():
    checks = table.checks_for(Place("sm_121a", torch.device("cuda", 0), emulated=False))
    atoms = [atom for name, check in checks.items() if name.startswith("atoms") for atom in check.run.args[0]]
    assert sorted(atoms, key=str) == sorted(find_atoms("sm_121a"), key=str)
    assert sum(name.startswith("gemm nvfp4") for name in checks) == 24 + 2
    assert sum(name.startswith("gemm mx") for name in checks) == 5
    assert [name for name, check in checks.items() if check.time] == [n for n in checks if "speed" in n] != []


def test_the_tma_probe_loads_a_padded_type_and_compiles():
    func = probes.padded_load_kernel()
    lowered = lower(func, "sm_120a")
    assert re.search(r'create_tiled", \w+, 14, 2,', str(lowered.host_mod))  # 16U4_ALIGN16B
    assert "expect_transaction(512)" in lowered.source
    assert "UTMALDG" in compile_kernel(func, "sm_120a").sass


def test_an_unknown_name_lists_the_checks(capsys):
    status, out, error = selftest(capsys, "--device", "cpu", "--only", "nothing")
    assert (status, out) == (1, "")
    assert "no check has nothing in its name" in error
    assert GEMM in error
