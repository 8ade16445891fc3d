"""Instructions that need only one thread's registers."""

from re import Match

from ..assembly import Operands
from .table import BLACKWELL, model, statement

_INTEGER = r"[sub](?:8|16|32|64)"
_MODIFIERS = ("satfinite", "relu", "ftz", "sat", "NaN", "xorsign")
_SUFFIXES = rf"(?:.(?:rn|rna|rz|rm|rp|approx|full|abs|{'|'.join(_MODIFIERS)}))*"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}


def as_type(type: str, register: str) -> str:
    """The C++ value of a register that holds a PTX type."""
    if "f" in type:
        return f"emu::decode(emu::Type::{type}, {register})"
    return f"{'int' if type[0] == 's' else 'uint'}{type[1:]}_t({register})"


def _suffixes(opcode: str) -> str:
    """A rounding and modifiers, as two arguments."""
    parts = opcode.split(".")
    rounding = next((part for part in parts if part in ("rna", "rz", "rm", "rp")), "rn")
    modifiers = " | ".join(f"emu::{part}" for part in parts if part in _MODIFIERS)
    return f"emu::Rounding::{rounding}, {modifiers or 0}"


@model(r"mov.(?:pred|[subf](?P<bits>16|32|64))")
def _move(match: Match[str], operands: Operands) -> str:
    targets, sources = operands.items(0), operands.items(1)
    if len(targets) == len(sources) == 1:
        return f"{targets[0]} = {sources[0]};"
    bits = int(match["bits"]) // max(len(targets), len(sources))
    if len(targets) == 1:
        parts = (f"emu::Reg(uint{bits}_t({each})) << {bits * place}" for place, each in enumerate(sources))
        return f"{targets[0]} = {' | '.join(parts)};"
    parts = (f"{each} = emu_whole >> {bits * place};" for place, each in enumerate(targets))
    return f"const emu::Reg emu_whole = {operands[1]}; {' '.join(parts)}"


statement(r"add.[su](?:16|32|64)", "{0} = {1} + {2};")
statement(r"sub.[su](?:16|32|64)", "{0} = {1} - {2};")
statement(r"mul.lo.[su](?:16|32|64)", "{0} = {1} * {2};")
statement(r"mad.lo.[su](?:16|32|64)", "{0} = {1} * {2} + {3};")
statement(r"and.(?:pred|b16|b32|b64)", "{0} = {1} & {2};")
statement(r"or.(?:pred|b16|b32|b64)", "{0} = {1} | {2};")
statement(r"xor.(?:pred|b16|b32|b64)", "{0} = {1} ^ {2};")
statement(r"not.b(?:16|32|64)", "{0} = ~{1};")
statement(r"not.pred", "{0} = !{1};")
statement(r"shl.b(?:16|32|64)", "{0} = uint32_t({2}) < 64 ? {1} << uint32_t({2}) : 0;")
statement(r"shf.l.wrap.b32", "{0} = ({2} << 32 | uint32_t({1})) << {3} % 32 >> 32;")
statement(r"shf.r.wrap.b32", "{0} = ({2} << 32 | uint32_t({1})) >> {3} % 32;")
statement(
    r"bfe.u32",
    "{0} = ({2} & 255) > 31 ? 0 : uint32_t({1}) >> ({2} & 255) & ~(~0ull << min({3} & 255, 32ull));",
)
statement(r"selp.[subf](?:16|32|64)", "{0} = {3} ? {1} : {2};")
statement(r"prmt.b32", "{0} = emu::prmt({1}, {2}, {3});")
statement(
    r"dp4a.u32.u32",
    "{0} = {3}"
    + "".join(f" + ({{1}} >> {bit} & 255) * ({{2}} >> {bit} & 255)" for bit in range(0, 32, 8))
    + ";",
)
statement(r"lop3.b32", "{0} = emu::lop3({1}, {2}, {3}, {4});")


@model(r"dp2a.(?P<half>lo|hi).u32.u32")
def _dot_of_two(match: Match[str], o: Operands) -> str:
    first = 16 if match["half"] == "hi" else 0
    products = (f"uint16_t({o[1]} >> {16 * i}) * ({o[2]} >> {first + 8 * i} & 255)" for i in (0, 1))
    return f"{o[0]} = {o[3]} + {' + '.join(products)};"


@model(r"shr.(?P<type>[sub](?:16|32))")
def _shift_right(match: Match[str], o: Operands) -> str:
    return f"{o[0]} = int64_t({as_type(match['type'], o[1])}) >> min(uint32_t({o[2]}), 63u);"


