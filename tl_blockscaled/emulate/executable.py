"""Builds generated CUDA into a program for this CPU."""

import platform
import re
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ..toolchain import get_arch
from ..toolchain.cache import Files, cached
from ..toolchain.nvcc import find_cxx, run
from . import amdgcn, ptx  # noqa: F401  (It adds its entries.)
from .assembly import Asm, replace_asm
from .errors import NoModel
from .program import Entry
from .sources import ROOT, fingerprint

_FLAGS = (
    "-std=c++20",
    "-w",
    "-Wno-psabi",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-U_FORTIFY_SOURCE",
)
# Unoptimised, every access in the source is made, at its own width; and the build is quickest.
_KERNEL_FLAGS = ("-O0", "-fwrapv", "-fsanitize=thread,bounds,integer-divide-by-zero")

_OWN_HEADERS = {"common.h", "atomic.h", "debug.h", "math.h", "mma.h", "cuda_bf16_wrapper.h", "wgmma.h"}
"""TileLang's headers that shim/ replaces, or that hold only what has no model."""
_TCGEN05_HEADERS = {"tcgen_05.h", "tcgen_05_ld.h", "tcgen_05_st.h"}
"""They are long, so only a kernel that calls into them gets them."""
_TCGEN05_CALL = re.compile(r"tl::(?:tcgen05|tmem_|fence_view_async_tmem|make_sf_smem_desc)")
_RESPELLINGS = {
    # Here __half is half_t, so a conversion to each would be one too many.
    r"#pragma once|.*operator __half\(\).*": "",
    r"<DataType C_type": "<emu::Type C_type",
    # nvcc guesses that these are templates.
    r"::copy<": "::template copy<",
}
_KEPT_HIP_HEADERS = {"reduce.h", "scan.h", "threadblock_swizzle.h"}

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"](.*?)[>"].*$', re.MULTILINE)
_SHARED = re.compile(
    r"(extern\s+)?__shared__\s+(?:__attribute__\(\(aligned\((\d+)\)\)\)\s*)?([^;\[]+?)\s*\b(\w+)\s*((?:\[[^\]]*\])*)\s*;"
)
_LOCAL_ARRAY = re.compile(r"\s*(?!return)(?:\w+ )+(\w+)\[\d+\];")
_UNKNOWN = re.compile(
    r"no model: ([^\n\"']+)|error: '([\w:]+)' (?:was not declared|is not a member|has not been|does not name)"
    r"|(?:undeclared identifier|no member named) '(\w+)'"
)


def build_executable(source: str, entries: Sequence[Entry], arch: str, flags: Sequence[str]) -> bytes:
    """`flags` are the function's own for nvcc, of which definitions count."""
    defines = [*_arch_defines(arch), *(flag for flag in flags if flag.startswith("-D"))]
    text = f"{_numbered(source)}\n{_entry_point(entries)}"
    return cached(
        ["emulated on a CPU", fingerprint(), _compiler(), defines, text], lambda: _build(text, defines)
    )["kernel"]


def _arch_defines(arch: str) -> list[str]:
    if get_arch(arch).is_amd:
        return ["-D__HIP__", f"-D__{arch}__", f"-DEMU_LANES={get_arch(arch).lanes}"]
    major, minor = get_arch(arch).capability
    number = 100 * major + 10 * minor
    suffixes = ("", "_LIST", "_SPECIFIC") if arch.endswith("a") else ("", "_LIST")
    defines = [f"-D__CUDA_ARCH{suffix}__={number}" for suffix in suffixes]
    return [*defines, "-D__CUDACC_VER_MAJOR__=13", *block_scale_defines(arch)]


def block_scale_defines(arch: str) -> list[str]:
    """What CUTLASS would define, and TileLang's wrapper of the instruction asks for."""
    names = ("CUTLASS_ARCH_MMA_SM120A_ENABLED", "CUTE_ARCH_MXF4NVF4_4X_UE4M3_MMA_ENABLED")
    return [f"-D{name}" for name in names if get_arch(arch).capability[0] == 12]


@cache
def _compiler() -> list[object]:
    return [run([find_cxx(), "--version"]), platform.machine(), platform.libc_ver(), _FLAGS]


def _runtime() -> bytes:
    def build() -> Files:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, "runtime.o")
            run(
                [
                    find_cxx(),
                    *_FLAGS,
                    "-O2",
                    "-c",
                    "-x",
                    "c++",
                    str(ROOT / "runtime/main.h"),
                    "-o",
                    str(built),
                ]
            )
            return {built.name: built.read_bytes()}

    return cached(["emulator's runtime", fingerprint("runtime", "models", "shim"), _compiler()], build)[
        "runtime.o"
    ]


