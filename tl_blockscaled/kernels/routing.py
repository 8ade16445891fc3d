# mypy: disable-error-code="valid-type"
"""Builds the kernels that begin and end a mixture of experts. Slot `t * top_k + j` is choice j of token t."""

import math
from operator import add
from typing import Any

import tilelang.language as T

from ..macros.bits import WARP_LANES, fold_lanes, scan_lanes, variable
from ..macros.instructions import wait_for_inputs
from ..macros.passes import OWN_SYNCHRONISATION
from ..runtime import Target
from ..toolchain.targets import VECTOR_BYTES

_IDS_AT_ONCE = 8
_SUMMING_THREADS = 128
_MOST_SLOTS_AT_ONCE = 8


def sort_kernel(experts: int, top_k: int, id_type: str, threads: int, target: Target) -> Any:
    """Sorts the slots by expert. `Order` gets their tokens, and `Places` each slot's place in that order.

    A block serves one expert, and counts the slots of all before it, so none waits for another. One more
    takes the slots that name no expert: they come last, and their place is -1. Within an expert the order
    is that of the threads, and so is the same on every run.
    """
    slots, warps = T.dynamic("slots"), threads // WARP_LANES

    def slot_at(lap: Any, i: Any) -> Any:
        return (lap * _IDS_AT_ONCE + i) * threads + T.get_thread_binding()

    @T.macro
    def read_keys(Ids: Any, lap: Any, keys: Any) -> None:
        for i in T.unroll(_IDS_AT_ONCE):
            named = variable(Ids[T.min(slot_at(lap, i), slots - 1)])
            key = T.Select(T.And(named >= 0, named < experts), T.cast(named, "int32"), experts)
            keys[i] = T.Select(slot_at(lap, i) < slots, key, experts + 1)

    @T.prim_func
    def sort_slots(
        Ids: T.Tensor((slots,), id_type),
        Counts: T.Tensor((experts,), "int32"),
        Order: T.Tensor((slots,), "int32"),
        Places: T.Tensor((slots,), "int32"),
    ) -> None:
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        with T.Kernel(experts + 1, threads=threads) as expert:
            keys, of_warp = T.alloc_local((_IDS_AT_ONCE,), "int32"), T.alloc_shared((2, warps), "int32")
            earlier, own, place = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
            warp, lane = T.get_thread_binding() // WARP_LANES, T.get_thread_binding() % WARP_LANES
            laps = T.ceildiv(slots, threads * _IDS_AT_ONCE)
            earlier = 0
            own = 0
            wait_for_inputs(target.dependent_launch)
            for lap in T.serial(laps):
                read_keys(Ids, lap, keys)
                for i in T.unroll(_IDS_AT_ONCE):
                    earlier += T.cast(keys[i] < expert, "int32")
                    own += T.cast(keys[i] == expert, "int32")

            up_to_lane, warps_earlier = scan_lanes(add, own), fold_lanes(add, earlier, WARP_LANES)
            if lane == WARP_LANES - 1:
                of_warp[0, warp] = warps_earlier
                of_warp[1, warp] = up_to_lane
            T.sync_threads()
            start = fold_lanes(add, of_warp[0, lane % warps], warps)
            before = fold_lanes(add, T.Select(lane % warps < warp, of_warp[1, lane % warps], 0), warps)
            place = start + before + up_to_lane - own
            if T.get_thread_binding() == threads - 1 and expert < experts:
                Counts[expert] = before + up_to_lane

            if own > 0:
                for lap in T.serial(laps):
                    if laps > 1:
                        read_keys(Ids, lap, keys)
                    for i in T.unroll(_IDS_AT_ONCE):
                        if keys[i] == expert:
                            Order[place] = T.truncdiv(slot_at(lap, i), top_k)
                            Places[slot_at(lap, i)] = T.Select(expert < experts, place, -1)
                            place += 1

    return sort_slots


def sum_kernel(width: int, top_k: int, dtype: str, weight_type: str, target: Target) -> Any:
    """Adds up each token's `Rows` with their weights, in float32 and in the order of its slots."""
    tokens = T.dynamic("tokens")
    each = math.gcd(width, VECTOR_BYTES * 8 // T.dtype(dtype).bits)
    across, at_once = width // each, max(n for n in range(1, _MOST_SLOTS_AT_ONCE + 1) if top_k % n == 0)

    @T.macro
    def read_routes(Places: Any, Weights: Any, token: Any, first: Any, places: Any, weights: Any) -> None:
        for slot in T.unroll(at_once):
            places[slot] = Places[token, first + slot]
            weights[slot] = Weights[token, first + slot]

    @T.prim_func
    def weighted_sum(
        Rows: T.Tensor((T.dynamic("slots"), width), dtype),
        Places: T.Tensor((tokens, top_k), "int32"),
        Weights: T.Tensor((tokens, top_k), weight_type),
        Out: T.Tensor((tokens, width), dtype),
    ) -> None:
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        blocks = T.cast(T.ceildiv(T.int64(tokens) * across, _SUMMING_THREADS), "int32")
        with T.Kernel(blocks, threads=_SUMMING_THREADS) as block:
            places, weights = T.alloc_local((at_once,), "int32"), T.alloc_local((at_once,), "float32")
            rows, total = T.alloc_local((at_once, each), dtype), T.alloc_local((each,), "float32")
            rounded = T.alloc_local((each,), dtype)
            index = T.int64(block) * _SUMMING_THREADS + T.get_thread_binding()
            token, piece = variable(index // across), index % across
            # The GEMM before this kernel has already waited for the routes.
            read_routes(Places, Weights, T.min(token, tokens - 1), 0, places, weights)
            wait_for_inputs(target.dependent_launch)
            if token < tokens:
                T.clear(total)
                for lap in T.serial(top_k // at_once):
                    if lap > 0:
                        read_routes(Places, Weights, token, lap * at_once, places, weights)
                    for slot in T.unroll(at_once):
                        for i in T.vectorized(each):
                            rows[slot, i] = Rows[T.int64(T.max(places[slot], 0)), piece * each + i]
                    for slot in T.unroll(at_once):
                        if places[slot] >= 0:
                            for i in T.unroll(each):
                                total[i] += weights[slot] * T.cast(rows[slot, i], "float32")
                for i in T.unroll(each):
                    rounded[i] = total[i]
                for i in T.vectorized(each):
                    Out[token, piece * each + i] = rounded[i]

    return weighted_sum
