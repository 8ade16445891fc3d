"""Holds weights that are repacked into strips, for the kernels that decode them in registers."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from ..backends.tensors import flat
from ..formats import FP8_BLOCK, NVFP4, UE8M0, Format
from ..formats.format import format_key, format_of_key
from ..reference.folding import fold_scales, unfold_scales
from ..reference.strips import STRIP_NAN, strip_codes, strip_scale_bytes, strips_of
from ..specs.operands import ActivationKind, dtype_name
from ..tensor import QuantizedTensor, register_pytree
from ..tiling.decoding import FP8_OPERAND, FP8_TOKENS, SHARED_ROWS, Decoding


def best_decoding(format: Format, kind: ActivationKind, round_weights: bool, span: int = 0) -> Decoding:
    """Says what to repack for, where the exponents of a row's MX scales differ by `span`."""
    takes_fp8 = kind in FP8_TOKENS and Decoding.has_fp8_form(format) and (format != NVFP4 or round_weights)
    for operand in (*[FP8_OPERAND] * takes_fp8, torch.bfloat16):
        decoding = Decoding(format, operand, folded=format.scale == UE8M0)
        if not decoding.folded or span <= decoding.widest_fold:
            return decoding
    return Decoding(format)


def possible_decodings(format: Format, kind: ActivationKind) -> set[Decoding]:
    """Lists what a layer's weights may be repacked for, whatever their values."""
    spans = range(256 if format.scale == UE8M0 else 1)
    found = {best_decoding(format, kind, False, span) for span in spans}
    return found | {
        replace(each, shares_scales=True) for each in found if format == FP8_BLOCK and each.is_fp8
    }


class RepackedTensor(QuantizedTensor):
    """`prepare` returns this where kernels read strips. `codes` and `scales` undo the repack on demand."""

    FORM = "strips"
    """This is the first word of what `_flatten` says of it."""

    def __init__(
        self,
        w: QuantizedTensor,
        kind: ActivationKind,
        round_weights: bool = False,
        *,
        like: Decoding | None = None,
        strips: torch.Tensor | None = None,
    ) -> None:
        """It takes the decoding `like`, in place of the best, if that can hold these weights.

        The caller may bring the `strips` of that decoding.
        """
        format, scales = w.format, w.scale_bytes()
        folded = fold_scales(w) if format.scale == UE8M0 else None
        span = folded.span if folded else 0
        self.decoding = best_decoding(format, kind, round_weights, span)
        if like and like.format == format and (not like.folded or span <= like.widest_fold):
            self.decoding = like
        if format == FP8_BLOCK and self.decoding.is_fp8:
            may_share = not like or like.shares_scales
            self.decoding = replace(self.decoding, shares_scales=may_share and _shares_scales(scales))
        self.row_scales = flat(w.tensor_scale)
        """A kernel multiplies each row's sums by these."""
        if folded and self.decoding.folded:
            scales, self.row_scales = folded.scale_bytes, folded.row_scales.view(-1)
        elif format.per_row:
            self.row_scales = w.scale_values().view(-1)
        self.strips = (
            strips_of(w, self.decoding.strips, self.decoding.is_fp8, scales) if strips is None else strips
        )
        self.table = self.decoding.table().to(w.device) if self.decoding.uses_table else None
        super().__init__(self.strips, self.strips, format, w.shape, w.tensor_scale)
        # Made now, it is one constant for torch.compile to guard.
        traits = (
            dtype_name(self.decoding.operand),
            int(self.decoding.folded),
            int(self.decoding.shares_scales),
        )
        words = (format_key(format), *w.shape, *traits)
        self._form = " ".join(map(str, (self.FORM, *words)))

    def _with_parts(self, change: Callable[[torch.Tensor], torch.Tensor]) -> QuantizedTensor:
        return self._unflatten(map(change, self._flatten()[0]), self._form)

    def _signature(self) -> tuple[Hashable, ...]:
        scale = self._tensor_scale
        return self._form, self.strips.device, None if scale is None else scale.ndim

    def _flatten(self) -> tuple[list[torch.Tensor], str]:
        by_row = self.row_scales if self._tensor_scale is None else self._tensor_scale
        return [part for part in (self.strips, self.table, by_row) if part is not None], self._form

    @staticmethod
    def _unflatten(parts: Iterable[Any], form: str) -> "RepackedTensor":
        w, leaves = RepackedTensor.__new__(RepackedTensor), iter(parts)
        w._form, (w.decoding, shape) = form, _read_form(form)
        w.strips = next(leaves)
        w.table = next(leaves) if w.decoding.uses_table else None
        format, by_row = w.decoding.format, next(leaves, None)
        w.row_scales = flat(by_row) if isinstance(by_row, torch.Tensor) else by_row
        tensor_scale = by_row if format.has_tensor_scale else None
        QuantizedTensor.__init__(w, w.strips, w.strips, format, shape, tensor_scale)
        return w

    @property
    def codes(self) -> torch.Tensor:
        *leading, k = self.shape
        codes = strip_codes(self.decoding.strips, self.strips, self.rows, self.format.code_bytes(k))
        return codes.unflatten(0, leading)

    @property
    def scales(self) -> torch.Tensor:
        return self.layout.pack(self._scales_by_row())

    def scale_bytes(self) -> torch.Tensor:
        return self._scales_by_row().unflatten(0, self.shape[:-1])

    def _scales_by_row(self) -> torch.Tensor:
        format, layout = self.format, self.decoding.strips
        if self.row_scales is not None and not layout.block:
            return format.scale.encode(self.row_scales[:, None])
        stored = strip_scale_bytes(
            layout, self.strips, self.rows, format.blocks(self.shape[-1]) * layout.scale_size
        )
        if self.row_scales is not None and self.decoding.folded:
            return unfold_scales(stored, self.row_scales)
        return stored & STRIP_NAN >> 1 if format == NVFP4 else stored.view(format.scale.dtype)

    def suits(self, kind: ActivationKind, round_weights: bool) -> bool:
        """Tells whether repacking it for such activations would change nothing."""
        own = replace(self.decoding, shares_scales=False)
        if own == best_decoding(self.format, kind, round_weights):
            return True
        span = fold_scales(self).span if self.format.scale == UE8M0 else 0
        return own == best_decoding(self.format, kind, round_weights, span)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> QuantizedTensor:
        """Gives this tensor if it is there already, and otherwise the portable form, to be prepared again."""
        if not isinstance(device, torch.dtype) and torch.empty(0, device=device).device == self.device:
            return self
        return super().to(device, non_blocking)


register_pytree(RepackedTensor)


@cache
def _read_form(form: str) -> tuple[Decoding, tuple[int, ...]]:
    _, key, *shape, operand, folded, shares = form.split()
    decoding = Decoding(
        format_of_key(key), getattr(torch, operand), folded == "1", shares_scales=shares == "1"
    )
    return decoding, tuple(map(int, shape))


def _shares_scales(scales: torch.Tensor) -> bool:
    """Tells whether each run of `SHARED_ROWS` rows has the same scales. It waits for the GPU."""
    rows = scales.flatten(0, -2).view(torch.int32)
    return torch.equal(rows, rows[::SHARED_ROWS].repeat_interleave(SHARED_ROWS, 0)[: len(rows)])
