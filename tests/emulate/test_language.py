"""Kernels that use none of our macros: what else a user's fused kernel may hold."""

import pytest
import tilelang.language as T
import torch

from tl_blockscaled import emulate


def run(func, *args):
    return emulate.build(func, "sm_120a").run(*args)


def integers(*shape, dtype, seed=0):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize(("dtype", "specialised"), [("float16", True), ("bfloat16", False)])
def test_tilelangs_own_gemm_with_a_staged_store(dtype, specialised):
    @T.prim_func
    def matmul(A: T.Tensor((100, 96), dtype), B: T.Tensor((96, 72), dtype), C: T.Tensor((100, 72), dtype)):
        T.annotate_pass_configs({"tl.disable_warp_specialized": not specialised})
        with T.Kernel(2, 2, threads=128) as (x, y):
            a, b = T.alloc_shared((64, 32), dtype), T.alloc_shared((32, 64), dtype)
            c, staged = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((64, 64), dtype)
            T.use_swizzle(2)
            T.clear(c)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[y * 64, k * 32], a)
                T.copy(B[k * 32, x * 64], b)
                T.gemm(a, b, c)
            T.copy(c, staged)
            T.copy(staged, C[y * 64, x * 64])

    kind = getattr(torch, dtype)
    a, b, c = (
        integers(100, 96, dtype=kind),
        integers(96, 72, dtype=kind, seed=1),
        torch.empty(100, 72, dtype=kind),
    )
    run(matmul, a, b, c)
    assert torch.equal(c, (a.double() @ b.double()).to(kind))


def test_reductions_scans_and_functions():
    @T.prim_func
    def normalise(X: T.Tensor((6, 512), "bfloat16"), Y: T.Tensor((3, 6, 512), "float32")):
        with T.Kernel(3, threads=128) as block:
            x, squares = T.alloc_fragment((2, 512), "float32"), T.alloc_fragment((2, 512), "float32")
            total, largest = T.alloc_fragment((2,), "float32"), T.alloc_fragment((2,), "float32")
            running = T.alloc_shared((2, 512), "float32")
            T.copy(X[2 * block, 0], x)
            for i, j in T.Parallel(2, 512):
                squares[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(squares, total, dim=1)
            T.reduce_absmax(x, largest, dim=1)
            T.copy(x, running)
            T.cumsum(running, dim=1)
            for i, j in T.Parallel(2, 512):
                Y[0, 2 * block + i, j] = x[i, j] * T.rsqrt(total[i]) * T.sigmoid(x[i, j])
                Y[1, 2 * block + i, j] = T.tanh(x[i, j] / largest[i]) + T.erf(x[i, j]) + T.log2(total[i])
                Y[2, 2 * block + i, j] = running[i, j]

    x, y = torch.randn(6, 512, generator=torch.Generator().manual_seed(0)).bfloat16(), torch.empty(3, 6, 512)
    run(normalise, x, y)
    x = x.float()
    total, largest = x.square().sum(1, True), x.abs().amax(1, True)
    expected = [x * total.rsqrt() * x.sigmoid(), (x / largest).tanh() + x.erf() + total.log2(), x.cumsum(1)]
    torch.testing.assert_close(y, torch.stack(expected), atol=1e-4, rtol=1e-5)


def test_vectors_of_narrow_types():
    @T.prim_func
    def convert(
        X: T.Tensor((4096,), "float32"),
        H: T.Tensor((4096,), "float16"),
        B: T.Tensor((4096,), "bfloat16"),
        E4: T.Tensor((4096,), "float8_e4m3fn"),
        E5: T.Tensor((4096,), "float8_e5m2"),
        Y: T.Tensor((4096,), "float32"),
        Bytes: T.Tensor((4096,), "int8"),
    ):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(4096):
                H[i] = T.max(T.cast(X[i], "float16") * T.float16(3), T.float16(-5))
            for i in T.Parallel(4096):
                B[i] = T.abs(T.cast(X[i], "bfloat16") + T.bfloat16(1))
            for i in T.Parallel(4096):
                E4[i] = X[i]
                E5[i] = X[i]
            for i in T.Parallel(4096):
                Y[i] = T.cast(T.cast(X[i], "float8_e4m3fn"), "float32") + T.cast(X[i], "float4_e2m1fn") * 0.0
            for i in T.Parallel(4096):
                Bytes[i] = -3

    x = torch.randn(4096, generator=torch.Generator().manual_seed(0)) * 20
    expected = [(x.half() * 3).clamp(min=-5), (x.bfloat16() + 1).abs(), x.to(torch.float8_e4m3fn)]
    expected += [x.to(torch.float8_e5m2), expected[2].float(), torch.full((4096,), -3, dtype=torch.int8)]
    outputs = [torch.empty_like(each) for each in expected]
    run(convert, x, *outputs)
    for output, wanted in zip(outputs, expected, strict=True):
        assert torch.equal(output.float(), wanted.float())


def test_two_launches_with_scalars_strides_and_atomics():
    rows, stride = T.dynamic("rows"), T.dynamic("stride")

    @T.prim_func
    def column_sums(
        X: T.StridedTensor((rows, 32), (stride, 1), "float32"),
        first: T.int32,
        factor: T.float32,
        Unused: T.Tensor((1,), "float32"),
        Sums: T.Tensor((32,), "float32"),
    ):
        with T.Kernel(1, threads=32):
            Sums[T.get_thread_binding()] = first
        with T.Kernel(rows, threads=32) as row:
            T.atomic_add(Sums[T.get_thread_binding()], X[row, T.get_thread_binding()] * factor)

    x, sums = integers(7, 40, dtype=torch.float32)[:, 3:35], torch.empty(32)
    run(column_sums, x, -9, 0.5, None, sums)
    assert torch.equal(sums, x.sum(0) * 0.5 - 9)


def test_blocks_may_wait_for_each_other():
    @T.prim_func
    def relay(Turn: T.Tensor((1,), "int32"), Order: T.Tensor((9,), "int32")):
        with T.Kernel(9, threads=64) as block:
            if T.get_thread_binding() == 0:
                while T.atomic_load(Turn[0], "acquire") != block:
                    T.evaluate(0)
            T.sync_threads()
            if T.get_thread_binding() == 63:
                Order[block] = T.atomic_add(Turn[0], 1, return_prev=True)

    turn, order = torch.zeros(1, dtype=torch.int32), torch.empty(9, dtype=torch.int32)
    run(relay, turn, order)
    assert order.tolist() == list(range(9))
