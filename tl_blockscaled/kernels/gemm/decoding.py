"""What the GEMMs that decode their weights on the way have in common."""

from dataclasses import dataclass, field
from typing import Any

import tilelang.language as T
import torch

from ...formats import BFLOAT16
from ...integers import round_up
from ...macros.instructions import byte_times
from ...tiling.decoding import FP8_OPERAND, Decoding
from ...toolchain.targets import VECTOR_BYTES
from ..epilogue import Epilogue
from ..finish import Finish
from ..fusion import Fusion
from ..grid import Grid

MMA_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", FP8_OPERAND: "e4m3"}
TOKEN_TYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", FP8_OPERAND: "uint8"}

_ENTRY_BYTES = 8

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
    return round_up(k, VECTOR_BYTES)


def table_param(decoding: Decoding) -> Any:
    """The type of the parameter that takes the decoding's table, or None if it has none."""
    return (
        T.Tensor((decoding.table_entries, 2), "uint32") if decoding.uses_table else T.Tensor((1,), "float32")
    )


@T.macro
def stage_table(decoding: Decoding, table: Any) -> Any:
    """The table in shared memory, once the caller has synchronised its first threads with its readers."""
    staged, thread = T.alloc_shared((decoding.table_entries, 2), "uint32"), T.get_thread_binding()
    if thread < decoding.table_entries:
        staged[thread, 0:2] = T.ldg64(table[thread, 0])
    return staged


def table_entry(staged: Any, word: Any, byte: Any) -> Any:
    """The two words for the scale in that byte of `word`."""
    offset = T.cast(byte_times(word, byte, _ENTRY_BYTES), "int32")
    return T.lds64(T.view(staged, (staged.shape[0] * _ENTRY_BYTES,), "uint8")[offset])


def float_scale(decoding: Decoding, word: Any, byte: int) -> Any:
    """The scale of an int4 group, from its first byte in a word."""
    if decoding.format.scale == BFLOAT16:
        return T.reinterpret(word & T.uint32(0xFFFF0000) if byte else word << 16, "float32")
    return T.cast(T.reinterpret(T.cast(word >> 8 * byte, "uint16"), "float16"), "float32")


@dataclass(frozen=True)
class DecodingGemm:
    """[m, k] activations times [n, k] weights. M is dynamic if None."""

    n: int
    k: int
    epilogue: Epilogue = field(default_factory=Epilogue)
    m: int | None = None
    dependent_launch: bool = True
    """Start while the previous kernel on the stream drains."""
    fusion: Fusion | None = None

    @property
    def experts(self) -> int | None:
        return self.fusion.experts if self.fusion else None

    @property
    def weight_rows(self) -> int:
        return self.n * (self.experts or 1)

    @property
    def token_k(self) -> int:
        return token_width(self.k)

    def rows(self) -> Any:
        return T.dynamic("m") if self.m is None else self.m

    def grid(self, m: Any, tokens: int, channels: int, alignments: tuple[int, int] = (1, 1)) -> Grid:
        if self.fusion and channels % self.fusion.granule:
            raise ValueError(
                f"this fusion needs a multiple of {self.fusion.granule} channels, not {channels}"
            )
        return Grid(m, self.n, tokens, channels, self.experts, *alignments)

    def out_param(self, m: Any) -> Any:
        """The type of the output: values, or codes."""
        n, format = (self.n // self.fusion.arity, self.fusion.format) if self.fusion else (self.n, None)
        return T.Tensor((m, format.code_bytes(n)), "uint8") if format else self.epilogue.out_param(m, n)

    def declare_finish(self, out: Any) -> Any:
        """A `Finish`, if there is a fusion."""
        return self.fusion and Finish(self.fusion, out, self.n)

    @T.inline
    def wait_for_inputs(self) -> None:
        """Comes before any access to global memory but a prefetch."""
        if self.dependent_launch:
            T.pdl_sync()
            T.pdl_trigger()
