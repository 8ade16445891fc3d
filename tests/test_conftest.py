import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest

def test_passes(): pass
def test_skips(): pytest.skip("no reason")
@pytest.mark.skip
def test_is_marked_skip(): pass
@pytest.mark.xfail
def test_is_expected_to_fail(): assert False
@pytest.mark.gpu
def test_needs_a_gpu(): assert False
"""


def test_skips_fail_and_gpu_tests_are_deselected(tmp_path, monkeypatch):
    here = Path(__file__).parent
    (tmp_path / "conftest.py").write_text((here / "conftest.py").read_text())
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (tmp_path / "test_kinds.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(here.parent), prepend=":")
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "2 failed, 1 passed, 1 deselected, 2 errors" in done.stdout
    assert "Tests marked gpu did not run" in done.stdout
