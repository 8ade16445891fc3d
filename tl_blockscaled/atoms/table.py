"""Every atom, and the ways to look them up."""

from collections.abc import Iterable, Sequence

import torch

from ..formats import FORMATS, Format, get_format
from ..formats.format import checked_name
from . import amd, nvidia, wgmma
from .atom import Atom

OperandName = str | Format | torch.dtype

ATOMS: tuple[Atom, ...] = (*nvidia.ATOMS, *amd.ATOMS)

_PLAIN_TYPES = dict.fromkeys(side.type for atom in ATOMS if not atom.is_scaled for side in (atom.a, atom.b))
# float32 is no name for tf32, which drops 13 of its bits.
_BY_DTYPE = {type.dtype: type.name for type in _PLAIN_TYPES if type.name != "tf32"}
_ALIASES = _BY_DTYPE | {"fp16": "f16"}
_NAMES = (*(type.name for type in _PLAIN_TYPES), *FORMATS)


def family_of(atom: Atom) -> str:
    """Names the kind of tensor core that an atom is for. Each kind has its own tiles and macros."""
    return "waves" if amd.is_amd(atom) else "wgmma" if atom.kind == wgmma.KIND else "mma.sync"


def find_atoms(
    arch: str | None = None,
    a: OperandName | None = None,
    b: OperandName | None = None,
    *,
    shape: Sequence[int] | None = None,
    kind: str | None = None,
) -> tuple[Atom, ...]:
    """The atoms that match all that is given, which may be none. `shape` is (m, n, k).

    A format such as "mxfp8" means an operand with scales; a type such as "e4m3" or `torch.float16`, without.
    """
    return _matching(ATOMS, arch, a, b, shape, kind)


def _matching(
    atoms: Iterable[Atom],
    arch: str | None,
    a: OperandName | None,
    b: OperandName | None,
    shape: Sequence[int] | None,
    kind: str | None,
) -> tuple[Atom, ...]:
    a_name, b_name = (None if operand is None else _name_of(operand) for operand in (a, b))
    return tuple(
        atom
        for atom in atoms
        if arch in (None, *atom.archs)
        and a_name in (None, atom.a.name)
        and b_name in (None, atom.b.name)
        and (shape is None or tuple(shape) == atom.shape)
        and kind in (None, atom.kind)
    )


def find_atom(
    arch: str, a: OperandName, b: OperandName, *, shape: Sequence[int] | None = None, kind: str | None = None
) -> Atom:
    """The instruction with which `arch` multiplies `a` by `b`. Of several, one with the deepest K.

    Hopper has none for formats. There it is a wgmma atom, which only a `Tile` takes: its `BlockMma` decodes.
    It does the same on AMD, for any block-scaled formats that no instruction there takes as they are.
    """
    decoding = (*wgmma.ATOMS, *_amd_decoding(arch, a, b))
    a, b = _name_of(a), _name_of(b)
    if found := _matching((*ATOMS, *decoding), arch, a, b, shape, kind):
        return found[0]
    wanted = "".join(f" with {key}={value!r}" for key, value in (("shape", shape), ("kind", kind)) if value)
    raise ValueError(f"no atom multiplies {a} by {b} on {arch!r}{wanted}; {_nearest(arch, a, b)}")


def _amd_decoding(arch: str, a: OperandName, b: OperandName) -> list[Atom]:
    def kind_of(operand: OperandName) -> Format | str:
        name = _name_of(operand)
        if isinstance(operand, Format):
            return operand.for_kernels
        return get_format(name) if name in FORMATS else name

    def has_blocks(kind: Format | str) -> bool:
        return isinstance(kind, Format) and not kind.per_row

    left, right = kind_of(a), kind_of(b)
    takes_left = has_blocks(left) or left in amd.PLAIN_ACTIVATIONS
    if arch in amd.ARCHS and takes_left and isinstance(right, Format) and has_blocks(right):
        return [amd.decoding_atom(arch, left, right)]
    return []


def _nearest(arch: str, a: str, b: str) -> str:
    if others := _matching((*ATOMS, *wgmma.ATOMS), arch, a, b, None, None):
        return "there is " + _listed((f"kind={atom.kind!r} at shape={atom.shape}" for atom in others), "and")
    hints = []
    if others := _matching((*ATOMS, *wgmma.ATOMS), arch, a, None, None, None):
        hints.append(f"{a} goes with " + _listed((atom.b.name for atom in others), "or"))
    if others := _matching((*ATOMS, *wgmma.ATOMS), None, a, b, None, None):
        hints.append(
            f"there is {a} x {b} on " + _listed((name for atom in others for name in atom.archs), "and")
        )
    if hints:
        return "; ".join(hints)
    if others := find_atoms(arch):
        return "its atoms take " + _listed((atom.a.name for atom in others), "or")
    return "there are atoms for " + _listed((name for atom in ATOMS for name in atom.archs), "and")


def _listed(names: Iterable[str], conjunction: str) -> str:
    *most, last = dict.fromkeys(names)
    return f"{', '.join(most)} {conjunction} {last}" if most else last


def _name_of(operand: OperandName) -> str:
    if not isinstance(operand, OperandName):
        raise TypeError(f"an operand is a Format, a torch.dtype or a name such as 'f16', not {operand!r}")
    if isinstance(operand, Format):
        return checked_name(operand.for_kernels)
    name = str(operand).lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in _NAMES:
        raise ValueError(f"unknown operand type {operand!r}; choose from {', '.join(_NAMES)}")
    return name
