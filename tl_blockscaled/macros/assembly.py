"""Emits an atom's instruction, and the loads that widen its codes. Each C++ function is one such step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
import torch

from ..atoms import Atom, AtomOperand, find_atom, tcgen05, wgmma
from ..atoms.amd import is_amd
from ..atoms.operand import MATRIX_ROW_BYTES, REGISTER_BYTES
from ..layouts import Index
from .amd import assembly as amd
from .source import guarded, importing, note_archs

MMA_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float8_e4m3fn: "e4m3"}
"""TileLang's own MMAs know their operands by these names."""

_TILELANGS_OWN = find_atom("sm_120a", "nvfp4", "nvfp4")
_ACCUMULATORS = {"float32": ("float", "f"), "int32": ("int", "r")}

# Four codes, from byte `first` of the words on, to the low bits of a byte each.
_WIDEN = {
    4: """
__device__ __forceinline__ unsigned bs_widen4(const void* word, int first) {
  const unsigned pairs = __byte_perm(*(const unsigned*)word, 0, 0x4140 + 0x0101 * first);
  return (pairs | pairs << 4) & 0x0F0F0F0F;
}""",
    6: """
__device__ __forceinline__ unsigned bs_widen6(const void* low, const void* high, int first) {
  const unsigned dense = __funnelshift_r(*(const unsigned*)low, *(const unsigned*)high, 8 * first);
  const unsigned pairs = (dense & 0xFFFF) | (dense << 4 & 0xFFFF0000);
  return (pairs & 0x003F003F) | (pairs << 2 & 0x3F003F00);
}""",
}


@dataclass(frozen=True)
class Registers:
    """Names the registers of a local buffer or a fragment, from the one numbered `first` on."""

    buffer: Any
    first: int = 0

    @property
    def address(self) -> Any:
        return T.handle_add_byte_offset(self.buffer.data, self.first * REGISTER_BYTES)


@dataclass(frozen=True)
class ScaleWord:
    """Names an element of a local uint32 buffer, and the selectors that an issue reads it with."""

    word: Any
    byte_id: Index
    thread_id: Index


def check_is_for_a_warp(atom: Atom) -> None:
    if atom.kind in (wgmma.KIND, wgmma.PREPARED_KIND) or isinstance(atom, tcgen05.TensorAtom):
        raise ValueError(f"{atom} takes a whole warpgroup; make a Tile of it, and use BlockMma")


def declare_mma(atom: Atom) -> Any:
    """Gives a context that imports the C++ which `emit_mma` and `widen` call. See `importing`."""
    check_is_for_a_warp(atom)
    if is_amd(atom):
        return importing(note_archs(atom), amd.mma_source(atom))
    widths = sorted({side.type.bits for side in (atom.a, atom.b) if side.is_widened})
    functions = {f"bs_widen{bits}": _WIDEN[bits] for bits in widths}
    if atom != _TILELANGS_OWN:
        functions[_mma_name(atom)] = _mma_source(atom)
    return _importing(functions, note_archs(atom))


def emit_mma(atom: Atom, a: Registers, b: Registers, c: Registers, scales: Sequence[ScaleWord] = ()) -> None:
    """Emits one issue. `scales` has the word of A and then of B, for each operand that has scales."""
    selectors = [selector for scale in scales for selector in (scale.byte_id, scale.thread_id)]
    if is_amd(atom):
        words_and_bytes = [(scale.word, scale.byte_id) for scale in scales]
        call = amd.mma_call(atom, (c.address, a.address, b.address), words_and_bytes)
    elif atom == _TILELANGS_OWN:
        call = T.ptx_mma_block_scale(
            *(atom.accumulator, atom.shape_name, "row", "col", atom.kind, atom.scale_count),
            *(atom.a.type.name, atom.b.type.name, atom.a.format.scale.name),
            *(a.buffer.data, a.first, b.buffer.data, b.first, c.buffer.data, c.first),
            *(T.access_ptr(scale.word, "r") for scale in scales),
            *selectors,
        )
    else:
        words = (scale.word for scale in scales)
        call = T.call_extern("handle", _mma_name(atom), c.address, a.address, b.address, *words, *selectors)
    T.evaluate(call)


def widen(operand: AtomOperand, words: Sequence[Any], first: Index) -> Any:
    """Gives a register of `operand`, from packed codes that start at byte `first` of the words at `words`."""
    register = T.call_extern("uint32", f"bs_widen{operand.type.bits}", *words, first)
    return register << operand.type.shift if operand.type.shift else register


