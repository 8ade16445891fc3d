"""Wraps an AMD atom's instruction in a C++ function around the compiler's builtin."""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T
from tvm.tirx import IntImm

from ...atoms import Atom, AtomOperand
from ...atoms.amd import MFMA_FORMATS, NO_SCALES, RDNA4, SCALED_MFMA
from ...atoms.operand import REGISTER_BYTES
from ...layouts import Index
from ..source import by_vendor, guarded

_SCALED_REGISTERS = 8
"""The builtin takes this many registers of codes, whatever the format."""
_FORMAT_NUMBERS = {format.element.name: number for number, format in enumerate(MFMA_FORMATS)}


def mma_source(atom: Atom) -> str:
    """Gives the atom's guarded C++ function. Atoms that differ only in what a tile decodes share it."""
    is_scaled = atom.instruction == SCALED_MFMA
    builtin = f"__builtin_amdgcn_{atom.instruction.removeprefix('v_')}"
    if is_scaled:
        formats = ", ".join(str(_FORMAT_NUMBERS[side.type.name]) for side in (atom.a, atom.b))
        others = f", {formats}, a_byte, a_word, b_byte, b_word"
    elif RDNA4 in atom.archs:
        builtin, others = f"{builtin}_w32_gfx12", ""
    else:
        others = ", 0, 0, 0"
    registers = _SCALED_REGISTERS if is_scaled else atom.a.registers
    text = f"""
{"template <int a_byte, int b_byte> " * is_scaled}__device__ __forceinline__ void {_name(atom)}(
    void* c, const void* a, const void* b{", int a_word, int b_word" * is_scaled}) {{
  typedef int Codes __attribute__((vector_size({REGISTER_BYTES * registers})));
  typedef float Sums __attribute__((vector_size({REGISTER_BYTES * atom.c.elements})));
  Sums sums;
  __builtin_memcpy(&sums, c, sizeof sums);
  sums = {builtin}(
      {_vector("a", atom.a)},
      {_vector("b", atom.b)},
      sums{others});
  __builtin_memcpy(c, &sums, sizeof sums);
}}"""
    return guarded(_name(atom), by_vendor(text))


def mma_call(atom: Atom, addresses: Sequence[Any], scales: Sequence[tuple[Any, Index]]) -> Any:
    """Calls the atom on C, A and B at `addresses`. `scales` has a word and byte id per scaled operand."""
    if atom.instruction != SCALED_MFMA:
        return T.call_extern("handle", _name(atom), *addresses)
    given, words, bytes = iter(scales), [], []
    for side in (atom.a, atom.b):
        word, byte_id = next(given) if side.scaling else (T.uint32(NO_SCALES), 0)
        if not isinstance(byte_id, int | IntImm):
            raise TypeError(
                f"op_sel is part of the instruction, so a byte id must be an int, not {byte_id}; "
                "loop in Python, over tuple(range(n))"
            )
        words.append(word)
        bytes.append(int(byte_id))
    return T.call_extern("handle", f"{_name(atom)}<{bytes[0]}, {bytes[1]}>", *addresses, *words)


def _name(atom: Atom) -> str:
    return f"bs_mma_{atom.shape_name}_{atom.a.type.name}_{atom.b.type.name}"


def _vector(name: str, operand: AtomOperand) -> str:
    return f"Codes{{{', '.join(f'((const int*){name})[{i}]' for i in range(operand.registers))}}}"
