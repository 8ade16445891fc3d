"""What the GEMMs that decode their weights in registers have in common."""

from dataclasses import dataclass, field
from typing import Any

import tilelang.language as T

from .epilogue import Epilogue

MMA_TYPES = {"bfloat16": "bf16", "float16": "fp16"}

OWN_SYNCHRONISATION = {
    "tl.disable_thread_storage_sync": True,
    "tl.disable_warp_specialized": True,
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_shared_memory_reuse": True,
    "tl.disable_loop_unswitching": True,
}
"""Pass configs of a kernel that places its own barriers and guards its own tails."""


@dataclass(frozen=True)
class DecodingGemm:
    """[m, k] activations of `dtype` times [n, k] NVFP4 weights. K is whole blocks; M is dynamic if None."""

    n: int
    k: int
    dtype: str = "bfloat16"
    epilogue: Epilogue = field(default_factory=Epilogue)
    m: int | None = None
    dependent_launch: bool = True
    """Start while the previous kernel on the stream drains."""

    def rows(self) -> Any:
        return T.dynamic("m") if self.m is None else self.m

    @T.inline
    def wait_for_inputs(self) -> None:
        """Comes before any access to global memory but a prefetch."""
        if self.dependent_launch:
            T.pdl_sync()
            T.pdl_trigger()
