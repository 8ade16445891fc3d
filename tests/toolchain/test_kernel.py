import os
import subprocess
import sys

import pytest
import tilelang.language as T
import torch

from tl_blockscaled.toolchain import compile_kernel, kernel, lower, nvcc


def reverse(size, grid=(1, 1)):
    """Reverses `size` bytes through shared memory."""

    @T.prim_func
    def reverse_bytes(X: T.Tensor((size,), "uint8"), Y: T.Tensor((size,), "uint8")):
        with T.Kernel(*grid, threads=128):
            staged = T.alloc_shared((size,), "uint8")
            for i in T.Parallel(size):
                staged[i] = X[i]
            for i in T.Parallel(size):
                Y[i] = staged[size - 1 - i]

    return reverse_bytes


def test_shared_memory_is_held_to_the_targets_limit():
    assert lower(reverse(101_376), "sm_120a").shared_bytes == 101_376
    assert lower(reverse(110_592), "sm_90a").shared_bytes == 110_592
    with pytest.raises(ValueError, match=r"110,592 .* sm_120a .* 101,376"):
        lower(reverse(110_592), "sm_120a")


def test_a_grid_that_cannot_launch_is_refused():
    with pytest.raises(ValueError, match=r"70,000 blocks along grid\.y"):
        lower(reverse(512, grid=(1, 70_000)), "sm_120a")


def test_only_a_prim_func_is_lowered():
    with pytest.raises(TypeError, match=r"T\.prim_func, not function"):
        lower(reverse, "sm_120a")


def test_each_target_has_its_own_cache_entry(monkeypatch):
    binaries = {arch: compile_kernel(reverse(512), arch).binary for arch in ("sm_90a", "sm_120a")}
    monkeypatch.setattr(kernel, "compile_cubin", lambda *_: pytest.fail("compiled again"))
    for arch, binary in binaries.items():
        again = compile_kernel(reverse(512), arch)
        assert (again.binary, again.resources.shared_bytes) == (binary, 512)
        assert f"code for {arch}" in again.sass


def test_a_new_process_finds_each_gemm_on_disk():
    """Its hashes of strings differ, so a key must not depend on the order of a set."""
    program = """
import sys, tl_blockscaled as bs
if sys.argv[1] == "again":
    sys.modules.update(tilelang=None, tvm=None)
for arch, a, m in ("sm_120a", "nvfp4", None), ("sm_90a", "bf16", 1), ("sm_90a", "bf16", None):
    assert bs.compile_gemm(n=4096, k=7168, m=m, a=a, arch=arch).binary
"""
    for seed, turn in enumerate(("first", "again")):
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        subprocess.run([sys.executable, "-c", program, turn], env=environment, check=True)


def test_the_launcher_loads_without_a_gpu_and_refuses_cpu_tensors():
    compiled, x = compile_kernel(reverse(512), "sm_120a"), torch.zeros(512, dtype=torch.uint8)
    compiled.load()
    with pytest.raises(ValueError, match=r"takes CUDA tensors.*\.cuda\(\)"):
        compiled(x, x)


def test_a_missing_or_old_nvcc_is_named_with_the_way_out(tmp_path, monkeypatch):
    old = tmp_path / "nvcc"
    old.write_text("#!/bin/sh\necho Cuda compilation tools, release 12.4, V12.4.131\n")
    old.chmod(0o755)
    for found, message in (([], "there is none"), ([str(old)], "nvcc is older")):
        monkeypatch.setattr(nvcc, "_candidates", lambda name, found=found: found)
        with pytest.raises(RuntimeError, match=rf"needs nvcc 12\.8 .*{message}.*pip install"):
            nvcc.find_nvcc.__wrapped__("sm_120a")


@pytest.mark.gpu
def test_a_kernel_for_another_gpu_is_not_launched():
    other = "sm_120a" if torch.cuda.get_device_capability() == (9, 0) else "sm_90a"
    x = torch.zeros(512, dtype=torch.uint8, device="cuda")
    with pytest.raises(RuntimeError, match=f"was compiled for {other}"):
        compile_kernel(reverse(512), other)(x, x)
