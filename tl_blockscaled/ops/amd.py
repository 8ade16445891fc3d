"""Which of the AMD GEMM's schedules serves a product. No choice here has been timed on a card."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ..atoms.amd import CDNA4, decoding_atom
from ..formats import Format
from ..integers import ceil_div
from ..kernels import amd
from ..tiling.waves import WaveTile
from .plan import AnyTile, Problem

_PLAIN_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_NARROW_TOKENS = 32
_LEAST_SHARE = 4
"""Turns that a stream-K block must have, to be worth its partial sums."""
_BUSY_ENOUGH = 0.75


class StreamKTile(WaveTile):
    """The same tile, where blocks share the turns of all tiles evenly."""


@dataclass(frozen=True)
class AmdProblem(Problem):
    def tiles(self) -> tuple[AnyTile, ...]:
        return (
            self._tiles if self.fusion is None else (self._fused(self._tiles[0]), self._fused(self._tiles[2]))
        )

    def tile(self, m: int) -> AnyTile:
        narrow, shared, whole = self._tiles
        if self.fusion:
            return self._fused(narrow if m <= 2 * _NARROW_TOKENS * (self.fusion.experts or 1) else whole)
        if m <= 2 * _NARROW_TOKENS:
            return narrow
        is_deep = self._turns(whole) >= 2 * _LEAST_SHARE
        return shared if is_deep and self._busy(whole, m) < _BUSY_ENOUGH else whole

    def describe(self, tile: AnyTile, m: int) -> tuple[str, str]:
        assert isinstance(tile, WaveTile)
        reasons = [
            f"{name} {_treatment(side)}" for name, side in (("activations", tile.a), ("weights", tile.b))
        ]
        if isinstance(tile, StreamKTile):
            reasons.append(
                f"at M = {m} whole tiles would keep only {self._busy(tile, m):.0%} of the GPU busy"
            )
        return f"{'stream-K ' * isinstance(tile, StreamKTile)}{tile.atom.instruction} GEMM", "; ".join(
            reasons
        )

    def prim_func(self, tile: AnyTile, m: int | None = None) -> Any:
        # The fused GEMM is made of `BlockMma` alone, so it serves any GPU.
        return super().prim_func(tile, m) if self.fusion else amd.gemm(self._config(tile, m))

    def workspace(self, tile: AnyTile, m: int, device: torch.device) -> tuple[torch.Tensor | None, ...]:
        if not isinstance(tile, StreamKTile):
            return (None,)
        count = self._count(tile, m)
        most = max(count, count * self._turns(tile) // _LEAST_SHARE)
        return (self._config(tile).workspace(min(self.target.sm_count, most), device),)

    @cached_property
    def _tiles(self) -> tuple[WaveTile, WaveTile, WaveTile]:
        tokens, arch = self.route.tokens, self.target.arch
        atom = decoding_atom(
            arch, tokens if isinstance(tokens, Format) else _PLAIN_NAMES[tokens], self.route.weights
        )
        whole = WaveTile(atom, warps=(2, 2) if arch == CDNA4 else (4, 2))
        narrow = StreamKTile(atom, (_NARROW_TOKENS, whole.n, whole.k), warps=(1, 4))
        return narrow, StreamKTile(atom, whole.shape, whole.warps), whole

    @staticmethod
    def _fused(tile: WaveTile) -> WaveTile:
        """One stage leaves shared memory for the finish."""
        return WaveTile(tile.atom, tile.shape, tile.warps, stages=1)

    def _config(self, tile: AnyTile, m: int | None = None) -> amd.GemmConfig:
        assert isinstance(tile, WaveTile)
        return amd.GemmConfig(tile, self.n, self.k, m, self.epilogue, stream_k=isinstance(tile, StreamKTile))

    def _turns(self, tile: WaveTile) -> int:
        return ceil_div(self.k, tile.k)

    def _count(self, tile: WaveTile, m: int) -> int:
        return ceil_div(m, tile.m) * ceil_div(self.n, tile.n)

    def _busy(self, tile: WaveTile, m: int) -> float:
        count = self._count(tile, m)
        return count / (count + -count % self.target.sm_count)


def _treatment(side: Any) -> str:
    type, decoded = side.atom.type, side.atom.decoded
    is_decoded = decoded is not None and decoded.element.name != type.name
    how = f"are decoded exactly to {type.name}" if is_decoded else "go in as they are"
    return f"{how}, with their scales on the {side.scales_on}" if side.scales_on else how
