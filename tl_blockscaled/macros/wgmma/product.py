"""Runs `BlockMma` on Hopper. While earlier wgmmas run, B is decoded to registers and A to shared memory."""

from typing import Any

import tilelang.language as T

from ...atoms import Atom
from ...atoms.wgmma import DESCRIPTOR_UNIT, SWIZZLE_128B
from ...formats import E2M1, NVFP4
from ...tiling.decoding import Decoding
from ...tiling.warpgroups import BATCH_K, OPERAND_BYTES, SLAB_K, WarpgroupTile
from .. import codes, instructions, passes
from ..buffers import alloc_words, named
from ..operand import StagedCodes
from ..source import importing, note_archs
from ..swizzled import SwizzledOperand, alloc_swizzled
from ..team import current_team
from .decoder import BATCH_REGISTERS, BATCH_STEPS, OPERAND, RowDecoder, matrix_position


def declare_wgmma(atom: Atom) -> Any:
    """Gives a context that brings what `_Product` calls."""
    return importing(note_archs(atom), codes.SOURCE, instructions.SOURCE)


def multiply_warpgroups(
    tile: WarpgroupTile, a: SwizzledOperand, b: SwizzledOperand, acc: Any, release: passes.Release
) -> None:
    with passes.product():
        _Product(tile, a, b, acc).emit()
    if release is not None:
        release()


class _Product:
    """Emits one `acc += a @ b.T`. It leaves nothing in flight, so `acc` is then an ordinary fragment."""

    def __init__(self, tile: WarpgroupTile, a: SwizzledOperand, b: SwizzledOperand, acc: Any) -> None:
        self._tile, self._a, self._acc = tile, a, acc
        formats = tile.atom.a.decoded, tile.atom.b.decoded
        self._decodes_a = formats[0] is not None
        self._interleaved = all(format and format.element == E2M1 for format in formats)
        # NVFP4 is decoded short of a power of two. Here the side with fewer rows makes up for both.
        shift = Decoding(NVFP4).unit ** (1 if tile.m <= tile.n else -1) if formats == (NVFP4, NVFP4) else 1
        self._a_gain = shift
        self._warp = tile.b.warp.of(T.get_thread_binding())
        self._b_bands = [
            RowDecoder(b, (self._warp * tile.b.atoms + band) * OPERAND.rows, self._interleaved, 1 / shift)
            for band in range(tile.b.atoms)
        ]
        if self._decodes_a and a.decoded is None:
            a.decoded = alloc_swizzled("a_decoded", tile.a.stored_shape, "bfloat16")
        self._slabs = a.decoded if self._decodes_a else StagedCodes(a)
        self._b_registers = [alloc_words(f"b_local{n}", tile.b.atoms * BATCH_REGISTERS) for n in range(2)]
        self._descriptor = named("a_descriptor", T.alloc_wgmma_desc())

    def emit(self) -> None:
        tile = self._tile
        start = T.access_ptr(self._slabs[0, 0], "w" if self._decodes_a else "r", tile.m * tile.k)
        T.initialize_wgmma_descriptor(self._descriptor, start, SWIZZLE_128B, 1, SLAB_K)
        a_bands = self._a_bands() if self._decodes_a else []
        if self._decodes_a:
            # The other warpgroup may still be multiplying the last tile.
            current_team().sync()
            for k in range(0, SLAB_K, BATCH_K):
                self._decode_a(a_bands, k)
        T.warpgroup_fence_operand(self._acc, num_regs=tile.accumulators)
        for k in range(0, tile.k, BATCH_K):
            registers = self._b_registers[k // BATCH_K % 2]
            for band, decoder in enumerate(self._b_bands):
                decoder.decode(k, registers, band * BATCH_REGISTERS)
            if self._decodes_a and k % SLAB_K == 0:
                current_team().sync()
            self._issue(k, registers)
            if self._decodes_a and k + SLAB_K < tile.k:
                self._decode_a(a_bands, k + SLAB_K)
            if k + BATCH_K == tile.k:
                # TMA may refill the stage next. Here the fence passes while the last wgmmas run.
                T.evaluate(T.fence_proxy_async())
            # That frees the other registers for the next batch.
            T.evaluate(T.warpgroup_wait(1 if k + BATCH_K < tile.k else 0))
        T.warpgroup_fence_operand(self._acc, num_regs=tile.accumulators)

    def _a_bands(self) -> list[tuple[Any, RowDecoder]]:
        """Lists this warp's bands of 16 rows of A. With fewer bands than warps, some lie past the tile."""
        starts = range(0, self._tile.m, self._tile.warp_count * OPERAND.rows)
        rows = [start + self._warp * OPERAND.rows for start in starts]
        return [(row, RowDecoder(self._a, row, self._interleaved, self._a_gain)) for row in rows]

    def _decode_a(self, bands: list[tuple[Any, RowDecoder]], k: int) -> None:
        """Decodes one batch of A. A whole slab at once would leave the tensor cores idle."""
        down, along = matrix_position(T.get_thread_binding() % self._tile.atom.lanes)
        registers = alloc_words("a_local", BATCH_REGISTERS)
        for row, decoder in bands:
            with T.If(row < self._tile.m), T.Then():
                decoder.decode(k, registers, 0)
                for step in range(BATCH_STEPS):
                    place = self._slabs[row + down, k + step * OPERAND.k + along]
                    words = (registers[step * OPERAND.registers + n] for n in range(OPERAND.registers))
                    T.evaluate(instructions.store_matrices(place, *words))
        if (k + BATCH_K) % SLAB_K == 0:
            T.evaluate(T.fence_proxy_async())

    def _issue(self, first_k: int, registers: Any) -> None:
        tile = self._tile
        T.warpgroup_fence_operand(registers)
        T.evaluate(T.warpgroup_arrive())
        for step in range(BATCH_STEPS):
            slab, k = divmod(first_k + step * OPERAND.k, SLAB_K)
            for band in range(tile.b.atoms):
                call = T.ptx_wgmma_rs(
                    *("float32", f"m64n{tile.m}k{OPERAND.k}", True, "bf16", "bf16", "fp32"),
                    *(registers.data, band * BATCH_REGISTERS + step * OPERAND.registers),
                    *(self._descriptor.data, OPERAND_BYTES * (slab * tile.m * SLAB_K + k) // DESCRIPTOR_UNIT),
                    *(self._acc.data, band * tile.accumulators // tile.b.atoms, 1, 1, 1),
                )
                T.evaluate(call)
        T.evaluate(T.warpgroup_commit_batch())
