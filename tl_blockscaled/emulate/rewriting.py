"""Rewrites generated CUDA or HIP as C++ for the CPU, in one step before the preprocessor and one after."""

import re
from collections.abc import Sequence
from pathlib import Path

from . import amdgcn, ptx  # noqa: F401  (It adds its entries.)
from .assembly import Asm, replace_asm
from .errors import NoModel
from .program import Entry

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


def before_preprocessing(source: str, entries: Sequence[Entry]) -> str:
    """Marks the lines, adds the function that the runtime calls, and writes out TileLang's headers."""
    text = f"{_numbered(source)}\n{_entry_point(entries)}"
    if not _TCGEN05_CALL.search(source):
        return _with_headers(text, set(), "kernel.cu", _OWN_HEADERS | _TCGEN05_HEADERS)
    return "#define TL_CUDA_ARCH_TCGEN05_ENABLED 1\n" + _with_headers(text, set(), "kernel.cu", _OWN_HEADERS)


def after_preprocessing(expanded: str) -> str:
    """Replaces each asm statement by its model, and each shared array by memory of the runtime's."""
    refusals: list[str] = []

    def modelled(asm: Asm) -> str:
        try:
            return asm.translate(ptx.translate)
        except NoModel as error:
            # Headers are full of wrappers that nothing calls. This one is an error only if something does.
            what = re.sub(r'["\\]', "", error.missing)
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
        folder = TILELANG_TEMPLATE_PATH if match[1].startswith("tl_templates") else Path(name).parent
        path = Path(folder, match[1]).resolve()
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
