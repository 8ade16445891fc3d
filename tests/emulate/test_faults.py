"""A faulty kernel or call raises an error that names the cause, and the interpreter lives on."""

import re
from functools import cache

import pytest
import tilelang.language as T
import torch

from tl_blockscaled import emulate


@cache
def copier():
    n = T.dynamic("n")

    @T.prim_func
    def copy(X: T.Tensor((n,), "int32"), Y: T.Tensor((n,), "int32"), zero: T.int32):
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(n // 64, threads=64) as block:
            staged, thread = T.alloc_shared((2048,), "int32"), T.get_thread_binding()
            staged[thread] = X[64 * block + thread] + zero
            T.sync_threads()
            Y[64 * block + thread] = staged[63 - thread]

    return emulate.build(copy, "sm_120a", timeout=20)


def with_last(statement, kernel=None):
    """`statement` on a line of its own, at the end of the kernel."""
    return (kernel or copier()).edited(lambda source: f"{source.rstrip()[:-1]}  {statement}\n}}\n")


def arguments(n=128):
    return torch.arange(n, dtype=torch.int32), torch.full((n,), -1, dtype=torch.int32), 0


FAULTS = {
    "*(int *)8 = 1;": "out of bounds .* writes 4 bytes at address 0x8, which is in no tensor",
    "Y[0] = X[-1];": "out of bounds .* reads 4 bytes at byte -4 of X, which has 512 bytes",
    "*(int4 *)(Y + 128) = make_int4(1, 2, 3, 4);": "out of bounds .* writes 16 bytes at byte 512 of Y",
    "*(int2 *)Y = *(int2 *)(X + 1);": "misaligned .* byte 4 of X, which is not on a 8-byte boundary",
    "staged[2048] = 1;": "out of bounds .* outside the block's shared memory, at byte 8192 of staged",
    "staged[threadIdx.x] = 1;": r"race .* of staged, which thread \d+ .* no barrier or wait orders",
    "staged[99] = threadIdx.x / 32;": (
        r"race .* writes byte 396 of staged, which thread \d+ .* writes at line"
    ),
    "Y[0] = 1 / zero;": "division by zero",
    "((void (*)())(size_t)zero)();": "crash .* Segmentation fault",
    "__trap();": "trap",
    'if (threadIdx.x < 32) asm("bar.sync 1, 64;");': (
        "deadlock .* threads 0-31 wait .* on barrier 1, which has 32 of its 64 .* 32-63 have exited"
    ),
    "if (threadIdx.x) __syncwarp(); else __syncthreads();": (
        "deadlock .* threads 1-31 wait .* for the other lanes"
    ),
    "if (threadIdx.x) tl::ptx_ldmatrix_x1(staged, &zero);": "divergence .* ldmatrix without lane 0",
    "if (!threadIdx.x) while (atomicAdd(Y, 0) != 999) {}": "deadlock .* threads 0-0 poll memory",
    "while (X[0] == 0) {\n  }": "endless loop .* still running",
}


@pytest.mark.parametrize("statement", FAULTS)
def test_a_fault_is_named_with_its_line_and_changes_no_tensor(statement):
    x, y, zero = arguments()
    with pytest.raises(emulate.KernelFault, match=re.compile(FAULTS[statement], re.DOTALL)) as caught:
        with_last(statement)(x, y, zero)
    assert statement.splitlines()[0] in str(caught.value)
    assert FAULTS[statement].startswith(caught.value.kind)
    assert (y == -1).all()


def test_a_loop_that_stays_busy_meets_the_time_limit():
    kernel = with_last(
        "for (;; ++zero) Y[zero & 63] = 1;", emulate.build(copier().func, "sm_120a", timeout=0.2)
    )
    with pytest.raises(emulate.KernelFault, match="timeout"):
        kernel(*arguments())


def test_warps_may_store_the_same_value_in_one_place():
    x, y, zero = arguments()
    with_last("staged[99] = 7; __syncthreads(); Y[64 * blockIdx.x + threadIdx.x] += staged[99];")(x, y, zero)
    assert torch.equal(y, x.view(2, 64).flip(1).flatten() + 7)


def test_shared_memory_starts_poisoned_in_every_block():
    kernel = with_last("if (!threadIdx.x) Y[64 * blockIdx.x] = staged[100], staged[100] = 5;")
    x, y, zero = arguments()
    assert list(kernel.run(x, y.zero_(), zero).unwritten_reads.values()) == ["byte 400 of staged"]
    assert y[::64].view(torch.float32).isnan().all()


def test_the_seed_orders_blocks_and_warps():
    kernel = with_last(
        "if (threadIdx.x % 32 == 0) Y[64 * blockIdx.x + threadIdx.x] = atomicAdd((int *)X, 1);"
    )

    def order(seed):
        x, y, zero = arguments(256)
        kernel.run(x, y, zero, seed=seed)
        return tuple(y[::32].tolist())

    orders = [order(seed) for seed in range(8)]
    assert all(sorted(each) == list(range(8)) for each in orders)
    assert len({each[0] // 2 for each in orders}) > 1
    assert {each[0] < each[1] for each in orders} == {True, False}
    assert order(5) == orders[5]


@pytest.mark.parametrize(
    ("load", "conflicts"),
    [
        ("zero = staged[threadIdx.x % 2];", 0),
        ("zero = staged[threadIdx.x * 2];", 1),
        ("zero = staged[threadIdx.x * 32];", 31),
        ("int4 wide = ((int4 *)staged)[threadIdx.x];", 0),
        ("int four[4]; tl::ptx_ldmatrix_x4(staged + threadIdx.x * 32, four);", 28),
    ],
)
def test_bank_conflicts_are_counted_for_each_warp(load, conflicts):
    last = max(with_last(load).run(*arguments()).shared_loads, key=lambda each: each.line)
    assert (last.buffer, last.requests, last.conflicts) == ("staged", 4, 4 * conflicts)


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        (
            'asm volatile("tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned;");',
            "tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned",
        ),
        ('asm("mov.u32 %0, %%smid;" : "=r"(zero));', "mov.u32 with the operands %0, %%smid"),
        ("zero = __match_any_sync(~0u, zero);", "__match_any_sync"),
    ],
)
def test_what_has_no_model_is_named(statement, name):
    with pytest.raises(emulate.NoModel, match=f"no model of {name};"):
        with_last(statement)(*arguments())


def test_one_tensor_may_be_two_arguments():
    x, *_ = arguments()
    copier()(x, x, 1)
    assert torch.equal(x, torch.arange(1, 129).view(2, 64).flip(1).flatten())


def test_calls_are_checked_as_on_a_gpu():
    x, y, zero = arguments()
    for args, error, message in (
        ((x, y), TypeError, r"takes 3 arguments \(X, Y, zero\), not 2"),
        ((x, y, "0"), TypeError, "not str"),
        ((x, y.to("meta"), zero), ValueError, "on one device, and got 'cpu' and 'meta'"),
        ((x.float(), y, zero), RuntimeError, "X dtype mismatch, expected int32"),
        ((x, y, 2**32), ValueError, "zero is int32, from -2,147,483,648 to 2,147,483,647, and cannot be"),
        ((x, y, -(2**31) - 1), ValueError, "cannot be -2,147,483,649"),
        ((x, y[:64], zero), RuntimeError, r"Y shape\[0\]"),
        ((x[::2], y[:64], zero), RuntimeError, r"X strides\[0\]"),
        ((None, y, zero), RuntimeError, "X is expected to have non-NULL"),
        ((x[:8], y[:8], zero), emulate.KernelFault, r"cannot launch copy_kernel with grid \[0, 1, 1\]"),
    ):
        with pytest.raises(error, match=message):
            copier()(*args)


def test_tma_refuses_a_tensor_off_its_boundary():
    @T.prim_func
    def store(Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=32):
            staged = T.alloc_shared((32, 32), "float32")
            T.fill(staged, 1)
            T.copy(staged, Y[0, 0])

    kernel, memory = emulate.build(store, "sm_120a"), torch.zeros(64 * 64 + 4)
    kernel(memory[4:].view(64, 64))
    assert memory.sum() == 32 * 32
    with pytest.raises(emulate.KernelFault, match="must start on a 16-byte boundary"):
        kernel(memory[1:-3].view(64, 64))


def test_misuse_is_refused():
    for call, error, message in (
        (lambda: emulate.build(print, "sm_120a"), TypeError, "expected a T.prim_func"),
        (lambda: emulate.build(copier().func, "sm_120"), ValueError, "write 'sm_120a'"),
        (lambda: emulate.build(copier().func, "sm_120a", seed="1"), TypeError, "a seed is an int"),
        (
            lambda: emulate.build(copier().func, "sm_120a", timeout=0),
            ValueError,
            "positive number of seconds",
        ),
        (lambda: copier().edited(lambda source: source), ValueError, "changed nothing"),
    ):
        with pytest.raises(error, match=message):
            call()


def test_a_second_build_comes_from_disk(monkeypatch):
    copier()(*arguments())
    for step in ("program.lower", "executable._build"):
        monkeypatch.setattr(f"tl_blockscaled.emulate.{step}", None)
    x, y, zero = arguments()
    emulate.build(copier().func, "sm_120a")(x, y, zero)
    assert y[0] == 63
