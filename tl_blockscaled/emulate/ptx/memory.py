"""Loads, stores, atomics and asynchronous copies."""

from re import Match

from ..assembly import Operands
from .arithmetic import as_type
from .table import model, statement

_SPACE = r"(?P<space>global|shared::cluster|shared)(?:::cta)?"
_HINT = r"nc|ca|cg|cs|lu|cv|wb|wt|weak|L[12]::\w+"
_ORDER = r"volatile|relaxed|acquire|release|acq_rel|cta|cluster|gpu|sys"
_QUALIFIERS = rf"(?:.(?:{_SPACE}|{_HINT}|{_ORDER}))*"
_TYPE = r"(?P<type>[subf](?P<bits>8|16|32|64))"
_COMBINATIONS = {"and": "bit_and", "or": "bit_or", "xor": "bit_xor"}


def _space(match: Match[str]) -> str:
    return f"emu::Space::{(match['space'] or 'generic').removeprefix('shared::')}"


@model(rf"(?:ld|st){_QUALIFIERS}(?:.v(?P<count>[248]))?.{_TYPE}")
def _move(match: Match[str], o: Operands) -> str:
    count, loads = int(match["count"] or 1), match[0].startswith("ld")
    place = f"{_space(match)}, {o[int(loads)]}, {int(match['bits']) // 8}, {count}"
    if not loads:
        return f"emu::store({place}, {o.array(1, count)});"
    values = o.array(0, count, written=True)
    polls = any(order in match[0] for order in ("volatile", "relaxed", "acquire"))
    extend = f" for (emu::Reg &each : {values}) each = {as_type(match['type'], 'each')};"
    return f"emu::load({place}, {values}, {int(polls)});{extend if match['type'][0] == 's' else ''}"


@model(
    rf"(?P<name>atom|red)(?:.(?:{_SPACE}|{_ORDER}|noftz|(?P<how>add|min|max|and|or|xor|exch|cas)))+.{_TYPE}"
)
def _atomic(match: Match[str], o: Operands) -> str:
    first = int(match["name"] == "atom")
    how, type = (
        _COMBINATIONS.get(match["how"], match["how"]),
        {"s": "s32", "f": match["type"]}.get(match["type"][0], "u8"),
    )
    what = f"emu::Combine::{how}, emu::Type::{type}, {int(match['bits']) // 8}"
    swap = o[first + 2] if how == "cas" else 0
    call = f"emu::atomic({_space(match)}, {o[first]}, {what}, {o[first + 1]}, {swap});"
    return f"{o[0]} = {call}" if first else call


statement(r"cvta.to.shared.u64", "{0} = emu::to_shared((void *){1});")
statement(r"cvta.shared.u64", "{0} = emu::Reg(emu::from_shared({1}));")
statement(r"cvta(?:.to)?.global.u64", "{0} = {1};")
statement(r"mapa.shared::cluster.u(?:32|64)", "{0} = emu::map_to_rank(emu::Space::cluster, {1}, {2});")
statement(r"mapa.u64", "{0} = emu::map_to_rank(emu::Space::generic, {1}, {2});")
statement(r"prefetch(?:.[\w:]+)+", "")


@model(r"cp.async.c[ag].shared(?:::cta)?.global(?:.L2::\d+B)?")
def _cp_async(match: Match[str], o: Operands) -> str:
    return f"emu::cp_async({o[0]}, {o[1]}, {o[2]}, {o[len(o) - 1]});"


statement(
    r"st.async(?:.weak)?.shared::cluster.mbarrier::complete_tx::bytes.[subf]32",
    "emu::store_async({0}, {1}, {2});",
)
statement(r"cp.async.commit_group", "emu::cp_async_commit();")
statement(r"cp.async.wait_group", "emu::cp_async_wait({0});")
statement(r"cp.async.wait_all", "emu::cp_async_commit(); emu::cp_async_wait(0);")
statement(r"cp.async.mbarrier.arrive.noinc.shared(?:::cta)?.b64", "emu::cp_async_arrive({0}, true);")
statement(r"cp.async.mbarrier.arrive.shared(?:::cta)?.b64", "emu::cp_async_arrive({0}, false);")

_CACHE_HINT = r"(?:.L2::cache_hint)?"
_INWARDS = (
    r"(?:cta_group::1.)?shared::(?:cta|cluster).global(?:.tile)?.mbarrier::complete_tx::bytes"
    rf"(?P<multicast>.multicast::cluster)?(?:.cta_group::1)?{_CACHE_HINT}"
)
_OUTWARDS = rf"global.shared::cta(?:.tile)?.bulk_group{_CACHE_HINT}"
statement(rf"cp.async.bulk.{_OUTWARDS}", "emu::bulk_store({0}, {1}, {2});")
statement(rf"cp.async.bulk.prefetch.L2.global{_CACHE_HINT}", "emu::prefetch({0}, {1});")
statement(r"cp.async.bulk.commit_group", "emu::bulk_commit();")
statement(r"cp.async.bulk.wait_group(?:.read)?", "emu::bulk_wait({0});")


@model(rf"cp.async.bulk.{_INWARDS}")
def _bulk_load(match: Match[str], o: Operands) -> str:
    return f"emu::bulk_load({o[0]}, {o[1]}, {o[2]}, {o[3]}, {o[4] if match['multicast'] else 0});"


@model(rf"cp.async.bulk.tensor.(?P<rank>[1-5])d.{_INWARDS}")
def _tensor_load(match: Match[str], o: Operands) -> str:
    box, ranks = o.array(1, int(match["rank"]) + 1), o[3] if match["multicast"] else 0
    return f"emu::tensor_load({match['rank']}, {o[0]}, {box}, {o[2]}, {ranks});"


@model(rf"cp.async.bulk.tensor.(?P<rank>[1-5])d.{_OUTWARDS}")
def _tensor_store(match: Match[str], o: Operands) -> str:
    return f"emu::tensor_store({match['rank']}, {o.array(0, int(match['rank']) + 1)}, {o[1]});"
