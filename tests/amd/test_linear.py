"""`linear`, `explain`, `compile_gemm` and an author's own kernels, on AMD's GPUs in emulation."""

import itertools
import runpy
from pathlib import Path

import pytest
import tilelang.language as T
import torch

import tl_blockscaled as bs
from tests.amd.assembly import assert_no_scratch
from tests.oracles.products import exact_activations, exact_in
from tests.switch import RUN_ALL
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.formats import FORMATS, get_format
from tl_blockscaled.macros import BlockMma
from tl_blockscaled.testing import Place
from tl_blockscaled.tiling import Tile
from tl_blockscaled.toolchain import compile_kernel

ARCHS = ("gfx950", "gfx1201")
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
EXAMPLES = Path(__file__).parent.parent.parent / "examples"

CASES = [
    ("gfx950", "nvfp4", "nvfp4", 70, 208),
    ("gfx950", "fp8", "mxfp4", 3, 1100),
    ("gfx950", F16, "int4", 3, 301),
    ("gfx1201", "fp8", "int4", 70, 640),
    ("gfx1201", BF16, "nvfp4", 3, 264),
]
"""A GPU, the activations, the weights, M and K."""
if RUN_ALL:
    WEIGHTS = [*FORMATS, get_format("int4", 32), get_format("int4", "row")]
    KINDS = [BF16, F16, "fp8", "nvfp4", "mxfp6_e2m3", "int4"]
    for n, case in enumerate(itertools.product(ARCHS, KINDS, WEIGHTS)):
        CASES.append((*case, (3, 70, 130)[n % 3], (1100, 301, 208, 512)[n % 7 % 4]))


def activations(kind, m, k):
    return exact_activations(kind, m, k, 0) if isinstance(kind, torch.dtype) else exact_in(kind, m, k, 0)


@pytest.mark.parametrize(("arch", "kind", "format", "m", "k"), CASES, ids=str)
def test_linear_is_exact(arch, kind, format, m, k):
    (a, a_values), (w, w_values) = activations(kind, m, k), exact_in(format, 140, k, 1)
    bias = torch.arange(140.0)
    y = bs.linear(a, w, bias, F32, emulate=arch)
    assert torch.equal(y.double(), a_values @ w_values.T + bias)


def test_tensor_scales_apply_and_a_nan_scale_reaches_only_its_row():
    (a, a_values), (w, w_values) = (
        exact_activations("nvfp4", 70, 208, 0),
        exact_activations("nvfp4", 140, 208, 1),
    )
    a.scales[a.layout.offset((69, 12), (70, 13))] = 0x7F
    y = bs.linear(a, w, emulate="gfx950")
    assert y[69].isnan().all()
    assert torch.equal(y[:69], (a_values @ w_values.T)[:69].bfloat16())


def test_experts_and_an_epilogue_fuse():
    (a, a_values), experts = (
        exact_in("mxfp4", 40, 96, 0),
        [exact_in("mxfp8", 24, 96, seed) for seed in (1, 2)],
    )
    w, relu = bs.stack([each for each, _ in experts]), torch.nn.functional.relu
    y = bs.grouped_linear(a, w, [7, 33], out_dtype=F32, epilogue=relu, emulate="gfx950")
    assert torch.equal(
        y.double(), relu(torch.cat([a_values[:7] @ experts[0][1].T, a_values[7:] @ experts[1][1].T]))
    )


