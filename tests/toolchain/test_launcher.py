"""What a launcher asks of the driver, seen by a stand-in that has several devices. Then, on a real one."""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest
import tilelang.language as T
import torch
import tvm_ffi

from tl_blockscaled.toolchain import arch_of_device, compile_kernel
from tl_blockscaled.toolchain.launcher import load_launcher
from tl_blockscaled.toolchain.nvcc import find_nvcc
from tl_blockscaled.toolchain.tools import find_cxx

HOPPER, CDNA4 = "sm_90a", "gfx950"
DEVICE_TYPES = {HOPPER: 2, CDNA4: 10}
"""These are DLPack's numbers for CUDA and for ROCm."""


@cache
def scaling(arch, is_elaborate=False):
    """The elaborate one has a cluster, waits for the kernel before it, and loads by TMA."""
    m = T.dynamic("m")

    @T.prim_func
    def plain(X: T.Tensor((m, 32), "float32"), Y: T.Tensor((m, 32), "float32"), by: T.float32):
        with T.Kernel(m, 3, threads=64) as (row, _):
            for i in T.Parallel(32):
                Y[row, i] = X[row, i] * by

    @T.prim_func
    def elaborate(X: T.Tensor((m, 64), "float32"), Y: T.Tensor((m, 64), "float32"), by: T.float32):
        with T.ClusterKernel(m // 8, threads=128, cluster_dims=2) as block:
            T.pdl_sync()
            staged = T.alloc_shared((8, 32), "float32")
            for half in T.Pipelined(2, num_stages=1):
                T.copy(X[block * 8, half * 32], staged)
                for i, j in T.Parallel(8, 32):
                    Y[block * 8 + i, half * 32 + j] = staged[i, j] * by

    return compile_kernel(elaborate if is_elaborate else plain, arch)


@pytest.fixture(scope="module")
def driver_file(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("driver.cc")
    compile = [find_nvcc(HOPPER).path, f"-ccbin={find_cxx()}", "-c", "-Xcompiler=-fPIC", source]
    subprocess.run([*compile, "-o", folder / "driver.o"], check=True)
    link = [find_cxx(), "-shared", "-Wl,-Bsymbolic", folder / "driver.o", "-o", folder / "driver.so"]
    subprocess.run(link, check=True)
    return str(folder / "driver.so")


class Machine:
    """Holds a launcher that has launched nothing yet."""

    def __init__(self, driver_file, arch, current=0, is_elaborate=False):
        kernel, self.arch, self._driver = scaling(arch, is_elaborate), arch, ctypes.CDLL(driver_file)
        self.launcher = load_launcher(kernel._files["launcher.so"], kernel.binary, driver_file)
        self["current"], self["failing_launch"], self["version"] = current, 0, 13000
        self["is_users"] = False
        self.calls()

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self._driver, name).value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self._driver, name).value = value

    def calls(self):
        text = (ctypes.c_char * (1 << 14)).in_dll(self._driver, "calls")
        lines, text.value = text.value.decode().splitlines(), b""
        return lines

    def on_device(self, x, device):
        """Only says that the tensor is there. Nothing reads it."""
        capsule, pointer_of = torch.to_dlpack(x), ctypes.pythonapi["PyCapsule_GetPointer"]
        pointer_of.restype, pointer_of.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        (ctypes.c_int * 2).from_address(pointer_of(capsule, b"dltensor") + 8)[:] = (
            DEVICE_TYPES[self.arch],
            device,
        )
        return tvm_ffi.from_dlpack(capsule)

    def launch(self, x, device=0, stream=0, entry="bs_launch"):
        x = self.on_device(x, device)
        with tvm_ffi.use_raw_stream(x.device, stream):
            self.launcher[entry](x, x, 1.5)
        return self.calls()


def launched(device, stream, rows):
    return f"launch on {device}, stream {stream}: grid {rows} 3 1, block 64 1 1, shared 0, numbers 1.5 {rows}"


@pytest.mark.parametrize("arch", DEVICE_TYPES)
def test_a_launch_is_on_its_tensors_device_and_stream_and_leaves_the_current_device(driver_file, arch):
    machine = Machine(driver_file, arch, current=1)
    for device, stream in (1, 0), (3, 77), (0, 5), (3, 0):
        assert machine.launch(torch.ones(5, 32), device, stream)[-1] == launched(device, stream, 5)
        assert machine["current"] == 1


@pytest.mark.parametrize(("arch", "loads"), [(HOPPER, 1), (CDNA4, 2)])
def test_the_binary_is_loaded_once_and_so_that_a_capture_allows_it(driver_file, arch, loads):
    machine = Machine(driver_file, arch)
    calls = [call for device in (0, 1, 0, 1) for call in machine.launch(torch.ones(5, 32), device)]
    assert [call for call in calls if "load" in call] == ["load ELF"] * loads
    assert machine.launch(torch.ones(9, 32)) == [launched(0, 0, 9)]


def test_the_callers_own_context_stays_if_it_is_on_the_tensors_device(driver_file):
    machine = Machine(driver_file, HOPPER, current=1)
    machine["is_users"] = True
    assert ["switch" in machine.launch(torch.ones(5, 32), device) for device in (1, 0)] == [False, True]