def _build(text: str, defines: Sequence[str]) -> Files:
    cxx, left_out = find_cxx(), _OWN_HEADERS | _TCGEN05_HEADERS
    if _TCGEN05_CALL.search(text):
        defines, left_out = [*defines, "-DTL_CUDA_ARCH_TCGEN05_ENABLED"], _OWN_HEADERS
    with tempfile.TemporaryDirectory() as folder:
        source, translated, kernel = (Path(folder, name) for name in ("kernel.cc", "kernel.ii", "kernel"))
        source.write_text(_with_headers(text, set(), "kernel.cu", left_out), encoding="utf-8")
        shim = ROOT / ("shim/hip.h" if "-D__HIP__" in defines else "shim/tilelang.h")
        expanded = run([cxx, *_FLAGS, *defines, "-E", "-include", str(shim), str(source)])
        translated.write_text(_translated(expanded), encoding="utf-8")
        try:
            run([cxx, *_FLAGS, *_KERNEL_FLAGS, "-c", str(translated), "-o", f"{kernel}.o"], LC_ALL="C")
        except RuntimeError as error:
            if names := dict.fromkeys("".join(found) for found in _UNKNOWN.findall(str(error))):
                raise NoModel.of(*names) from error
            raise
        Path(folder, "runtime.o").write_bytes(_runtime())
        run([cxx, "-s", f"{kernel}.o", str(Path(folder, "runtime.o")), "-o", str(kernel)])
        return {kernel.name: kernel.read_bytes()}


def _numbered(source: str) -> str:
    """Has each statement of a kernel tell the runtime its line, and each local array start poisoned."""
    lines, inside, between_statements = source.split("\n"), False, False
    for index, line in enumerate(lines):
        code = line.partition("//")[0].strip()
        if not code or code.startswith("#"):
            continue
        if inside and between_statements and not re.match(r"\}|else\b|case\b|default\b", code):
            mark = f"::emu::at({index + 1});"
            lines[index] = f"{mark} {line}"
            if re.match(r"while\b.*\{$", code):
                lines[index] = f"{mark} {code} {mark}"
            elif local := _LOCAL_ARRAY.fullmatch(code.replace("__shared__", "!")):
                lines[index] = f"{mark} {code} ::emu::poison({local[1]}, sizeof {local[1]});"
        inside = line != "}" if inside else "__global__" in code and code.endswith("{")
        between_statements = code.endswith((";", "{", "}"))
    return "\n".join(lines)


def _entry_point(entries: Sequence[Entry]) -> str:
    calls = []
    for number, entry in enumerate(entries):
        slots = range(len(entry.parameter_dtypes))
        arguments = ", ".join(f"Argument{{arguments + {slot} * ARGUMENT_BYTES}}" for slot in slots)
        calls.append(f"if (kernel == {number}) ::{entry.name}({arguments});")
    return f"void emu::enter(int kernel, char *arguments) {{ {' '.join(calls)} }}\n"


def _with_headers(text: str, seen: set[Path], name: str, left_out: set[str]) -> str:
    """`text` with TileLang's headers written out, and no others: shim/ stands in for them."""
    from tilelang.env import TILELANG_TEMPLATE_PATH

    def expand(match: re.Match[str]) -> str:
        path = (
            Path(TILELANG_TEMPLATE_PATH if match[1].startswith("tl_templates") else Path(name).parent)
            / match[1]
        ).resolve()
        if not path.is_relative_to(Path(TILELANG_TEMPLATE_PATH).resolve()) or not path.is_file():
            return ""
        if path.name in left_out or path in seen:
            return ""
        if path.parent.name == "hip" and path.name not in _KEPT_HIP_HEADERS:
            return ""
        seen.add(path)
        header = path.read_text(encoding="utf-8")
        for pattern, spelling in _RESPELLINGS.items():
            header = re.sub(pattern, spelling, header)
        header = _with_headers(header, seen, str(path), left_out)
        return f'{header}\n#line {text.count(chr(10), 0, match.end()) + 2} "{Path(name).name}"'

    return f'#line 1 "{Path(name).name}"\n{_INCLUDE.sub(expand, text)}'


def _translated(expanded: str) -> str:
    refusals: list[str] = []

    def modelled(asm: Asm) -> str:
        try:
            return asm.translate(ptx.translate)
        except NoModel as error:
            # Headers are full of wrappers that nothing calls. This one is an error only if something does.
            what = re.sub(r'["\\]', "", str(error).partition("no model of ")[2].rpartition("; write")[0])
            refusals.append(f'__attribute__((error("no model: {what}"))) void emu_unknown{len(refusals)}();')
            return f"emu_unknown{len(refusals) - 1}()"

    def allocated(match: re.Match[str]) -> str:
        dynamic, alignment, element, name, extents = match.groups()
        if dynamic:
            return f"{element} *{name} = ({element} *)::emu::dynamic_shared();"
        whole = f"{element} {extents}"
        place = f'"{name}", {match.start()}, sizeof({whole}), {alignment or f"alignof({element})"}'
        return f"auto &{name} = *(std::add_pointer_t<{whole}>)::emu::static_shared({place});"

    text = replace_asm(_SHARED.sub(allocated, re.sub(r"#pragma (no)?unroll.*", "", expanded)), modelled)
    return "\n".join([*refusals, text])
