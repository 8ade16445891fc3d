"""Instructions that the four warps of a warpgroup execute together."""

from re import Match

from ..assembly import Operands
from .table import model, statement

_WGMMA = r"wgmma.mma_async.sync.aligned.m64n(?P<n>\d+)"


def _wgmma(match: Match[str], o: Operands) -> str:
    n, in_registers = int(match["n"]), o.texts[1].startswith("{")
    if n % 8 or not 8 <= n <= 256:
        raise ValueError("no such shape")
    # Integers have no signs to give, only 16-bit types can be transposed, and A in registers cannot.
    a_sign, b_sign = (1, 1) if match["c"] == "s32" else (o[4], o[5])
    transposed = ["0"] * 2
    if match["a"] in ("f16", "bf16"):
        transposed = ["0", o[6]] if in_registers else [o[6], o[7]]
    types = ", ".join(f"emu::Type::{match[each]}" for each in "abc")
    shape = f"{n}, {types}, bool({transposed[0]}), bool({transposed[1]}), int({a_sign}) != int({b_sign})"
    d = f"{{nullptr, {o.places(0, n // 4 if match['c'] == 'f16' else n // 2)}}}"
    a = f"{{nullptr, {o.places(1, 4)}}}, 0" if in_registers else f"{{}}, {o[1]}"
    return f"emu::wgmma({{{shape}}}, {{{d}, {a}, {o[2]}, bool({o[3]}), __builtin_frame_address(0)}});"


model(rf"{_WGMMA}k8.(?P<c>f32).(?P<a>tf32).(?P<b>tf32)")(_wgmma)
model(rf"{_WGMMA}k16.(?P<c>f32|f16).(?P<a>f16).(?P<b>f16)")(_wgmma)
model(rf"{_WGMMA}k16.(?P<c>f32).(?P<a>bf16).(?P<b>bf16)")(_wgmma)
model(rf"{_WGMMA}k32.(?P<c>f32|f16).(?P<a>e4m3|e5m2).(?P<b>e4m3|e5m2)")(_wgmma)
model(rf"{_WGMMA}k32.(?P<c>s32).(?P<a>[su]8).(?P<b>[su]8)")(_wgmma)

statement(r"wgmma.fence.sync.aligned", "")
statement(r"wgmma.commit_group.sync.aligned", "emu::wgmma_commit();")
statement(r"wgmma.wait_group.sync.aligned", "emu::wgmma_wait({0});")
statement(r"setmaxnreg.(?:inc|dec).sync.aligned.u32", "emu::set_max_registers({0});")
