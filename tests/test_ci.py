"""What `.ci/run` starts. The commands of maint/ are replaced by ones that only say how they were called."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LONG_CHECKS = ("maint.sweep_families", "maint.stress --emulate", "check_install", "check_hip", "test_vllm")
RECORDER = """#!/bin/sh
echo "$0 $* all=$TL_BLOCKSCALED_TEST_ALL" >>calls
[ "$0" != "$FAILING" ]
"""


@pytest.fixture
def run_ci(tmp_path):
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    (tmp_path / "maint").mkdir()
    for script in (ROOT / "maint").iterdir():
        if script.is_file():
            Path(shutil.copy(script, tmp_path / "maint")).write_text(RECORDER)

    def run(switch, failing=""):
        environment = os.environ | {"TL_BLOCKSCALED_TEST_ALL": switch, "FAILING": failing}
        done = subprocess.run([tmp_path / ".ci/run"], env=environment, capture_output=True, text=True)
        return done, (tmp_path / "calls").read_text()

    return run


@pytest.mark.parametrize("switch", ["", "1"])
def test_one_switch_reaches_the_tests_and_adds_the_long_checks(run_ci, switch):
    done, calls = run_ci(switch)
    assert done.returncode == 0
    assert f"maint/test --durations=10 all={switch}\n" in calls
    assert [check in calls for check in LONG_CHECKS] == [bool(switch)] * len(LONG_CHECKS)


def test_a_failed_check_is_named_and_the_later_ones_still_run(run_ci):
    done, calls = run_ci("1", failing="maint/check_install")
    assert (done.returncode, done.stderr) == (1, "Failed: maint/check_install\n")
    assert "test_vllm" in calls
