"""Single instructions, as inline asm, against the PTX ISA restated in NumPy.

On a GPU each kernel also runs on the CPU, and the two must agree bit for bit. So the models of what the GPU
has are checked against hardware, and the software for what it lacks against the models.
"""

import itertools

import ml_dtypes
import numpy as np
import pytest
import tilelang.language as T

from tests.emulate.ptx_types import TYPES, codes_of, values_of
from tests.oracles import sm120

WORDS = 16
SMALL_FLOATS = ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1")


def run_cases(run, statements, registers):
    """Statement `case` runs once for each warp of `registers[case, warp, lane]`, its r[0..15]."""
    cases = "\n".join(f"case {number}: {{ {each} }} break;" for number, each in enumerate(statements))
    source = f"""
    __device__ __forceinline__ void one_case(int which, void *words, void *shared) {{
      unsigned *tile = (unsigned *)shared;
      unsigned *r = (unsigned *)words; float *f = (float *)words;
      for (int i = 0; i < 8; ++i) tile[threadIdx.x * 8 + i] = r[i];
      const unsigned row = (unsigned)__cvta_generic_to_shared(tile) + r[15] % 64 * 16;
      __syncwarp();
      switch (which) {{ {cases} }}
    }}"""
    count, warps = registers.shape[:2]

    @T.prim_func
    def instructions(R: T.Tensor((count, warps, 32, WORDS), "int32")):
        with T.Kernel(warps, count, threads=32) as (warp, case):
            T.import_source(source)
            tile = T.alloc_shared((256,), "int32")
            own = T.access_ptr(R[case, warp, T.get_thread_binding(), 0], "rw")
            T.call_extern("handle", "one_case", case, own, T.access_ptr(tile[0], "rw"))

    result = registers.astype(np.uint32)
    run(instructions, result.view(np.int32))
    return result


def asm(text, outputs, inputs=()):
    """Operands are written as "r0" or "f6": a constraint, and which word."""

    def operands(names, prefix):
        return ", ".join(f'"{prefix}{name[0]}"({name[0]}[{name[1:]}])' for name in names)

    return f'asm volatile("{text}" : {operands(outputs, "+")} : {operands(inputs, "")} : "memory");'


