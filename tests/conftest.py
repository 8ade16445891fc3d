"""Tests marked `gpu` are deselected where they cannot run. Every other test runs: a skip is a failure."""

import os
from functools import cache

import pytest
import torch

from maint.stress.guards import guardable_plans
from tl_blockscaled.toolchain import arch_of_device

# Tests must not depend on what `autotune` has remembered for whoever runs them.
os.environ["TL_BLOCKSCALED_TUNING"] = os.path.join(os.path.dirname(__file__), "no_such_tuning.json")

# PyTorch lists once the functions that follow a default device. It must not do so while a test has replaced
# `torch.empty`, or the real one would ignore `torch.device("meta")` in every later test.
with torch.device("meta"):
    torch.empty(0)


@cache
def why_no_gpu():
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA GPU"
    try:
        arch_of_device("cuda")
    except RuntimeError as error:
        return str(error)
    return None


@pytest.fixture(autouse=True)
def _seeded():
    """So that a test draws the same numbers whichever tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _poison_reaches_the_gpu():
    """Tests poison outputs by patching `torch.empty`, which a plan's allocations on a GPU would go around."""
    with guardable_plans():
        yield


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if why_no_gpu():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_terminal_summary(terminalreporter):
    if reason := why_no_gpu():
        terminalreporter.write_line(f"Tests marked gpu did not run: {reason}.")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


def fail_if_skipped(report):
    if report.skipped:
        # pytest does not count a failure that is still marked as expected.
        expected = vars(report).pop("wasxfail", None)
        reason = report.longrepr[-1] if expected is None else f"Expected to fail: {expected}"
        report.outcome = "failed"
        report.longrepr = f"{reason}\nA skip fails the run. If the test needs a GPU, mark it `gpu`."
    return report
