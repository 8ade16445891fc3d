import ctypes
import shlex
from types import SimpleNamespace

import pytest
import tilelang.language as T
import torch

import tl_blockscaled as bs
from tests.quantizers import quantizer
from tl_blockscaled import emulate, toolchain
from tl_blockscaled.testing import parse_issues
from tl_blockscaled.toolchain import arch_of_device, compile_kernel
from tl_blockscaled.toolchain.clang import find_clang
from tl_blockscaled.toolchain.tools import find_cxx, run

# Seven digits do not tell it from its neighbours.
AWKWARD = 1 + 3 * 2.0**-23


@T.prim_func
def scale(X: T.Tensor((128,), "float32"), Y: T.Tensor((128,), "float32")):
    with T.Kernel(1, threads=128):
        thread = T.get_thread_binding()
        Y[thread] = T.ieee_add(T.ieee_mul(X[thread], T.float32(AWKWARD)), T.float32(1))


@T.prim_func
def spill(X: T.Tensor((1024,), "int32")):
    with T.Kernel(1, threads=1024):
        held = T.alloc_local((1024,), "int32")
        for i in T.serial(1024):
            held[X[i] % 1024] = i
        X[T.get_thread_binding()] = held[X[0] % 1024]


def test_constants_keep_every_bit():
    x, y = torch.randn(128, generator=torch.Generator().manual_seed(0)), torch.empty(128)
    emulate.build(scale, "gfx950")(x, y)
    assert torch.equal(y, x * AWKWARD + 1)


def test_a_kernel_becomes_a_code_object_that_the_runtime_takes():
    kernel = compile_kernel(scale, "gfx950")
    # An ELF file for the machine AMDGPU, and of those for gfx950.
    assert (kernel.binary[:4], kernel.binary[18], kernel.binary[48]) == (b"\x7fELF", 224, 0x4F)
    assert "v_mul_f32_e32 v1, 0x3f800003" in kernel.assembly
    assert "v_fma" not in kernel.assembly
    kernel.load()
    with pytest.raises(ValueError, match="read its `assembly`"):
        _ = kernel.sass
    with pytest.raises(ValueError, match="reads CUDA, not HIP for gfx950"):
        parse_issues(kernel)


def test_scratch_memory_is_counted():
    assert compile_kernel(spill, "gfx1201").resources.spill_bytes >= 4096


@pytest.mark.parametrize(("arch", "format"), [("gfx950", bs.MXFP8), ("gfx1201", bs.NVFP4)])
def test_a_quantizer_compiles_without_scratch(arch, format):
    kernel = compile_kernel(quantizer(format, "ceil", arch), arch)
    assert kernel.resources.spill_bytes == 0
    assert ("v_cvt_pk_fp8_f32" in kernel.assembly) == (format == bs.MXFP8)


@pytest.mark.parametrize(
    ("banner", "message"),
    [
        ("clang version 20.1.8", r"is clang 20\.1\.8, which drops the op_sel"),
        ("AMD clang version 21.0.0git", r"is clang 21\.0\.0, which passes constant scales"),
        ("Debian clang version 19.1.7", r"is clang 19\.1\.7; put clang-22 on PATH"),
        ("g++ (Debian) 12.2.0", "is no clang"),
    ],
)
def test_an_older_compiler_is_refused_by_name(banner, message, tmp_path, monkeypatch):
    compiler = tmp_path / "clang"
    compiler.write_text(f"#!/bin/sh\necho '{banner}'\n")
    compiler.chmod(0o700)
    monkeypatch.setenv("TL_BLOCKSCALED_CLANG", str(compiler))
    with pytest.raises(RuntimeError, match=f"gfx950 needs clang 22 or newer, and {compiler} {message}"):
        compile_kernel(scale, "gfx950")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("", None),
        # clang 21.1.8 gives these operands.
        ("s/v[0-9]*, v[0-9]* op_sel:/s0, 33 op_sel:/", "passes constant scales"),
        ("s/ op_sel:.*/ op_sel_hi:[0,0,0]/", "drops the op_sel"),
        ("d", "cannot compile"),
    ],
)
def test_a_snapshot_is_judged_by_what_it_compiles(edit, message, tmp_path, monkeypatch):
    compiler = tmp_path / "clang"
    compiler.write_text(
        "#!/bin/sh\n"
        """[ "$1" = --version ] && exec echo 'AMD clang version 22.0.0git'\n"""
        f'{shlex.quote(find_clang("gfx950").path)} "$@" || exit\n'
        f"""while [ "$1" != -o ]; do shift; done; sed -i '{edit}' "$2"\n"""
    )
    compiler.chmod(0o700)
    monkeypatch.setenv("TL_BLOCKSCALED_CLANG", str(compiler))
    assert find_clang("gfx1201").path == str(compiler)
    if message is None:
        assert find_clang("gfx950").path == str(compiler)
    else:
        with pytest.raises(RuntimeError, match=f"is clang 22.0.0, a snapshot that {message}"):
            find_clang("gfx950")


@pytest.mark.parametrize(
    ("variable", "message"),
    [("TL_BLOCKSCALED_CLANG", "no program"), ("TL_BLOCKSCALED_HIP", "no include/hip/hip_runtime.h")],
)
def test_a_setting_that_leads_nowhere_is_refused(variable, message, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, str(tmp_path / "missing"))
    with pytest.raises(RuntimeError, match=f"{variable} is .*{message}"):
        compile_kernel(scale, "gfx950")


def test_rocm_devices_are_known_by_name_and_not_by_capability(monkeypatch):
    names = {90: "gfx950:sramecc+:xnack-", 91: "gfx1201", 92: "gfx90a:sramecc+:xnack-"}
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Instinct")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(gcnArchName=names[i]))
    assert [arch_of_device(f"cuda:{index}") for index in (90, 91)] == ["gfx950", "gfx1201"]
    with pytest.raises(RuntimeError, match=r"cuda:92 \(Instinct\) is a gfx90a.*gfx950 and gfx1201.*cpu"):
        arch_of_device("cuda:92")


def test_one_vendors_gpu_does_not_stand_in_for_the_others():
    with pytest.raises(ValueError, match=r"emulate it with \.cpu"):
        emulate.build(scale, "gfx950").for_gpu("sm_90a")


@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_the_stand_ins_mathematics_is_right_to_a_millionth(name, tmp_path):
    source, library = tmp_path / "math.cc", tmp_path / "math.so"
    source.write_text(
        '#define HIP_INLINE static\n#define expf __builtin_expf\n#include "hip_math.h"\n'
        f'extern "C" void apply(float* x, int n) {{ while (n--) x[n] = {name}f(x[n]); }}'
    )
    run([find_cxx(), "-shared", "-fPIC", "-fno-builtin", f"-I{toolchain.__path__[0]}", "-o", library, source])
    x = torch.cat(
        [torch.linspace(-6, 6, 20_001), torch.logspace(-30, 30, 999), torch.tensor([torch.inf, torch.nan])]
    )
    found = x.clone()
    ctypes.CDLL(str(library)).apply(ctypes.c_void_p(found.data_ptr()), len(x))
    torch.testing.assert_close(found.double(), getattr(x.double(), name)(), rtol=1e-6, atol=0, equal_nan=True)
