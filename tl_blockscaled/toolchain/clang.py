"""Compiling HIP for AMD GPUs: finding a clang that is right for them, and reading what it made."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .resources import Resources
from .targets import get_arch
from .tools import MissingTool, run

FIRST_CLANG = 22

_MISCOMPILATIONS = {
    20: "drops the op_sel of v_mfma_scale_f32_16x16x128_f8f6f4, so it would read the wrong scales",
    21: "passes constant scales to v_mfma_scale_f32_16x16x128_f8f6f4 where the hardware misreads them",
}
_WAY_OUT = (
    f"put clang-{FIRST_CLANG} on PATH, or name one in TL_BLOCKSCALED_CLANG. "
    f"conda-forge has it: micromamba create -p DIR -c conda-forge clang-{FIRST_CLANG} lld={FIRST_CLANG}"
)
_FLAGS = (
    *("-x", "hip", "-std=c++17", "-O3", "--cuda-device-only"),
    # HIP's __fmul_rn and __fadd_rn are plain operators, which clang would otherwise fuse.
    "-ffp-contract=off",
    # clang 22 would sink a scaled MFMA into a branch that only some of the wave's lanes take.
    *("-mllvm", "-disable-machine-sink"),
)
_PROBE = """
typedef int Operand __attribute__((ext_vector_type(8)));
typedef float Sums __attribute__((ext_vector_type(4)));
extern "C" __attribute__((global)) void probe(Operand* ab, Sums* c) {
  int lane = __builtin_amdgcn_workitem_id_x();
  c[lane] = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
      ab[lane], ab[lane + 64], c[lane], 0, 0, 1, 0x7f7e7d7c, 2, 33);
}
"""
"""Takes bytes 1 and 2 of two constants as its scales. Both must reach the MFMA in vector registers."""
_STAND_IN = Path(__file__).with_name("hip_standin.h")
_STOOD_IN_FOR = ("hip_runtime", "hip_bf16", "hip_fp16", "hip_bfloat16")
_STOOD_IN_FOR_DETAILS = ("amd_warp_functions", "amd_hip_fp8")


@dataclass(frozen=True)
class Clang:
    path: str
    version: tuple[int, ...]
    banner: str
    """Vendors' builds of one version differ, and say so here."""

    @property
    def is_snapshot(self) -> bool:
        """LLVM's releases are N.1 and up. A build from the months before one is N.0, as ROCm's are."""
        return self.version[1:2] == (0,) or re.search(r"clang version [\d.]+git", self.banner) is not None


def find_clang(arch: str) -> Clang:
    """The one that TL_BLOCKSCALED_CLANG names, or else the first that is right for `arch`."""
    named = os.environ.get("TL_BLOCKSCALED_CLANG")
    if named and not shutil.which(named):
        raise MissingTool(f"TL_BLOCKSCALED_CLANG is {named!r}, which is no program; {_WAY_OUT}")
    refusals = []
    for place in [named] if named else _places():
        if path := shutil.which(place):
            if not (refusal := _why_refused(clang := _identify(path), arch)):
                return clang
            refusals.append(refusal)
    found = refusals[0] if refusals else "there is none on PATH or in ROCM_PATH"
    raise MissingTool(f"compiling for {arch} needs clang {FIRST_CLANG} or newer, and {found}; {_WAY_OUT}")


def build_inputs(arch: str) -> list[str]:
    """All that decides a code object, besides its source, its flags and this package."""
    root = _hip_root()
    version = (root / "include/hip/hip_version.h").read_text(encoding="utf-8") if root else ""
    return [find_clang(arch).banner, str(root), version]


def compile_code_object(
    source: str, arch: str, flags: Sequence[str]
) -> tuple[bytes, str, dict[str, Resources]]:
    """The binary, its assembly, and what each kernel in it takes, counting only static shared memory."""
    from tilelang.env import TILELANG_TEMPLATE_PATH

    clang = find_clang(arch).path
    # The linker lies beside a clang that is not on PATH.
    path = os.pathsep.join((os.path.dirname(clang), os.environ.get("PATH", "")))
    with tempfile.TemporaryDirectory() as folder:
        source_file, assembly, binary = (Path(folder, f"kernel.{end}") for end in ("hip", "s", "hsaco"))
        source_file.write_text(source, encoding="utf-8")
        command = [clang, *_FLAGS, f"--offload-arch={arch}", *_header_flags(Path(folder), arch)]
        command.append(f"-I{TILELANG_TEMPLATE_PATH}")
        run([*command, *flags, "-S", "-o", str(assembly), str(source_file)])
        target = ["--target=amdgcn-amd-amdhsa", f"-mcpu={arch}", "-nogpulib"]
        run([clang, "--no-default-config", *target, "-o", str(binary), str(assembly)], PATH=path)
        text = assembly.read_text(encoding="utf-8")
        return binary.read_bytes(), text, _parse_resources(text)


