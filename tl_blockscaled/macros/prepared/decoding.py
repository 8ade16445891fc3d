"""Holds what is common to the GEMMs that decode their weights on the way."""

from typing import Any

import tilelang.language as T
import torch
from tvm.tirx.script.builder import arg

from ...formats import FloatScale
from ...tensor import scale_layout
from ...tiling.decoding import FP8_OPERAND, Decoding
from ..bits import WORD_BITS
from ..codes import decode_scale, widen
from ..instructions import byte_times
from ..pieces import span
from ..stores import scale_dtype

MMA_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", FP8_OPERAND: "e4m3"}
TOKEN_TYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", FP8_OPERAND: "uint8"}

_ENTRY_BYTES = 8
_LONGEST_BOX = 256


def table_param(decoding: Decoding) -> Any:
    """Gives the type of the parameter for the decoding's table. Without a table, that one takes None."""
    return (
        T.Tensor((decoding.table_entries, 2), "uint32") if decoding.uses_table else T.Tensor((1,), "float32")
    )


def declare_token_scales(decoding: Decoding, m: Any, k: int) -> Any:
    """Appends the parameter for the tokens' block scales, if they have any."""
    format = decoding.token_format
    if format is None:
        return None
    return arg("SFA", T.Tensor((scale_layout(format).size((m, format.blocks(k))),), scale_dtype(format)))


@T.macro
def stage_table(decoding: Decoding, table: Any) -> Any:
    """Copies the table to shared memory. The caller must then sync its first threads with the readers."""
    staged, thread = T.alloc_shared((decoding.table_entries, 2), "uint32"), T.get_thread_binding()
    if thread < decoding.table_entries:
        staged[thread, 0:2] = T.ldg64(table[thread, 0])
    return staged


def table_entry(staged: Any, word: Any, byte: Any) -> Any:
    """Gives the table's two words for the scale in byte `byte` of `word`."""
    offset = T.cast(byte_times(word, byte, _ENTRY_BYTES), "int32")
    return T.lds64(T.view(staged, (staged.shape[0] * _ENTRY_BYTES,), "uint8")[offset])


def float_scale(decoding: Decoding, word: Any, byte: int) -> Any:
    """Gives as a float32 the float scale that starts at byte `byte` of `word`."""
    scale = decoding.format.scale
    assert isinstance(scale, FloatScale)
    return widen(scale.name, word)[byte // 2] if scale.bits == 16 else decode_scale(scale, word)


def load_words(kind: str, first: Any, into: Any, at: list[Any], count: int, inside: Any = None) -> None:
    """Loads 1, 2 or 4 words by "ldg" or "lds" from the element `first` on, or zeros unless `inside`."""
    loaded = getattr(T, f"{kind}{count * WORD_BITS}")(first, *([] if inside is None else [inside]))
    T.buffer_store(into, loaded, [*at[:-1], span(at[-1], count)])


def in_boxes(strips: Any) -> Any:
    """Views [..., records, words] as TMA can take it: its boxes are at most 256 long."""
    *leading, records, words = strips.shape
    return strips if words <= _LONGEST_BOX else T.view(strips, (*leading, 2 * records, words // 2))