@model(r"(?P<name>min|max).(?P<type>[su]16)x2")
def _extreme_halves(match: Match[str], o: Operands) -> str:
    low, high = (
        f"emu::Reg(uint16_t({match['name']}(int({a}), int({b}))))"
        for a, b in ([as_type(match["type"], f"{o[i]} >> {shift}") for i in (1, 2)] for shift in (0, 16))
    )
    return f"{o[0]} = {low} | {high} << 16;"


@model(r"(?P<name>min|max).(?P<type>[su](?:16|32|64))")
def _integer_extreme(match: Match[str], o: Operands) -> str:
    return f"{o[0]} = {match['name']}({as_type(match['type'], o[1])}, {as_type(match['type'], o[2])});"


@model(r"mul.(?P<part>wide|hi).(?P<type>[su](?P<bits>16|32))")
def _wide_product(match: Match[str], o: Operands) -> str:
    a, b = (f"emu::Reg({as_type(match['type'], o[index])})" for index in (1, 2))
    return f"{o[0]} = {a} * {b} >> {match['bits'] if match['part'] == 'hi' else 0};"


@model(rf"setp.(?P<how>{'|'.join(_COMPARISONS)}).(?P<type>{_INTEGER}|f16|bf16|f32|f64)")
def _compare(match: Match[str], o: Operands) -> str:
    a, b = as_type(match["type"], o[1]), as_type(match["type"], o[2])
    # Unlike C++'s, this "not equal" is false for a NaN.
    return f"{o[0]} = " + (
        f"{a} < {b} || {a} > {b};" if match["how"] == "ne" else f"{a} {_COMPARISONS[match['how']]} {b};"
    )


@model(
    rf"(?P<name>add|sub|mul|fma|div|min|max|neg|abs|rcp|sqrt|rsqrt|ex2|lg2|tanh){_SUFFIXES}"
    r".(?P<type>f16|bf16|f32)(?P<pair>x2)?"
)
def _float_arithmetic(match: Match[str], o: Operands) -> str:
    if match["name"] != "fma" and len(o) > 3:
        raise ValueError("too many operands")
    sources = ", ".join(o[index] if index < len(o) else "0" for index in (1, 2, 3))
    what = f"emu::Operation::{match['name']}, emu::Type::{match['type']}, {2 if match['pair'] else 1}"
    return f"{o[0]} = emu::compute({what}, {_suffixes(match[0])}, {sources});"


def _convert(match: Match[str], o: Operands) -> str:
    how = f"emu::Type::{match['to']}, emu::Type::{match['source']}, {_suffixes(match[0])}"
    if match["to_pair"] and not match["source_pair"]:
        return f"{o[0]} = emu::convert_two({how}, {o[1]}, {o[2]});"
    return f"{o[0]} = emu::{'convert_pair' if match['source_pair'] else 'convert'}({how}, {o[1]});"


_NEW, _OLD = "e2m1|e2m3|e3m2|ue8m0", "e4m3|e5m2|f16|bf16|tf32|f32|f64"
for _to, _source, _since in ((_NEW, _OLD, BLACKWELL), (_OLD, _NEW, BLACKWELL), (_OLD, _OLD, (0, 0))):
    _types = f"(?P<to>{_to})(?P<to_pair>x2)?.(?P<source>{_source})(?P<source_pair>x2)?"
    model(f"cvt{_SUFFIXES}.{_types}", _since)(_convert)


@model(rf"cvt.(?P<to>{_INTEGER}).(?P<source>{_INTEGER})")
def _resize(match: Match[str], o: Operands) -> str:
    return f"{o[0]} = {as_type(match['to'], as_type(match['source'], o[1]))};"


@model(rf"cvt{_SUFFIXES}.(?P<to>f16|bf16|f32).(?P<source>[su](?:8|16|32))")
def _from_integer(match: Match[str], o: Operands) -> str:
    value = as_type(match["source"], o[1])
    return f"{o[0]} = emu::encode(emu::Type::{match['to']}, {value}, {_suffixes(match[0])});"


@model(r"cvt.(?P<mode>r[nzmp])i(?:.sat)?.(?P<sign>[su])(?P<bits>8|16|32).(?P<source>f16|bf16|f32|f64)")
def _to_integer(match: Match[str], o: Operands) -> str:
    count = 2 ** int(match["bits"])
    least = -count // 2 if match["sign"] == "s" else 0
    how = f"emu::Type::{match['source']}, emu::Rounding::{match['mode']}, {least}.0, {least + count - 1}.0"
    return f"{o[0]} = emu::convert_to_integer({how}, {o[1]});"
