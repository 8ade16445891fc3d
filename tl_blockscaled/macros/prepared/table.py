"""Brings the table that turns e2m1 codes and their scale into e4m3 to shared memory, and reads it."""

from typing import Any

import tilelang.language as T

from ...tiling.decoding import Decoding
from ..instructions import byte_times

_ENTRY_BYTES = 8


def table_param(decoding: Decoding) -> Any:
    """Gives the type of the parameter for the decoding's table. Without a table, that one takes None."""
    if not decoding.uses_table:
        return T.Tensor((1,), "float32")
    return T.Tensor((decoding.table_entries, 2), "uint32")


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
