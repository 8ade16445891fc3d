"""Gathers every atom, and looks them up."""

from collections.abc import Iterable, Sequence

import torch

from ..formats import FORMATS, Format, get_format
from ..formats.format import checked_name
from . import amd, decoding, nvidia, tcgen05, wgmma
from .atom import Atom

OperandName = str | Format | torch.dtype

ATOMS: tuple[Atom, ...] = (*nvidia.ATOMS, *amd.ATOMS)
_FOR_TILES = (*ATOMS, *wgmma.ATOMS, *tcgen05.ATOMS)

_PLAIN_TYPES = dict.fromkeys(side.type for atom in ATOMS if not atom.is_scaled for side in (atom.a, atom.b))
# float32 is no name for tf32, which drops 13 of its bits.
_BY_DTYPE = {type.dtype: type.name for type in _PLAIN_TYPES if type.name != "tf32"}
_ALIASES = _BY_DTYPE | {"fp16": "f16"}
_NAMES = (*(type.name for type in _PLAIN_TYPES), *FORMATS)


def family_of(atom: Atom) -> str:
    """Names the kind of tensor core that an atom is for. Each kind has its own tiles and macros."""
    if amd.is_amd(atom) or atom.kind == decoding.KIND:
        return "waves"
    if isinstance(atom, tcgen05.TensorAtom):
        return tcgen05.FAMILY
    return atom.kind if atom.kind in (wgmma.KIND, wgmma.PREPARED_KIND) else "mma.sync"


def find_atoms(
    arch: str | None = None,
    a: OperandName | None = None,
    b: OperandName | None = None,
    *,
    shape: Sequence[int] | None = None,
    kind: str | None = None,
) -> tuple[Atom, ...]:
    """Lists the atoms of `ATOMS` that match all that is given. There may be none.

    `shape` is (m, n, k). A format such as "mxfp8" means an operand with block scales, and a type such as
    "e4m3" or `torch.float16` means one without.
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
    arch: str,
    a: OperandName,
    b: OperandName,
    *,
    shape: Sequence[int] | None = None,
    kind: str | None = None,
    prepared: bool = False,
    transpose_b: bool = False,
) -> Atom:
    """Finds the instruction with which `arch` multiplies `a` by `b`. Of several, it takes the deepest K.

    An operand is a format such as "nvfp4", or a plain type such as "bf16". `shape` and `kind` choose among
    several atoms. Where no instruction takes the formats as they are, the result is an atom for a `Tile`
    alone, whose `BlockMma` decodes them exactly. `kind="decoding"` asks for that on any GPU.

    `prepared` says that B is weights, which `mma.b.arguments` may repack where that is faster. With
    `transpose_b`, B lies in memory as [K, N], quantized along N.
    """
    kinds = _kind_of(a), _kind_of(b)
    must_decode = transpose_b or kind == decoding.KIND
    is_as_stored = not must_decode and all(each.is_built_in for each in kinds if isinstance(each, Format))
    names = str(kinds[0]), str(kinds[1])
    found = list(_matching(_FOR_TILES, arch, *names, None, None)) if is_as_stored else []
    if prepared and not must_decode and (repacked := wgmma.prepared_atom(arch, *kinds)):
        found = [repacked]
    elif not found and (decoded := decoding.find(arch, *kinds, transpose_b, must_decode)):
        found = [decoded]
    if found := list(_matching(found, None, None, None, shape, kind)):
        return found[0]
    options = (("shape", shape), ("kind", kind), ("transpose_b", transpose_b))
    wanted = "".join(f" with {key}={value!r}" for key, value in options if value)
    are_known = set(names) <= set(_NAMES)
    hint = (
        _nearest(arch, *names) if are_known else "a format of your own goes with bf16 on a GPU that we serve"
    )
    if isinstance(kinds[0], Format) and decoding.find(arch, kinds[1], kinds[0], False, False) and not wanted:
        hint += f"; there is {names[1]} by {names[0]}"
    raise ValueError(f"no atom multiplies {names[0]} by {names[1]} on {arch!r}{wanted}; {hint}")


def _kind_of(operand: OperandName) -> decoding.Kind:
    if isinstance(operand, Format):
        return operand.for_kernels
    return get_format(name) if (name := _name_of(operand)) in FORMATS else name


def _nearest(arch: str, a: str, b: str) -> str:
    if others := _matching(_FOR_TILES, arch, a, b, None, None):
        return "there is " + _listed((f"kind={atom.kind!r} at shape={atom.shape}" for atom in others), "and")
    hints = []
    if others := _matching(_FOR_TILES, arch, a, None, None, None):
        hints.append(f"{a} goes with " + _listed((atom.b.name for atom in others), "or"))
    if others := _matching(_FOR_TILES, None, a, b, None, None):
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
