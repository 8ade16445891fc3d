"""Every warp-wide MMA, with every selector, on operands whose sums are exact."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import tilelang.language as T
import torch

from ...atoms import Atom, AtomOperand, find_atoms
from ...atoms.amd import is_amd
from ...formats import unpack_codes
from ...macros import WarpMma
from ...testing import assert_matches, distinct_operands
from .check import Check, Place

_ROWS = 32
"""A and B have this many rows, which is enough to use every thread id."""
_WORD_SCALES = 8
"""The most blocks that a warp's scale words span."""
_INTEGER_RANGES = {"i8": (-128, 128), "u8": (0, 256)}


def checks(place: Place) -> Iterator[Check]:
    """Atoms of one kind and one A share a kernel, which saves compiling."""
    groups = defaultdict(list)
    for atom in find_atoms(place.arch):
        # A `linear` check has the MFMA with scales on one side only.
        if bool(atom.a.scaling) == bool(atom.b.scaling):
            groups[f"{atom.kind}, {atom.a.name} first"].append(atom)
    for name, atoms in groups.items():
        yield Check(f"atoms {name}", partial(_check, atoms))


def _check(atoms: Sequence[Atom], place: Place) -> str:
    width = max(_steps(atom) * atom.k for atom in atoms)
    cases = [_operands(atom, width, seed) for seed, atom in enumerate(atoms)]
    inputs = [torch.cat([case[0][part] for case in cases]).to(place.device) for part in range(4)]
    out = torch.full((_ROWS * len(atoms), _ROWS), torch.nan, device=place.device)
    place.target.build(_kernel(atoms, width))(*inputs, out)
    for atom, product, (_, expected, operands) in zip(atoms, out.cpu().split(_ROWS), cases, strict=True):
        try:
            assert_matches(product, expected, operands=operands)
        except AssertionError as error:
            raise AssertionError(f"{atom.instruction} gives a wrong product:\n{error}") from None
    return f"{len(atoms)} exact" + ", with every byte id and thread id" * atoms[0].is_scaled


def _steps(atom: Atom) -> int:
    return atom.a.scales.shape[1] // atom.scale_count if atom.is_scaled else 2


def _operands(atom: Atom, width: int, seed: int) -> tuple[list[torch.Tensor], torch.Tensor, Any]:
    """Inputs with a code or a float32 for each element, their product, and any quantized pair."""
    k, pair = _steps(atom) * atom.k, None
    if atom.is_scaled:
        *pair, product = distinct_operands(_ROWS, _ROWS, k, atom.a.format, atom.b.format, seed)
        elements = [unpack_codes(q.codes, q.format.element.bits) for q in pair]
        scales = [_padded(q.scale_bytes(), _WORD_SCALES) for q in pair]
    else:
        generator = torch.Generator().manual_seed(seed)
        ranges = (_INTEGER_RANGES.get(side.name, (-8, 9)) for side in (atom.a, atom.b))
        elements = [torch.randint(*each, (_ROWS, k), generator=generator).float() for each in ranges]
        scales = [torch.zeros(_ROWS, _WORD_SCALES, dtype=torch.uint8)] * 2
        product = elements[0].double() @ elements[1].double().T
    return [*(_padded(each, width) for each in elements), *scales], product, pair


def _padded(matrix: torch.Tensor, width: int) -> torch.Tensor:
    return torch.nn.functional.pad(matrix, (0, width - matrix.shape[1]))


def _kernel(atoms: Sequence[Atom], width: int) -> Any:
    rows, dtype = _ROWS * len(atoms), "uint8" if atoms[0].is_scaled else "float32"

    def multiply_all(*buffers: Any) -> None:
        for number, atom in enumerate(atoms):
            _multiply(WarpMma(atom), number * _ROWS, *buffers)

    @T.prim_func
    def every_atom(
        A: T.Tensor((rows, width), dtype),  # type: ignore[valid-type]
        B: T.Tensor((rows, width), dtype),  # type: ignore[valid-type]
        SFA: T.Tensor((rows, _WORD_SCALES), "uint8"),  # type: ignore[valid-type]
        SFB: T.Tensor((rows, _WORD_SCALES), "uint8"),  # type: ignore[valid-type]
        C: T.Tensor((rows, _ROWS), "float32"),  # type: ignore[valid-type]
    ) -> None:
        with T.Kernel(1, threads=atoms[0].lanes):
            multiply_all(A, B, SFA, SFB, C)

    return every_atom


def _unrolled(atom: Atom, count: int) -> Any:
    """An op_sel must be a constant before the compiler unrolls anything."""
    return tuple(range(count)) if is_amd(atom) and atom.is_scaled else T.unroll(count)


def _selectors(side: AtomOperand, index: Any, step: Any) -> tuple[Any, Any]:
    return side.selectors(index * side.rows, step * side.scale_count)


@T.macro
def _multiply(mma: WarpMma, first: int, A: Any, B: Any, SFA: Any, SFB: Any, C: Any) -> None:
    """The loops are unrolled, so that selectors are immediates, as they are in the GEMMs."""
    atom, a, b = mma.atom, mma.alloc_a(), mma.alloc_b()
    if atom.is_scaled:
        a.load_scales(SFA, first)
        b.load_scales(SFB, first)
    for i in _unrolled(atom, _ROWS // atom.m):
        for j in _unrolled(atom, _ROWS // atom.n):
            c = mma.alloc_accumulator()
            for step in _unrolled(atom, _steps(atom)):
                _load(a, atom.a, mma.lane(), A, first + i * atom.m, step * atom.k)
                _load(b, atom.b, mma.lane(), B, first + j * atom.n, step * atom.k)
                if atom.is_scaled:
                    mma(a, b, c, _selectors(atom.a, i, step), _selectors(atom.b, j, step))
                else:
                    mma(a, b, c)
            mma.store(c, C, first + i * atom.m, j * atom.n)


@T.macro
def _load(registers: Any, side: AtomOperand, lane: Any, source: Any, row: Any, k: Any) -> None:
    for n in T.serial(side.elements):
        down, along = side.position(lane, n)
        registers[n] = source[row + down, k + along]
