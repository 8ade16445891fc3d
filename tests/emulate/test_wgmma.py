"""wgmma and clusters, against the PTX ISA restated in NumPy and, on a GPU, against the hardware."""

import numpy as np
import pytest
import tilelang.language as T
import torch

from tests.emulate.ptx_types import codes_of, values_of
from tests.oracles import sm120
from tl_blockscaled import emulate

N, SHARED_BYTES, B_START = 32, 32768, 16384
LAYOUT_TYPES = {16: 0, 128: 1, 64: 2, 32: 3}
"""By the bytes that a swizzle spans."""
SIZES = {"tf32": 4, "f16": 2, "bf16": 2}
LEADING, STRIDE = 8192, 1024


def place(shared, codes, size, start, width, transposed):
    """Writes a [rows, k] matrix in its canonical layout, and gives its descriptor."""
    # A start inside the swizzle's span is how a kernel steps along K.
    start += width - 32 if width > 32 and not transposed else 0
    leading = 128 if width == 16 else LEADING // 8 if transposed else 16
    stride = LEADING if transposed and width > 16 else STRIDE
    for (row, k), code in np.ndenumerate(codes):
        if not transposed:
            at = row % 8 * width + row // 8 * stride + k * size % width + k * size // width * leading
        elif width == 16:
            at = row % 8 * 2 + row // 8 * stride + k % 8 * 16 + k // 8 * leading
        else:
            at = row * 2 % width + row * 2 // width * leading + k % 8 * width + k // 8 * stride
        at += start
        at ^= (at >> 7) % (width // 16) << 4
        shared[at : at + size] = list(int(code).to_bytes(size, "little"))
    return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | LAYOUT_TYPES[width] << 62


def by_thread(matrix, position, registers):
    return np.array(
        [[matrix[t // 32 * 16 :][position(t % 32, each)] for each in range(registers)] for t in range(128)]
    )


def a_position(lane, register):
    return lane // 4 + 8 * (register % 2), lane % 4 + 4 * (register // 2)


def d_position(lane, element):
    row, column = sm120.c_position(lane, element % 4)
    return row, column + element // 4 * 8


def statement(a_type, b_type, c_type, in_registers, transposed, sign, adds):
    count = N // 4 if c_type == "f16" else N // 2
    kind = "f" if c_type == "f32" else "r"
    a = ",".join(f"%{count + each}" for each in range(4)).join("{}") if in_registers else f"%{count + 4}"
    tail = "" if c_type == "s32" else f", 1, {sign}"
    tail += f", {int(transposed)}" * (2 - in_registers) * (SIZES.get(a_type) == 2)
    opcode = f"wgmma.mma_async.sync.aligned.m64n{N}k{32 // SIZES.get(a_type, 1)}.{c_type}.{a_type}.{b_type}"
    text = (
        f"{{ .reg .pred p; setp.ne.b32 p, {adds}, 0; wgmma.fence.sync.aligned; {opcode} "
        f"{{{','.join(f'%{each}' for each in range(count))}}}, {a}, %{count + 5}, p{tail}; "
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"
    )
    outputs = ", ".join(f'"+{kind}"({kind}[{each}])' for each in range(count))
    inputs = ", ".join([*(f'"r"(r[{16 + each}])' for each in range(4)), '"l"(a)', '"l"(b)'])
    return f'asm volatile("{text}" : {outputs} : {inputs} : "memory");'


# The types of A, B and D; the swizzle's width; A in registers; transposed; B's sign; whether D is added.
FORMS = [
    *(("bf16", "bf16", "f32", width, False, turned, 1, 1) for width in LAYOUT_TYPES for turned in (0, 1)),
    ("f16", "f16", "f32", 128, True, False, -1, 1),
    ("f16", "f16", "f16", 64, True, True, 1, 1),
    ("tf32", "tf32", "f32", 32, True, False, 1, 0),
    ("e4m3", "e4m3", "f32", 128, True, False, 1, 0),
    ("e5m2", "e4m3", "f32", 16, False, False, 1, 1),
    ("s8", "u8", "s32", 64, True, False, 1, 1),
]


def test_wgmma_in_every_layout(run):
    rng, count, cases, expected = np.random.default_rng(0), len(FORMS), [], []
    shared, words = np.zeros((count, SHARED_BYTES), np.uint8), np.zeros((count, 128, 24), np.uint32)
    for case, (a_type, b_type, c_type, width, in_registers, transposed, sign, adds) in enumerate(FORMS):
        size = SIZES.get(a_type, 1)
        a, b = rng.integers(-7, 8, (64, 32 // size)), rng.integers(8, size=(N, 32 // size))
        c = rng.integers(-99, 99, (64, N))
        descriptors = [
            place(shared[case], codes_of(*matrix), size, start, width, transposed)
            for matrix, start in (((a, a_type), 0), ((b, b_type), B_START))
        ]
        held = codes_of(by_thread(c, d_position, N // 2), c_type)
        held = held.astype(np.uint16).view(np.uint32) if c_type == "f16" else held
        words[case, :, : held.shape[1]] = held
        a_words = codes_of(a, a_type).astype(f"u{size}").view(np.uint32)
        words[case, :, 16:20] = by_thread(a_words, a_position, 4)
        words[case, :, 20:] = np.array(descriptors, np.uint64).view(np.uint32)
        text = statement(a_type, b_type, c_type, in_registers, transposed, sign, adds)
        cases.append(f"case {case}: {text} break;")
        expected.append(by_thread(sign * a @ b.T + adds * c, d_position, N // 2))
    source = f"""
    __device__ __forceinline__ void one_case(int which, void *words, void *tile, const void *bytes) {{
      unsigned *r = (unsigned *)words; float *f = (float *)words;
      for (int i = threadIdx.x; i < {SHARED_BYTES // 4}; i += 128) ((int *)tile)[i] = ((const int *)bytes)[i];
      asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
      __syncthreads();
      const unsigned long long start = (unsigned)__cvta_generic_to_shared(tile) >> 4;
      const unsigned long long a = start + r[20] + ((unsigned long long)r[21] << 32);
      const unsigned long long b = start + r[22] + ((unsigned long long)r[23] << 32);
      switch (which) {{ {" ".join(cases)} }}
    }}"""

    @T.prim_func
    def products(Bytes: T.Tensor(shared.shape, "uint8"), Words: T.Tensor(words.shape, "int32")):
        with T.Kernel(count, threads=128) as case:
            T.import_source(source)
            tile = T.alloc_shared((SHARED_BYTES,), "uint8")
            own = T.access_ptr(Words[case, T.get_thread_binding(), 0], "rw")
            staged = T.access_ptr(tile[0], "rw")
            T.call_extern("handle", "one_case", case, own, staged, T.access_ptr(Bytes[case, 0], "r"))

    run(products, shared, words.view(np.int32), arch="sm_90a")
    for form, result, sums in zip(FORMS, words[..., :16], expected, strict=True):
        codes = result[:, :8].copy().view(np.uint16) if form[2] == "f16" else result
        np.testing.assert_array_equal(values_of(codes, form[2]), sums, str(form))


@pytest.mark.parametrize("step", [16, 64])
def test_tilelangs_own_gemm_with_both_operands_transposed(run, step):
    @T.prim_func
    def matmul(
        A: T.Tensor((160, 128), "float16"),
        B: T.Tensor((160, 128), "float16"),
        C: T.Tensor((128, 128), "float32"),
    ):
        with T.Kernel(128 // step, threads=256) as x:
            a, b = T.alloc_shared((32, 128), "float16"), T.alloc_shared((32, step), "float16")
            c = T.alloc_fragment((128, step), "float32")
            T.clear(c)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(A[k * 32, 0], a)
                T.copy(B[k * 32, x * step], b)
                T.gemm(a, b, c, transpose_A=True, policy=T.GemmWarpPolicy.FullRow)
            T.copy(c, C[0, x * step])

    a, b = np.random.default_rng(step).integers(-4, 5, (2, 160, 128)).astype(np.float16)
    c = np.zeros((128, 128), np.float32)
    assert "tl::wgmma_ss" in run(matmul, a, b, c, arch="sm_90a").source
    np.testing.assert_array_equal(c, a.T.astype(np.float32) @ b)


def broadcaster():
    @T.prim_func
    def broadcast(X: T.Tensor((32, 64), "float32"), Y: T.Tensor((4, 16, 64), "float32")):
        T.annotate_pass_configs({"tl.disable_warp_specialized": True})
        with T.Kernel(4, threads=64, cluster_dims=2) as block:
            tile, landed = T.alloc_shared((16, 64), "float32"), T.alloc_barrier(64)
            T.cluster_sync()
            T.tma_copy(X[block // 2 * 16, 0], tile, barrier=landed, cluster_mask=3)
            T.barrier_arrive(landed)
            T.barrier_wait(landed, 0)
            for i, j in T.Parallel(16, 64):
                Y[block, i, j] = tile[i, j] + T.block_rank_in_cluster()
            T.cluster_sync()

    return broadcast


def test_a_multicast_reaches_every_block_of_its_cluster(run):
    x, y = np.arange(32 * 64, dtype=np.float32).reshape(32, 64), np.zeros((4, 16, 64), np.float32)
    assert "tl::tma_load_multicast" in run(broadcaster(), x, y, arch="sm_90a").source
    np.testing.assert_array_equal(y, x.reshape(2, 16, 64).repeat(2, 0) + np.arange(4)[:, None, None] % 2)


def test_a_multicast_before_the_other_block_is_ready_is_a_race():
    kernel = emulate.build(broadcaster(), "sm_90a").edited(
        lambda source: source.replace(
            "tl::cluster_sync();", "__syncthreads();", source.count("cluster_sync") - 1
        )
    )
    with pytest.raises(emulate.KernelFault, match=r"race .* may not have started"):
        kernel(torch.zeros(32, 64), torch.zeros(4, 16, 64))