def declare_ldmatrix(operand: AtomOperand) -> Any:
    """Gives a context like that of `declare_mma`, which brings what `emit_widening_ldmatrix` calls."""
    return _importing({_ldmatrix_name(operand): _ldmatrix_source(operand)} if operand.is_widened else {})


def emit_ldmatrix(
    row: Any, into: Any, count: int, transposed: bool = False, skip: Index | None = None
) -> None:
    """Fills `count` registers from the element `into` on. This lane addresses `row`, plus `skip` bytes."""
    source, target = _ldmatrix_pointers(row, into, count)
    if skip is None:
        T.evaluate(T.ptx_ldmatrix(T.bool(transposed), count, source, target))
    else:
        # The intrinsic takes no address but an element's, so its wrapper is called by name.
        wrapper = f"tl::ptx_ldmatrix_x{count}{'_trans' * transposed}"
        T.evaluate(T.call_extern("handle", wrapper, T.handle_add_byte_offset(source, skip), target))


def emit_widening_ldmatrix(operand: AtomOperand, row: Any, into: Any) -> None:
    """Loads as `emit_ldmatrix` does, from padded rows of 16 packed codes. Codes land in the low bits."""
    pointers = _ldmatrix_pointers(row, into, operand.registers)
    T.evaluate(T.call_extern("handle", _ldmatrix_name(operand), *pointers))


def _ldmatrix_pointers(row: Any, into: Any, count: int) -> tuple[Any, Any]:
    items = MATRIX_ROW_BYTES * 8 // row.dtype.bits
    return T.access_ptr(row, "r", extent=items), T.access_ptr(into, "w", extent=count)


def _importing(functions: dict[str, str], note: str = "") -> Any:
    return importing(note, *(guarded(name, text) for name, text in functions.items()))


def _mma_name(atom: Atom) -> str:
    return f"bs_mma_{atom.name}"


def _mma_source(atom: Atom) -> str:
    c_type, c_constraint = _ACCUMULATORS[atom.accumulator]
    outputs = [f'"+{c_constraint}"((({c_type}*)c)[{i}])' for i in range(atom.c.elements)]
    groups = [
        [f'"r"(((const unsigned*){name})[{i}])' for i in range(side.registers)]
        for name, side in (("a", atom.a), ("b", atom.b))
    ]
    parameters = "void* c, const void* a, const void* b"
    if atom.is_scaled:
        parameters += ", unsigned a_word, unsigned b_word,\n"
        parameters += "    short a_byte, short a_thread, short b_byte, short b_thread"
        for name in "ab":
            groups += [[f'"r"({name}_word)'], [f'"h"({name}_byte)', f'"h"({name}_thread)']]
    c, a, b, *scales = _placeholders(outputs, *groups)
    inputs = ",\n        ".join(", ".join(group) for group in groups)
    return f"""
__device__ __forceinline__ void {_mma_name(atom)}(
    {parameters}) {{
  asm volatile("{atom.instruction} "
      "{", ".join((c, a, b, c, *scales))};"
      : {", ".join(outputs)}
      : {inputs});
}}"""


def _ldmatrix_name(operand: AtomOperand) -> str:
    return f"bs_ldmatrix_x{operand.registers}_b{operand.type.bits}"


def _ldmatrix_source(operand: AtomOperand) -> str:
    bits, count = operand.type.bits, operand.registers
    outputs = [f'"=r"(into[{i}])' for i in range(count)]
    return f"""
__device__ __forceinline__ void {_ldmatrix_name(operand)}(const void* row, unsigned* into) {{
  asm volatile("ldmatrix.sync.aligned.m8n16.x{count}.shared.b8x16.b{bits}x16_p{16 * (8 - bits)} "
      "{_placeholders(outputs)[0]}, [%{count}];"
      : {", ".join(outputs)}
      : "r"((unsigned)__cvta_generic_to_shared(row)) : "memory");
}}"""


def _placeholders(*groups: Sequence[str]) -> list[str]:
    """Spells each group of asm operands as a vector, such as "{%4, %5}"."""
    numbers = iter(range(sum(map(len, groups))))
    return ["{" + ", ".join(f"%{next(numbers)}" for _ in group) + "}" for group in groups]
