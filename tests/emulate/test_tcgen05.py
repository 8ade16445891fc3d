"""tcgen05's models against CuTe, which lays out every operand and writes every descriptor."""

import json
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tilelang.language as T
import torch
from tilelang.env import CUTLASS_INCLUDE_DIR

from tests.emulate.ptx_types import codes_of, values_of
from tl_blockscaled import emulate
from tl_blockscaled.toolchain import compile_kernel
from tl_blockscaled.toolchain.nvcc import find_nvcc
from tl_blockscaled.toolchain.tools import find_cxx, run

SHARED_BYTES, B_START, COLUMNS = 65536, 32768, 512
D_COLUMN, A_COLUMN, A_SCALES, B_SCALES = 64, 8, 20, 34
CUTE_TYPES = {"f16": "half_t", "bf16": "bfloat16_t", "tf32": "tfloat32_t", "f32": "float"}
CUTE_TYPES |= {"s8": "int8_t", "u8": "uint8_t", "s32": "int32_t"}
BITS = {"e2m1": 4, "e2m3": 6, "e3m2": 6, "f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "s32": 32}
SCALES = {"mxf8f6f4": 1, "mxf4": 2, "mxf4nvf4.block32": 2, "mxf4nvf4.block16": 4}


@dataclass(frozen=True)
class Form:
    kind: str
    a: str
    b: str
    n: int
    m: int = 128
    d: str = "f32"
    scale: str = "ue8m0"
    ids: tuple = (0, 0)
    swizzles: tuple = (128, 128)
    transposed: tuple = (0, 0)
    negated: bool = False
    adds: bool = True
    a_in_tensor_memory: bool = False
    stationary: bool = False

    @property
    def opcode(self):
        kind, _, block = self.kind.partition(".")
        suffix = f".block_scale.{block or 'block32'}" if self.kind in SCALES else ""
        return f"tcgen05.mma{'.ws' * self.stationary}.cta_group::1.kind::{kind}{suffix}"

    def in_cute(self, number):
        def named(name):
            padded = BITS.get(name, 8) < 8 and "mxf4" not in self.kind
            narrow = f"detail::float_{name}_unpacksmem_t" if padded else f"float_{name}_t"
            return CUTE_TYPES.get(name, f"cutlass::{narrow}")

        rest = f"{self.n}, Major({self.transposed[0]}), Major({self.transposed[1]}), {int(self.negated)}"
        if self.kind in SCALES:
            types = ", ".join(map(named, (self.a, self.b, self.scale)))
            return f"scaled<{types}, {rest}>({number}, {self.ids[0]}, {self.ids[1]});"
        return f"plain<{', '.join(map(named, (self.a, self.b, self.d)))}, {self.m}, {rest}>({number});"


NVFP4 = Form("mxf4nvf4.block16", "e2m1", "e2m1", 256, scale="ue4m3")
MXFP4 = Form("mxf4", "e2m1", "e2m1", 72, ids=(2, 0), swizzles=(32, 16), adds=False)
MXFP8 = Form("mxf8f6f4", "e4m3", "e5m2", 128, ids=(1, 3))
BF16 = Form("f16", "bf16", "bf16", 48, m=64)
FORMS = [
    NVFP4,
    MXFP4,
    MXFP8,
    BF16,
    Form("mxf4nvf4.block16", "e2m1", "e2m1", 8, swizzles=(64, 32), negated=True),
    Form("mxf4nvf4.block32", "e2m1", "e2m1", 192, ids=(0, 2), swizzles=(16, 64)),
    Form("mxf8f6f4", "e2m1", "e4m3", 40, ids=(3, 2)),
    Form("mxf8f6f4", "e2m3", "e3m2", 16, ids=(2, 1), swizzles=(64, 16)),
    Form("mxf8f6f4", "e5m2", "e2m1", 256, transposed=(1, 0)),
    *(Form("f8f6f4", "e4m3", "e5m2", 256, swizzles=(w, w), transposed=(1, 1)) for w in (16, 32, 64, 128)),
    *(Form("f16", "f16", "f16", 256, swizzles=(w, w), transposed=(1, 1)) for w in (16, 32, 64, 128)),
    *(Form("f16", "bf16", "bf16", 32, swizzles=(w, w), negated=True) for w in (16, 32, 64)),
    Form("f16", "f16", "f16", 16, d="f16"),
    Form("f16", "bf16", "bf16", 64, a_in_tensor_memory=True),
    Form("f16", "f16", "f16", 8, m=64, a_in_tensor_memory=True),
    Form("f8f6f4", "e4m3", "e2m1", 32, a_in_tensor_memory=True),
    Form("f8f6f4", "e3m2", "e2m3", 24, m=64, adds=False),
    Form("f8f6f4", "e5m2", "e4m3", 128, stationary=True),
    Form("tf32", "tf32", "tf32", 16),
    Form("i8", "s8", "u8", 32, d="s32"),
]
REGISTERS = {"32x32b": 4, "16x64b": 4, "16x128b": 8, "16x256b": 16, "16x32bx2": 4}
TRANSFERS = [
    (how, f"{shape}.x4{suffix}")
    for how, packing in (("ld", ".pack::16b"), ("st", ".unpack::16b"))
    for shape in REGISTERS
    for suffix in ("", packing)
]
COPIES = ["32x128b.warpx4", "128x128b", "128x256b"]


@pytest.fixture(scope="module")
def cute(tmp_path_factory):
    program = tmp_path_factory.mktemp("cute") / "oracle"
    forms = " ".join(form.in_cute(number) for number, form in enumerate(FORMS))
    program.with_name("forms.inc").write_text(forms)
    # For a .cc file nvcc only tells the host's compiler where CUDA's headers are.
    compiler = [find_nvcc("sm_100a").path, f"-ccbin={find_cxx()}", "-cudart=none", "-w"]
    source = Path(__file__).with_name("cute_oracle.cc")
    run([*compiler, f"-I{CUTLASS_INCLUDE_DIR}", f"-I{program.parent}", str(source), "-o", str(program)])
    lines = subprocess.run([program], capture_output=True, text=True, check=True).stdout.splitlines()
    return {tuple(each["key"]): each for each in map(json.loads, lines)}


def product_text(form):
    a = "[%6]" if form.a_in_tensor_memory else "%1"
    scales = "[%7], [%8], " * (form.kind in SCALES)
    text = f"{{ .reg .pred p; setp.ne.b32 p, %4, 0; {form.opcode} [%0], {a}, %2, %3, {scales}p; }}"
    operands = '"r"(w[0]), "l"(a), "l"(b), "r"(w[1]), "r"(w[2]), "r"(0), "r"(w[3]), "r"(w[4]), "r"(w[5])'
    return f'if (!threadIdx.x) asm volatile("{text}" :: {operands});'


def transfer_text(how, shape, base="own"):
    count = REGISTERS[shape.partition(".")[0]]
    vector = f"{{{', '.join(f'%{each}' for each in range(count))}}}"
    address = f"[%{count}]" + f", {8 if '::' in shape else 4}" * shape.startswith("16x32bx2")
    registers = ", ".join(f'"{"=r" if how == "ld" else "r"}"(r[{each}])' for each in range(count))
    text = f"tcgen05.{how}.sync.aligned.{shape}.b32 " + (
        f'{vector}, {address};" : {registers} : '
        if how == "ld"
        else f'{address}, {vector};" :: {registers}, '
    )
    return f'asm volatile("{text}"r"({base} + w[0])); asm volatile("tcgen05.wait::{how}.sync.aligned;");'


def copy_text(shape):
    text = f"tcgen05.cp.cta_group::1.{shape} [%0], %1;"
    return f'if (!threadIdx.x) asm volatile("{text}" :: "r"(w[0]), "l"(a));'


TEXTS = [*map(product_text, FORMS), *(transfer_text(*each) for each in TRANSFERS), *map(copy_text, COPIES)]
TEXTS = list(dict.fromkeys(TEXTS))
SOURCE = rf"""
#define SYNC asm volatile("tcgen05.fence::before_thread_sync;"); __syncthreads(); \
             asm volatile("tcgen05.fence::after_thread_sync;")
__device__ __forceinline__ void one_instruction(void *tile, void *bytes, void *cells, void *words, void *own_words) {{
  unsigned *w = (unsigned *)words, *r = (unsigned *)own_words, *row = (unsigned *)cells, own = threadIdx.x / 32 << 21;
  const unsigned start = (unsigned)__cvta_generic_to_shared(tile), done = start + {SHARED_BYTES};
  for (int i = threadIdx.x; i < {SHARED_BYTES // 16}; i += 128) ((int4 *)tile)[i] = ((int4 *)bytes)[i];
  if (threadIdx.x < 32) asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 512;" :: "r"(done + 8));
  if (!threadIdx.x) asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(done));
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  SYNC;
  for (unsigned c = 0; c < w[11]; c += 4)
    asm volatile("tcgen05.st.sync.aligned.32x32b.x4.b32 [%0], {{%1, %2, %3, %4}};"
                 :: "r"(own + c), "r"(row[c]), "r"(row[c + 1]), "r"(row[c + 2]), "r"(row[c + 3]));
  asm volatile("tcgen05.wait::st.sync.aligned;");
  SYNC;
  const unsigned long long a = ((unsigned long long *)w)[3] + (start >> 4), b = ((unsigned long long *)w)[4] + (start >> 4);
  switch (w[10]) {{ {" ".join(f"case {number}: {text} break;" for number, text in enumerate(TEXTS))} }}
  if (!threadIdx.x) asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" :: "r"(done));
  asm volatile("{{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra AGAIN; }}" :: "r"(done));
  SYNC;
  for (unsigned c = 0; c < w[11]; c += 4) {{
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x4.b32 {{%0, %1, %2, %3}}, [%4];"
                 : "=r"(row[c]), "=r"(row[c + 1]), "=r"(row[c + 2]), "=r"(row[c + 3]) : "r"(own + c));
    asm volatile("tcgen05.wait::ld.sync.aligned;");
  }}
  SYNC;
  if (threadIdx.x < 32) asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 512;" :: "r"(0));
}}"""  # noqa: E501


@cache
def machine(arch="sm_100a"):
    """Fills both memories, runs the instruction that `Words` picks, and reads tensor memory back."""

    @T.prim_func
    def machine(
        Bytes: T.Tensor((SHARED_BYTES,), "uint8"),
        Cells: T.Tensor((128, COLUMNS), "int32"),
        Words: T.Tensor((12,), "int32"),
        Registers: T.Tensor((128, 16), "int32"),
    ):
        with T.Kernel(1, threads=128):
            T.import_source(SOURCE)
            tile, thread = T.alloc_shared((SHARED_BYTES + 16,), "uint8"), T.get_thread_binding()
            places = (tile[0], Bytes[0], Cells[thread, 0], Words[0], Registers[thread, 0])
            T.call_extern("handle", "one_instruction", *(T.access_ptr(each, "rw") for each in places))

    return emulate.build(machine, arch)


class State:
    """Whatever a test does not put in place is noise."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.shared = self.rng.integers(256, size=SHARED_BYTES, dtype=np.uint8)
        self.cells = self.rng.integers(2**32, size=(128, COLUMNS), dtype=np.uint32)
        self.registers = self.rng.integers(2**32, size=(128, 16), dtype=np.uint32)
        self.operands = dict.fromkeys(("d", "form", "adds", "a_column", "a_scales", "b_scales", "a", "b"), 0)
        self.written_columns = COLUMNS

    def tensor(self, places, bits, column):
        """An array, and the index into it of places that CuTe gives in bits."""
        places = np.asarray(places) + 32 * column
        return self.cells.view(f"u{bits // 8}"), (places >> 21, places % 2**21 // bits)

    def put(self, places, bits, column, codes):
        array, index = self.tensor(places, bits, column)
        array[index] = codes

    def get(self, places, bits, column):
        array, index = self.tensor(places, bits, column)
        return array[index]

    def run(self, text, arch="sm_100a"):
        *words, a, b = self.operands.values()
        words += [a % 2**32, a >> 32, b % 2**32, b >> 32, TEXTS.index(text), self.written_columns]
        arrays = (self.cells, np.array(words, np.uint32), self.registers)
        machine(arch)(torch.from_numpy(self.shared), *(torch.from_numpy(x.view(np.int32)) for x in arrays))


def stored(codes, bits, dense):
    """The units that a layout places: elements, or bytes if these are narrower."""
    if bits >= 8:
        return codes.astype(f"u{bits // 8}")
    stream = (codes[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(codes), 2, -1)
    pieces = np.packbits(stream, axis=-1, bitorder="little")
    return np.pad(pieces, ((0, 0), (0, 0), (0, 0 if dense else 16 - 2 * bits)), constant_values=0xAA).reshape(
        -1, 32
    )


def set_up(cute, form):
    """The state before `form`, and the D that it should leave."""
    state, dense = State(), "mxf4" in form.kind
    k, sides = 64 if dense else 256 // max(8, BITS.get(form.a, 8)), []
    for side, (name, rows, start) in enumerate([(form.a, form.m, 0), (form.b, form.n, B_START)]):
        values = state.rng.choice([0, 1, 2, 3, 4, 6], (rows, k))
        values = values * (1 if name == "u8" else state.rng.choice([-1, 1], (rows, k)))
        units = stored(codes_of(values, name), BITS.get(name, 8), dense)
        if form.a_in_tensor_memory and not side:
            state.put(cute["a", 8 * units.itemsize, rows]["places"], 8 * units.itemsize, A_COLUMN, units)
        else:
            matrix = cute["matrix", units.itemsize, form.transposed[side], form.swizzles[side]]
            state.shared.view(units.dtype)[(start + np.array(matrix["places"][:rows])) // units.itemsize] = (
                units
            )
            state.operands["ab"[side]] = matrix["descriptor"] + start // 16
        if count := SCALES.get(form.kind):
            scales = state.rng.choice([0.5, 1, 2, 4] + [1.5, 3] * (form.scale == "ue4m3"), (rows, count))
            places = np.array(cute["scales", 1 - side]["places"]).reshape(4, -1, 4)
            used = places[:, :rows, form.ids[side] : form.ids[side] + count]
            state.put(used, 8, (A_SCALES, B_SCALES)[side], codes_of(scales, form.scale))
            values = values * scales.repeat(k // count, axis=1)
        sides.append(values)
    before = state.rng.integers(-99, 99, (form.m, form.n))
    state.put(*accumulator(cute, form), codes_of(before, form.d))
    state.operands |= {
        "d": D_COLUMN,
        "form": cute["form", FORMS.index(form)]["descriptor"],
        "adds": form.adds,
    }
    state.operands["a_column"] = A_COLUMN
    # CuTe leaves the ids in the scales' addresses too.
    state.operands |= {"a_scales": A_SCALES | form.ids[0] << 30, "b_scales": B_SCALES | form.ids[1] << 30}
    return state, (-1 if form.negated else 1) * sides[0] @ sides[1].T + form.adds * before


def accumulator(cute, form):
    return np.array(cute["d", BITS[form.d], form.m]["places"])[:, : form.n], BITS[form.d], D_COLUMN


@pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{form.kind}-{form.a}-{form.b}-{form.m}x{form.n}")
def test_products(cute, form):
    state, expected = set_up(cute, form)
    before = state.cells.copy()
    state.run(product_text(form))
    places, bits, column = accumulator(cute, form)
    np.testing.assert_array_equal(values_of(state.get(places, bits, column), form.d), expected)
    _, index = state.tensor(places, 32, column)
    before[index] = state.cells[index]
    np.testing.assert_array_equal(state.cells, before)


@pytest.mark.parametrize(("how", "shape"), TRANSFERS)
def test_loads_and_stores(cute, how, shape):
    state, places = State(), np.array(cute[how, shape]["places"])
    lane, column = 0 if shape.startswith("32") else 16, 40
    state.operands["d"] = lane << 16 | column
    places = np.concatenate([places + (32 * warp + lane << 21) for warp in range(4)])
    halves = state.registers.view(np.uint16)[:, : places.shape[1]]
    expected = (state.get(places, 16, column) if how == "ld" else halves).copy()
    state.run(transfer_text(how, shape))
    np.testing.assert_array_equal(halves if how == "ld" else state.get(places, 16, column), expected)


@pytest.mark.parametrize(("shape", "swizzle"), list(zip(COPIES, (16, 64, 128), strict=True)))
def test_copies(cute, shape, swizzle):
    state, places, matrix = State(), np.array(cute["cp", shape]["places"]), cute["matrix", 1, 0, swizzle]
    state.operands |= {"d": 12, "a": matrix["descriptor"]}
    state.run(copy_text(shape))
    rows = np.arange(128) % int(shape.partition("x")[0])
    source = state.shared[np.array(matrix["places"])[rows, : places.shape[1]]]
    np.testing.assert_array_equal(state.get(places, 8, 12), source)


@pytest.mark.parametrize(
    ("form", "operand", "flipped", "message"),
    [
        (NVFP4, "form", 2 << 29, "scale id 2 of A is no multiple of its 4"),
        (MXFP4, "form", 1 << 4, "scale id 1 of B is no multiple of its 2"),
        (NVFP4, "form", 4 << 7, "type 5 of A the kind lacks"),
        (MXFP8, "form", 3 << 10, "type 2 of B the kind lacks"),
        (MXFP4, "form", 1 << 23, "ue4m3, which only blocks of 16 have"),
        (NVFP4, "form", 3 << 27, "M is 256"),
        (NVFP4, "form", 1 << 17, "N is 264"),
        (NVFP4, "form", 1 << 6, "reserved bits"),
        (NVFP4, "form", 1 << 2, "sparse"),
        (NVFP4, "form", 1 << 16, "B has codes of less than a byte and is not K-major"),
        (NVFP4, "form", 1 << 31, "K is 96"),
        (BF16, "form", 1 << 4, "do not go together"),
        (NVFP4, "a", 1 << 46, "not the constant 1"),
        (NVFP4, "b", 1 << 55, "reserved bits"),
        (NVFP4, "b", 1 << 61, "names no swizzle"),
        (NVFP4, "d", 256, "columns 320 to 575 of tensor memory, which no allocation holds"),
        (NVFP4, "d", 16 << 16, "in lane 16"),
        (NVFP4, "a_scales", 4, "scales of A that differ between lanes 0 and 32"),
        (NVFP4, "b_scales", 1, "which is odd"),
    ],
)
def test_what_the_hardware_forbids(cute, form, operand, flipped, message):
    state, _ = set_up(cute, form)
    state.operands[operand] ^= flipped
    with pytest.raises(emulate.KernelFault, match=message) as caught:
        state.run(product_text(form))
    assert caught.value.kind == ("misaligned" if "odd" in message else "illegal operand")


def test_adding_to_what_nothing_wrote(cute):
    state, _ = set_up(cute, NVFP4)
    state.written_columns = D_COLUMN + 128
    with pytest.raises(emulate.KernelFault, match=r"reads column 192 .* nothing has written"):
        state.run(product_text(NVFP4))


def test_a_warp_reaches_only_its_own_lanes():
    state = State()
    state.operands["d"] = 32 << 16
    with pytest.raises(emulate.KernelFault, match="its warp has the lanes"):
        state.run(transfer_text("ld", "32x32b.x4"))


def test_the_deeper_product_of_sm_103a_has_no_model(cute):
    state, _ = set_up(cute, NVFP4)
    state.operands["form"] |= 1 << 31
    with pytest.raises(emulate.NoModel, match="K of 96"):
        state.run(product_text(NVFP4), "sm_103a")


def test_the_assembler_knows_these_spellings():
    assert "UTCOMMA" in compile_kernel(machine().func, "sm_100a").sass
