"""How two operands become what a tensor core takes, exactly, as a pure function of their kinds."""

from dataclasses import dataclass, replace

import torch

from ..formats import E2M1, FP8, I4, UE8M0, Format
from ..kernels import sm120
from ..tiling.decoding import Decoding
from ..toolchain import get_arch
from .operands import ActivationKind
from .target import Target


@dataclass(frozen=True)
class Route:
    tokens: ActivationKind
    """What the kernel takes its activations as."""
    weights: Format
    decoding: Decoding | None = None
    """How the kernel decodes the weights, if it does."""
    repacked: bool = False
    """Whether the weights hold the strips that `decoding` reads."""
    staged: bool = False
    """AMD's: the kernel reads any two operands as they are stored, and decodes what it must."""

    @property
    def is_block_scaled(self) -> bool:
        """Whether the tensor cores take both operands as they are."""
        return isinstance(self.tokens, Format) and self.decoding is None and not self.staged

    @property
    def scales_groups(self) -> bool:
        return self.weights.element == I4 and not self.weights.per_row


def find_route(
    target: Target, kind: ActivationKind, weights: Format, stored: Decoding | None, fast_accumulation: bool
) -> Route:
    """`stored` is what the weights were repacked for, if they were."""
    if get_arch(target.arch).is_amd:
        return Route(torch.bfloat16 if kind is torch.float32 else kind, weights, staged=True)
    if not target.has_wgmma:
        stored = None
        if isinstance(kind, Format) and sm120.supports(kind, weights):
            return Route(kind, weights)
    if stored and stored.is_fp8:
        if kind == FP8:
            fast = fast_accumulation and not stored.scales_sums
            return Route(kind, weights, replace(stored, fast_accumulation=fast), repacked=True)
        stored = None
    fits_float16 = weights.scale != UE8M0 or (stored is not None and stored.folded)
    operand = torch.float16 if kind is torch.float16 and fits_float16 else torch.bfloat16
    if stored:
        return Route(operand, weights, replace(stored, operand=operand), repacked=True)
    return Route(operand, weights, Decoding(weights, operand) if weights.element == E2M1 else None)


def count_terms(kind: ActivationKind, route: Route) -> int:
    """How many bfloat16 values, of 8 significant bits each, an activation must be split into."""
    if kind is torch.float32:
        return 3
    if route.staged:
        return 1
    is_wider = kind.element == I4 and not kind.per_row if isinstance(kind, Format) else kind != route.tokens
    return 2 if is_wider else 1
