"""Cuts rows into chunks, which keep the twins' float32 temporaries small whatever the tensor's size."""

from collections.abc import Iterator

CHUNK_ELEMENTS = 1 << 20


def row_chunks(rows: int, k: int, elements: int = CHUNK_ELEMENTS) -> Iterator[slice]:
    """Gives slices of about `elements` elements, and at least one row. An empty matrix has none."""
    if k > 0:
        step = max(1, elements // k)
        yield from (slice(start, start + step) for start in range(0, rows, step))
