import pytest
import tilelang.language as T
import torch

from tests.oracles import operands
from tl_blockscaled import emulate
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import CooperativeMma
from tl_blockscaled.toolchain import arch_of_device, compile_kernel

on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def cooperative(a, b=None, **options):
    return CooperativeMma(find_atom("sm_90a", a, b or a), **options)


def run(func, device, *tensors):
    """The tensors after the run."""
    kernel = (
        emulate.build(func, "sm_120a") if device == "cpu" else compile_kernel(func, arch_of_device(device))
    )
    tensors = [tensor.to(device) for tensor in tensors]
    kernel(*tensors)
    return [tensor.cpu() for tensor in tensors]


def test_the_default_shapes():
    assert [cooperative(name).shape for name in ("f16", "tf32", "i8")] == [
        (16, 16, 16),
        (16, 16, 8),
        (16, 16, 32),
    ]


@on_both
@pytest.mark.parametrize(
    ("a_type", "b_type", "options"),
    [
        ("f16", "f16", {}),
        ("tf32", "tf32", {}),
        ("bf16", "bf16", {"shape": (64, 48, 32), "warps": (2, 3)}),
        ("e4m3", "e5m2", {"shape": (16, 8, 64)}),
        ("u8", "i8", {"warps": (1, 2)}),
    ],
    ids=str,
)
def test_matrices_load_and_store_in_either_order_with_a_stride_and_an_offset(a_type, b_type, options, device):
    mma = cooperative(a_type, b_type, **options)
    (m, n, k), atom = mma.shape, mma.atom

    @T.prim_func
    def main(
        A: T.Tensor((6400,), atom.a.type.dtype),
        B: T.Tensor((80, 80), atom.b.type.dtype),
        C: T.Tensor((2, 6400), atom.accumulator),
    ):
        with T.Kernel(1, threads=mma.threads):
            a, b, c = mma.alloc_a(), mma.alloc_b(), mma.alloc_c()
            staged = T.alloc_shared((80, 80), B.dtype)
            T.copy(B, staged)
            mma.fill(c, 3)
            mma.load(a, A, offset=5, stride=71)
            mma.load(b, staged, offset=163, order="col_major")
            mma(a, b, c)
            mma.store(c, C, offset=7, stride=67)
            mma.load(a, A, order="col_major")
            mma.load(b, B, offset=8, stride=72)
            mma(a, b, c)
            mma.store(c, C, offset=6401, stride=66, order="col_major")

    (a, x), (b, y) = operands.plain(a_type, 1, 6400, seed=1), operands.plain(b_type, 80, 80, seed=2)
    *_, out = run(main, device, a[0], b, torch.zeros(2, 6400, dtype=getattr(torch, atom.accumulator)))
    first = 3 + x.as_strided((m, k), (71, 1), 5) @ y.as_strided((k, n), (1, 80), 163)
    second = first + x.as_strided((m, k), (1, m), 0) @ y.as_strided((k, n), (72, 1), 8)
    expected = torch.zeros(2, 6400, dtype=torch.float64)
    expected.as_strided((m, n), (67, 1), 7).copy_(first)
    expected.as_strided((m, n), (1, 66), 6401).copy_(second)
    assert torch.equal(out.double(), expected)


@on_both
def test_a_cast_rounds_to_nearest_even(device):
    mma = cooperative("f16")

    @T.prim_func
    def main(X: T.Tensor((16, 16), "float32"), Y: T.Tensor((2, 16, 16), "float32")):
        with T.Kernel(1, threads=mma.threads):
            c = mma.alloc_c()
            mma.load(c, X)
            mma.store(mma.cast(c, "float16"), Y)
            mma.store(mma.cast(c, "bfloat16"), Y, offset=256)

    x = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
    x[0, :5] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 1e6])
    _, y = run(main, device, x, torch.zeros(2, 16, 16))
    assert torch.equal(y, torch.stack([x.half().float(), x.bfloat16().float()]))


@on_both
def test_matrices_are_fragments_that_tilelang_can_pipeline_copy_and_reduce(device):
    mma = cooperative("f16", shape=(64, 32, 32), warps=(4, 1))

    @T.prim_func
    def main(
        X: T.Tensor((64, 96), "float16"), W: T.Tensor((96, 32), "float16"), Y: T.Tensor((64,), "float32")
    ):
        with T.Kernel(1, threads=mma.threads):
            a, b, c, chained = mma.alloc_a(), mma.alloc_b(), mma.alloc_c(), mma.alloc_c()
            x, w = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            largest = T.alloc_fragment((64,), "float32")
            for ko in T.Pipelined(3, num_stages=2):
                T.copy(X[0, 32 * ko], x)
                T.copy(W[32 * ko, 0], w)
                T.copy(x, a)
                mma.load(b, w)
                mma(a, b, c)
            T.copy(mma.cast(c, "float16"), a)
            mma(a, b, chained)
            T.reduce_max(chained, largest, dim=1)
            T.copy(largest, Y)

    (x, x_values), (w, w_values) = (
        operands.plain("f16", 64, 96, seed=3),
        operands.plain("f16", 96, 32, seed=4),
    )
    *_, y = run(main, device, x, w, torch.zeros(64))
    assert torch.equal(y.double(), ((x_values @ w_values).half().double() @ w_values[64:]).amax(1))


@pytest.mark.parametrize(
    ("body", "threads", "error", "message"),
    [
        (lambda mma, X: mma.alloc_a(), 64, ValueError, r"threads=32\), not 64"),
        (lambda mma, X: mma(mma.alloc_b(), mma.alloc_b(), mma.alloc_c()), 32, TypeError, r"alloc_a\(\)"),
        (lambda mma, X: mma.cast(mma.alloc_a(), "float16"), 32, TypeError, r"alloc_c\(\)"),
        (lambda mma, X: mma.load(X, mma.alloc_a()), 32, TypeError, "the matrix comes first"),
        (lambda mma, X: mma.load(mma.alloc_a(), X, order="col"), 32, ValueError, "col_major"),
        (
            lambda mma, X: mma.load(mma.alloc_a(), X, stride=17),
            32,
            ValueError,
            "within the 256 elements of X",
        ),
        (lambda mma, X: mma.store(mma.alloc_c(), X, stride=8), 32, ValueError, "overlap"),
    ],
)
def test_misuse_fails_while_tracing(body, threads, error, message):
    def main(X: T.Tensor((256,), "float16")):
        with T.Kernel(1, threads=threads):
            body(cooperative("f16"), X)

    with pytest.raises(error, match=message):
        T.prim_func(main)


def test_it_takes_plain_atoms_and_shapes_that_they_cover():
    with pytest.raises(ValueError, match=r"nearest legal shape is \(32, 16, 16\)"):
        cooperative("f16", shape=(16, 16, 12), warps=(2, 1))
    with pytest.raises(ValueError, match="use BlockMma"):
        CooperativeMma(find_atom("sm_120a", "mxfp8", "mxfp8"))