def test_a_thread_without_a_context_gets_one_for_its_tensor_maps_and_its_launch(driver_file):
    machine = Machine(driver_file, HOPPER, current=-1, is_elaborate=True)
    switch, tensor_map, _, allowed, *attributes, launch = machine.launch(torch.ones(48, 64), 2)
    assert (switch, tensor_map) == ("switch", "map 48 x 64, rows 256 apart, box 8 x 32")
    assert (allowed, attributes) == ("allow 1024 on 2", ["cluster 2 1 1", "dependent 1", "with the map"])
    assert launch.startswith("launch on 2, stream 0: grid 6 1 1")
    assert machine["current"] == -1
    assert "allow 1024 on 0" in machine.launch(torch.ones(48, 64), 0)
    with pytest.raises(RuntimeError, match="starts on 16 bytes"):
        machine.launch(torch.ones(1 + 48 * 64)[1:].view(48, 64))


@pytest.mark.parametrize(
    ("arch", "message"),
    [(HOPPER, "cuLaunchKernelEx failed with CUDA_ERROR_PLANTED"), (CDNA4, "failed with hipErrorPlanted")],
)
def test_an_error_is_raised_by_name_and_the_next_launch_works(driver_file, arch, message):
    machine = Machine(driver_file, arch, current=1)
    machine["failing_launch"] = 719
    with pytest.raises(RuntimeError, match=f"plain: .*{message}"):
        machine.launch(torch.ones(5, 32))
    assert machine["current"] == 1
    assert ("clear" in machine.calls()) == (arch == CDNA4)
    machine["failing_launch"] = 0
    with pytest.raises(RuntimeError, match="with 0 blocks"):
        machine.launch(torch.ones(5, 32)[:0])
    assert machine.launch(torch.ones(5, 32))[-1] == launched(0, 0, 5)


def test_a_missing_or_old_driver_is_named(driver_file):
    machine, kernel = Machine(driver_file, HOPPER), scaling(HOPPER)
    machine["failing_launch"], machine["version"] = 200, 11080
    with pytest.raises(RuntimeError, match=r"compiled by nvcc 1\d, and the driver is for CUDA 11\.8"):
        machine.launch(torch.ones(5, 32))
    machine.launcher = load_launcher(kernel._files["launcher.so"], kernel.binary, "libno_such_driver.so")
    with pytest.raises(RuntimeError, match=r"driver cannot be opened: libno_such_driver\.so"):
        machine.launch(torch.ones(5, 32))


def test_only_a_plans_launch_joins_axes_and_only_of_contiguous_tensors(driver_file):
    machine = Machine(driver_file, HOPPER)
    for shape, rows in ((2, 3, 32), 6), ((32,), 1), ((1, 1, 1, 32), 1), ((7, 32), 7):
        assert machine.launch(torch.ones(shape), entry="bs_launch_joining")[-1] == launched(0, 0, rows)
    for x, entry in (torch.ones(2, 3, 32), "bs_launch"), (torch.ones(2, 4, 32)[:, :3], "bs_launch_joining"):
        with pytest.raises(RuntimeError, match="ndim"):
            machine.launch(x, entry=entry)


def test_a_plans_launch_takes_int64_counts_as_words(driver_file):
    count = T.dynamic("count")

    @T.prim_func
    def words(X: T.Tensor((count,), "int32"), Y: T.Tensor((count,), "int32"), by: T.float32):
        with T.Kernel(count, 3, threads=64) as (at, _):
            Y[at] = X[at] + T.cast(by, "int32")

    machine, kernel = Machine(driver_file, HOPPER), compile_kernel(words, HOPPER)
    machine.launcher = load_launcher(kernel._files["launcher.so"], kernel.binary, driver_file)
    for x, size in (torch.ones(5).int(), 5), (torch.ones(5).long(), 10), (torch.ones(4).long()[::4], 2):
        assert machine.launch(x, entry="bs_launch_joining")[-1] == launched(0, 0, size)
    with pytest.raises(RuntimeError, match="dtype"):
        machine.launch(torch.ones(5).long())


def unlaunched(is_elaborate):
    scaling.cache_clear()
    x = torch.randn(48, 64 if is_elaborate else 32, device="cuda")
    return scaling(arch_of_device("cuda"), is_elaborate), x, torch.zeros_like(x)


@pytest.mark.gpu
@pytest.mark.parametrize("is_elaborate", [False, True])
def test_the_first_launch_may_be_on_a_new_thread(is_elaborate):
    kernel, x, y = unlaunched(is_elaborate)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: kernel(x, y, 1.5), range(4)))
    assert torch.equal(y, x * 1.5)


@pytest.mark.gpu
@pytest.mark.parametrize("is_elaborate", [False, True])
def test_the_first_launch_may_be_captured(is_elaborate):
    (kernel, x, y), graph = unlaunched(is_elaborate), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel(x, y, 1.5)
    assert not y.any()
    x.normal_()
    graph.replay()
    assert torch.equal(y, x * 1.5)
