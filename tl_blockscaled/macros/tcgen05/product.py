"""Emits a tile's tcgen05 MMAs, and brings their sums from tensor memory to registers."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from ...atoms.tcgen05 import CHUNK_COLUMNS, COLUMNS, LANE_SHIFT, LANES
from ...tiling.tensor_memory import TensorTile
from .. import passes
from ..accumulator import Accumulator
from ..bits import WARP_LANES, variable
from ..buffers import named
from ..opaque import add_registers
from ..team import current_team
from . import instructions
from .operand import DescribedShared


class TensorSums(Accumulator):
    """Stands for an accumulator that stays in tensor memory, in the warp that issues its products."""

    def __init__(self, tile: TensorTile, add: Callable[[DescribedShared, DescribedShared], None]) -> None:
        self.tile, self.add = tile, add


def multiply_tensor(
    tile: TensorTile, a: DescribedShared, b: DescribedShared, acc: Any, release: passes.Release
) -> None:
    if isinstance(acc, TensorSums):
        acc.add(a, b)
    else:
        with passes.product(), instructions.declare_tcgen05(tile.atom):
            _add_to_registers(tile, a, b, acc)
    if release is not None:
        release()


def start_product(
    tile: TensorTile, a: DescribedShared, b: DescribedShared, sums: Any, scales: Any, adds: Any
) -> None:
    """One whole warp starts `sums = a @ b.T`, or if it `adds`, `+=`. `scales` are columns that it may use.

    It must have tidied the operands' scales, and may not do so again before the product has ended.
    """
    sides = tile.in_instruction_order(a, b)
    with T.If(T.shuffle_elect(WARP_LANES)), T.Then():
        (a_codes, a_scales), (b_codes, b_scales) = (side.descriptors() for side in sides)
        columns: dict[tuple[int, tuple[int, ...]], int] = {}

        def copied(side: int, descriptor: Any, chunks: tuple[int, ...]) -> Any:
            """Gives the address of the chunks, side by side, and copies them if they are new."""
            if (side, chunks) not in columns:
                columns[side, chunks] = first = CHUNK_COLUMNS * sum(len(each) for _, each in columns)
                for n, chunk in enumerate(chunks):
                    instructions.copy_chunk(scales + (first + n * CHUNK_COLUMNS), descriptor, chunk)
            return scales + columns[side, chunks]

        for issue in tile.issues():
            addresses = copied(0, a_scales, issue.a.scale_offsets), copied(1, b_scales, issue.b.scale_offsets)
            codes = a_codes, issue.a.code_offset, b_codes, issue.b.code_offset
            instructions.multiply(
                issue.instruction, sums, codes, issue.descriptor, addresses, True if issue.step else adds
            )


def own_address(tile: TensorTile, sums: Any, thread: Any) -> Any:
    """Gives the address of a warp's share of an accumulator: its 32 lanes, and its warpgroup's columns."""
    first_lane = thread % LANES // WARP_LANES * WARP_LANES
    return sums + (first_lane << LANE_SHIFT) + thread // LANES * tile.accumulators


def load_sums(tile: TensorTile, address: Any, values: Any) -> None:
    """Starts to load a thread's sums, from its `own_address`."""
    width = _load_width(tile)
    for first in range(0, tile.accumulators, width):
        instructions.load(address + first, values[first], width)


@T.macro
def _add_to_registers(tile: TensorTile, a: DescribedShared, b: DescribedShared, acc: Any) -> None:
    """Runs one product to its end, in tensor memory that it holds only for that long.

    It takes all columns, because a block may never ask for more than it did before.
    """
    team, width = current_team(), _load_width(tile)
    slot, done = T.alloc_shared((1,), "int32"), instructions.OneArrival()
    if team.thread == 0:
        done.open()
    if team.thread < WARP_LANES:
        instructions.allocate(slot, COLUMNS)
    # Threads may have written the operands, and TMA may write them next.
    T.fence_proxy_async()
    instructions.fence_before()
    team.sync()
    instructions.fence_after()
    tensor_memory = variable(instructions.allocated_address(slot))
    if team.thread < WARP_LANES:
        a.tidy_scales()
        b.tidy_scales()
        start_product(tile, a, b, tensor_memory, tensor_memory + tile.sum_columns, False)
        done.commit()
    done.wait()
    instructions.fence_after()
    part = named("part", T.alloc_local((width,), "float32"))
    for first in tuple(range(0, tile.accumulators, width)):
        instructions.load(own_address(tile, tensor_memory, team.thread) + first, part[0], width)
        instructions.wait_for_loads()
        add_registers(part, acc, first)
    instructions.fence_before()
    team.sync()
    if team.thread < WARP_LANES:
        instructions.fence_after()
        instructions.free(tensor_memory, COLUMNS)
    if team.thread == 0:
        done.close()


def _load_width(tile: TensorTile) -> int:
    return min(tile.accumulators, max(instructions.LOAD_WIDTHS))