def test_bfloat16_is_widened_in_pairs():
    @T.prim_func
    def widen(X: T.Tensor((256,), "bfloat16"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(256):
                Y[i] = X[i]

    kernel, out = Place("gfx950").build(widen), torch.empty(256)
    kernel(torch.arange(256).bfloat16(), out)
    assert "bfloat16x2" in kernel.source
    assert out.tolist() == list(range(256))


@pytest.mark.parametrize("arch", ARCHS)
def test_three_kernels_serve_every_m(arch):
    w = bs.quantize(torch.empty(4096, 2048, device="meta"), "mxfp4")
    tokens = torch.empty(4096, 2048, dtype=BF16, device="meta")
    chosen = (bs.explain(tokens[:m], w, arch=arch) for m in (*range(1, 130), *range(130, 4097, 61)))
    assert len({(each.kernel, each.tile) for each in chosen}) <= 3


def test_a_fused_gelu_compiles():
    gelu = torch.nn.functional.gelu
    assert_no_scratch(
        bs.compile_gemm(256, 256, 16, "fp8", "mxfp8", "gfx1201", epilogue=gelu, out_format="mxfp8")
    )


def test_explain_names_the_instruction_and_the_schedule():
    w = bs.quantize(torch.zeros(4096, 2048), "int4")
    few, many = (bs.explain(bs.quantize(torch.zeros(m, 2048), "fp8"), w, arch="gfx1201") for m in (1, 128))
    assert (few.kernel, few.tile) == ("stream-K v_wmma_f32_16x16x16_fp8_fp8 GEMM", "32x128x64")
    assert (many.kernel, many.tile, many.extra_steps) == (
        "v_wmma_f32_16x16x16_fp8_fp8 GEMM",
        "128x128x64",
        (),
    )
    assert "weights are decoded exactly to e4m3, with their scales on the sums" in many
    assert "three bfloat16 terms" in bs.explain(torch.zeros(1, 2048), w, arch="gfx950")


@pytest.mark.parametrize(
    ("arch", "a", "w", "instructions"),
    [
        ("gfx1201", "fp8", "int4", ("v_wmma_f32_16x16x16_fp8_fp8", "v_perm_b32")),
        ("gfx950", "nvfp4", "mxfp8", ("v_mfma_f32_16x16x32_bf16",)),
    ],
)
def test_compile_gemm_has_the_instruction_and_no_scratch(arch, a, w, instructions):
    gemm = bs.compile_gemm(4096, 4096, a=a, w=w, arch=arch)
    assert [name for name in instructions if f"\t{name} " not in gemm.assembly] == []
    assert gemm.binary.startswith(b"\x7fELF")
    assert_no_scratch(gemm)


@pytest.mark.parametrize(
    ("name", "arch"),
    [("03_gemm.py", "gfx1201"), ("06_fused_mlp.py", "gfx950"), ("02_one_tile.py", "gfx1201")],
)
def test_an_authors_kernel_runs_unchanged(name, arch, capsys):
    torch.manual_seed(0)
    runpy.run_path(str(EXAMPLES / name))["main"](Place(arch))
    assert f"PyTorch on {arch}, emulated on cpu" in capsys.readouterr().out


def test_an_authors_kernel_compiles_unchanged():
    example = runpy.run_path(str(EXAMPLES / "03_gemm.py"))
    kernel = compile_kernel(example["gemm"](example["tile_for"]("gfx950"), 1000, 4096, 4096), "gfx950")
    assert "\tv_mfma_f32_16x16x32_bf16 " in kernel.assembly
    assert_no_scratch(kernel)


def test_staged_operands_read_back_with_zeros_past_their_edges():
    mma = BlockMma(Tile(find_atom("gfx950", "mxfp6_e2m3", "int4"), (32, 32, 256)))

    @T.prim_func
    def read_back(
        A: mma.a.codes(20, 160),
        SFA: mma.a.scales(20, 160),
        B: mma.b.codes(20, 128),
        SFB: mma.b.scales(20, 128),
        Out: T.Tensor((64, 256), "float32"),
    ):
        with T.Kernel(1, threads=mma.tile.threads):
            a, b, values = mma.a.alloc_shared(), mma.b.alloc_shared(), T.alloc_fragment((32, 256), "float32")
            a.load(A, SFA, 0, 0)
            b.load(B, SFB, 0, 0)
            a.dequantize(values)
            T.copy(values, Out[0, 0])
            b.dequantize(values)
            T.copy(values, Out[32, 0])

    (a, a_values), (b, b_values) = exact_in("mxfp6_e2m3", 20, 160, 0), exact_in("int4", 20, 128, 1)
    out, expected = torch.empty(64, 256), torch.zeros(64, 256)
    Place("gfx950").build(read_back)(a.codes, a.scales, b.codes, b.scales, out)
    expected[:20, :160], expected[32:52, :128] = a_values, b_values
    assert torch.equal(out, expected)
