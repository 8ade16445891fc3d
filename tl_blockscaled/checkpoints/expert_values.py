"""Joins the tensors that a file holds for experts into stacks, and takes stacks apart into those tensors."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from ..formats import Format
from ..nn.experts import Experts
from ..nn.wide_experts import STACKS, WideExperts
from ..ops.joining import interleave, stack
from ..tensor import QuantizedTensor
from .entry import Entry, Reader, input_rotation_of, pre_quant_scale_of
from .expert_names import ExpertNames

_GATE_ROWS, _UP_ROWS, _ALL_ROWS = slice(0, None, 2), slice(1, None, 2), slice(None)


def can_stay_packed(experts: ExpertNames, entries: Mapping[str, Entry]) -> bool:
    """Says whether each stack would have one format, and experts that all take their input unchanged."""
    ours = [entries[name] for name in experts.names]
    kinds = [{entries[name].kind for name in names} for names in (experts.gate_up, experts.down)]
    return (
        not experts.is_turned
        and all(len(each) == 1 for each in kinds)
        and all(isinstance(entry.kind, Format) for entry in ours)
        and len({entry.activations for entry in ours}) == 1
        and not any(entry.input_order for entry in ours)
        and not any(
            of(name) in entries for name in experts.names for of in (pre_quant_scale_of, input_rotation_of)
        )
    )


def read_packed(
    experts: ExpertNames, wide: WideExperts, tensors: Mapping[str, Any]
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Joins the stacks as `Experts` takes them, and keeps every bit and every tensor scale of the file's."""
    if experts.matrices:
        gate_ups = (interleave(tensors[gate], tensors[up]) for gate, up, _ in experts.matrices)
        return stack(gate_ups), stack(tensors[name] for name in experts.down)
    gate_up, down = (tensors[name] for name in experts.stacks)
    if not wide.is_interleaved:
        gate_up = gate_up[:, torch.arange(gate_up.shape[1], device="cpu").view(2, -1).T.flatten()]
    return gate_up, down


class Splitter:
    """Cuts matrices from packed experts. It unpacks one module at a time, so ask for them in order."""

    def __init__(self) -> None:
        self._row_major = lru_cache(len(STACKS))(_row_major)

    def readers(self, names: ExpertNames, experts: Experts) -> dict[str, Reader]:
        if names.stacks:
            return dict(zip(names.stacks, (lambda: experts.gate_up, lambda: experts.down), strict=True))
        sources = (experts.gate_up, _GATE_ROWS), (experts.gate_up, _UP_ROWS), (experts.down, _ALL_ROWS)
        return {
            name: partial(self._matrix, w, expert, rows)
            for expert, projections in enumerate(names.matrices)
            for name, (w, rows) in zip(projections, sources, strict=True)
        }

    def _matrix(self, w: QuantizedTensor, expert: int, rows: slice) -> QuantizedTensor:
        codes, scales, *by_row = (part[expert, rows].contiguous() for part in self._row_major(w))
        tensor_scale = by_row[0] if by_row else None
        shape = len(codes), w.shape[-1]
        return QuantizedTensor.from_parts(codes, scales, w.format, tensor_scale, shape, w.format.group_size)


def _row_major(w: QuantizedTensor) -> list[torch.Tensor]:
    """Unpacks a stack once. Indexing the stack itself would unpack all of it for each matrix."""
    by_row = [] if w.tensor_scale is None else [w.tensor_scale.expand(w.shape[:-1])]
    return [part.cpu() for part in (w.codes, w.scale_bytes(), *by_row)]


class Cut(NamedTuple):
    """A file's unquantized stacks, and what is to be written for them."""

    source: ExpertNames
    target: ExpertNames
    wide: WideExperts


def with_stacks_cut(entries: Mapping[str, Entry], cuts: list[Cut]) -> dict[str, Entry]:
    """Puts each target in its source's place, with K as the last axis. One stack is in memory at a time."""
    read: Any = lru_cache(1)(lambda name: entries[name].read())

    def piece(cut: Cut, stack: str, expert: int | slice, half: int | None) -> torch.Tensor:
        values = (read(stack).mT if cut.source.is_turned else read(stack))[expert]
        return values if half is None else cut.wide.halves(values)[half]

    parts: dict[str, dict[str, Entry]] = defaultdict(dict)

    def add(
        cut: Cut, stack: str, name: str, shape: tuple[int, ...], expert: int | slice, half: int | None = None
    ) -> None:
        parts[stack][name] = replace(
            entries[stack], shape=shape, read=partial(piece, cut, stack, expert, half)
        )

    for cut in cuts:
        (count, hidden, width), (gate_up, down) = cut.wide.sizes, cut.source.stacks
        if cut.target.stacks:
            add(cut, gate_up, gate_up, (count, 2 * width, hidden), slice(None))
            add(cut, down, down, (count, hidden, width), slice(None))
        for expert, names in enumerate(cut.target.matrices):
            add(cut, gate_up, names[0], (width, hidden), expert, half=0)
            add(cut, gate_up, names[1], (width, hidden), expert, half=1)
            add(cut, down, names[2], (hidden, width), expert)
    return {
        new: each for name, entry in entries.items() for new, each in parts.get(name, {name: entry}).items()
    }
