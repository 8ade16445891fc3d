"""What the GEMMs that decode their weights on the way have in common."""

from dataclasses import dataclass, field
from typing import Any

import tilelang.language as T
import torch

from ..tiling.decoding import FP8_OPERAND
from ..toolchain.targets import VECTOR_BYTES
from .epilogue import Epilogue

MMA_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", FP8_OPERAND: "e4m3"}
TOKEN_TYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", FP8_OPERAND: "uint8"}

OWN_SYNCHRONISATION = {
    "tl.disable_thread_storage_sync": True,
    "tl.disable_warp_specialized": True,
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_shared_memory_reuse": True,
    "tl.disable_loop_unswitching": True,
}
"""Pass configs of a kernel that places its own barriers and guards its own tails."""


def token_width(k: int) -> int:
    """Activations are padded with zeros to this many columns, so that vectors and TMA can load any row."""
    return -(-k // VECTOR_BYTES) * VECTOR_BYTES


@dataclass(frozen=True)
class DecodingGemm:
    """[m, k] activations times [n, k] weights. M is dynamic if None."""

    n: int
    k: int
    epilogue: Epilogue = field(default_factory=Epilogue)
    m: int | None = None
    dependent_launch: bool = True
    """Start while the previous kernel on the stream drains."""

    @property
    def token_k(self) -> int:
        return token_width(self.k)

    def rows(self) -> Any:
        return T.dynamic("m") if self.m is None else self.m

    @T.inline
    def wait_for_inputs(self) -> None:
        """Comes before any access to global memory but a prefetch."""
        if self.dependent_launch:
            T.pdl_sync()
            T.pdl_trigger()
