"""`BlockMma` on Hopper, and the operand calls that it shares with SM120."""

import pytest
import tilelang.language as T
import torch

import tl_blockscaled as bs
from tests.macros.places import GPU, HOPPER, SM120, place_of, run
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma, WarpMma
from tl_blockscaled.tiling import Tile
from tl_blockscaled.toolchain import compile_kernel


def gemm(tile, m, n, k, threads=None, declared=None):
    mma, threads = BlockMma(tile), threads or tile.threads

    @T.prim_func
    def main(
        A: declared or mma.a.codes(m, k),
        SFA: mma.a.scales(m, k),
        B: mma.b.codes(n, k),
        SFB: mma.b.scales(n, k),
        Y: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(T.ceildiv(m, tile.m), T.ceildiv(n, tile.n), threads=threads) as (y, x):
            a, b, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            for ko in T.Pipelined(T.ceildiv(k, tile.k), num_stages=tile.stages):
                a.load(A, SFA, y, ko)
                b.load(B, SFB, x, ko)
                mma(a, b, acc)
            T.copy(acc, Y[y * tile.m, x * tile.n])

    return main


def operand(format, rows, k):
    """Its codes and scales, and its values. Blocks differ in size, and one is NaN."""
    generator = torch.Generator().manual_seed(rows)
    sizes = torch.exp2(torch.randint(-4, 5, (rows, k // 16), generator=generator).float())
    x = torch.randn(rows, k, generator=generator) * sizes.repeat_interleave(16, 1)
    x[5, 70] = torch.nan
    if format == "bf16":
        return x.bfloat16(), None, x.bfloat16().double()
    q = bs.quantize(x, format, tensor_scale=1.0 if format == "nvfp4" else None)
    padding = q.layout.pack(torch.ones_like(q.scale_bytes())) == 0
    return q.codes, q.scales.masked_fill(padding, q.format.scale.nan_code), bs.dequantize(q, torch.float64)


def assert_product(y, a, b):
    exact, bound = a @ b.T, 2e-5 * (a.abs() @ b.abs().T)
    assert torch.equal(y.isnan(), exact.isnan())
    assert not ((y - exact).abs() > bound).any()


@pytest.mark.parametrize("emulate", [HOPPER, GPU])
@pytest.mark.parametrize(
    ("a", "b", "shape", "warps", "k"),
    [
        ("nvfp4", "nvfp4", (256, 128, 64), (4, 2), 352),
        ("nvfp4", "nvfp4", (16, 128, 128), (2, 2), 272),
        ("bf16", "nvfp4", (256, 128, 128), (4, 2), 544),
        ("bf16", "nvfp4", (24, 64, 64), (2, 2), 208),
        ("bf16", "mxfp8_e5m2", (8, 64, 128), (2, 2), 160),
        ("mxfp6_e2m3", "mxfp4", (32, 64, 128), (2, 2), 320),
        ("mxfp4", "nvfp4", (32, 64, 128), (2, 2), 160),
    ],
)
def test_operands_are_decoded_exactly(emulate, a, b, shape, warps, k):
    place = place_of(emulate)
    place = place if place.arch == "sm_90a" else place_of("sm_90a")
    m, n = shape[0] + 9, 140
    (*a_parts, a_values), (*b_parts, b_values), y = operand(a, m, k), operand(b, n, k), torch.empty(m, n)
    run(place, gemm(Tile(find_atom("sm_90a", a, b), shape, warps), m, n, k), *a_parts, *b_parts, y)
    assert_product(y, a_values, b_values)


def test_the_compiler_keeps_wgmma_asynchronous():
    tile = Tile(find_atom("sm_90a", "nvfp4", "nvfp4"), (128, 256, 128), (4, 2))
    kernel = compile_kernel(gemm(tile, 4096, 8192, 8192), "sm_90a")
    assert kernel.resources.spill_bytes == 0
    # Serialized, each of the 16 would be waited for.
    assert (kernel.sass.count("HGMMA"), kernel.sass.count("WARPGROUP.DEPBAR")) == (16, 4)


def through_shared(tile, fragment_shape=None, k=96):
    """Quantizes X as operand A and multiplies it; and dequantizes the second tile of B's rows."""
    mma, fragment_shape = BlockMma(tile), fragment_shape or (tile.m, tile.k)

    @T.prim_func
    def main(
        X: T.Tensor((tile.m, tile.k), "float32"),
        B: mma.b.codes(2 * tile.n, k),
        SFB: mma.b.scales(2 * tile.n, k),
        Y: T.Tensor((tile.m, tile.n), "float32"),
        Values: T.Tensor((tile.n, tile.k), "float32"),
    ):
        with T.Kernel(1, threads=tile.threads):
            a, b, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            x = T.alloc_fragment(fragment_shape, "float32")
            values = T.alloc_fragment((tile.n, tile.k), "float32")
            T.copy(X[0, 0], x)
            a.quantize(x)
            b.load(B, SFB, 1, 0)
            mma(a, b, acc)
            b.dequantize(values)
            T.copy(acc, Y)
            T.copy(values, Values)

    return main


@pytest.mark.parametrize(
    ("emulate", "a", "b"),
    [
        pytest.param(*place.values, *pair, marks=place.marks, id=f"{place.id}-{pair[0]}")
        for pair, places in (
            (("mxfp6_e3m2", "mxfp8"), (SM120, GPU)),
            (("nvfp4", "nvfp4"), (SM120, GPU)),
            (("bf16", "mxfp4"), (HOPPER,)),
        )
        for place in places
    ],
)
def test_a_fragment_becomes_an_operand_and_back(emulate, a, b):
    place = place_of(emulate)
    tile = Tile(find_atom(place.arch, a, b), (32, 64, 128))
    x = torch.randn(32, 128, generator=torch.Generator().manual_seed(0))
    *b_parts, b_values = operand(b, 128, 96)
    y, values = torch.empty(32, 64), torch.empty(64, 128)
    run(place, through_shared(tile), x, *b_parts, y, values)
    scale = {"tensor_scale": 1.0} if a == "nvfp4" else {}
    rounded = x.bfloat16() if a == "bf16" else bs.dequantize(bs.quantize(x, a, **scale))
    assert_product(y, rounded.double()[:, :96], b_values[64:])
    assert torch.equal(values.double(), torch.nn.functional.pad(b_values[64:], (0, 32)))


ATOM = find_atom("sm_90a", "nvfp4", "nvfp4")
PLAIN = Tile(find_atom("sm_90a", "bf16", "nvfp4"))


def test_the_sketch_of_an_sm120_tile_is_a_hopper_tile_too():
    assert Tile(ATOM, shape=(128, 128, 256), warps=(2, 2)).shared_bytes == 2 * 36_864 + 128 * 256 * 2


def one_warp():
    @T.prim_func
    def main():
        with T.Kernel(1, threads=32):
            WarpMma(ATOM).alloc_accumulator()


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: Tile(ATOM, (96, 128, 128)), ValueError, "not 96; the nearest legal M is 64"),
        (lambda: Tile(ATOM, (128, 64, 128), (4, 2)), ValueError, "not 64; the nearest legal N is 128"),
        (lambda: Tile(ATOM, (128, 128, 96)), ValueError, "not 96; the nearest legal K is 64"),
        (lambda: Tile(ATOM, warps=(1, 2)), ValueError, "4 or 8 warps, not warps="),
        (lambda: Tile(ATOM, (256, 128, 128)), ValueError, "takes 288 registers.*use more warps"),
        (lambda: Tile(ATOM, (128, 256, 256), (4, 2), stages=4), ValueError, "use stages=3 or a smaller"),
        (lambda: gemm(Tile(ATOM), 8, 8, 64, threads=256), ValueError, r"threads=128\), not 256"),
        (lambda: gemm(PLAIN, 8, 8, 64, declared=T.Tensor((8, 64), "float16")), TypeError, "declare A as"),
        (lambda: through_shared(Tile(ATOM), (128, 64)), ValueError, r"K of 128, and x is \[128, 64\]"),
        (lambda: find_atom("sm_90a", "nvfp4", "bf16"), ValueError, "nvfp4 goes with nvfp4"),
        (one_warp, ValueError, "takes a whole warpgroup; make a Tile of it"),
    ],
)
def test_misuse_fails_with_one_sentence(misuse, error, message):
    with pytest.raises(error, match=message) as caught:
        misuse()
    assert ". " not in str(caught.value)
