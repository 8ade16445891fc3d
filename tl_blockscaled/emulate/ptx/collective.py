"""Instructions that several threads take part in: the matrix ones, shuffles and barriers."""

from re import Match

from ..assembly import Operands
from .table import BLACKWELL, model, statement

_F8F6F4 = "e4m3|e5m2|e3m2|e2m3|e2m1"
_PLAIN_BITS = {"tf32": 32, "f16": 16, "bf16": 16, "s4": 4, "u4": 4}
_SCALED_KINDS = {
    # (kind, k, scales in a row, their type): the element types.
    ("mxf4nvf4", 64, 4, "ue4m3"): "e2m1",
    ("mxf4nvf4", 64, 4, "ue8m0"): "e2m1",
    ("mxf4nvf4", 64, 2, "ue8m0"): "e2m1",
    ("mxf4", 64, 2, "ue8m0"): "e2m1",
    ("mxf8f6f4", 32, 1, "ue8m0"): _F8F6F4,
}
_DEFAULT_SCALES = {"mxf4": 2, "mxf8f6f4": 1}
_MMA = r"mma.sync.aligned(?:.kind::\w+)?(?:.block_scale)?(?:.scale_vec::\dX)?.m16n8k(?P<k>\d+).row.col"


def _mma(
    o: Operands, k: int, bits: int, types: tuple[str, str, str], scaling: str = "", scales: str = ""
) -> str:
    if k * bits not in (128, 256):
        raise ValueError("no such shape")
    sums = 2 if types[2] == "f16" else 4
    shape = f"{k}, {bits}, {', '.join(f'emu::Type::{each}' for each in types)}{scaling}"
    registers = (
        o.array(0, sums, written=True),
        o.array(1, k * bits // 64),
        o.array(2, k * bits // 128),
        o.array(3, sums),
    )
    return f"emu::mma({{{shape}}}, {{{', '.join(registers)}{scales}}});"


@model(
    rf"{_MMA}(?:.kind::\w+)?(?:.block_scale)?(?:.scale_vec::\dX)?"
    rf".f32.(?P<a>{_F8F6F4}).(?P<b>{_F8F6F4}).f32.(?P<scale>ue4m3|ue8m0)",
    BLACKWELL,
)
def _scaled_mma(match: Match[str], o: Operands) -> str:
    named = dict(part.split("::") for part in match[0].split(".") if "::" in part)
    kind, k = named.get("kind", ""), int(match["k"])
    scales = int(named["scale_vec"][0]) if "scale_vec" in named else _DEFAULT_SCALES.get(kind, 0)
    elements = _SCALED_KINDS.get((kind, k, scales, match["scale"]), "").split("|")
    if match["a"] not in elements or match["b"] not in elements or ".block_scale" not in match[0]:
        raise ValueError("no such instruction")
    words = f", {o[4]}, {o[6]}, {o.array(5, 2)}, {o.array(7, 2)}"
    return _mma(
        o, k, 256 // k, (match["a"], match["b"], "f32"), f", {scales}, emu::Type::{match['scale']}", words
    )


def _plain_mma(match: Match[str], o: Operands) -> str:
    return _mma(o, int(match["k"]), _PLAIN_BITS.get(match["a"], 8), (match["a"], match["b"], match["c"]))


_PLAIN = r"mma.sync.aligned.m16n8k(?P<k>\d+).row.col"
model(rf"{_PLAIN}.(?P<c>f32|f16).(?P<a>tf32|f16|bf16).(?P<b>(?P=a)).(?P=c)")(_plain_mma)
model(rf"{_PLAIN}.(?P<c>f32|f16).(?P<a>e4m3|e5m2).(?P<b>e4m3|e5m2).(?P=c)")(_plain_mma)
model(rf"{_PLAIN}.(?P<c>s32).(?P<a>[su](?P<bits>[48])).(?P<b>[su](?P=bits)).s32")(_plain_mma)
model(
    rf"(?=\S*kind::f8f6f4){_MMA}(?:.kind::f8f6f4)?.(?P<c>f32).(?P<a>{_F8F6F4}).(?P<b>{_F8F6F4}).f32",
    BLACKWELL,
)(_plain_mma)

_MATRICES = r"(?:.(?:sync|aligned|{}|x(?P<count>[124])|shared(?:::cta)?))+"


def _shared_address(match: Match[str], address: str) -> str:
    return address if ".shared" in match[0] else f"emu::to_shared((void *){address})"


@model(rf"ldmatrix{_MATRICES.format('m8n8|trans')}.b(?P<bits>16)")
@model(rf"ldmatrix{_MATRICES.format('m8n16')}.b8x16.b(?P<bits>4)x16_p64", BLACKWELL)
@model(rf"ldmatrix{_MATRICES.format('m8n16')}.b8x16.b(?P<bits>6)x16_p32", BLACKWELL)
def _ldmatrix(match: Match[str], o: Operands) -> str:
    count, transposed, bits = int(match["count"]), int(".trans" in match[0]), match["bits"]
    values = o.array(0, count, written=True)
    return f"emu::ldmatrix({count}, {transposed}, {bits}, {values}, {_shared_address(match, o[1])});"


@model(rf"stmatrix{_MATRICES.format('m8n8|trans')}.b16")
def _stmatrix(match: Match[str], o: Operands) -> str:
    count, transposed = int(match["count"]), int(".trans" in match[0])
    return f"emu::stmatrix({count}, {transposed}, {_shared_address(match, o[0])}, {o.array(1, count)});"


statement(
    r"shfl.sync.(?P<mode>idx|up|down|bfly).b32",
    "{0} = emu::shuffle(emu::Shuffle::{mode}, {4}, {1}, {2}, 32 - ({3} >> 8 & 31));",
)
statement(r"vote.sync.ballot.b32", "{0} = emu::ballot({2}, {1});")
statement(r"vote.sync.any.pred", "{0} = emu::ballot({2}, {1}) != 0;")
statement(r"vote.sync.all.pred", "{0} = emu::ballot({2}, !{1}) == 0;")
statement(
    r"redux.sync.(?P<how>add|min|max).(?P<sign>[su])32",
    "{0} = emu::reduce_warp(emu::Combine::{how}, '{sign}' == 's', {2}, {1});",
)
statement(r"bar.warp.sync", "emu::sync_warp({0});")


@model(r"elect.sync")
def _elect(match: Match[str], o: Operands) -> str:
    leader, elected = o.items(0)
    return f"{elected} = emu::elect({o[1]}); {leader} = __builtin_ctz({o[1]});"


@model(r"(?:bar|barrier)(?:.cta)?.(?P<how>sync|arrive)(?:.aligned)?")
def _barrier(match: Match[str], o: Operands) -> str:
    return f"emu::barrier({o[0]}, {o[1] if len(o) > 1 else 0}, {int(match['how'] == 'sync')}, false);"


statement(r"barrier.cluster.arrive(?:.release|.relaxed)?(?:.aligned)?", "emu::cluster_arrive();")
statement(r"barrier.cluster.wait(?:.acquire)?(?:.aligned)?", "emu::cluster_wait();")

_ORDER = r"(?:.(?:release|acquire|relaxed|cta|cluster))*"
statement(rf"mbarrier.init{_ORDER}.shared(?:::cta)?.b64", "emu::mbarrier_init({0}, {1});")
statement(
    rf"mbarrier.(?:try|test)_wait(?:.parity)?{_ORDER}.shared(?:::cta)?.b64",
    "{0} = emu::mbarrier_try_wait({1}, {2});",
)


@model(
    rf"mbarrier.(?P<how>arrive|expect_tx|arrive.expect_tx){_ORDER}.shared(?:::cta|::(?P<space>cluster))?.b64"
)
def _arrive(match: Match[str], o: Operands) -> str:
    space = f"emu::Space::{match['space'] or 'shared'}"
    if match["how"] == "expect_tx":
        return f"emu::mbarrier_expect({space}, {o[0]}, {o[1]});"
    if match["how"] == "arrive":
        return f"{o[0]} = emu::mbarrier_arrive({space}, {o[1]}, {o[2] if len(o) > 2 else 1});"
    return (
        f"emu::mbarrier_expect({space}, {o[1]}, {o[2]}); {o[0]} = emu::mbarrier_arrive({space}, {o[1]}, 1);"
    )


statement(
    r"fence.proxy.async(?:.shared::(?:cta|cluster)|::generic.release.sync_restrict::shared::cta.cluster)?",
    "emu::fence_proxy_async();",
)
# These order memory or share out time, neither of which the emulator has a notion of.
statement(r"(?:fence|membar|griddepcontrol|nanosleep|mbarrier.inval)(?:.[\w:]+)+", "")
statement(r"trap", 'emu::trap("traps");')
