"""SM100's atoms, tiles and choices, with nothing built."""

import itertools

import pytest
import torch

import tl_blockscaled as bs
from tests.sm100.cases import ARCH, ARCHS, PAIRS
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import WarpMma
from tl_blockscaled.tiling import Tile

NVFP4 = find_atom(ARCH, "nvfp4", "nvfp4")


@pytest.mark.parametrize(
    ("a", "b", "word"),
    [
        ("nvfp4", "nvfp4", 0x08200480),
        ("mxfp4", "mxfp4", 0x08A00480),
        ("mxfp8", "mxfp8", 0x08A00000),
        ("mxfp8", "mxfp4", 0x08A01400),
    ],
)
def test_the_descriptors_of_a_square_tile_are_those_of_cutlass(a, b, word):
    first = Tile(find_atom(ARCH, a, b)).issues()[0]
    assert first.descriptor == word
    assert (first.a.descriptor, first.a.scale_descriptor) == (0x4000404000010000, 0x0000400800000000)


@pytest.mark.parametrize(
    ("format", "ids", "chunks"),
    [
        ("nvfp4", [0, 0, 0, 0], [0, 1, 2, 3]),
        ("mxfp4", [0, 2, 0, 2], [0, 0, 1, 1]),
        ("mxfp8", [0, 1, 2, 3] * 2, [0] * 4 + [1] * 4),
    ],
)
def test_a_scale_id_wraps_onto_the_next_chunk(format, ids, chunks):
    issues = Tile(find_atom(ARCH, format, format), (128, 256, 256), (4, 2)).issues()
    assert [(each.descriptor >> 29 & 3, each.descriptor >> 4 & 3) for each in issues] == [(n, n) for n in ids]
    below = chunks[-1] + 1
    assert [each.b.scale_offsets for each in issues] == [(512 * n, 512 * (n + below)) for n in chunks]


@pytest.mark.parametrize("shape", [(128, 16), (128, 256), (32, 128), (256, 128)])
def test_a_thread_holds_only_sums_of_its_own_lane(shape):
    tile = Tile(NVFP4, (*shape, 64), (4, 2))
    rows, columns = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    threads, registers = tile.accumulator_owner(rows, columns)
    assert torch.equal(threads % 128, rows if shape[0] == 128 else columns)
    assert len((threads * tile.accumulators + registers).unique()) == rows.numel()


@pytest.mark.parametrize(
    ("shape", "warps", "message"),
    [
        ((64, 64, 128), (2, 2), r"nearest legal shape is \(64, 128, 128\).*kind='decoding'"),
        ((128, 200, 128), (4, 2), r"nearest legal shape is \(128, 256, 128\)"),
        ((8, 128, 128), (4, 2), r"nearest legal shape is \(16, 128, 128\)"),
        ((256, 256, 128), (4, 2), r"nearest legal shape is \((128, 256|256, 128), 128\)"),
        ((128, 128, 96), (2, 2), "multiple of 64"),
        ((128, 128, 128), (2, 1), "4 or 8 warps"),
        ((128, 256, 128), (2, 2), "256 registers"),
        ((128, 128, 1024), (2, 2), "shared memory"),
    ],
)
def test_a_tile_that_the_instruction_cannot_cover_is_refused(shape, warps, message):
    with pytest.raises(ValueError, match=message):
        Tile(NVFP4, shape, warps)


def test_one_warp_cannot_drive_the_atom():
    with pytest.raises(ValueError, match="make a Tile of it"):
        WarpMma(NVFP4)


@pytest.mark.parametrize("arch", ARCHS)
def test_the_pairs_of_the_instruction_get_it_and_few_tokens_put_the_weights_in_a(arch):
    for (a, w), m in itertools.product(PAIRS, (5, 4096)):
        x, weights = (
            bs.quantize(torch.empty(*each, device="meta"), f) for *each, f in ((m, 4096, a), (4096, 4096, w))
        )
        said = bs.explain(x, weights, arch=arch)
        assert "tcgen05" in said.kernel
        assert ("weights in A" in said.kernel) == (m == 5), said
        assert said.extra_steps == ()