def _places() -> Iterator[str]:
    rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
    yield from (f"clang-{FIRST_CLANG}", os.path.join(rocm, "llvm/bin/clang"), "amdclang", "clang")
    # The faulty releases are looked for too, so that the error can say what is wrong with them.
    yield from (f"clang-{major}" for major in (FIRST_CLANG + 1, *_MISCOMPILATIONS))


@cache
def _identify(path: str) -> Clang:
    banner = run([path, "--version"]).partition("\n")[0]
    match = re.search(r"clang version (\d+)\.(\d+)\.(\d+)", banner)
    return Clang(path, tuple(map(int, match.groups())) if match else (), banner)


def _why_refused(clang: Clang, arch: str) -> str | None:
    if not clang.version:
        return f"{clang.path} is no clang ({clang.banner!r})"
    name = f"{clang.path} is clang {'.'.join(map(str, clang.version))}"
    has_scaled_mfma = arch == "gfx950"
    if clang.version < (FIRST_CLANG,):
        fault = _MISCOMPILATIONS.get(clang.version[0]) if has_scaled_mfma else None
        return f"{name}, which {fault}" if fault else name
    fault = _probed_fault(clang.path, arch) if has_scaled_mfma and clang.is_snapshot else None
    return fault and f"{name}, a snapshot that {fault}"


@cache
def _probed_fault(path: str, arch: str) -> str | None:
    """A snapshot's version does not say which fixes it has, so its output has to."""
    with tempfile.TemporaryDirectory() as folder:
        source, assembly = Path(folder, "probe.hip"), Path(folder, "probe.s")
        source.write_text(_PROBE, encoding="utf-8")
        target = [f"--offload-arch={arch}", "-nogpuinc", "-nogpulib"]
        try:
            run([path, *_FLAGS, *target, "-S", "-o", str(assembly), str(source)])
            (mfma,) = re.findall(r"^\s*v_mfma_scale.*", assembly.read_text(encoding="utf-8"), re.M)
        except (RuntimeError, OSError, ValueError):
            return "cannot compile v_mfma_scale_f32_16x16x128_f8f6f4"
    if "op_sel:[1,0,0] op_sel_hi:[0,1,0]" not in mfma:
        return _MISCOMPILATIONS[20]
    return None if re.search(r", v\d+, v\d+ op_sel:", mfma) else _MISCOMPILATIONS[21]


def _hip_root() -> Path | None:
    """Where HIP's own headers are, if they were asked for."""
    if not (named := os.environ.get("TL_BLOCKSCALED_HIP")):
        return None
    if not Path(named, "include/hip/hip_runtime.h").is_file():
        raise RuntimeError(
            f"TL_BLOCKSCALED_HIP is {named!r}, which has no include/hip/hip_runtime.h; "
            "name a folder such as /opt/rocm, or unset it"
        )
    return Path(named)


def _header_flags(folder: Path, arch: str) -> list[str]:
    # TileLang includes all of rocWMMA, and needs of it only the header that this one names.
    headers = {"rocwmma/rocwmma.hpp": "#include <hip/hip_bfloat16.h>\n"}
    if root := _hip_root():
        flags = [f"--rocm-path={root}", f"-I{root / 'include'}", "-include", "hip/hip_runtime.h"]
        # Debian keeps the device libraries where clang does not look.
        libraries = root.glob("lib/llvm-*/lib/clang/*/amdgcn/bitcode")
        flags += [f"--rocm-device-lib-path={each}" for each in libraries]
    else:
        names = (*_STOOD_IN_FOR, *(f"amd_detail/{name}" for name in _STOOD_IN_FOR_DETAILS))
        headers |= {f"hip/{name}.h": "" for name in names}
        # Generated source calls nothing in this one, which needs the C++ library that HIP's headers bring.
        headers["tl_templates/hip/gemm.h"] = ""
        flags = ["-nogpuinc", "-nogpulib", "-fdeclspec", "-include", str(_STAND_IN)]
    for name, text in headers.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return [f"-I{folder}", f"-D__AMDGCN_WAVEFRONT_SIZE={get_arch(arch).lanes}", *flags]


def _parse_resources(assembly: str) -> dict[str, Resources]:
    """From the metadata that the loader reads. Registers count the accumulation registers too."""
    listing = assembly.partition("amdhsa.kernels:")[2].partition("\namdhsa.")[0]
    kernels = [dict(re.findall(r"^ {4}\.(\w+): +(\w+)$", each, re.M)) for each in listing.split("\n  - ")[1:]]
    keys = ("vgpr_count", "private_segment_fixed_size", "group_segment_fixed_size")
    return {kernel["name"]: Resources(*(int(kernel[key]) for key in keys)) for kernel in kernels}