def fragments(a, b, bits):
    """Six registers for each lane, from matrices of containers."""
    per_register, words = 32 // bits, np.zeros((32, 6), np.uint32)
    for lane, register, element in itertools.product(range(32), range(4), range(per_register)):
        g, k = lane // 4, per_register * (lane % 4) + element
        words[lane, register] |= (
            a[g + 8 * (register % 2), k + 4 * per_register * (register // 2)] << bits * element
        )
        if register < 2:
            words[lane, 4 + register] |= b[g, k + 4 * per_register * register] << bits * element
    return words


def accumulators(matrix):
    return np.array(
        [[matrix[sm120.c_position(lane, register)] for register in range(4)] for lane in range(32)]
    )


MMA_OPERANDS = "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}"
MMA_INPUTS = [f"r{word}" for word in range(6)]


def test_plain_mma(run):
    kinds = [("tf32", "tf32", 8), ("f16", "f16", 16), ("bf16", "bf16", 16)]
    kinds += [(a, b, 32) for pair in (("e4m3", "e5m2"), ("s8", "u8")) for a in pair for b in pair]
    rng, statements, expected = np.random.default_rng(0), [], []
    registers = np.zeros((len(kinds), 1, 32, WORDS), np.uint32)
    for words, (a_type, b_type, k) in zip(registers[:, 0], kinds, strict=True):
        c_type = "s32" if a_type in ("s8", "u8") else "f32"
        ranges = {"s8": (-128, 128), "u8": (0, 256)}
        a, b = (
            rng.integers(*ranges.get(name, (-7, 8)), (rows, k)) for name, rows in ((a_type, 16), (b_type, 8))
        )
        c = rng.integers(-99, 99, (16, 8))
        words[:, :6] = fragments(codes_of(a, a_type), codes_of(b, b_type), 256 // k)
        words[:, 6:10] = codes_of(accumulators(c), c_type)
        text = f"mma.sync.aligned.m16n8k{k}.row.col.{c_type}.{a_type}.{b_type}.{c_type} {MMA_OPERANDS};"
        statements.append(
            asm(text, [f"{'f' if c_type == 'f32' else 'r'}{word}" for word in range(6, 10)], MMA_INPUTS)
        )
        expected.append((c_type, accumulators(a @ b.T + c)))
    for words, (c_type, sums) in zip(run_cases(run, statements, registers)[:, 0], expected, strict=True):
        np.testing.assert_array_equal(values_of(words[:, 6:10], c_type), sums)


def scaled_mmas():
    """Every kind and pair of types, and every selector of every scale_vec."""
    kinds = [("mxf4nvf4", 4, "ue4m3"), ("mxf4nvf4", 2, "ue8m0"), ("mxf4", 2, "ue8m0")]
    variants = [(*kind, 64, "e2m1", "e2m1") for kind in kinds for _ in range(4)]
    variants += [("mxf8f6f4", 1, "ue8m0", 32, a, b) for a in SMALL_FLOATS for b in SMALL_FLOATS]
    for turn, (kind, count, *rest) in enumerate(variants):
        selectors = (turn // 2 * count % 4, turn % 2, (turn + 1) * count % 4, (turn + turn // 4) % 4)
        yield kind, count, *rest, selectors


def test_block_scaled_mma(run):
    rng, statements, expected = np.random.default_rng(1), [], []
    variants = list(scaled_mmas())
    registers = np.zeros((len(variants), 1, 32, WORDS), np.uint32)
    for words, (kind, count, scale_type, k, a_type, b_type, selectors) in zip(
        registers[:, 0], variants, strict=True
    ):
        containers, scaled = [], []
        for side, (name, rows, lane_of) in enumerate(
            ((a_type, 16, sm120.a_scale_lane), (b_type, 8, sm120.b_scale_lane))
        ):
            codes = codes_of(rng.integers(-48, 49, (rows, k)) / 8, name)
            containers.append(codes << 2 if (name, k) == ("e2m1", 32) else codes)
            scale_bytes = rng.integers(
                *((0x38, 0x48) if scale_type == "ue4m3" else (126, 130)), (32, 4), np.uint8
            )
            words[:, 10 + side] = scale_bytes.view(np.uint32)[:, 0]
            byte_id, thread_id = selectors[2 * side : 2 * side + 2]
            scales = scale_bytes[[lane_of(row, thread_id) for row in range(rows)], byte_id : byte_id + count]
            scaled.append(values_of(codes, name) * values_of(scales, scale_type).repeat(k // count, 1))
        c = rng.integers(-99, 99, (16, 8))
        words[:, :6], words[:, 6:10] = fragments(*containers, 256 // k), codes_of(accumulators(c), "f32")
        opcode = f"mma.sync.aligned.m16n8k{k}.row.col.kind::{kind}.block_scale.scale_vec::{count}X"
        scaling = "{{%10}}, {{{}, {}}}, {{%11}}, {{{}, {}}}".format(*selectors)
        text = f"{opcode}.f32.{a_type}.{b_type}.f32.{scale_type} {MMA_OPERANDS}, {scaling};"
        statements.append(asm(text, ["f6", "f7", "f8", "f9"], [*MMA_INPUTS, "r10", "r11"]))
        expected.append(accumulators(scaled[0] @ scaled[1].T + c))
    np.testing.assert_array_equal(
        values_of(run_cases(run, statements, registers)[:, 0, :, 6:10], "f32"), expected
    )


def test_ldmatrix_and_stmatrix(run):
    def moved(opcode, count):
        names = "{" + ",".join(f"%{each}" for each in range(count)) + "}"
        operands = f"{names}, [%{count}]" if opcode.startswith("ld") else f"[%{count}], {names}"
        statement = asm(f"{opcode} {operands};", [f"r{8 + each}" for each in range(count)], ["r99"])
        return (
            statement.replace("r[99]", "row")
            + "__syncwarp(); for (int i = 0; i < 8; ++i) r[i] = tile[threadIdx.x * 8 + i];"
        )

    plain = list(itertools.product(("ld", "st"), (1, 2, 4), ("", ".trans")))
    statements = [
        moved(f"{way}matrix.sync.aligned.m8n8.x{count}{trans}.shared.b16", count)
        for way, count, trans in plain
    ]
    statements += [
        moved(f"ldmatrix.sync.aligned.m8n16.x4.shared.b8x16.{form}", 4) for form in ("b4x16_p64", "b6x16_p32")
    ]
    rng = np.random.default_rng(2)
    before = rng.integers(2**32, size=(len(statements), 1, 32, WORDS), dtype=np.uint32)
    before[..., 15] = order = rng.permutation(64)[:32]
    after = run_cases(run, statements, before)[:, 0]
    rows = after[:, :, :8].reshape(-1, 64, 4)[:, order].copy()
    for case, (way, count, trans) in enumerate(plain):
        matrices = rows[case].copy().view(np.uint16).reshape(4, 8, 8)[:count]
        held = (
            (matrices.transpose(0, 2, 1) if trans else matrices).copy().view(np.uint32).reshape(count, 32).T
        )
        np.testing.assert_array_equal(after[case, :, 8 : 8 + count], held)
        kept = slice(0, 8) if way == "ld" else slice(8, 12)
        np.testing.assert_array_equal(after[case, :, kept], before[case, 0, :, kept])
    for case, bits in ((-2, 4), (-1, 6)):
        dense = np.unpackbits(rows[case].copy().view(np.uint8), axis=1, bitorder="little")[:, : 16 * bits]
        elements = np.packbits(dense.reshape(32, 16, bits), axis=2, bitorder="little")
        np.testing.assert_array_equal(after[case, :, 8:12], elements.reshape(4, 128).view(np.uint32).T)


def with_packed(name, instruction):
    """`instruction` with a register `p` that holds a pair of `name`, moved from and to %0."""
    bits = 8 if name == "e2m1" else 16
    parts = "{p, q, q2, q3}" if bits == 8 else "{p, q}"
    move = f"mov.b32 {parts}, %0;"
    back = f"mov.b32 %0, {parts};" if " p," in instruction else ""
    return f"{{ .reg .b{bits} p, q, q2, q3; {move} {instruction} {back} }}"


def test_conversions_to_small_floats(run):
    # Every tie of every type is a bfloat16. Its float32 neighbours show the direction of rounding.
    ties = (np.arange(0x3600, 0x4800, 4, dtype=np.uint32) << 16)[:, None] + np.array([-1, 0, 1])
    magnitudes = np.append(ties.ravel().astype(np.uint32).view(np.float32), [0, 1e-40, 3e38, np.inf])
    pairs = np.resize(np.stack([magnitudes, -magnitudes[::-1]], 1), (109, 32, 2)).astype(np.float32)
    forms = [(name, "rn") for name in SMALL_FLOATS] + [("ue8m0", "rp"), ("ue8m0", "rz")]
    registers = np.zeros((len(forms), *pairs.shape[:2], WORDS), np.uint32)
    registers[..., 1:3] = pairs.view(np.uint32)
    registers[-2:, ..., 1:3] &= 0x7FFFFFFF
    texts = [with_packed(name, f"cvt.{mode}.satfinite.{name}x2.f32 p, %1, %2;") for name, mode in forms]
    results = run_cases(run, [asm(text, ["r0"], ["f1", "f2"]) for text in texts], registers)[..., 0]
    for (name, mode), result in zip(forms, results, strict=True):
        if name == "ue8m0":
            powers = np.log2(np.abs(pairs).astype(np.float64).clip(2.0**-127, 2.0**127))
            codes = (np.ceil(powers) if mode == "rp" else np.floor(powers)).astype(int) + 127
        else:
            largest = float(ml_dtypes.finfo(TYPES[name]).max)
            codes = codes_of(pairs.clip(-largest, largest), name)
        np.testing.assert_array_equal(
            result, codes[..., 0] << (4 if name == "e2m1" else 8) | codes[..., 1], name
        )


def test_conversions_from_small_floats(run):
    forms = [(name, "f16") for name in SMALL_FLOATS] + [("ue8m0", "bf16")]
    registers, expected = np.zeros((len(forms), 8, 32, WORDS), np.uint32), []
    for words, (name, wide) in zip(registers, forms, strict=True):
        codes = np.arange(2 ** ml_dtypes.finfo(TYPES[name]).bits)
        low = np.resize(codes[~np.isnan(values_of(codes, name))], (8, 32))
        high = low[::-1, ::-1]
        words[..., 0] = high << (4 if name == "e2m1" else 8) | low
        expected.append(codes_of(values_of(high, name), wide) << 16 | codes_of(values_of(low, name), wide))
    statements = [asm(with_packed(name, f"cvt.rn.{wide}x2.{name}x2 %0, p;"), ["r0"]) for name, wide in forms]
    np.testing.assert_array_equal(run_cases(run, statements, registers)[..., 0], expected)


def test_arithmetic_on_registers(run):
    rng = np.random.default_rng(3)
    # With bit 14 of each half clear, every float is finite and so is every product; many are subnormal.
    registers = rng.integers(2**32, size=(64, 32, WORDS), dtype=np.uint32) & 0xBFFFBFFF
    a, b, c = (registers[..., word] for word in (1, 2, 3))

    def halves(name, function):
        low, high = (function(*(values_of(each >> shift, name) for each in (a, b))) for shift in (0, 16))
        return codes_of(low, name) | codes_of(high, name) << 16

    pool = np.stack([a, b], -1).view(np.uint8)
    nibbles = np.stack([c >> 4 * place & 15 for place in range(4)], -1)
    picked = np.take_along_axis(pool, nibbles & 7, -1)
    cases = {
        "mul.rn.f16x2 %0, %1, %2;": halves("f16", np.multiply),
        "mul.rn.bf16x2 %0, %1, %2;": halves("bf16", np.multiply),
        "add.rn.f16x2 %0, %1, %2;": halves("f16", np.add),
        "max.bf16x2 %0, %1, %2;": halves("bf16", np.maximum),
        "prmt.b32 %0, %1, %2, %3;": np.where(nibbles & 8, (picked >> 7) * 255, picked).view(np.uint32)[
            ..., 0
        ],
        "lop3.b32 %0, %1, %2, %3, 0xEA;": a & b | c,
        "dp4a.u32.u32 %0, %1, %2, %3;": (pool[..., :4].astype(np.uint32) * pool[..., 4:]).sum(-1) + c,
        "dp2a.lo.u32.u32 %0, %1, %2, %3;": (a & 65535) * (b & 255) + (a >> 16) * (b >> 8 & 255) + c,
        "dp2a.hi.u32.u32 %0, %1, %2, %3;": (a & 65535) * (b >> 16 & 255) + (a >> 16) * (b >> 24) + c,
        "shr.s32 %0, %1, 5;": (a.view(np.int32) >> 5).view(np.uint32),
        "bfe.u32 %0, %1, 3, 7;": a >> 3 & 127,
        "mul.hi.u32 %0, %1, %2;": a.astype(np.uint64) * b >> 32,
        "{ .reg .pred p; setp.lt.s32 p, %1, %2; mov.b32 %0, %3; @!p xor.b32 %0, %1, -1; }": np.where(
            a.view(np.int32) < b.view(np.int32), c, ~a
        ),
        "shfl.sync.bfly.b32 %0, %1, 5, 31, -1;": a[:, np.arange(32) ^ 5],
        "shfl.sync.down.b32 %0, %1, 3, 0x181F, -1;": a[:, [lane + 3 * (lane % 8 < 5) for lane in range(32)]],
        "redux.sync.max.u32 %0, %1, -1;": a.max(1, keepdims=True).repeat(32, 1),
    }
    statements = [asm(text, ["r0"], ["r1", "r2", "r3"]) for text in cases]
    # A register has no sign, so an operand that is an `int` in C++ must give the same bits.
    statements += [each.replace('"r"(', '"r"((int)') for each in statements]
    results = run_cases(run, statements, np.stack([registers] * len(statements)))[..., 0]
    for statement, expected, result in zip(statements, [*cases.values()] * 2, results, strict=True):
        np.testing.assert_array_equal(result, expected, statement)


@pytest.mark.parametrize("width", [32, 64, 128])
def test_tma_swizzles_fills_and_clips(run, width):
    from tilelang.layout import make_swizzled_layout

    source = """__device__ __forceinline__ void dump(const void *tile, void *raw, int bytes) {
      for (int i = threadIdx.x; i < bytes; i += 32) ((char *)raw)[i] = ((const char *)tile)[i];
    }"""
    shape = (50, 2 * width - 16)

    @T.prim_func
    def through_tma(
        X: T.Tensor(shape, "uint8"), Raw: T.Tensor((32 * width,), "uint8"), Y: T.Tensor(shape, "uint8")
    ):
        T.annotate_pass_configs({"tl.disable_warp_specialized": True})
        with T.Kernel(1, threads=32):
            T.import_source(source)
            tile, landed = T.alloc_shared((32, width), "uint8"), T.alloc_barrier(32)
            T.annotate_layout({tile: make_swizzled_layout(tile)})
            T.tma_copy(X[32, width], tile, barrier=landed)
            T.barrier_arrive(landed)
            T.barrier_wait(landed, 0)
            T.call_extern("handle", "dump", tile.access_ptr("r"), Raw.access_ptr("w"), 32 * width)
            T.copy(tile, Y[32, width])

    x = np.random.default_rng(4).integers(1, 256, shape, np.uint8)
    raw, y = np.ones(32 * width, np.uint8), np.zeros_like(x)
    kernel = run(through_tma, x, raw, y)
    assert "tl::tma_load(" in kernel.source
    assert "tl::tma_store(" in kernel.source
    box = np.pad(x[32:, width:], ((0, 14), (0, 16)))
    assert raw.tolist() == [box[place] for _, place in sorted(sm120.staged_codes(32, width).items())]
    np.testing.assert_array_equal(y, np.pad(x[32:, width:], ((32, 0), (width, 0))))
