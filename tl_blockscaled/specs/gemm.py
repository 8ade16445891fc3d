"""Describes what is asked of a GEMM."""

from dataclasses import dataclass, field

import torch

from ..formats import Format
from ..integers import round_up
from ..tiling.decoding import Decoding
from ..toolchain.targets import VECTOR_BYTES
from .epilogue import EpilogueSpec
from .operands import ActivationKind


@dataclass(frozen=True)
class GemmSpec:
    """Activations [M, k] of the kind `a` are multiplied by weights [n, k] in the format `w`."""

    n: int
    k: int
    a: ActivationKind
    w: Format
    epilogue: EpilogueSpec = field(default_factory=EpilogueSpec)
    experts: int | None = None
    """The weights are this many matrices end to end, and each takes its own count of rows."""
    storage: Decoding | None = None
    """If the weights are repacked into strips, this says for what."""
    fast_accumulation: bool = False
    gathers: bool = False
    """A list says which row of the activations each of the M rows is."""
    clears_rest: bool = True
    """The rows that belong to no expert are zeroed."""
    has_old_counts: bool = False
    """It is set where the kernel before this one has already waited for the experts' counts."""

    @property
    def weight_rows(self) -> int:
        return self.n * (self.experts or 1)

    @property
    def out_n(self) -> int:
        return self.n // self.epilogue.arity

    @property
    def token_k(self) -> int:
        """Activations are padded to this many columns, so that vectors and TMA can load any row."""
        return round_up(self.stored_k, VECTOR_BYTES)

    @property
    def stored_k(self) -> int:
        """Counts the columns of the activations as they are given, in whole blocks."""
        return self.a.padded(self.k) if isinstance(self.a, Format) else self.k

    @property
    def is_fused(self) -> bool:
        """Tells whether there are experts, or more to the epilogue than scales and a bias."""
        return bool(self.experts) or self.epilogue.is_staged

    @property
    def knows_jobs_early(self) -> bool:
        """Tells whether a block can find its tiles while the kernel before it still runs."""
        return not self.experts or self.has_old_counts

    @property
    def decoding(self) -> Decoding | None:
        """Says how a kernel would decode these weights on the way, if one can."""
        can_read_rows = self.w.is_built_in and isinstance(self.a, torch.dtype)
        return self.storage or (Decoding(self.w, self.a) if can_read_rows else None)  # type: ignore[arg-type]

    def suits(self, channels: int) -> bool:
        """Tells whether a tile of that many channels can finish these sums."""
        return not self.is_fused or channels % self.epilogue.granule == 0
