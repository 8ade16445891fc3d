"""What Ampere and Ada lack of Hopper, replaced in any kernel as it is lowered, or else refused by name."""

import re
from string import Template
from typing import Any

from .targets import get_arch

_HOPPER, _ADA = (9, 0), (8, 9)

_IRREPLACEABLE = {
    "TMA": r"tma_",
    "wgmma": r"wgmma",
    "tensor memory": r"tcgen05",
    "clusters": r"cluster|bs_send_word",
    "stmatrix": r"stmatrix",
    "setmaxnreg": r"set_max_nreg",
}
"""By the names of the intrinsics and functions that use them."""


def mended(func: Any, name: str, arch: str) -> Any:
    """Drops dependent launch: here a kernel starts after the one before it has ended."""
    from tvm import tirx

    def replacement(call: Any) -> Any:
        called = getattr(call.op, "name", "")
        called = call.args[0].value if called.endswith("_extern") else called
        for feature, pattern in _IRREPLACEABLE.items():
            if called.startswith(("tl.", "tirx.", "bs_")) and re.search(pattern, called):
                raise ValueError(
                    f"{name} uses {feature} ({called}), which {arch} lacks; build it for Hopper or later, or "
                    f"make it of find_atom({arch!r}, ...) and a Pipeline"
                )
        return tirx.const(0) if called.startswith("tl.pdl_") else None

    return func.with_body(tirx.stmt_functor.ir_transform(func.body, None, replacement, ["tirx.Call"]))


def _bf16_pairs(a: str, b: str, c: str, constant: int) -> str:
    """Before Hopper, bfloat16 has only `a * b + c`. One of the three is `bs_k`, which holds `constant`."""
    return f".reg .b32 bs_k; mov.b32 bs_k, {constant * 0x10001:#x}; fma.rn.bf16x2 $d, {a}, {b}, {c};"


def _extreme_halves(name: str) -> str:
    return (
        ".reg .b16 bs_a<2>, bs_b<2>; mov.b32 {bs_a0, bs_a1}, $a; mov.b32 {bs_b0, bs_b1}, $b; "
        f"{name} bs_a0, bs_a0, bs_b0; {name} bs_a1, bs_a1, bs_b1; mov.b32 $d, {{bs_a0, bs_a1}};"
    )


# Each byte goes to the top of a half, which makes an e5m2 the float16 of the same value.
_BYTES_TO_HALVES = ".reg .b32 bs_w, bs_m, bs_t; cvt.u32.u16 bs_w, $a; prmt.b32 bs_w, bs_w, 0, 0x1404; "
_FROM_E4M3 = (
    # One bit lower, a code reads as its value over 256. Only the NaN carries into the exponent's top bit.
    "shr.u32 bs_m, bs_w, 1; and.b32 bs_m, bs_m, 0x3f803f80; add.u32 bs_t, bs_m, 0x00800080; "
    "lop3.b32 bs_m, bs_t, 0x40004000, bs_m, 0xea; lop3.b32 bs_m, bs_w, 0x80008000, bs_m, 0xea; "
    "mov.b32 bs_t, 0x5c005c00; mul.rn.f16x2 $d, bs_m, bs_t;"
)


def _to_fp8(mantissa_bits: int, least_exponent: int, largest_bits: int) -> str:
    """Adding a power of two rounds a magnitude to whole steps of its binade, and leaves their count."""
    dropped, least = 23 - mantissa_bits, 127 + least_exponent << 23

    def code(source: str, into: str) -> str:
        return (
            f"min.NaN.f32 bs_x, {source}, 0f{largest_bits:08x}; "
            f"max.NaN.f32 bs_x, bs_x, 0f{largest_bits | 1 << 31:08x}; "
            f"and.b32 bs_e, bs_x, 0x7f800000; max.u32 bs_e, bs_e, {least}; "
            f"add.u32 bs_p, bs_e, {dropped << 23}; "
            f"abs.f32 {into}, bs_x; add.rn.f32 {into}, {into}, bs_p; sub.u32 {into}, {into}, bs_p; "
            f"sub.u32 bs_e, bs_e, {least}; shr.u32 bs_e, bs_e, {dropped}; add.u32 {into}, {into}, bs_e; "
            # Only a NaN gives more than seven bits, and the clamp has cleared its sign.
            f"min.u32 {into}, {into}, 0x7f; shr.u32 bs_x, bs_x, 24; "
            f"lop3.b32 {into}, bs_x, 0x80, {into}, 0xea; "
        )

    return (
        f".reg .b32 bs_x, bs_e, bs_p, bs_high, bs_low; {code('$a', 'bs_high')}{code('$b', 'bs_low')}"
        "mad.lo.u32 bs_low, bs_high, 256, bs_low; cvt.u16.u32 $d, bs_low;"
    )


_STAND_INS: dict[str, tuple[tuple[int, int], str]] = {
    "mul.rn.bf16x2": (_HOPPER, _bf16_pairs("$a", "$b", "bs_k", 0x8000)),
    "add.rn.bf16x2": (_HOPPER, _bf16_pairs("$b", "bs_k", "$a", 0x3F80)),
    "sub.rn.bf16x2": (_HOPPER, _bf16_pairs("$b", "bs_k", "$a", 0xBF80)),
    **{
        f"{name}x2": (_HOPPER, _extreme_halves(name)) for name in ("min.s16", "min.u16", "max.s16", "max.u16")
    },
    # It is only a hint.
    "cp.async.bulk.prefetch.L2.global": (_HOPPER, ""),
    "cvt.rn.f16x2.e5m2x2": (_ADA, _BYTES_TO_HALVES + "mov.b32 $d, bs_w;"),
    "cvt.rn.f16x2.e4m3x2": (_ADA, _BYTES_TO_HALVES + _FROM_E4M3),
    "cvt.rn.satfinite.e4m3x2.f32": (_ADA, _to_fp8(3, -6, largest_bits=0x43E00000)),
    "cvt.rn.satfinite.e5m2x2.f32": (_ADA, _to_fp8(2, -14, largest_bits=0x47600000)),
}
"""For an opcode, the first GPU to have it, and PTX that gives the same bits in $d from $a and $b."""

_INSTRUCTION = re.compile(rf'(?<![\w.])({"|".join(map(re.escape, _STAND_INS))}) +([^;"]+);')


def with_stand_ins(source: str, arch: str) -> str:
    """Rewrites the inline PTX of `source`. An instruction must lie in one string, with no predicate."""

    def replacement(match: re.Match[str]) -> str:
        since, text = _STAND_INS[match[1]]
        operands = dict(zip("dab", map(str.strip, match[2].split(",")), strict=False))
        return (
            match[0] if get_arch(arch).capability >= since else f"{{ {Template(text).substitute(operands)} }}"
        )

    return _INSTRUCTION.sub(replacement, source)
