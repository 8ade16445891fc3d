"""Adds up the partial sums of a cluster that shares one tile's K."""

from typing import Any

import tilelang.language as T

from ....backends.decoding.configs import WgmmaConfig
from ....macros.instructions import load_cluster, store_shared
from .main_loop import sync_consumers
from .share import Share


def _offset(tile: WgmmaConfig, quad: Any, fragment: Any) -> Any:
    return ((quad * tile.fragments + fragment) * tile.consumer_threads + T.get_thread_binding()) * 16


@T.macro
def reduce_share(share: Share, acc: Any, scratch: Any) -> Any:
    """Sums this block's quads in the order of the ranks. End the kernel with `T.cluster_wait`."""
    tile, quads = share.tile, share.tile.tokens // 8
    parts = T.alloc_local((share.quads, tile.fragments, tile.split_k, 4), "float32")
    total = T.alloc_local((tile.fragments, share.quads, 4), "float32")
    # Other consumers may still be reading the tokens that `scratch` holds.
    sync_consumers(tile)
    for quad in T.unroll(quads):
        for fragment in T.unroll(tile.fragments):
            store_shared(scratch, _offset(tile, quad, fragment), acc[fragment, quad, 0])
    T.cluster_sync()
    for own in T.unroll(share.quads):
        quad = T.min(own * tile.split_k + share.rank, quads - 1)
        for fragment in T.unroll(tile.fragments):
            for source in T.unroll(tile.split_k):
                load_cluster(scratch, _offset(tile, quad, fragment), source, parts[own, fragment, source, 0])
            for i in T.unroll(4):
                total[fragment, own, i] = parts[own, fragment, 0, i]
                for source in T.unroll(1, tile.split_k):
                    total[fragment, own, i] += parts[own, fragment, source, i]
    # No block may exit while another still reads its shared memory.
    T.cluster_arrive()
    return total
