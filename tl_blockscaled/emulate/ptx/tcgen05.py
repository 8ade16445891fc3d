"""Tensor memory and its instructions, for one block at a time."""

from re import Match

from ..assembly import Operands
from .table import BLACKWELL, model, statement

_ONE_BLOCK = "cta_group::1"
_PLAIN_KIND = "kind::(?P<kind>f16|tf32|f8f6f4|i8)"
_ARCH = "emu::ARCH"
_REGISTERS = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4, "16x32bx2": 1}
"""For each repetition of a shape."""
_SCALES: dict[str, dict[str | None, int]] = {
    # By kind and suffix, the scales of one row.
    "mxf8f6f4": {None: 1, "block32": 1, "scale_vec::1X": 1},
    "mxf4": {None: 2, "block32": 2, "scale_vec::2X": 2},
    "mxf4nvf4": {"block32": 2, "scale_vec::2X": 2, "block16": 4, "scale_vec::4X": 4},
}

_WARP = f"{_ONE_BLOCK}.sync.aligned"
statement(rf"tcgen05.alloc.{_WARP}.shared::cta.b32", "emu::tensor_allocate({0}, {1});", BLACKWELL)
statement(rf"tcgen05.alloc.{_WARP}.b32", "emu::tensor_allocate(emu::to_shared((void *){0}), {1});", BLACKWELL)
statement(rf"tcgen05.dealloc.{_WARP}.b32", "emu::tensor_deallocate({0}, {1});", BLACKWELL)
statement(rf"tcgen05.relinquish_alloc_permit.{_WARP}", "emu::tensor_relinquish();", BLACKWELL)
statement(r"tcgen05.wait::ld.sync.aligned", "emu::tensor_wait(false);", BLACKWELL)
statement(r"tcgen05.wait::st.sync.aligned", "emu::tensor_wait(true);", BLACKWELL)
statement(r"tcgen05.fence::(?:before|after)_thread_sync", "", BLACKWELL)


@model(
    rf"tcgen05.(?P<how>ld|st).sync.aligned(?:.(?:(?P<shape>{'|'.join(_REGISTERS)})"
    r"|x(?P<count>1|2|4|8|16|32|64|128)|(?P<packed>(?:un)?pack::16b)))+.b32",
    BLACKWELL,
)
def _transfer(match: Match[str], o: Operands) -> str:
    if not match["shape"] or not match["count"]:
        raise ValueError("no such instruction")
    stores, halved = match["how"] == "st", match["shape"] == "16x32bx2"
    count = int(match["count"]) * _REGISTERS[match["shape"]]
    if count > 128 or len(o) != 2 + halved:
        raise ValueError("no such instruction")
    address = int(not stores)
    values = o.array(len(o) - 1 if stores else 0, count, written=not stores)
    form = f"emu::TensorShape::s{match['shape']}, {int(stores)}, {int(bool(match['packed']))}"
    half_offset = o[address + 1] if halved else 0
    return f"emu::tensor_transfer({{{form}, unsigned({half_offset})}}, {o[address]}, {count}, {values});"


def _copy(match: Match[str], o: Operands) -> str:
    return f"emu::tensor_copy({match['rows']}, {match['bits']}, {o[0]}, {o[1]}, {_ARCH});"


model(rf"tcgen05.cp.{_ONE_BLOCK}.(?P<rows>32)x(?P<bits>128)b.warpx4", BLACKWELL)(_copy)
model(rf"tcgen05.cp.{_ONE_BLOCK}.(?P<rows>128)x(?P<bits>128|256)b", BLACKWELL)(_copy)


def _product(kind: str, o: Operands, rest: str) -> str:
    a = f".a_in_tensor_memory = {int(o.texts[1].startswith('['))}, .a = {o[1]}"
    operands = f".d = unsigned({o[0]}), {a}, .b = {o[2]}, .form = unsigned({o[3]}), {rest}"
    return f"emu::tensor_product({{.kind = emu::TensorKind::{kind}, .arch = {_ARCH}, {operands}}});"


@model(rf"tcgen05.mma.{_ONE_BLOCK}.{_PLAIN_KIND}", BLACKWELL)
def _plain_product(match: Match[str], o: Operands) -> str:
    has_mask = o.texts[4].startswith("{")
    if len(o) != 5 + has_mask:
        raise ValueError("D is scaled")
    mask = " | ".join(o.items(4)) if has_mask else 0
    return _product(
        match["kind"], o, f".accumulates = bool({o[len(o) - 1]}), .masks = bool(unsigned({mask}))"
    )


@model(rf"tcgen05.mma.ws.{_ONE_BLOCK}.{_PLAIN_KIND}", BLACKWELL)
def _weight_stationary_product(match: Match[str], o: Operands) -> str:
    masks = o[5] if len(o) > 5 else 0
    return _product(match["kind"], o, f".accumulates = bool({o[4]}), .masks = bool({masks}), .keeps_b = true")


@model(
    rf"tcgen05.mma.{_ONE_BLOCK}.kind::(?P<kind>{'|'.join(_SCALES)}).block_scale"
    r"(?:.(?P<block>block16|block32|scale_vec::[124]X))?",
    BLACKWELL,
)
def _scaled_product(match: Match[str], o: Operands) -> str:
    scales = _SCALES[match["kind"]].get(match["block"])
    if scales is None or len(o) != 7:
        raise ValueError("no such instruction")
    addresses = f".a_scales = unsigned({o[4]}), .b_scales = unsigned({o[5]})"
    return _product(match["kind"], o, f".accumulates = bool({o[6]}), .scales = {scales}, {addresses}")


@model(
    rf"tcgen05.commit.{_ONE_BLOCK}.mbarrier::arrive::one(?P<shared>.shared::cluster)?"
    r"(?P<multicast>.multicast::cluster)?.b64",
    BLACKWELL,
)
def _commit(match: Match[str], o: Operands) -> str:
    space, ranks = "cluster" if match["shared"] else "generic", o[1] if match["multicast"] else 0
    return f"emu::tensor_commit(emu::Space::{space}, {o[0]}, uint16_t({ranks}));"
